"""A sequence is one choice of one request. Each task has a subclass, which says what its computed tokens yield."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import Any, ClassVar, NamedTuple

from common_engine.kv_cache.manager import KVCacheManager
from common_engine.protocol.block_keys import extend_keys
from common_engine.protocol.events import BlocksReady, Event, Fetch, FinishReason, Logprobs, Token
from common_engine.protocol.request import Request, Task
from common_engine.scheduler.output import (
    Chunk,
    ChunkOutput,
    PromptLogprobsRange,
    SampledToken,
    SequenceData,
    SequenceId,
    StateSlots,
)

_PLACEHOLDER_TOKEN_ID = 0


class SequenceStatus(Enum):
    WAITING = auto()
    FETCHING = auto()  # a transfer is filling its blocks
    CANCELLING_FETCH = auto()  # it is being preempted, and goes back to waiting once the transfer has stopped
    RUNNING = auto()
    PINNED = auto()  # it is computed, and keeps its blocks for another node to read
    FINISHED = auto()


class SchedulingOrder(NamedTuple):
    """A sequence's place in the queues. The lowest goes first."""

    is_over_share: bool  # its tenant's other sequences use up the tenant's fair share of the node
    priority: int
    sort_time: float  # its arrival time plus the delay that the router asked for
    arrival_index: int
    choice: int


