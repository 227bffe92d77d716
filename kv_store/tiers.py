"""The tiers below a node's pool: host memory and the store. It also tells routers what is cached here."""

import asyncio

from common_engine.engine import BlockMemory
from common_engine.errors import StartupError
from common_engine.node.cache_log import CacheLog
from common_engine.node.engine_thread import EngineThread
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier
from common_engine.scheduling.block_pool import CacheChange
from common_engine.settings import format_size
from kv_store.filling import Filling
from kv_store.stores.client import StoreClient
from kv_store.stores.swap import Swap

_SWAP_BATCH = 16


class Tiers(Service):
    _memory: BlockMemory

    def __init__(self, swap_bytes: int, store: StoreClient | None, store_bytes: int) -> None:
        self._store_bytes = store_bytes if store else 0
        self.swap: Swap | None = None
        self.store = store
        self._swap_bytes = swap_bytes
        self._log = CacheLog()
        self._shares = True

    async def start(self, engine: EngineThread, address: str) -> None:
        self._memory = memory = engine.engine.memory
        # Otherwise keys are salted at random, and mean nothing to anyone else.
        self._shares = engine.engine.scheduler.config.enable_prefix_caching
        if 0 < self._swap_bytes < memory.block_bytes:
            raise StartupError(
                f"--swap-space is too small. Raise it: one block takes {format_size(memory.block_bytes)}."
            )
        self.swap = Swap(self._swap_bytes, memory.block_bytes) if self._swap_bytes else None

    def on_cache_changes(self, changes: list[CacheChange]) -> None:
        if self.store and self._shares:
            self._update_store(self.store, changes)
        for kind, key, block in (change for change in changes if change.kind != "released"):
            self._note(key, Tier.POOL, kind != "evicted")
            if kind == "evicted" and self.swap is not None:
                self._note(self.swap.put(key, self._memory[block]), Tier.SWAP, False)
                self._note(key, Tier.SWAP, True)

    def _update_store(self, store: StoreClient, changes: list[CacheChange]) -> None:
        # A block is saved when it is computed, so that it outlives a crash. It was computed because
        # the store failed to supply it, so whatever is there under its key is replaced.
        for kind, key, block in (change for change in changes if change.kind in ("computed", "evicted")):
            store.save(key, self._memory[block], replace=kind == "computed")
        # Blocks were saved from the first on, and are released from the last. The first must be evicted last.
        store.refresh([change.key for change in reversed(changes) if change.kind == "released"])

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        status.load.blocks_swapped = len(self.swap or ())
        status.store_blocks = self._store_bytes // self._memory.block_bytes
        if request.HasField("cache_events_seen"):
            self._log.write_update(status.cache, request.cache_events_seen)

    async def close(self) -> None:
        if self.store:
            await self.store.close()

    async def fill_from_swap(self, filling: Filling) -> None:
        while self.swap is not None and not filling.over:
            batch, count = list(zip(filling.keys[:_SWAP_BATCH], filling.blocks, strict=False)), 0
            while count < len(batch) and self.swap.read(batch[count][0], self._memory[batch[count][1]]):
                count += 1
            filling.land(count, "swap")
            if count < len(batch):
                return
            await asyncio.sleep(0)

    async def fill_from_store(self, filling: Filling) -> None:
        if self.store and self.store.readable and self._shares:
            async for count in self.store.read(filling.keys, filling.blocks, self._memory):
                filling.land(count, "store")

    def _note(self, key: bytes | None, tier: Tier, present: bool) -> None:
        if key and self._shares:
            self._log.note(key, tier, present)
