"""How a request's tokens are chosen and when it ends."""

import math
import numbers
from dataclasses import dataclass
from typing import Any

from common_engine.support.errors import RequestError, brief

MAX_CHOICES = 128
MAX_LOGPROBS = 20
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_ALLOWED_TOKENS = 4096
MAX_BAD_WORDS = 256
MAX_BAD_WORD_LENGTH = 64
# A request's prompts take consecutive seeds, for which this leaves room.
SEED_BITS = 62
_INT32 = 2**31 - 1
_INT64 = 2**63 - 1


@dataclass(frozen=True, kw_only=True)
class ReasoningLimit:
    """After `max_tokens` of reasoning, the end marker is forced."""

    max_tokens: int
    space_token_ids: list[int]  # Any of these may come before the start marker.
    start_token_ids: list[int]  # This is empty if the prompt has opened the reasoning.
    end_token_ids: list[int]
    tool_call_token_ids: list[int]  # Each of these ends the reasoning too.


@dataclass(kw_only=True)
class SamplingParams:
    """The fields have vLLM's names, meanings and defaults. `docs/api.md` describes each."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    # The frontend adds the tokens of `bad_words` to these.
    bad_words_token_ids: list[list[int]] | None = None
    thinking_token_budget: int | None = None
    # The frontend makes this from `thinking_token_budget`.
    reasoning_limit: ReasoningLimit | None = None
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    min_tokens: int = 0
    max_tokens: int | None = 16
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    structured_outputs: dict[str, Any] | None = None
    truncate_prompt_tokens: int | None = None

    def __post_init__(self) -> None:
        check_integer("n", self.n, 1, MAX_CHOICES)
        check_number("temperature", self.temperature, 0, 1e6)
        check_integer("top_k", self.top_k, -1, _INT32)
        check_number("top_p", self.top_p, 0, 1)
        check_number("min_p", self.min_p, 0, 1)
        check_number("presence_penalty", self.presence_penalty, -2, 2)
        check_number("frequency_penalty", self.frequency_penalty, -2, 2)
        check_number("repetition_penalty", self.repetition_penalty, 1e-6, 1e6)
        check_integer("min_tokens", self.min_tokens, 0, _INT32)
        for name, low, high in (
            ("seed", -_INT64 - 1, _INT64),
            ("logprobs", 0, MAX_LOGPROBS),
            ("prompt_logprobs", 0, MAX_LOGPROBS),
            ("max_tokens", 1, _INT32),
            ("thinking_token_budget", -1, _INT32),
        ):
            if getattr(self, name) is not None:
                check_integer(name, getattr(self, name), low, high)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise RequestError(f"min_tokens ({self.min_tokens}) is above max_tokens ({self.max_tokens}).", "min_tokens")
        for bias in (self.logit_bias or {}).values():
            check_number("logit_bias", bias, -100, 100)
        if self.truncate_prompt_tokens is not None:
            check_integer("truncate_prompt_tokens", self.truncate_prompt_tokens, -1, _INT32)
        if self.truncate_prompt_tokens == 0:
            raise RequestError("truncate_prompt_tokens must be above 0, or -1.", "truncate_prompt_tokens")
        self._check_stop()
        self._check_token_masks()

    @property
    def has_token_mask(self) -> bool:
        return bool(self.allowed_token_ids or self.bad_words_token_ids or self.reasoning_limit)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())

    def _check_token_masks(self) -> None:
        if self.allowed_token_ids is not None and not 0 < len(self.allowed_token_ids) <= MAX_ALLOWED_TOKENS:
            raise RequestError(f"allowed_token_ids must have 1 to {MAX_ALLOWED_TOKENS} ids.", "allowed_token_ids")
        if isinstance(self.bad_words, str) or len(self.bad_words or ()) > MAX_BAD_WORDS:
            raise RequestError(f"bad_words must be a list of at most {MAX_BAD_WORDS} words.", "bad_words")
        for word in self.bad_words or ():
            if not (isinstance(word, str) and word.strip() and len(word) <= MAX_BAD_WORD_LENGTH):
                message = f"Each of bad_words must have 1 to {MAX_BAD_WORD_LENGTH} characters, and not only spaces."
                raise RequestError(message, "bad_words")

    def _check_stop(self) -> None:
        if len(self.stop_strings) > MAX_STOP_STRINGS:
            raise RequestError(f"stop has more than the limit of {MAX_STOP_STRINGS} strings.", "stop")
        if not all(isinstance(stop, str) and 0 < len(stop) <= MAX_STOP_LENGTH for stop in self.stop_strings):
            raise RequestError(f"Each stop string must have 1 to {MAX_STOP_LENGTH} characters.", "stop")


def check_integer(name: str, value: Any, low: int, high: int) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        raise RequestError(f"{name} must be an integer from {low} to {high}, not {brief(value)}.", name)


def check_number(name: str, value: Any, low: float, high: float = math.inf) -> None:
    if isinstance(value, bool) or not isinstance(value, numbers.Real) or not (value <= high and not value < low):
        raise RequestError(f"{name} must be a number from {low:g} to {high:g}, not {brief(value)}.", name)
