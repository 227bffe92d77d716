"""How blocks get from one node's pool to another's. The reader always pulls: nobody writes into another's pool."""

from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Protocol

from common_engine.engine import BlockMemory


class TransferError(Exception):
    """Blocks did not arrive. Remote KV is only a cache, so the caller computes them."""


class Lease(Protocol):
    def offer(self, blocks: list[int]) -> bytes:
        """Lets a reader at a prompt's leading blocks, and returns the ticket that leads to them."""


class BlockSource(Protocol):
    bytes_sent: int

    async def start(self, memory: BlockMemory) -> None: ...

    def lease(self) -> AbstractContextManager[Lease]:
        """The caller keeps the offered blocks pinned until the context ends."""

    async def close(self) -> None: ...


class Pull(Protocol):
    async def read(self, ticket: bytes, first: int, into: list[int]) -> None:
        """Copies the prompt's blocks from number `first` on. Once it returns or raises, nothing more is written."""


class BlockReader(Protocol):
    def pull(self, memory: BlockMemory) -> AbstractAsyncContextManager[Pull]:
        """The reads of one lease."""
