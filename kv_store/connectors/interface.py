"""The interface of a KV connector, which moves blocks from a KV producer's cache to a KV consumer's.

The producer opens a `Lease` and offers blocks through it. Each offer yields a ticket, which reaches the consumer over
gRPC and tells its connector where the blocks are. The consumer then reads them through a `Pull`. Transfers are always
pulled, so no node ever writes into another node's KV cache.
"""

import asyncio
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol

from common_engine.kv_cache.memory import BlockMemory

# A transfer that makes no progress for this long has failed.
STALL_SECONDS = 5.0


class TransferError(Exception):
    """Blocks did not arrive. Remote KV is only a cache, so the caller recomputes them."""


class AbandonedTransfer(NamedTuple):
    """A transfer that was given up but could not be cancelled. It may write to `block_ids` until `ended` is done."""

    block_ids: list[int]
    ended: asyncio.Future[None]


class Lease(Protocol):
    """The producer's side of one KV transfer."""

    async def offer(self, block_ids: list[int], keys: list[bytes]) -> bytes:
        """Makes these blocks readable, and returns their ticket. Each offer starts with the blocks of the last one."""


class Pull(Protocol):
    """The consumer's side of one KV transfer."""

    @property
    def abandoned(self) -> AbandonedTransfer | None:
        """After a read has failed or been cancelled, this names the only blocks that it may still write to."""

    async def read(self, ticket: bytes, start: int, local_block_ids: list[int]) -> None:
        """Copies the offered blocks, from the one at index `start` on, into `local_block_ids`."""


class KVConnector(Protocol):
    @property
    def transport(self) -> str:
        """What the bytes really travel over, as `/cluster` shows it."""

    async def start(self, memory: BlockMemory) -> None:
        """Attaches the connector to the node's KV cache, before any lease or pull."""

    def lease(self) -> AbstractContextManager[Lease]:
        """The caller must keep the offered blocks pinned until the context exits."""

    def pull(self) -> AbstractContextManager[Pull]:
        """One pull makes all the reads of one lease."""

    async def close(self) -> None: ...
