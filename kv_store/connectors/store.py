"""Moves blocks through the store: the source makes sure that they are in it, and the ticket lists their keys."""

from contextlib import AbstractContextManager, nullcontext

from common_engine.kv_cache.memory import BlockMemory
from kv_store.connectors.interface import TransferError
from kv_store.stores.client import StoreClient

_KEY_BYTES = 32


class _StoreLease:
    def __init__(self, store: StoreClient, memory: BlockMemory) -> None:
        self._store = store
        self._memory = memory
        self._stored = 0

    async def offer(self, blocks: list[int], keys: list[bytes]) -> bytes:
        await self._store.ensure(keys[self._stored :], blocks[self._stored :], self._memory)
        self._stored = len(blocks)
        return b"".join(keys)


class _StorePull:
    unsettled = None

    def __init__(self, store: StoreClient, memory: BlockMemory) -> None:
        self._store = store
        self._memory = memory

    async def read(self, ticket: bytes, first: int, into: list[int]) -> None:
        keys = [ticket[index * _KEY_BYTES : (index + 1) * _KEY_BYTES] for index in range(first, first + len(into))]
        if not all(keys):
            raise TransferError("the source did not offer the blocks")
        if sum([count async for count in self._store.read(keys, into, self._memory)]) < len(into):
            raise TransferError("a block is not in the store; check --store-size, and that all nodes share one --store")


class StoreConnector:
    _memory: BlockMemory

    def __init__(self, store: StoreClient, transport: str) -> None:
        self.transport = transport
        self._store = store

    async def start(self, memory: BlockMemory) -> None:
        self._memory = memory

    def lease(self) -> AbstractContextManager[_StoreLease]:
        return nullcontext(_StoreLease(self._store, self._memory))

    def pull(self) -> AbstractContextManager[_StorePull]:
        return nullcontext(_StorePull(self._store, self._memory))

    async def close(self) -> None:
        """The store belongs to the node."""
