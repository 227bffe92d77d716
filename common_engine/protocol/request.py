"""A request as the engine sees it, and the limits that it must keep."""

import enum
import hashlib
import math
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace

from common_engine.protocol.events import TRY_ELSEWHERE
from common_engine.protocol.media import MediaItem
from common_engine.protocol.params import SamplingParams, check_integer
from common_engine.support.errors import RequestError, brief
from common_engine.support.math import cdiv


class Task(enum.StrEnum):
    GENERATE = "generate"
    # The prompt is only computed, and its blocks are held for another node to read.
    PREFILL = "prefill"
    EMBED = "embed"
    CLASSIFY = "classify"
    # No request has this task. A node that lists it can compute the embeddings of media.
    ENCODE = "encode"


# A router sends requests with these tasks, and the nodes that run them are the decode pool.
ROUTED_TASKS = frozenset({Task.GENERATE, Task.EMBED, Task.CLASSIFY})
# The rows of all batches are scheduled as this tenant, which gets only what the others leave.
BACKGROUND_TENANT = "background"
# A node has live traffic for this long after any other tenant's request.
LIVE_TRAFFIC_SECONDS = 10.0


@dataclass(frozen=True, kw_only=True)
class PoolingSpec:
    """The prompt's tokens from `start` to `end` are pooled."""

    start: int
    end: int
    is_bidirectional: bool  # The model is an encoder, so each token attends to the whole prompt.
    second_segment_start: int = 0  # In a pair of texts, the tokens from here on have the token type 1.


@dataclass(frozen=True)
class SchedulingHints:
    """How a router wants a request scheduled. None of it changes a token. Times are in seconds."""

    ttft: float = math.inf  # the request's two SLOs
    tpot: float = math.inf
    # Prompts of one priority are ordered by their arrival time plus this, which lets short ones go first.
    sort_delay: float = 0
    reservation_id: int = 0  # identifies the request to its router, in a node's backlog
    cached_tokens: int = 0  # how many prompt tokens the router expects to be cache hits
    remote_prefill: bool = False
    traceparent: str = ""
    tenant: str = ""  # the digest of the request's API key, by which a node is shared fairly
    tenant_weight: float = 1  # The tenants' shares are in proportion to this.
    # For each media item, the address of a node to ask for its embeddings, or "". It may be empty altogether.
    media_sources: tuple[str, ...] = ()

    def for_prefill_node(self, queue_seconds: float) -> "SchedulingHints":
        """The time that a request has waited on its decode node counts in the prefill node's queue too."""
        return replace(self, sort_delay=self.sort_delay - queue_seconds, remote_prefill=False)


@dataclass(frozen=True)
class Request:
    """It holds no text. The seed and `max_tokens` are fixed, and `stop_token_ids` includes the end tokens."""

    prompt: Sequence[int]  # a router keeps it as an array, which takes a ninth of a list's memory
    params: SamplingParams = field(default_factory=SamplingParams)  # only `Task.GENERATE` reads them
    priority: int = 0
    cache_salt: str = ""
    grammar: str = ""  # in llguidance's form
    resumed: bool = False  # it comes from a node that was lost, and goes ahead of new requests
    output_tokens: dict[int, list[int]] | None = None  # a resumed request's unfinished choices, with their tokens
    hints: SchedulingHints = SchedulingHints()
    # This is the digest of the adapter's content, so that a stream never goes on with another of the same name.
    adapter: str = ""
    task: Task = Task.GENERATE
    media: tuple[MediaItem, ...] = ()  # in the order of their offsets, which count in `tokens_in_blocks`
    encoder_prompt: Sequence[int] = ()  # In an encoder-decoder model, `prompt` is only the decoder's.
    pooling: PoolingSpec | None = None

    @property
    def num_prompt_tokens(self) -> int:
        return len(self.encoder_prompt) + len(self.prompt)

    @property
    def client_prompt(self) -> Sequence[int]:
        """The token ids that a reply reports as the prompt. With an encoder, they are that encoder's."""
        return self.encoder_prompt or self.prompt

    @property
    def encoder_digest(self) -> str:
        """Every token of an encoder sees all its input, so each block's key must cover the whole of that."""
        if not self.encoder_prompt:
            return ""
        media_digests = b"".join(item.digest for item in self.media)
        return hashlib.sha256(array("I", self.encoder_prompt).tobytes() + media_digests).hexdigest()

    @property
    def media_digests(self) -> dict[int, bytes]:
        """Each item's digest by its offset, as `extend_keys` takes them."""
        return {item.offset: item.digest for item in self.media}

    def decoder_start(self, block_size: int) -> int:
        return cdiv(len(self.encoder_prompt), block_size) * block_size

    def tokens_in_blocks(self, block_size: int) -> Sequence[int]:
        """Returns a token for each position of the prompt's KV. An encoder's tokens come first, padded to blocks."""
        if not self.encoder_prompt:
            return self.prompt
        padding = [0] * (self.decoder_start(block_size) - len(self.encoder_prompt))
        return [*self.encoder_prompt, *padding, *self.prompt]

    @property
    def choices(self) -> dict[int, list[int]]:
        """The choices to run, each with its output so far."""
        return self.output_tokens or {choice: [] for choice in range(self.params.n)}

    @property
    def max_output_tokens(self) -> int:
        return (self.params.max_tokens or 1) if self.task is Task.GENERATE else 0

    def for_prefill_node(self, token_ids: list[int], queue_seconds: float) -> "Request":
        """Returns the request with which a decode node has these tokens' KV computed."""
        return Request(
            token_ids,
            task=Task.PREFILL,
            priority=self.priority,
            cache_salt=self.cache_salt,
            resumed=self.resumed,
            adapter=self.adapter,
            media=self.media,
            encoder_prompt=self.encoder_prompt,
            hints=self.hints.for_prefill_node(queue_seconds),
        )


