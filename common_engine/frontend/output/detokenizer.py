"""Turns tokens into text one at a time."""

import codecs
from collections.abc import Container, Sequence

from common_engine.frontend.tokenizer import Tokenizer

_LONGEST_CHARACTER = 4  # bytes, and so tokens


class Detokenizer:
    """The text is the tokens' bytes, read as UTF-8. Part of a character is held until the rest comes."""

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
        ending = b"".join(map(tokenizer.token_bytes, prompt[-_LONGEST_CHARACTER:]))
        self._held = ending[codecs.utf_8_decode(ending, "replace")[1] :]

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        is_first = self._starts_text and not self._has_text
        spell = self._tokenizer.first_token_bytes if is_first else self._tokenizer.token_bytes
        data = self._held + spell(token)
        text, used = codecs.utf_8_decode(data, "replace")
        self._held = data[used:]
        self._has_text = True
        return text

    def flush(self) -> str:
        """An unfinished character, as U+FFFD, unless all of it is the prompt's."""
        held = self._held
        self._held = b""
        return held.decode(errors="replace") if self._has_text else ""


def prompt_pieces(tokenizer: Tokenizer, prompt: Sequence[int]) -> list[str]:
    """Each token's text. A last, unfinished character is left to the answer, which may complete it."""
    return list(map(Detokenizer(tokenizer).add, prompt))
