"""The router's record of a request in progress: a `Stream` for each prompt, and the `Generation` of their output.

A token goes one way. The dispatcher gives it to its stream, which detokenises it and puts the delta in the generation.
From there it is written to the client at once, or is kept until the request's handler reads it.
"""

import asyncio
import contextlib
import dataclasses
from array import array
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import NamedTuple

from common_engine.frontend.output.choice import ChoiceDelta, ChoiceReader
from common_engine.frontend.output.parser import OutputStructure
from common_engine.frontend.pooling import Vector
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.block_keys import extend_keys, root_key, short_keys
from common_engine.protocol.events import Pooled, Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request, Task
from common_engine.support.errors import RequestError
from router.cluster.remote_node import RemoteNode
from router.config import PlacementMode
from router.http.memory import PackedList, Reservation, token_object_bytes
from router.placement.estimates import Placement
from router.slo import Slo
from router.streams.stats import Timeline, Usage

# A streaming client gets a keep-alive comment after a whole interval without a token. The shorter interval applies
# while a stream has no node.
_PAUSED_KEEP_ALIVE_SECONDS = 1.0
KEEP_ALIVE_SECONDS = 7.5
# Streams are built in batches of about this many prompt tokens, so that the work stops soon after its client leaves.
_TOKENS_PER_BATCH = 1 << 17
_MIN_TOKENS_PER_STREAM = 64

# This is a choice's index in the response, its next delta, and the request's usage up to and including that delta.
StreamedDelta = tuple[int, ChoiceDelta, Usage]


@dataclasses.dataclass(frozen=True, kw_only=True)
class RoutingHints:
    """What placement needs to know of the HTTP request that a stream belongs to."""

    mode: PlacementMode
    slo: Slo
    tenant: str
    tenant_weight: float = 1
    arrival_time: float
    traceparent: str
    is_batch_request: bool = False  # It is the row of a batch, and runs only in spare capacity.
    # The first step of a beam search or of a transcription is admitted with these, since it stands for the later ones.
    admission_params: SamplingParams | None = None
    is_admitted: bool = False  # It is one of those later steps, which need no admission.
    # A later step of a beam search stays on the node that has cached the earlier steps, if it can.
    previous_node: RemoteNode | None = None


class _PromptKeys(NamedTuple):
    short: Sequence[int]
    last: bytes  # This is the whole key of the last full block, from which the hash chain continues.


class Stream:
    """One prompt with its choices. It holds all that another node would need to continue it."""

    def __init__(
        self,
        request: Request,
        hints: RoutingHints,
        generation: "Generation",
        *,
        tokenizer: Tokenizer,
        structure: OutputStructure,
        likely_node: RemoteNode | None,
    ) -> None:
        """Hashes the prompt as `likely_node` would. That takes time, so streams are made by `build_streams`."""
        self.request = request
        self.hints = hints
        self.generation = generation
        self.timeline = Timeline(hints.arrival_time, hints.slo, request.num_prompt_tokens)
        self.output_token_ids = {choice: array("I") for choice in request.choices}  # A finished choice is removed.
        self.first_choice_index = 0  # This is the index in the response, which the generation sets.
        self.first_placement: Placement[RemoteNode] | None = None
        self.node = hints.previous_node  # This is the decode node on which it was last placed.
        self.model_identity = self.node.model_identity if self.node else ""
        self.has_output = self.node is not None
        self.failed_nodes: set[str] = set()  # These are failure domains, since one node can freeze many times.
        self.num_moves = 0
        self.is_paused = False
        self._readers = []
        if request.task is Task.GENERATE:
            self._readers = [ChoiceReader(tokenizer, request, structure) for _ in self.output_token_ids]
        self._keys_by_kv_identity: dict[str, _PromptKeys] = {}
        if likely_node:
            self.block_keys(likely_node)

    @property
    def is_new(self) -> bool:
        """Whether it has yet to be admitted, and counts as a request of its own."""
        return not self.num_moves and not self.hints.is_admitted

    def add_token(self, token: Token) -> ChoiceDelta:
        """Detokenises the token of an unfinished choice, and passes the delta on to the generation."""
        self.has_output = True
        self.output_token_ids[token.choice].append(token.token)
        delta = self._readers[token.choice].read(token)
        self.generation.put(self.first_choice_index + token.choice, delta)
        return delta

    def remaining_request(self) -> Request:
        """Returns the request to send to a node, which after a move includes the output so far."""
        if not self.num_moves:
            return self.request
        output_tokens = {choice: list(token_ids) for choice, token_ids in self.output_token_ids.items()}
        return dataclasses.replace(self.request, resumed=True, output_tokens=output_tokens)

    def block_keys(self, node: RemoteNode, output_token_ids: Sequence[int] = ()) -> Sequence[int]:
        """Returns the short keys that the blocks of the prompt, followed by this output, would have on the node."""
        request = self.request
        if request.pooling and request.pooling.is_bidirectional:  # An encoder caches nothing.
            return ()
        block_size = node.status.block_size
        prompt = request.tokens_in_blocks(block_size)
        if node.kv_identity not in self._keys_by_kv_identity:
            root = root_key(node.kv_identity, request.cache_salt, request.adapter, request.encoder_digest)
            keys: list[bytes] = []
            extend_keys(keys, root, prompt, block_size, request.media_digests)
            last_key = keys[-1] if keys else root
            self._keys_by_kv_identity[node.kv_identity] = _PromptKeys(array("Q", short_keys(keys)), last_key)
        prompt_keys = self._keys_by_kv_identity[node.kv_identity]
        if not output_token_ids:
            return prompt_keys.short
        num_hashed = len(prompt_keys.short) * block_size
        unhashed = [*prompt[num_hashed:], *output_token_ids]
        unhashed_media = {item.offset - num_hashed: item.digest for item in request.media if item.offset >= num_hashed}
        later_keys: list[bytes] = []
        extend_keys(later_keys, prompt_keys.last, unhashed, block_size, unhashed_media)
        return array("Q", prompt_keys.short) + array("Q", short_keys(later_keys))