@dataclass(frozen=True)
class Limits:
    """What one engine, or one node, can serve."""

    vocab_size: int
    max_model_len: int
    kv_cache_tokens: int
    takes_priorities: bool
    adapters: Mapping[str, str] = field(default_factory=dict)  # their digests, by name
    tasks: frozenset[Task] = frozenset({Task.GENERATE, Task.PREFILL})
    # In an encoder-decoder model, the KV cache has room for this input too, and the other lengths are the decoder's.
    max_encoder_len: int = 0
    supports_token_masks: bool = True
    runtime_adapters: frozenset[str] = frozenset()  # the digests of those that were loaded after the start

    @property
    def context(self) -> int:
        return min(self.max_model_len, self.kv_cache_tokens)

    def default_max_tokens(self, prompt_tokens: int) -> int:
        """A request that sets no limit gets all that its prompt leaves of the context."""
        return self.context - prompt_tokens

    def admits(self, request: Request) -> bool:
        """Returns whether a request that passed `check` on another node of this model fits here too."""
        accepts_priority = self.takes_priorities or not request.priority
        accepts_params = accepts_priority and (self.supports_token_masks or not request.params.has_token_mask)
        return request.task in self.tasks and accepts_params and self.can_compute(request, request.max_output_tokens)

    def can_compute(self, request: Request, num_output_tokens: int) -> bool:
        """Returns whether this node could compute the KV of a request's prompt and of this much output."""
        fits = len(request.prompt) + num_output_tokens <= self.context
        encoder_input_fits = len(request.encoder_prompt) <= self.max_encoder_len
        takes_media = not request.media or Task.ENCODE in self.tasks
        return fits and encoder_input_fits and takes_media and self.has_adapter(request.adapter)

    def has_adapter(self, digest: str) -> bool:
        return not digest or digest in self.adapters.values() or digest in self.runtime_adapters

    def check(self, request: Request) -> None:
        if request.task not in self.tasks:
            raise RequestError(f"This node does not run the task {request.task.value!r}.", status=TRY_ELSEWHERE)
        if not request.num_prompt_tokens:
            raise RequestError("The prompt is empty.", "prompt")
        if request.media and Task.ENCODE not in self.tasks:
            raise RequestError("The nodes take only text.", "messages")
        self._check_encoder_prompt(request)
        self.check_length(len(request.prompt), request.max_output_tokens)
        check_token_ids("prompt", request.prompt, self.vocab_size)
        check_integer("priority", request.priority, -(2**63), 2**63 - 1)
        if request.priority and not self.takes_priorities:
            raise RequestError("priority is not accepted under --scheduling-policy fcfs.", "priority")
        if not self.has_adapter(request.adapter):
            raise RequestError("This node does not have the request's adapter.", "model", status=TRY_ELSEWHERE)
        if request.task is Task.GENERATE:
            self._check_sampling(request)

    def check_length(self, prompt_tokens: int, output_tokens: int) -> None:
        if prompt_tokens + output_tokens <= self.context:
            return
        cause = "--max-model-len" if self.max_model_len <= self.kv_cache_tokens else "--kv-cache-size"
        raise RequestError(
            f"The maximum context length is {self.context} tokens (see {cause}), but the request needs "
            f"{prompt_tokens + output_tokens}: {prompt_tokens} in the prompt and {output_tokens} for the completion.",
            "prompt" if prompt_tokens >= self.context else "max_tokens",
            code="context_length_exceeded",
        )

    def _check_encoder_prompt(self, request: Request) -> None:
        if len(request.encoder_prompt) > self.max_encoder_len:
            raise RequestError(
                f"The encoder takes at most {self.max_encoder_len} tokens, "
                f"but the prompt has {len(request.encoder_prompt)}. "
                "The limit is --max-model-len, or else n_positions, which --hf-overrides can raise.",
                "prompt",
                code="context_length_exceeded",
            )
        check_token_ids("prompt", request.encoder_prompt, self.vocab_size)

    def _check_sampling(self, request: Request) -> None:
        params = request.params
        check_token_ids("stop_token_ids", params.stop_token_ids or (), self.vocab_size)
        check_token_ids("logit_bias", params.logit_bias or (), self.vocab_size)
        check_token_ids("allowed_token_ids", params.allowed_token_ids or (), self.vocab_size)
        for word in params.bad_words_token_ids or ():
            check_token_ids("bad_words", word, self.vocab_size)
        if params.reasoning_limit:
            check_token_ids("thinking_token_budget", params.reasoning_limit.end_token_ids, self.vocab_size)
        for output in request.choices.values():
            check_token_ids("output_tokens", output, self.vocab_size)
            if len(output) >= request.max_output_tokens:
                raise RequestError("A resumed choice is already complete.", "output_tokens")
        stop_token_ids = set(params.stop_token_ids or ())
        if params.min_tokens and len(stop_token_ids) == self.vocab_size:
            raise RequestError("min_tokens cannot be met, as every token is a stop token.", "stop_token_ids")
        if params.min_tokens and params.allowed_token_ids and stop_token_ids.issuperset(params.allowed_token_ids):
            raise RequestError("min_tokens cannot be met, as every allowed token is a stop token.", "allowed_token_ids")


def check_token_ids(name: str, tokens: Collection[int], vocab_size: int) -> None:
    for token in tokens:
        if type(token) is not int or not 0 <= token < vocab_size:
            raise RequestError(f"{name} holds {brief(token)}, but ids are integers from 0 to {vocab_size - 1}.", name)