class Sequence(ABC):
    """There are no prefill and decode phases: `num_computed_tokens` just catches up with `token_ids`."""

    # Another node may be reading the blocks of a sequence for transfer, so such a one is never preempted.
    is_for_transfer: ClassVar[bool] = False
    # Python's quick access to attributes stops at 30 for each class, unless they are slots.
    __slots__ = (
        "_async_scheduling", "_block_size", "_has_been_scheduled", "_is_resumed", "_kv_cache", "_may_fetch",
        "_num_placeholders", "_root_key", "_skips_next_fetch", "_state_slot", "_was_prefilled_remotely", "adapter",
        "arrival_time", "blocks", "data", "decode_start", "hints", "id", "lora_index", "num_cached_tokens",
        "num_computed_tokens", "num_prompt_tokens", "num_scheduled_tokens", "order", "queue_seconds", "request_id",
        "requested_order", "status", "token_ids",
    )  # fmt: skip

    def __init__(
        self,
        sequence_id: SequenceId,
        request: Request,
        kv_cache: KVCacheManager,
        *,
        order: SchedulingOrder,
        root_key: bytes,
        arrival_time: float,
        may_fetch: bool,
        async_scheduling: bool,
    ) -> None:
        self.id = sequence_id
        self.request_id = sequence_id.request_id
        self.hints = request.hints
        self.adapter = request.adapter
        self.token_ids = [*request.prompt, *(request.output_tokens or {}).get(sequence_id.choice, ())]
        self.num_prompt_tokens = len(request.prompt)
        self.data = SequenceData(
            sequence_id, request.params, self.token_ids, self.num_prompt_tokens, tpot_slo=request.hints.tpot
        )
        self.status = SequenceStatus.WAITING
        self.requested_order = order
        self.order = order  # it differs from the requested one only while several tenants share the node
        self.lora_index = 0
        self.arrival_time = arrival_time
        self.queue_seconds: float | None = None  # from its arrival to its first chunk
        self.decode_start: tuple[float, int] | None = None  # the time of its first decode step here, and its length

        self.blocks = kv_cache.empty_blocks()
        self.num_computed_tokens = 0
        self.num_scheduled_tokens = 0  # this also counts the steps in flight
        self.num_cached_tokens = 0
        self._num_placeholders = 0  # tokens that may be scheduled although they are still being sampled
        self._state_slot = 0  # the one that holds its recurrent state after the scheduled tokens

        self._kv_cache = kv_cache
        self._block_size = kv_cache.config.block_size
        self._root_key = root_key
        self._may_fetch = may_fetch
        self._skips_next_fetch = False
        self._async_scheduling = async_scheduling
        self._is_resumed = request.resumed
        self._has_been_scheduled = False
        self._was_prefilled_remotely = False

    @property
    @abstractmethod
    def num_reusable_blocks(self) -> int:
        """How many leading blocks may come from a cache. A position whose logits are needed must be computed."""

    @abstractmethod
    def process_output(self, output: ChunkOutput) -> tuple[list[Event], SequenceStatus]:
        """Returns what a computed chunk yields, and the sequence's next status."""

    @abstractmethod
    def _request_outputs(self, chunk: Chunk) -> None:
        """Marks on a new chunk which outputs the model must return for it."""

    def start_running(self) -> tuple[list[Event], SequenceStatus]:
        """Returns what the cached or fetched prefix yields, and the sequence's next status."""
        return [], SequenceStatus.RUNNING

    @property
    def block_keys(self) -> list[bytes]:
        """The keys of all its full blocks."""
        extend_keys(self.data.block_keys, self._root_key, self.token_ids, self._block_size)
        return self.data.block_keys

    @property
    def num_tokens(self) -> int:
        return len(self.token_ids) + self._num_placeholders

    @property
    def num_unscheduled_tokens(self) -> int:
        return len(self.token_ids) + self._num_placeholders - self.num_scheduled_tokens

    @property
    def has_room(self) -> bool:
        """Whether its blocks can hold all its tokens."""
        return len(self.token_ids) + self._num_placeholders <= len(self.blocks.tables[0]) * self._block_size

    @property
    def fetch_length(self) -> int:
        """The length in blocks of the prefix that it would fetch if it were admitted now."""
        return self.num_reusable_blocks if self._may_fetch and not self._skips_next_fetch else 0

    @property
    def would_write_shared_blocks(self) -> bool:
        return self.num_computed_tokens < self.blocks.num_shared * self._block_size

    @property
    def has_pending_writes(self) -> bool:
        """Whether a step or a transfer may still write to its blocks."""
        is_fetching = self.status in (SequenceStatus.FETCHING, SequenceStatus.CANCELLING_FETCH)
        return is_fetching or self.num_scheduled_tokens > self.num_computed_tokens

    @property
    def is_decoding(self) -> bool:
        return not self.is_for_transfer and self.num_computed_tokens == len(self.token_ids) - 1

    @property
    def is_prefilled_elsewhere(self) -> bool:
        if self.status is SequenceStatus.WAITING:
            return self.hints.remote_prefill
        return self.status is SequenceStatus.FETCHING

    @property
    def is_preemptible(self) -> bool:
        return not self.is_for_transfer and self.num_scheduled_tokens == self.num_computed_tokens

    def yields_to(self, other: "Sequence") -> bool:
        """Returns whether it may be preempted to let the other start. Priority counts only within a tenant."""
        if self.hints.tenant == other.hints.tenant:
            own_level = self.requested_order.priority
            other_level = other.requested_order.priority
        else:
            own_level = self.order.is_over_share
            other_level = other.order.is_over_share
        if own_level != other_level:
            return own_level > other_level
        # The client of a resumed stream is waiting for its next token, so it displaces those that have no output yet.
        has_output = self._is_resumed or len(self.token_ids) > self.num_prompt_tokens
        return other._is_resumed and not has_output

    def take_chunk(self, max_num_tokens: int) -> Chunk:
        start = self.num_scheduled_tokens
        has_placeholder = start == len(self.token_ids)
        token_ids = [_PLACEHOLDER_TOKEN_ID] if has_placeholder else self.token_ids[start : start + max_num_tokens]
        self.num_scheduled_tokens = start + len(token_ids)
        self._has_been_scheduled = True
        chunk = Chunk(self.data, token_ids, start, self.blocks.tables, self.lora_index, has_placeholder)
        if self.blocks.state_slots:
            chunk.state_slots = StateSlots(self.blocks.state_slots, self._state_slot, self._block_size)
            self._state_slot += 1
        self._request_outputs(chunk)
        return chunk

    def fill_placeholder(self, chunk: Chunk) -> None:
        """Turns its scheduled chunk into a plain decode, now that the tokens before it are known."""
        num_accepted_drafts = len(self.token_ids) - 1 - chunk.start
        chunk.start += num_accepted_drafts
        chunk.token_ids = self.token_ids[-1:]
        chunk.has_placeholder = False
        if chunk.state_slots:
            chunk.state_slots = chunk.state_slots._replace(current=chunk.state_slots.current + num_accepted_drafts)
        self._num_placeholders = 1 if self.data.num_tokens_left > 1 else 0

    def mark_computed(self, num_tokens: int) -> None:
        """Records that the KV of the first tokens is in place, and adds the blocks that this fills to the cache."""
        start = self.num_computed_tokens // self._block_size
        end = num_tokens // self._block_size
        self.num_computed_tokens = num_tokens
        if end > start:
            self._kv_cache.cache_computed_blocks(self.blocks, self.block_keys, start, end)

    def free_skipped_blocks(self) -> None:
        self._kv_cache.remove_skipped_blocks(
            self.blocks, self.data.block_keys, self.num_computed_tokens, is_for_transfer=self.is_for_transfer
        )

    def free_blocks(self) -> None:
        self._kv_cache.free(self.blocks, self.data.block_keys)
        self.blocks = self._kv_cache.empty_blocks()
        self.num_computed_tokens = 0
        self.num_scheduled_tokens = 0

    def count_cached_tokens(self, num_tokens: int, *, by_prefill_node: bool = False) -> None:
        """After a preemption a sequence finds its own earlier work in the cache, which does not count as a hit."""
        if not self._has_been_scheduled and (by_prefill_node or not self._was_prefilled_remotely):
            self.num_cached_tokens = max(self.num_cached_tokens, num_tokens)
        if by_prefill_node:
            self._was_prefilled_remotely = True

    def make_fetch(self, now: float) -> Fetch | None:
        """Returns a request for the reusable blocks that the local cache lacked, if there is anywhere to ask."""
        num_local_blocks = self.num_computed_tokens // self._block_size
        num_blocks = self.fetch_length
        self._skips_next_fetch = False
        if num_blocks <= num_local_blocks:
            return None
        return Fetch(
            request_id=self.request_id,
            choice=self.id.choice,
            num_local_blocks=num_local_blocks,
            num_shared_blocks=self.blocks.num_shared,
            block_tables=self.blocks.tables,
            block_keys=self.block_keys[:num_blocks],
            token_ids=self.token_ids[: num_blocks * self._block_size],
            queue_seconds=now - self.arrival_time,
        )

    def skip_next_fetch(self) -> None:
        self._skips_next_fetch = True

    def mark_fetched(self, num_blocks: int, num_cached_at_prefill: int | None) -> None:
        start = self.num_computed_tokens // self._block_size
        if num_blocks <= start:
            return
        self._kv_cache.cache_fetched_blocks(self.blocks, self.block_keys, start, num_blocks)
        num_tokens = num_blocks * self._block_size
        self.num_computed_tokens = num_tokens
        self.num_scheduled_tokens = num_tokens
        if num_cached_at_prefill is None:
            self.count_cached_tokens(num_tokens)
        else:
            self.count_cached_tokens(min(num_cached_at_prefill, num_tokens), by_prefill_node=True)