async def build_streams(
    streams: Iterator[Stream], in_thread: Callable[[Callable[[], bool]], Awaitable[bool]]
) -> list[Stream]:
    """Runs a generator that makes streams in a worker thread, one batch at a time."""
    built: list[Stream] = []

    def build_batch() -> bool:
        num_tokens = 0
        for stream in streams:
            built.append(stream)
            num_tokens += max(stream.request.num_prompt_tokens, _MIN_TOKENS_PER_STREAM)
            if num_tokens >= _TOKENS_PER_BATCH:
                return True
        return False

    has_more = True
    while has_more:
        has_more = await in_thread(build_batch)
    return built


class Generation:
    """Collects the output of one request's streams, and counts its usage.

    A streamed generation is read with `async for`, and any other with `wait_for_choices`. Tokens are detokenised as
    they arrive, so a stop string takes effect however slowly the client reads.
    """

    def __init__(self, memory: Reservation, *, is_streamed: bool = False, bytes_kept_per_token: int = 0) -> None:
        self.is_streamed = is_streamed
        self.streams: list[Stream] = []
        self.usage = Usage()
        # Waking a task costs more than all else that a token needs. So while the reader waits, each delta is first
        # offered to this function, and one that it accepts is not queued.
        self.fast_path: Callable[[int, ChoiceDelta], bool] = lambda index, delta: False
        self._memory = memory
        self._bytes_kept_per_token = bytes_kept_per_token
        self._num_choices = 0
        self._num_finished_choices = 0
        self._choices: list[PackedList[ChoiceDelta]] = []
        self._vectors: dict[int, Vector] = {}  # A pooling request has these in place of deltas.
        self._unread = PackedList[StreamedDelta](memory)
        self._error: RequestError | None = None
        self._is_reader_waiting = False
        self._changed = asyncio.Event()

    @property
    def _is_finished(self) -> bool:
        return self._num_finished_choices == self._num_choices

    def add_stream(self, stream: Stream) -> None:
        stream.first_choice_index = self._num_choices
        self.streams.append(stream)
        self._num_choices += len(stream.output_token_ids)
        if not self.is_streamed:
            self._choices += [PackedList(self._memory) for _ in stream.output_token_ids]
        self.usage.prompt_tokens += stream.request.num_prompt_tokens

    def put(self, index: int, delta: ChoiceDelta) -> None:
        """Raises a `RequestError` if the request has no memory left for the delta."""
        self.usage.count(delta)
        if self._bytes_kept_per_token:
            self._memory.grow(self._bytes_kept_per_token)
        if self._is_reader_waiting and not delta.finish_reason and self.fast_path(index, delta):
            return
        size = token_object_bytes(delta.token.logprobs)
        if self.is_streamed:
            self._unread.append((index, delta, self.usage.copy()), size)
        else:
            self._choices[index].append(delta, size)
        if delta.finish_reason:
            self._num_finished_choices += 1
        if self.is_streamed or delta.finish_reason:
            self.wake_reader()

    def put_pooled(self, index: int, pooled: Pooled) -> None:
        """Raises a `RequestError` if the request has no memory left for the vector."""
        self._memory.grow(pooled.values.nbytes)
        self.usage.cached_tokens += pooled.cached_tokens
        self._vectors[index] = pooled.values
        self._num_finished_choices += 1
        if self._is_finished:
            self.wake_reader()

    def fail(self, error: RequestError) -> None:
        self._error = error
        self.wake_reader()

    def wake_reader(self) -> None:
        self._is_reader_waiting = False
        self._changed.set()

    def discard(self) -> None:
        """Lets go of the streams, which refer back to it, so that they are freed without a garbage collection."""
        self.streams = []
        self._error = None

    async def wait_for_choices(self) -> list[PackedList[ChoiceDelta]]:
        """Waits until every choice has finished, and returns the deltas of each."""
        while not self._is_finished and not self._error:
            self._changed.clear()
            await self._changed.wait()
        if self._error:
            raise self._error
        return self._choices

    async def wait_for_vectors(self) -> list[Vector]:
        """This is `wait_for_choices` for pooling requests."""
        await self.wait_for_choices()
        return [self._vectors[index] for index in range(self._num_choices)]

    def __aiter__(self) -> "Generation":
        return self

    async def __anext__(self) -> PackedList[StreamedDelta]:
        """Returns the deltas since the last call, which the caller must `release` once it has sent them.

        The list is empty if it is time to send a keep-alive.
        """
        if not self._unread and not self._error and not self._is_finished:
            await self._wait_for_change_or_silence()
        deltas = self._unread
        self._unread = PackedList(self._memory)
        if not deltas and self._error:
            raise self._error
        if not deltas and self._is_finished:
            raise StopAsyncIteration
        return deltas

    async def _wait_for_change_or_silence(self) -> None:
        self._changed.clear()
        self._is_reader_waiting = True
        # Tokens that take the fast path wake nobody, so only the count shows whether an interval was silent.
        num_tokens_before = -1
        while self._is_reader_waiting and num_tokens_before < self.usage.completion_tokens:
            num_tokens_before = self.usage.completion_tokens
            is_paused = any(stream.is_paused for stream in self.streams)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_PAUSED_KEEP_ALIVE_SECONDS if is_paused else KEEP_ALIVE_SECONDS):
                    await self._changed.wait()
        self._is_reader_waiting = False

    def node_names(self) -> dict[str, str]:
        """Returns the nodes on which the streams were first placed, for each role that was used."""
        placements = [stream.first_placement for stream in self.streams if stream.first_placement]
        names = {
            "prefill": [placement.prefill.member.id for placement in placements if placement.prefill],
            "decode": [placement.decode.member.id for placement in placements],
        }
        return {role: ",".join(dict.fromkeys(ids)) for role, ids in names.items() if ids}

    def log_fields(self, now: float) -> dict[str, str | int]:
        """Says how the first prompt was placed and why, and where its time went."""
        if not self.streams:
            return {}
        placement = self.streams[0].first_placement
        timeline = self.streams[0].timeline
        assert placement
        fields: dict[str, str | int] = {
            "plan": placement.kind,
            "why": placement.reason,
            "predicted_ttft_ms": round(placement.ttft * 1e3),
        }
        if timeline.ttft is not None:
            phases = {
                "queue": timeline.queue_seconds,
                "prefill": max(timeline.ttft - timeline.queue_seconds - timeline.transfer_seconds, 0),
                "transfer": timeline.transfer_seconds,
                "decode": now - timeline.arrival_time - timeline.ttft,
            }
            fields |= {f"{phase}_ms": round(seconds * 1e3) for phase, seconds in phases.items()}
        if num_failovers := max(stream.num_moves for stream in self.streams):
            fields["failovers"] = num_failovers
        return fields
