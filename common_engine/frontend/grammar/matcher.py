"""Keeps a sequence to its grammar, with llguidance."""

import functools
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from common_engine.checkpoint.files import Checkpoint
from common_engine.frontend.tokenizer import Tokenizer, Vocabulary
from common_engine.support.errors import RequestError, first_line

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

T = TypeVar("T")
_CACHED_GRAMMARS = 16
_LONGEST_REASON = 400
# Masks are made on the engine's thread, and an ambiguous grammar's grow slower with every token.
# A usual one takes well under a millisecond.
_SPARE_SECONDS = 0.5
_SECONDS_PER_TOKEN = 0.02


@dataclass
class _Budget:
    """Of CPU time, for all of a request's choices."""

    seconds: float = _SPARE_SECONDS


class GrammarMatcher:
    """Its state is a function of the answer's tokens, with which it catches up when asked."""

    def __init__(self, start: "LLMatcher", budget: _Budget) -> None:
        self._start = start
        self._matcher = start.deep_copy()
        self._budget = budget
        self._consumed = 0
        self._looks_ahead = True

    def allowed(self, tokens: list[int], prompt_length: int, drafts: Sequence[int] = ()) -> bytes:
        self._catch_up(tokens, prompt_length)
        if drafts:
            mask = self._look_ahead(lambda: self._mask_after(drafts), b"")
        else:
            mask = self._charged(self._matcher.compute_bitmask)
        if self._budget.seconds < 0:
            limit = f"{_SECONDS_PER_TOKEN * 1e3:.0f} ms a token"
            raise RequestError(f"The grammar is slower than the limit of {limit}. Make it less ambiguous.")
        if self._matcher.is_error() or not mask:
            raise RequestError(f"The answer cannot go on under its grammar: {_reason(self._matcher)}")
        return mask

    def forced(self, tokens: list[int], prompt_length: int) -> list[int]:
        self._catch_up(tokens, prompt_length)
        return self._look_ahead(self._matcher.compute_ff_tokens, [])

    def count_allowed(self, tokens: list[int], prompt_length: int, drafts: list[int]) -> int:
        self._catch_up(tokens, prompt_length)
        return self._look_ahead(lambda: self._matcher.validate_tokens(drafts), 0)

    def _catch_up(self, tokens: list[int], prompt_length: int) -> None:
        if new := tokens[prompt_length + self._consumed :]:
            self._charged(lambda: self._matcher.consume_tokens(new))
            self._consumed += len(new)
            self._budget.seconds = min(self._budget.seconds + _SECONDS_PER_TOKEN * len(new), _SPARE_SECONDS)

    def _charged(self, work: Callable[[], T]) -> T:
        started = time.thread_time()
        result = work()
        self._budget.seconds -= time.thread_time() - started
        return result

    def _mask_after(self, drafts: Sequence[int]) -> bytes:
        self._matcher.consume_tokens(list(drafts))
        mask = self._matcher.compute_bitmask()
        self._matcher.rollback(len(drafts))
        return mask

    def _look_ahead(self, look: Callable[[], T], nothing: T) -> T:
        """An error is final, some grammars cannot roll back, and time is short. None of it may cost the answer."""
        if not self._looks_ahead or self._matcher.is_error() or self._budget.seconds < 0.8 * _SPARE_SECONDS:
            return nothing
        seen = self._charged(look)
        if self._matcher.is_error():
            self._matcher = self._start.deep_copy()
            self._consumed = 0
            self._looks_ahead = False
        return seen if self._looks_ahead else nothing


class GrammarCompiler:
    """Any thread may use it. Only grammars that passed a `GrammarChecker` are safe to compile."""

    def __init__(self, source: Checkpoint | Vocabulary) -> None:
        """A checkpoint's tokeniser is loaded when it is first needed. A `Vocabulary` needs no transformers."""
        self._source = source
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self.compile)

    def matchers(self, grammar: str, count: int) -> list[GrammarMatcher]:
        budget = _Budget()
        return [GrammarMatcher(self._compiled(grammar), budget) for _ in range(count)] if grammar else []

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
                source = self._source
                if isinstance(source, Checkpoint):
                    source = Tokenizer(source).vocabulary()
                if not source.end_ids:
                    raise RequestError("the model has no end token, so an answer could not end with its grammar")
                try:
                    from llguidance import LLTokenizer

                    self._vocabulary = LLTokenizer(source.tokenizer_json, eos_token=source.end_ids)
                except (ImportError, ValueError) as error:
                    raise RequestError(f"guided decoding is not available here ({first_line(error)})") from None
            return self._vocabulary


def _reason(matcher: "LLMatcher") -> str:
    error = matcher.get_error().removesuffix("<non-verbose/>")
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    return " ".join(error[:_LONGEST_REASON].split())
