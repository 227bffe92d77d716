"""Compiles grammars with llguidance, and computes the bitmask of the tokens that a sequence may sample next."""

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
_MAX_REASON_LENGTH = 400
# Bitmasks are computed on the engine's thread. One usually takes well under a millisecond, but those of an ambiguous
# grammar grow slower with every token. So each token earns a request some CPU time, of which it can save up a little.
_SPARE_SECONDS = 0.5
_SECONDS_PER_TOKEN = 0.02


@dataclass
class _Budget:
    """The CPU time that a request has left for its grammar. All its choices share it."""

    seconds: float = _SPARE_SECONDS


class GrammarMatcher:
    """Tracks one sequence's position in its grammar.

    Every method takes all the sequence's tokens, prompt included, and first consumes the output tokens that are new.
    So the state is a function of those tokens, and a sequence can move to another node without it.
    """

    def __init__(self, start: "LLMatcher", budget: _Budget) -> None:
        self._start = start
        self._matcher = start.deep_copy()
        self._budget = budget
        self._num_consumed = 0
        self._can_look_ahead = True

    def allowed(self, tokens: list[int], prompt_length: int, drafts: Sequence[int] = ()) -> bytes:
        """Returns the bitmask of the tokens that may follow `tokens` and then the draft tokens."""
        self._catch_up(tokens, prompt_length)
        if drafts:
            mask = self._look_ahead(lambda: self._mask_after(drafts), b"")
        else:
            mask = self._charged(self._matcher.compute_bitmask)
        if self._budget.seconds < 0:
            limit = f"{_SECONDS_PER_TOKEN * 1e3:.0f} ms a token"
            raise RequestError(f"The grammar is slower than the limit of {limit}. Make it less ambiguous.")
        if self._matcher.is_error() or not mask:
            raise RequestError(f"The output cannot go on under its grammar: {_reason(self._matcher)}")
        return mask

    def forced(self, tokens: list[int], prompt_length: int) -> list[int]:
        """Returns the next tokens for which the grammar leaves no choice."""
        self._catch_up(tokens, prompt_length)
        return self._look_ahead(self._matcher.compute_ff_tokens, [])

    def count_allowed(self, tokens: list[int], prompt_length: int, drafts: list[int]) -> int:
        """Returns how many of the leading draft tokens the grammar accepts."""
        self._catch_up(tokens, prompt_length)
        return self._look_ahead(lambda: self._matcher.validate_tokens(drafts), 0)

    def _catch_up(self, tokens: list[int], prompt_length: int) -> None:
        new = tokens[prompt_length + self._num_consumed :]
        if new:
            self._charged(lambda: self._matcher.consume_tokens(new))
            self._num_consumed += len(new)
            self._budget.seconds = min(self._budget.seconds + _SECONDS_PER_TOKEN * len(new), _SPARE_SECONDS)

    def _charged(self, work: Callable[[], T]) -> T:
        """Runs `work`, and charges its CPU time to the request's budget."""
        started = time.thread_time()
        result = work()
        self._budget.seconds -= time.thread_time() - started
        return result

    def _mask_after(self, drafts: Sequence[int]) -> bytes:
        self._matcher.consume_tokens(list(drafts))
        mask = self._matcher.compute_bitmask()
        self._matcher.rollback(len(drafts))
        return mask

    def _look_ahead(self, look: Callable[[], T], default: T) -> T:
        """Runs `look` for speculative decoding, which is optional and so must not fail the request.

        It returns `default` if the budget is low, or if looking fails, as in a grammar that cannot roll back. An
        llguidance matcher never recovers from an error, so it is then replaced, and looks ahead no more.
        """
        if not self._can_look_ahead or self._matcher.is_error() or self._budget.seconds < 0.8 * _SPARE_SECONDS:
            return default
        result = self._charged(look)
        if self._matcher.is_error():
            self._matcher = self._start.deep_copy()
            self._num_consumed = 0
            self._can_look_ahead = False
            return default
        return result


class GrammarCompiler:
    """Compiles and caches grammars, from any thread. Only those that passed a `GrammarChecker` are safe to compile."""

    def __init__(self, source: Checkpoint | Vocabulary) -> None:
        """A checkpoint's tokeniser is loaded when it is first needed. A `Vocabulary` needs no transformers."""
        self._source = source
        self._vocabulary: LLTokenizer | None = None
        self._lock = threading.Lock()
        self._compiled = functools.lru_cache(_CACHED_GRAMMARS)(self.compile)

    def matchers(self, grammar: str, count: int) -> list[GrammarMatcher]:
        """Returns a matcher for each of a request's `count` choices, or none if it has no grammar."""
        budget = _Budget()
        return [GrammarMatcher(self._compiled(grammar), budget) for _ in range(count)] if grammar else []

    def compile(self, grammar: str) -> "LLMatcher":
        vocabulary = self.vocabulary()
        from llguidance import LLMatcher, LLParserLimits

        matcher = LLMatcher(vocabulary, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # The first bitmask is the slowest, and reveals a grammar that allows nothing.
        if matcher.is_error():
            raise RequestError(_reason(matcher))
        return matcher

    def vocabulary(self) -> "LLTokenizer":
        """Returns llguidance's tokeniser. Building it holds the GIL for much of a second, so a node does so early."""
        with self._lock:
            if self._vocabulary is None:
                source = self._source
                if isinstance(source, Checkpoint):
                    source = Tokenizer(source).vocabulary()
                if not source.eos_token_ids:
                    raise RequestError("the model has no end token, so an output could not end with its grammar")
                try:
                    from llguidance import LLTokenizer

                    self._vocabulary = LLTokenizer(source.tokenizer_json, eos_token=source.eos_token_ids)
                except (ImportError, ValueError) as error:
                    # After the colon, llguidance prints the part of the tokeniser that it cannot follow.
                    reason = first_line(error).partition(":")[0]
                    raise RequestError(f"structured output is not available for this model ({reason})") from None
            return self._vocabulary


def _reason(matcher: "LLMatcher") -> str:
    error = matcher.get_error().removesuffix("<non-verbose/>")
    if error.startswith("NoExtension"):
        return "no text can satisfy it"
    return " ".join(error[:_MAX_REASON_LENGTH].split())
