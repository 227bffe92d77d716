"""A request as the engine sees it, and the limits that it must keep."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from common_engine.protocol.events import TRY_ELSEWHERE
from common_engine.protocol.params import SamplingParams, check_integer
from common_engine.support.errors import RequestError, brief


@dataclass(frozen=True)
class SchedulingHints:
    """How a router wants a request scheduled. None of it changes a token. Times are in seconds, from its arrival."""

    ttft: float = math.inf
    tpot: float = math.inf
    sort_delay: float = 0  # prompts of one priority go in the order of their turns
    reservation_id: int = 0  # by which the router knows it in a node's queue
    cached_tokens: int = 0  # that the router expects not to be computed
    remote_prefill: bool = False  # a prefill node computes it
    traceparent: str = ""
    tenant: str = ""  # the digest of its API key, by which a node is shared fairly

    def for_prefill_node(self, waited: float) -> "SchedulingHints":
        """For a prefill node. Time spent waiting on the decode node counts towards its turn there."""
        return replace(self, sort_delay=self.sort_delay - waited, remote_prefill=False)


@dataclass(frozen=True)
class Request:
    """Token ids only. The seed and `max_tokens` are fixed, and `stop_token_ids` includes the end tokens.

    With no `params` the prompt is only computed, and its blocks are held for another node to read.
    """

    prompt: Sequence[int]  # a router keeps it as an array, which takes a ninth of a list's memory
    params: SamplingParams | None
    priority: int = 0
    cache_salt: str = ""
    grammar: str = ""  # in llguidance's form
    resumed: bool = False  # it comes from a node that was lost, and goes ahead of new requests
    output_tokens: dict[int, list[int]] | None = None  # then, the unfinished choices with their tokens so far
    hints: SchedulingHints = SchedulingHints()
    adapter: str = ""  # the digest of its content, so that a stream never goes on with another of the same name

    @property
    def choices(self) -> dict[int, list[int]]:
        return self.output_tokens or {choice: [] for choice in range(self.params.n if self.params else 1)}


@dataclass(frozen=True)
class Limits:
    """What one engine can serve."""

    vocab_size: int
    max_model_len: int
    kv_cache_tokens: int
    takes_priorities: bool
    adapters: Mapping[str, str] = field(default_factory=dict)  # their digests, by name

    @property
    def context(self) -> int:
        return min(self.max_model_len, self.kv_cache_tokens)

    def default_max_tokens(self, prompt_tokens: int) -> int:
        """For a request that sets no limit: all that its prompt leaves of the context."""
        return self.context - prompt_tokens

    def admits(self, request: Request, *, answer: bool = True) -> bool:
        """Whether a request that passed `check` on another node of this model fits here too."""
        answer_tokens = (request.params.max_tokens or 1) if answer and request.params else 0
        fits = len(request.prompt) + answer_tokens <= self.context
        return fits and (self.takes_priorities or not request.priority) and self.has_adapter(request.adapter)

    def has_adapter(self, digest: str) -> bool:
        return not digest or digest in self.adapters.values()

    def check(self, request: Request) -> None:
        prompt = request.prompt
        params = request.params
        if not prompt:
            raise RequestError("The prompt is empty.", "prompt")
        self.check_length(len(prompt), (params.max_tokens or 1) if params else 0)
        check_token_ids("prompt", prompt, self.vocab_size)
        check_integer("priority", request.priority, -(2**63), 2**63 - 1)
        if request.priority and not self.takes_priorities:
            raise RequestError("priority is not accepted under --scheduling-policy fcfs.", "priority")
        if not self.has_adapter(request.adapter):
            raise RequestError("This node does not have the request's adapter.", "model", status=TRY_ELSEWHERE)
        if params:
            check_token_ids("stop_token_ids", params.stop_token_ids or (), self.vocab_size)
            check_token_ids("logit_bias", params.logit_bias or (), self.vocab_size)
            for answer in request.choices.values():
                check_token_ids("answers", answer, self.vocab_size)
                if len(answer) >= (params.max_tokens or 1):
                    raise RequestError("A resumed answer is already complete.", "answers")
            if params.min_tokens and len(set(params.stop_token_ids or ())) == self.vocab_size:
                raise RequestError("min_tokens cannot be met, as every token is a stop token.", "stop_token_ids")

    def check_length(self, prompt_tokens: int, output_tokens: int) -> None:
        if prompt_tokens + output_tokens <= self.context:
            return
        cause = "--max-model-len" if self.max_model_len <= self.kv_cache_tokens else "--kv-cache-size"
        raise RequestError(
            f"The maximum context length is {self.context} tokens (see {cause}), but the request needs "
            f"{prompt_tokens + output_tokens}: {prompt_tokens} in the prompt and {output_tokens} for the answer.",
            "prompt" if prompt_tokens >= self.context else "max_tokens",
            code="context_length_exceeded",
        )


def check_token_ids(name: str, tokens: Collection[int], vocab_size: int) -> None:
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocab_size:
            raise RequestError(f"{name} holds {brief(token)}, but ids are integers from 0 to {vocab_size - 1}.", name)
