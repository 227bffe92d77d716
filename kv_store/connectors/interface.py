"""How blocks get from one node's pool to another's. The reader always pulls: nobody writes into another's pool."""

import asyncio
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from common_engine.kv_cache.memory import BlockMemory

# A transfer that makes no progress for this long has failed.
STALL_SECONDS = 5.0


class TransferError(Exception):
    """Blocks did not arrive. Remote KV is only a cache, so the caller computes them."""


class AbandonedTransfer(NamedTuple):
    """A transfer that was given up, but may still write to its blocks until `ended`."""

    blocks: list[int]
    ended: asyncio.Future[None]


class Lease(Protocol):
    async def offer(self, blocks: list[int], keys: list[bytes]) -> bytes:
        """Lets a reader at these blocks, which extend the last offer. Returns the ticket that leads to them."""


class Pull(Protocol):
    @property
    def unsettled(self) -> AbandonedTransfer | None: ...

    async def read(self, ticket: bytes, first: int, into: list[int]) -> None:
        """Copies the offered blocks from number `first` on. Afterwards, only what is `unsettled` may be written."""


class Connector(Protocol):
    @property
    def transport(self) -> str:
        """What the bytes really travel over."""

    async def start(self, memory: BlockMemory) -> None: ...

    def lease(self) -> AbstractContextManager[Lease]:
        """The caller keeps the offered blocks pinned until the context ends."""

    def pull(self) -> AbstractContextManager[Pull]:
        """The reads of one lease."""

    async def close(self) -> None: ...