class PrefillSequence(Sequence):
    """It computes a prompt for a decode node, and offers the blocks as they fill."""

    is_for_transfer = True
    __slots__ = ()

    @property
    def num_reusable_blocks(self) -> int:
        return len(self.token_ids) // self._block_size

    def _request_outputs(self, chunk: Chunk) -> None:
        """Only the KV is needed."""

    def start_running(self) -> tuple[list[Event], SequenceStatus]:
        return self._offer_blocks() if self.num_computed_tokens else super().start_running()

    def process_output(self, output: ChunkOutput) -> tuple[list[Event], SequenceStatus]:
        return self._offer_blocks()

    def _offer_blocks(self) -> tuple[list[Event], SequenceStatus]:
        is_last = self.num_computed_tokens == len(self.token_ids)
        block_ids, keys = self._kv_cache.blocks_to_transfer(
            self.blocks, self.block_keys, self.num_computed_tokens // self._block_size, with_windows=is_last
        )
        offer = BlocksReady(self.request_id, block_ids, keys, self.num_cached_tokens, is_last, self.queue_seconds or 0)
        return [offer], SequenceStatus.PINNED if is_last else SequenceStatus.RUNNING


class GenerateSequence(Sequence):
    """It samples a token whenever all its tokens are computed."""

    __slots__ = ("_params", "_prompt_logprobs", "_stop_token_ids", "_wants_prompt_logprobs")

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._params = self.data.params
        self._stop_token_ids = frozenset(self._params.stop_token_ids or ())
        self._prompt_logprobs: list[Logprobs] = []
        # The choices share a prompt, so only the first reports its logprobs, with its first token.
        is_first = self.id.choice == 0 and len(self.token_ids) == self.num_prompt_tokens
        self._wants_prompt_logprobs = is_first and self._params.prompt_logprobs is not None

    @property
    def num_reusable_blocks(self) -> int:
        num_tokens = len(self._prompt_logprobs) if self._lacks_prompt_logprobs else len(self.token_ids) - 1
        return num_tokens // self._block_size

    @property
    def _lacks_prompt_logprobs(self) -> bool:
        return self._wants_prompt_logprobs and len(self._prompt_logprobs) < self.num_prompt_tokens - 1

    def _request_outputs(self, chunk: Chunk) -> None:
        end = self.num_scheduled_tokens
        if end >= len(self.token_ids):
            chunk.samples = True
            if self._async_scheduling and end + 1 - self.num_prompt_tokens != self._params.max_tokens:
                self._num_placeholders += 1
        if chunk.start < self.num_prompt_tokens and self._lacks_prompt_logprobs:
            first = max(chunk.start, len(self._prompt_logprobs))
            targets = self.token_ids[first + 1 : min(end + 1, self.num_prompt_tokens)]
            if targets:
                num_top = self._params.prompt_logprobs or 0
                chunk.prompt_logprobs = PromptLogprobsRange(first - chunk.start, targets, num_top)

    def process_output(self, output: ChunkOutput) -> tuple[list[Event], SequenceStatus]:
        if output.prompt_logprobs:
            self._prompt_logprobs += output.prompt_logprobs
        if output.sampled and self._num_placeholders:
            self._num_placeholders -= 1
        tokens: list[Event] = []
        for sampled in output.sampled:
            if tokens:
                # The previous token was an accepted draft, so its KV is in place already. The KV of rejected drafts
                # lies past the computed tokens, and will be overwritten.
                self.num_scheduled_tokens += 1
                self._state_slot += 1
                self.mark_computed(self.num_computed_tokens + 1)
            token = self._append(sampled)
            tokens.append(token)
            if token.finish_reason:
                return tokens, SequenceStatus.FINISHED
        return tokens, self.status

    def _append(self, sampled: SampledToken) -> Token:
        self.token_ids.append(sampled.token_id)
        num_output_tokens = len(self.token_ids) - self.num_prompt_tokens
        finish_reason: FinishReason | None = None
        if sampled.token_id in self._stop_token_ids:
            finish_reason = "stop"
        elif num_output_tokens == self._params.max_tokens:
            finish_reason = "length"
        token = Token(self.request_id, self.id.choice, sampled.token_id, sampled.logprobs, finish_reason)
        if num_output_tokens == 1:
            token.cached_tokens = self.num_cached_tokens
            token.prompt_logprobs = self._prompt_logprobs if self._wants_prompt_logprobs else None
            token.queue_seconds = self.queue_seconds or 0
        return token


SEQUENCE_CLASSES: dict[Task, type[Sequence]] = {Task.GENERATE: GenerateSequence, Task.PREFILL: PrefillSequence}
