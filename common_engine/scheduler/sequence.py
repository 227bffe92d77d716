"""A sequence is one choice of one request. tasks.py has a subclass for each task."""

from abc import ABC, abstractmethod
from enum import Enum, auto
from typing import ClassVar, NamedTuple

from common_engine.kv_cache.manager import KVCacheBlocks, KVCacheManager
from common_engine.protocol.block_keys import extend_keys
from common_engine.protocol.events import EncodeMedia, Event, Fetch
from common_engine.protocol.media import Embeddings
from common_engine.protocol.request import Request
from common_engine.scheduler.output import Chunk, ChunkOutput, SequenceData, SequenceId, StateSlots
from common_engine.scheduler.prompt_layout import PromptLayout

_PLACEHOLDER_TOKEN_ID = 0


class SequenceStatus(Enum):
    WAITING = auto()
    FETCHING = auto()  # a transfer is filling its blocks
    CANCELLING_FETCH = auto()  # it is being preempted, and goes back to waiting once the transfer has stopped
    ENCODING = auto()  # it has its blocks, and waits for the embeddings of its media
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
        "_async_scheduling", "_block_size", "_has_been_scheduled", "_is_resumed", "_kv_cache", "_max_fetch_blocks",
        "_media_digests", "_num_placeholders", "_root_key", "_skips_next_fetch", "_state_slot",
        "_was_prefilled_remotely", "adapter", "arrival_time", "blocks", "data", "decode_start", "hints", "id", "layout",
        "lora_index", "num_cached_tokens", "num_computed_tokens", "num_prompt_tokens", "num_scheduled_tokens", "order",
        "queue_seconds", "request_id", "requested_order", "status", "token_ids",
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
        max_fetch_blocks: float,
        async_scheduling: bool,
    ) -> None:
        self.id = sequence_id
        self.request_id = sequence_id.request_id
        self.hints = request.hints
        self.adapter = request.adapter
        block_size = kv_cache.config.block_size
        prompt = request.tokens_in_blocks(block_size)
        self.token_ids = [*prompt, *(request.output_tokens or {}).get(sequence_id.choice, ())]
        self.num_prompt_tokens = len(prompt)
        self.layout = PromptLayout.of(request, block_size)
        self.data = SequenceData(
            sequence_id,
            request.params,
            self.token_ids,
            self.num_prompt_tokens,
            tpot_slo=request.hints.tpot,
            decoder_start=request.decoder_start(block_size),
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
        self._block_size = block_size
        self._root_key = root_key
        self._media_digests = request.media_digests
        self._max_fetch_blocks = max_fetch_blocks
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
        extend_keys(self.data.block_keys, self._root_key, self.token_ids, self._block_size, self._media_digests)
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

    def find_cached_prefix(self, keys: list[bytes]) -> KVCacheBlocks:
        """An encoder runs on its whole input, so a part of its blocks is of no use."""
        hit = self._kv_cache.get_computed_blocks(keys)
        return hit if hit.length * self._block_size >= self.data.decoder_start else self._kv_cache.empty_blocks()

    def fit_chunk(self, num_tokens: int, *, may_round_up: bool) -> int:
        """Shortens a chunk so that it does not end within an indivisible range. It is 0 if nothing would be left.

        With `may_round_up`, it then takes that whole range instead, so that one larger than the budget can run too.
        """
        if self.layout is None or num_tokens == 0:
            return num_tokens
        start = self.num_scheduled_tokens
        divided = self.layout.range_around(start + num_tokens)
        if divided.start > start:
            return divided.start - start
        return divided.stop - start if may_round_up else 0

    def take_chunk(self, max_num_tokens: int) -> Chunk:
        start = self.num_scheduled_tokens
        has_placeholder = start == len(self.token_ids)
        token_ids = [_PLACEHOLDER_TOKEN_ID] if has_placeholder else self.token_ids[start : start + max_num_tokens]
        self.num_scheduled_tokens = start + len(token_ids)
        self._has_been_scheduled = True
        chunk = Chunk(self.data, token_ids, start, self.blocks.tables, self.lora_index, has_placeholder)
        chunk.layout = self.layout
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
            if self.layout and self.layout.embeddings:
                self.layout.drop_embeddings_before(num_tokens)

    def free_skipped_blocks(self) -> None:
        self._kv_cache.remove_skipped_blocks(
            self.blocks, self.data.block_keys, self.num_computed_tokens, is_for_transfer=self.is_for_transfer
        )

    def free_blocks(self) -> None:
        self._kv_cache.free(self.blocks, self.data.block_keys)
        self.blocks = self._kv_cache.empty_blocks()
        self.num_computed_tokens = 0
        self.num_scheduled_tokens = 0
        if self.layout:
            self.layout.embeddings = {}

    def count_cached_tokens(self, num_tokens: int, *, by_prefill_node: bool = False) -> None:
        """After a preemption a sequence finds its own earlier work in the cache, which does not count as a hit."""
        if not self._has_been_scheduled and (by_prefill_node or not self._was_prefilled_remotely):
            self.num_cached_tokens = max(self.num_cached_tokens, num_tokens)
        if by_prefill_node:
            self._was_prefilled_remotely = True

    def fetch_length(self, num_local_blocks: int) -> int:
        """Returns the length in blocks of the prefix to fetch. Even a fetch that brings nothing costs a step."""
        has_source = self._max_fetch_blocks > num_local_blocks and not self._skips_next_fetch
        return self.num_reusable_blocks if has_source else 0

    def make_fetch(self, now: float) -> Fetch | None:
        """Returns a request for the reusable blocks that the local cache lacked, if there is anywhere to ask."""
        num_local_blocks = self.num_computed_tokens // self._block_size
        num_blocks = self.fetch_length(num_local_blocks)
        self._skips_next_fetch = False
        if num_blocks <= num_local_blocks:
            return None
        end = num_blocks * self._block_size
        if self.layout:
            # The prefix may end within an image whose tokens see each other, and a prefill node then needs all of it.
            end = self.layout.range_around(end).stop
        return Fetch(
            request_id=self.request_id,
            choice=self.id.choice,
            num_local_blocks=num_local_blocks,
            num_shared_blocks=self.blocks.num_shared,
            block_tables=self.blocks.tables,
            block_keys=self.block_keys[:num_blocks],
            token_ids=self.token_ids[self.data.decoder_start : end],
            queue_seconds=now - self.arrival_time,
        )

    def make_encode_request(self) -> EncodeMedia | None:
        """Returns a request for the embeddings that it lacks for the tokens that it must still compute."""
        if self.layout is None:
            return None
        needed = self.layout.media_to_compute(self.num_computed_tokens, self.num_prompt_tokens)
        missing = [item for item in needed if item.digest not in self.layout.embeddings]
        return EncodeMedia(self.request_id, self.id.choice, missing) if missing else None

    def add_embeddings(self, embeddings: dict[bytes, Embeddings]) -> None:
        assert self.layout
        self.layout.embeddings |= embeddings

    def skip_next_fetch(self) -> None:
        self._skips_next_fetch = True

    def mark_fetched(self, num_blocks: int, num_cached_at_prefill: int | None) -> None:
        start = self.num_computed_tokens // self._block_size
        if num_blocks <= start or num_blocks * self._block_size < self.data.decoder_start:
            return
        self._kv_cache.cache_fetched_blocks(self.blocks, self.block_keys, start, num_blocks)
        num_tokens = num_blocks * self._block_size
        self.num_computed_tokens = num_tokens
        self.num_scheduled_tokens = num_tokens
        if num_cached_at_prefill is None:
            self.count_cached_tokens(num_tokens)
        else:
            self.count_cached_tokens(min(num_cached_at_prefill, num_tokens), by_prefill_node=True)
