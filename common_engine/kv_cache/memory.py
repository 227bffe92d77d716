"""The pool's bytes, as connectors, swap and the store reach them.

They touch only blocks that no step in flight writes, so they never wait for a step.
"""

import contextlib
import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from common_engine.kv_cache.shard import KVShard

T = TypeVar("T")
# A copy of this size is near full speed, and holds up an event loop for under a millisecond on a GPU.
BATCH_BYTES = 16 << 20


def batch_size(block_bytes: int) -> int:
    return max(1, BATCH_BYTES // block_bytes)


def in_batches(items: Sequence[T], block_bytes: int) -> Iterator[Sequence[T]]:
    """One item stands for each block."""
    size = batch_size(block_bytes)
    return (items[start : start + size] for start in range(0, len(items), size))


class WritableBlocks(Protocol):
    """A destination for blocks that are read from the store."""

    @property
    def block_bytes(self) -> int: ...

    def write(self, blocks: Sequence[int], payloads: Sequence[memoryview]) -> None: ...


class BlockMemory(Protocol):
    """Whole blocks, however they are spread over workers. Any thread may use it, for one batch at a time."""

    @property
    def block_bytes(self) -> int: ...

    def read(self, blocks: Sequence[int]) -> list[memoryview]:
        """These may be the blocks themselves, and so are good only until the blocks are next written."""

    def write(self, blocks: Sequence[int], payloads: Sequence[memoryview]) -> None: ...


class KVCacheBuffer(ABC):
    """One process's shard of every block."""

    def __init__(self, shard: KVShard, page_bytes: int, address: int, size: int, gpu: int | None) -> None:
        self.shard, self.page_bytes, self.block_bytes = shard, page_bytes, shard.pages * page_bytes
        self.address, self.size, self.gpu = address, size, gpu

    @abstractmethod
    def pieces(self, blocks: Sequence[int], part: KVShard) -> list[memoryview]:
        """The bytes of `part`, block after block. The whole shard comes as one piece for each block."""

    @abstractmethod
    def filling(self, blocks: Sequence[int], part: KVShard) -> AbstractContextManager[list[memoryview]]:
        """The same pieces, to be written. They are in the pool once the context has ended without an error."""

    def read(self, blocks: Sequence[int]) -> list[memoryview]:
        return self.pieces(blocks, self.shard)

    def write(self, blocks: Sequence[int], payloads: Sequence[memoryview]) -> None:
        with self.filling(blocks, self.shard) as pieces:
            for piece, payload in zip(pieces, payloads, strict=True):
                piece[:] = payload


class HostKVCacheBuffer(KVCacheBuffer):
    """Its pieces are the pool itself, so nothing is copied."""

    def __init__(self, data: memoryview, shard: KVShard, page_bytes: int) -> None:
        super().__init__(shard, page_bytes, ctypes.addressof(ctypes.c_char.from_buffer(data)), len(data), None)
        self._data = data

    def pieces(self, blocks: Sequence[int], part: KVShard) -> list[memoryview]:
        size = self.page_bytes
        return [self._data[pages.start * size : pages.stop * size] for pages in self.shard.extents(blocks, part)]

    def filling(self, blocks: Sequence[int], part: KVShard) -> AbstractContextManager[list[memoryview]]:
        return contextlib.nullcontext(self.pieces(blocks, part))
