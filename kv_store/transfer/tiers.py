"""The tiers below a node's pool: host memory and the store. It also tells routers what is cached here."""

import asyncio
from collections.abc import Sequence

from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.kv_cache.memory import BlockMemory, batch_size, in_batches
from common_engine.node.cache_log import CacheLog
from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier
from common_engine.support.errors import StartupError
from common_engine.support.sizes import format_size
from kv_store.stores.client import StoreClient
from kv_store.stores.swap import Swap
from kv_store.transfer.fetch_progress import FetchProgress


class CacheTiers(Service):
    _memory: BlockMemory

    def __init__(self, swap_bytes: int, store: StoreClient | None, store_bytes: int) -> None:
        self._store_bytes = store_bytes if store else 0
        self.swap: Swap | None = None
        self.store = store
        self._swap_bytes = swap_bytes
        self._log = CacheLog()
        self._shares = True

    async def start(self, engine: EngineClient, address: str) -> None:
        self._memory = memory = engine.engine.memory
        # Otherwise keys are salted at random, and mean nothing to anyone else.
        self._shares = engine.engine.scheduler.config.enable_prefix_caching
        if 0 < self._swap_bytes < memory.block_bytes:
            raise StartupError(
                f"--swap-space is too small. Raise it: one block takes {format_size(memory.block_bytes)}."
            )
        self.swap = Swap(self._swap_bytes, memory.block_bytes) if self._swap_bytes else None

    def on_cache_changes(self, changes: list[KVCacheEvent]) -> None:
        for kind, key, _ in (change for change in changes if change.kind != "released"):
            self._note(key, Tier.POOL, kind != "evicted")
        store = self.store if self._shares else None
        if store or self.swap is not None:
            worth_keeping = [change for change in changes if change.kind in ("computed", "evicted")]
            for batch in in_batches(worth_keeping, self._memory.block_bytes):
                self._keep(batch, store if store and store.takes_more else None)
        if store:
            # Blocks were saved from the first on, and are released from the last. The first must be evicted last.
            store.refresh([change.key for change in reversed(changes) if change.kind == "released"])

    def _keep(self, changes: Sequence[KVCacheEvent], store: StoreClient | None) -> None:
        changes = [change for change in changes if store or (change.kind == "evicted" and self.swap is not None)]
        blocks = self._memory.read([change.block for change in changes]) if changes else []
        for (kind, key, _), block in zip(changes, blocks, strict=True):
            # A block is saved when it is computed, so that it outlives a crash. It was computed because
            # the store failed to supply it, so whatever is there under its key is replaced.
            if store:
                store.save(key, block, replace=kind == "computed")
            if kind == "evicted" and self.swap is not None:
                self._note(self.swap.put(key, block), Tier.SWAP, False)
                self._note(key, Tier.SWAP, True)

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        status.load.blocks_swapped = len(self.swap or ())
        status.store_blocks = self._store_bytes // self._memory.block_bytes
        if request.HasField("cache_events_seen"):
            self._log.write_update(status.cache, request.cache_events_seen)

    async def close(self) -> None:
        if self.store:
            await self.store.close()

    async def fill_from_swap(self, progress: FetchProgress) -> None:
        while self.swap is not None and not progress.over:
            keys = progress.keys[: batch_size(self._memory.block_bytes)]
            progress.land(count := self.swap.read(keys, progress.blocks, self._memory), "swap")
            if count < len(keys):
                return
            await asyncio.sleep(0)

    async def fill_from_store(self, progress: FetchProgress) -> None:
        if self.store and self.store.readable and self._shares:
            async for count in self.store.read(progress.keys, progress.blocks, self._memory):
                progress.land(count, "store")

    def _note(self, key: bytes | None, tier: Tier, present: bool) -> None:
        if key and self._shares:
            self._log.note(key, tier, present)
