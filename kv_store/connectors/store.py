"""The store connector. The producer makes sure that the blocks are in the shared store, and the consumer loads them.

Its ticket is the blocks' keys, one after another.
"""

from contextlib import AbstractContextManager, nullcontext

from common_engine.kv_cache.memory import BlockMemory
from common_engine.protocol.block_keys import KEY_BYTES
from kv_store.connectors.interface import TransferError
from kv_store.stores.client import StoreClient, StoreError


class StoreConnector:
    _memory: BlockMemory

    def __init__(self, store: StoreClient, transport: str) -> None:
        self.transport = transport
        self._store = store

    async def start(self, memory: BlockMemory) -> None:
        self._memory = memory

    def lease(self) -> AbstractContextManager["_StoreLease"]:
        return nullcontext(_StoreLease(self._store, self._memory))

    def pull(self) -> AbstractContextManager["_StorePull"]:
        return nullcontext(_StorePull(self._store, self._memory))

    async def close(self) -> None:
        """The store also serves as a cache tier, which closes it."""


class _StoreLease:
    def __init__(self, store: StoreClient, memory: BlockMemory) -> None:
        self._store = store
        self._memory = memory
        self._num_stored = 0

    async def offer(self, block_ids: list[int], keys: list[bytes]) -> bytes:
        try:
            await self._store.ensure(keys[self._num_stored :], block_ids[self._num_stored :], self._memory)
        except StoreError as error:
            raise TransferError(str(error)) from None
        self._num_stored = len(block_ids)
        return b"".join(keys)


class _StorePull:
    # A cancelled read first waits for any copy into the KV cache, so it cannot write later.
    abandoned = None

    def __init__(self, store: StoreClient, memory: BlockMemory) -> None:
        self._store = store
        self._memory = memory

    async def read(self, ticket: bytes, start: int, local_block_ids: list[int]) -> None:
        offered_keys = [ticket[offset : offset + KEY_BYTES] for offset in range(0, len(ticket), KEY_BYTES)]
        keys = offered_keys[start : start + len(local_block_ids)]
        if len(keys) < len(local_block_ids):
            raise TransferError("the producer did not offer the blocks")
        num_loaded = 0
        try:
            async for num_blocks in self._store.read(keys, local_block_ids, self._memory):
                num_loaded += num_blocks
        except StoreError as error:
            raise TransferError(str(error)) from None
        if num_loaded < len(local_block_ids):
            raise TransferError("a block is not in the store; check --store-size, and that all nodes share one --store")
