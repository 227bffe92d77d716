"""Access to the bytes of the KV cache, for KV connectors, swap and the store.

Those touch only blocks that no step in flight writes, so nothing here waits for a step.
"""

import contextlib
import ctypes
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Protocol, TypeVar

from common_engine.kv_cache.shard import KVShard

T = TypeVar("T")
# Blocks are copied in batches of this size. That is near full speed, and on a GPU it holds up an event loop for
# less than a millisecond. A block that is larger is a batch by itself.
BATCH_BYTES = 16 << 20


def batch_size(block_bytes: int) -> int:
    """Returns the number of blocks in one batch."""
    return max(1, BATCH_BYTES // block_bytes)


def in_batches(items: Sequence[T], block_bytes: int) -> Iterator[Sequence[T]]:
    """Cuts a sequence that has one item for each block into batches."""
    size = batch_size(block_bytes)
    return (items[start : start + size] for start in range(0, len(items), size))


class WritableBlocks(Protocol):
    """A destination for blocks that are read from the store."""

    @property
    def block_bytes(self) -> int: ...

    def write(self, block_ids: Sequence[int], payloads: Sequence[memoryview]) -> None: ...


class BlockMemory(Protocol):
    """Reads and writes whole blocks, however they are sharded. Any thread may call it, with at most one batch."""

    @property
    def block_bytes(self) -> int: ...

    def read(self, block_ids: Sequence[int]) -> list[memoryview]:
        """The views may point into the KV cache itself, so they are valid only until the blocks are next written."""

    def write(self, block_ids: Sequence[int], payloads: Sequence[memoryview]) -> None: ...


class KVCacheBuffer(ABC):
    """The memory in which one process holds its shard of every block. With a single worker, it is a `BlockMemory`."""

    def __init__(self, shard: KVShard, page_bytes: int, address: int, size: int, gpu: int | None) -> None:
        """`address`, `size` and `gpu` say where the memory is, so that NIXL can register it. Host memory has no GPU."""
        self.shard = shard
        self.page_bytes = page_bytes
        self.block_bytes = shard.num_pages * page_bytes
        self.address = address
        self.size = size
        self.gpu = gpu

    @abstractmethod
    def read_views(self, block_ids: Sequence[int], part: KVShard) -> list[memoryview]:
        """Returns the bytes of `part` of these blocks, as one view for each range of `KVShard.extents`.

        If `part` is the whole shard, that is one view for each block.
        """

    @abstractmethod
    def write_views(self, block_ids: Sequence[int], part: KVShard) -> AbstractContextManager[list[memoryview]]:
        """Yields writable views of the same ranges. They are in the KV cache once the context exits without error."""

    def read(self, block_ids: Sequence[int]) -> list[memoryview]:
        return self.read_views(block_ids, self.shard)

    def write(self, block_ids: Sequence[int], payloads: Sequence[memoryview]) -> None:
        with self.write_views(block_ids, self.shard) as views:
            for view, payload in zip(views, payloads, strict=True):
                view[:] = payload


class HostKVCacheBuffer(KVCacheBuffer):
    """A KV cache in host memory. Its views point into the cache itself, so nothing is copied."""

    def __init__(self, data: memoryview, shard: KVShard, page_bytes: int) -> None:
        address = ctypes.addressof(ctypes.c_char.from_buffer(data))
        super().__init__(shard, page_bytes, address, size=len(data), gpu=None)
        self._data = data

    def read_views(self, block_ids: Sequence[int], part: KVShard) -> list[memoryview]:
        extents = self.shard.extents(block_ids, part)
        return [self._data[extent.start * self.page_bytes : extent.stop * self.page_bytes] for extent in extents]

    def write_views(self, block_ids: Sequence[int], part: KVShard) -> AbstractContextManager[list[memoryview]]:
        return contextlib.nullcontext(self.read_views(block_ids, part))
