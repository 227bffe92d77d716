"""Incremental detokenisation, and the search for stop strings in the text as it arrives."""

import codecs
from collections.abc import Container, Sequence

from common_engine.frontend.tokenizer import Tokenizer

# A character has at most this many bytes in UTF-8, and so spans at most this many tokens.
_MAX_CHARACTER_BYTES = 4


class Detokenizer:
    """Decodes the tokens' bytes as UTF-8, one token at a time. Part of a character is held until the rest comes."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int] = (),
        skipped: Container[int] = (),
        *,
        starts_text: bool = False,
    ) -> None:
        """If `starts_text`, the first token loses the space that SentencePiece puts before every text."""
        self._starts_text = starts_text
        self._tokenizer = tokenizer
        self._skipped = skipped
        self._has_text = False
        # A prompt of token ids may end within a character.
        ending = b"".join(map(tokenizer.token_bytes, prompt[-_MAX_CHARACTER_BYTES:]))
        _, num_decoded = codecs.utf_8_decode(ending, "replace")
        self._held = ending[num_decoded:]

    def add(self, token: int) -> str:
        """Returns the text that the token completes."""
        if token in self._skipped:
            return ""
        if self._starts_text and not self._has_text:
            data = self._held + self._tokenizer.first_token_bytes(token)
        else:
            data = self._held + self._tokenizer.token_bytes(token)
        text, num_decoded = codecs.utf_8_decode(data, "replace")
        self._held = data[num_decoded:]
        self._has_text = True
        return text

    def flush(self) -> str:
        """Returns an unfinished character as U+FFFD, unless all its bytes are the prompt's."""
        held = self._held
        self._held = b""
        return held.decode(errors="replace") if self._has_text else ""


def prompt_token_texts(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[str]:
    """Returns each prompt token's text. A last, unfinished character is left to the output, which may complete it."""
    return list(map(Detokenizer(tokenizer).add, prompt))


class StopChecker:
    """Finds stop strings. The match that ends first wins, so neither their order nor token boundaries matter."""

    def __init__(self, stops: Sequence[str], *, include_stop_str: bool = False) -> None:
        self._stops = stops
        self._include_stop_str = include_stop_str
        # This end of the text is held back, since it may be the start of a stop string.
        self._held = ""

    def scan(self, new_text: str, *, may_stop: bool = True) -> tuple[str, str | None]:
        """Returns the text that is safe to send, and the stop string that ends it, if any."""
        if not self._stops:
            return new_text, None
        text = self._held + new_text
        matches = []
        if may_stop:
            for stop in self._stops:
                # A match must end in the new text.
                start = text.find(stop, max(0, len(self._held) - len(stop) + 1))
                if start >= 0:
                    matches.append((start + len(stop), start, stop))
        if matches:
            end, start, stop = min(matches)
            self._held = ""
            return text[: end if self._include_stop_str else start], stop
        num_safe = 0
        while not any(stop.startswith(text[num_safe:]) for stop in self._stops):
            num_safe += 1
        self._held = text[num_safe:]
        return text[:num_safe], None

    def flush(self) -> str:
        """Returns the text that was held back, once no stop string can complete it."""
        held = self._held
        self._held = ""
        return held
