"""The cache tiers below a node's KV cache: swap in host memory, and the store. It also tells routers what is cached."""

import contextlib
import itertools
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.kv_cache.memory import batch_size, in_batches
from common_engine.kv_cache.spec import BlockAddress, longest_common_hit
from common_engine.node.cache_log import CacheLog
from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier
from common_engine.support.errors import StartupError
from common_engine.support.sizes import format_size
from kv_store.stores.client import StoreClient, StoreError
from kv_store.stores.swap import SwapSpace
from kv_store.threads import run_to_completion
from kv_store.transfer.fetch_progress import FetchProgress
from kv_store.transfer.ungrouped_blocks import UngroupedBlocks


class CacheTiers(Service):
    _engine: EngineClient

    def __init__(self, swap_bytes: int, store: StoreClient | None, store_bytes: int) -> None:
        self.swap: SwapSpace | None = None
        self.store = store
        self._swap_bytes = swap_bytes
        self._store_bytes = store_bytes if store else 0
        self._cache_log = CacheLog()
        self._swap_thread = ThreadPoolExecutor(1, thread_name_prefix="swap-copy")
        # With prefix caching off, keys are salted at random and mean nothing to other nodes.
        self._keys_are_shared = True

    async def start(self, engine: EngineClient, address: str) -> None:
        self._engine = engine
        self._keys_are_shared = engine.config.enable_prefix_caching
        block_bytes = engine.memory.block_bytes
        if 0 < self._swap_bytes < block_bytes:
            raise StartupError(f"--swap-space is too small. Raise it: one block takes {format_size(block_bytes)}.")
        self.swap = SwapSpace(self._swap_bytes, block_bytes) if self._swap_bytes else None
        if self.store:
            # The end of a prompt saves a few blocks of every group at once, and a recurrent model's blocks are large.
            self.store.allow_bursts_of(3 * len(engine.config.kv_cache.groups) * block_bytes)

    def on_cache_events(self, events: list[KVCacheEvent]) -> None:
        for event in events:
            if event.kind != "released":
                self._log(event.key, Tier.POOL, is_present=event.kind != "evicted")
        store = self.store if self._keys_are_shared else None
        if store or self.swap is not None:
            to_offload = [event for event in events if event.should_offload and event.kind in ("computed", "evicted")]
            for batch in in_batches(to_offload, self._engine.memory.block_bytes):
                self._offload(batch, store if store and store.can_save else None)
        if store:
            # Blocks were saved from the first on, and are released from the last. The first must be evicted last.
            released = [event for event in reversed(events) if event.kind == "released" and event.should_offload]
            store.refresh([event.key for event in released])

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        status.load.blocks_swapped = len(self.swap or ())
        status.store_blocks = self._store_bytes // self._engine.memory.block_bytes
        if request.HasField("cache_events_seen"):
            self._cache_log.write_update(status.cache, request.cache_events_seen)

    async def close(self) -> None:
        if self.store:
            await self.store.close()

    async def read_from_swap(self, progress: FetchProgress) -> None:
        if self.swap is None or progress.is_over:
            return
        memory = self._engine.memory
        keys = progress.missing_keys
        block_ids = progress.missing_block_ids
        size = batch_size(memory.block_bytes)
        for start in range(0, len(keys), size):
            if keys[start] not in self.swap:
                return
            read = partial(self.swap.read, keys[start : start + size], block_ids[start : start + size], memory)
            num_found = await run_to_completion(self._swap_thread, read)
            progress.receive(num_found, "swap")
            if num_found < size:
                return

    async def read_from_store(self, progress: FetchProgress) -> None:
        if not (self.store and self.store.readable and self._keys_are_shared):
            return
        reads = self.store.read(progress.missing_keys, progress.missing_block_ids, self._engine.memory)
        async for num_found in reads:
            progress.receive(num_found, "store")

    async def longest_prefix_with_windows(self, progress: FetchProgress) -> int:
        """Returns the longest length, up to what the prefix groups have, whose windows are in swap or the store."""
        kv_cache = self._engine.config.kv_cache
        fetch = progress.fetch
        addresses = [
            BlockAddress(group_index, index)
            for group_index in kv_cache.distinct_window_specs
            for index in range(fetch.num_local_blocks, progress.prefix_length)
        ]
        keys = [kv_cache.key_in_group(fetch.block_keys[index], group_index) for group_index, index in addresses]
        found = {address for address, key in zip(addresses, keys, strict=True) if key in (self.swap or ())}
        if keys and self.store and self.store.readable and self._keys_are_shared:
            # The client logs a failure, and the fetch then goes on with what swap has.
            with contextlib.suppress(StoreError):
                found.update(itertools.compress(addresses, await self.store.contains(keys)))

        def is_available(group_index: int, index: int) -> bool:
            return index < fetch.num_local_blocks or (group_index, index) in found

        return longest_common_hit(
            kv_cache.distinct_window_specs, progress.prefix_length, kv_cache.block_size, is_available
        )

    async def read_ungrouped_from_store(self, progress: FetchProgress) -> None:
        """A model with several KV cache groups can also use stored blocks that hold all its layers."""
        if not (self.store and self.store.readable and self._keys_are_shared):
            return
        fetch = progress.fetch
        indices = range(progress.usable_length, len(fetch.block_keys))
        memory = UngroupedBlocks(self._engine.memory, self._engine.block_layout, self._engine.config.kv_cache, fetch)
        async for num_found in self.store.read(fetch.block_keys[indices.start :], indices, memory):
            if num_found:
                progress.count(num_found, "store", memory.block_bytes)
                progress.advance_to(progress.usable_length + num_found)

    def _offload(self, events: Sequence[KVCacheEvent], store: StoreClient | None) -> None:
        if not store:
            events = [event for event in events if event.kind == "evicted" and self.swap is not None]
        if not events:
            return
        payloads = self._engine.memory.read([event.block_id for event in events])
        for event, payload in zip(events, payloads, strict=True):
            # A block is saved when it is computed, so that it outlives a crash. It was computed because the store
            # failed to supply it, so whatever is there under its key is replaced.
            if store:
                store.save(event.key, payload, replace=event.kind == "computed")
            if event.kind == "evicted" and self.swap is not None:
                evicted_key = self.swap.put(event.key, payload)
                if evicted_key:
                    self._log(evicted_key, Tier.SWAP, is_present=False)
                self._log(event.key, Tier.SWAP, is_present=True)

    def _log(self, key: bytes, tier: Tier, *, is_present: bool) -> None:
        if self._keys_are_shared:
            self._cache_log.note(key, tier, is_present)
