"""The state of one fetch: which blocks it still lacks, and how long it has taken."""

from dataclasses import dataclass
from typing import Literal

from common_engine.kv_cache.spec import BlockAddress
from common_engine.node.engine_client import EngineClient
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Fetch
from kv_store.connectors.interface import AbandonedTransfer

BlockSource = Literal["swap", "peer", "store", "prefill"]


@dataclass
class FetchTimes:
    """One request's times, in seconds."""

    total: float = 0
    at_prefill: float = 0  # the part of the total until the prefill node's last offer
    queued_at_prefill: float = 0


class FetchProgress:
    """Blocks arrive in transfer order, and each source goes on from where the previous one stopped.

    That order has the prefix groups' blocks first and the window groups' last (see `KVCacheConfig`). A model with no
    window groups can use every block as it arrives. Any other can use a prefix only once its windows have arrived too.
    """

    def __init__(self, engine: EngineClient, fetch: Fetch, counters: pb.Load, times: FetchTimes) -> None:
        self.fetch = fetch
        self.times = times
        self.abandoned: AbandonedTransfer | None = None
        self.num_received = 0
        self.usable_length = fetch.num_local_blocks  # of the prefix that the engine has been given, in blocks
        self._engine = engine
        self._kv_cache = engine.config.kv_cache
        self._counters = counters
        self._aim_at(len(fetch.block_keys))

    @property
    def missing_block_ids(self) -> list[int]:
        return [self.fetch.block_tables[group_index][index] for group_index, index in self._missing]

    @property
    def missing_keys(self) -> list[bytes]:
        keys = self.fetch.block_keys
        return [self._kv_cache.key_in_group(keys[index], group_index) for group_index, index in self._missing]

    @property
    def is_over(self) -> bool:
        return self.num_received == len(self._wanted) or self.abandoned is not None

    @property
    def prefix_length(self) -> int:
        """The number of leading blocks that every prefix group has by now."""
        num_complete = self.num_received // self._kv_cache.num_prefix_groups
        return min(self.fetch.num_shared_blocks + num_complete, self._target_length)

    @property
    def offset_in_prefill_offer(self) -> int:
        """A prefill node offers the whole prompt in transfer order. This is where the missing blocks start in that."""
        return self.fetch.num_shared_blocks * self._kv_cache.num_prefix_groups + self.num_received

    def can_use_peer(self, peer: pb.Peer) -> bool:
        return peer.blocks >= min(self.prefix_length + 1, self._target_length)

    def receive(self, num_blocks: int, source: BlockSource, num_cached_at_prefill: int | None = None) -> None:
        """Records that the first of the missing blocks have arrived."""
        if not num_blocks:
            return
        self.num_received += num_blocks
        self.count(num_blocks, source, self._engine.memory.block_bytes)
        if not self._kv_cache.window_groups or self.num_received == len(self._wanted):
            self.advance_to(self.prefix_length, num_cached_at_prefill)

    def count(self, num_blocks: int, source: BlockSource, block_bytes: int) -> None:
        counter = f"blocks_from_{source}"
        setattr(self._counters, counter, getattr(self._counters, counter) + num_blocks)
        if source != "swap":
            self._counters.kv_bytes_received += num_blocks * block_bytes

    def advance_to(self, length: int, num_cached_at_prefill: int | None = None) -> None:
        """Gives the engine a prefix of `length` blocks, all of whose KV is in place."""
        self.usable_length = length
        self._engine.advance_fetch(self.fetch, length, num_cached_at_prefill)

    def aim_at_shorter_prefix(self, length: int) -> bool:
        """Goes on with only the windows of a prefix that the prefix groups have. Returns whether that is of any use."""
        if self.abandoned or not self.usable_length < length < self._target_length or length > self.prefix_length:
            return False
        self._aim_at(length)
        num_prefix_blocks = max(length - self.fetch.num_shared_blocks, 0) * self._kv_cache.num_prefix_groups
        self.num_received = num_prefix_blocks
        return True

    def finish(self) -> None:
        if self.abandoned is None:
            self._engine.finish_fetch(self.fetch)
            return
        unsafe_block_ids = self.abandoned.block_ids
        self._engine.finish_fetch(self.fetch, unsafe_block_ids)
        self.abandoned.ended.add_done_callback(lambda _: self._engine.end_quarantine(unsafe_block_ids))

    @property
    def _missing(self) -> list[BlockAddress]:
        return self._wanted[self.num_received :]

    def _aim_at(self, length: int) -> None:
        self._target_length = length
        prefix_blocks = self._kv_cache.prefix_blocks(self.fetch.num_shared_blocks, length)
        self._wanted = prefix_blocks + self._kv_cache.window_blocks(self.fetch.num_local_blocks, length)
