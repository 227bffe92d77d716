"""Keeps a sequence to its grammar, with llguidance."""

import functools
import threading
from typing import TYPE_CHECKING

from common_engine.checkpoint import Checkpoint
from common_engine.errors import RequestError, first_line
from common_engine.text.tokenizer import Tokenizer

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

_CACHED_GRAMMARS = 16
_LONGEST_REASON = 400


class GrammarGuide:
    """Its state is a function of the answer's tokens, with which it catches up when asked."""

    def __init__(self, matcher: "LLMatcher") -> None:
        self._matcher = matcher
        self._consumed = 0

    def allowed(self, tokens: list[int], prompt_length: int) -> bytes:
        if new := tokens[prompt_length + self._consumed :]:
            self._matcher.consume_tokens(new)
            self._consumed += len(new)
        mask = self._matcher.compute_bitmask()
        if self._matcher.is_error():
            raise RequestError(f"The answer cannot go on under its grammar: {_reason(self._matcher)}")
        return mask


class GuideCompiler:
    """Any thread may use it. Only grammars that passed a `GrammarChecker` are safe to compile."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self.compile)

    def guides(self, grammar: str, count: int) -> list[GrammarGuide]:
        return [GrammarGuide(self._compiled(grammar).deep_copy()) for _ in range(count)] if grammar else []

    def compile(self, grammar: str) -> "LLMatcher":
        vocabulary = self.vocabulary()
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # the first is the slowest, and shows a grammar that allows nothing
        if matcher.is_error():
            raise RequestError(_reason(matcher))
        return matcher

    def vocabulary(self) -> "LLTokenizer":
        """Building it holds the GIL for a good part of a second, so a server does so before it serves."""
        with self._lock:
            if self._vocabulary is None:
                tokenizer = Tokenizer(self._checkpoint)
                if not tokenizer.end_ids:
                    raise RequestError("the model has no end token, so an answer could not end with its grammar")
                try:
                    from llguidance import LLTokenizer

                    self._vocabulary = LLTokenizer(tokenizer.to_json(), eos_token=sorted(tokenizer.end_ids))
                except (ImportError, ValueError) as error:
                    raise RequestError(f"guided decoding is not available here ({first_line(error)})") from None
            return self._vocabulary


def _reason(matcher: "LLMatcher") -> str:
    error = matcher.get_error().removesuffix("<non-verbose/>")
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    return " ".join(error[:_LONGEST_REASON].split())
