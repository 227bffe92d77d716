"""Turns tokens into text one at a time."""

from collections.abc import Sequence

from common_engine.text.tokenizer import Tokenizer

_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 8
# This many undecodable bytes in a row are not the start of a character, so they are let through.
_MOST_HELD = 32


class Detokenizer:
    """A token's text can depend on its neighbours, so a short window is decoded and what is new is returned."""

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int] = (), *, skip_special_tokens: bool = True) -> None:
        self._tokenizer = tokenizer
        self._skipped = tokenizer.special_ids if skip_special_tokens else frozenset()
        context = [token for token in prompt[-_CONTEXT_TOKENS:] if token not in self._skipped]
        # The last eight tokens may begin within a character.
        while context and tokenizer.decode(context).startswith(_INCOMPLETE):
            del context[0]
        self._restart(context)
        self._sent = len(self._text.rstrip(_INCOMPLETE))

    def add(self, token: int) -> str:
        if token in self._skipped:
            return ""
        self._window.append(token)
        self._text = self._tokenizer.decode(self._window)
        complete = len(self._text.rstrip(_INCOMPLETE))
        if complete == len(self._text) or len(self._text) - complete > _MOST_HELD:
            return self.flush()
        new, self._sent = self._text[self._sent : complete], max(self._sent, complete)
        return new

    def flush(self) -> str:
        """All that is held back, an unfinished character included."""
        new = self._text[self._sent :]
        self._restart(self._window[self._context_length :])
        return new

    def _restart(self, context: list[int]) -> None:
        self._window = context
        self._context_length = len(context)
        self._text = self._tokenizer.decode(context)
        self._sent = len(self._text)
