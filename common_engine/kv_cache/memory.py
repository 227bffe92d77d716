"""Access to the bytes of the KV cache, for KV connectors, swap and the store.

Those touch only blocks that no step in flight writes, so nothing here waits for a step.
"""

import contextlib
import ctypes
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, Protocol, TypeVar

from common_engine.kv_cache.shard import KVShard

T = TypeVar("T")
# Blocks are copied in batches of this size. That is near full speed, and takes little pinned memory on a GPU.
# A block that is larger is a batch by itself.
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
    """Reads and writes whole blocks, however they are sharded, at most one batch at a time.

    Any thread may call it. A call may wait for a GPU or for workers, so an event loop must leave it to another thread.
    """

    @property
    def block_bytes(self) -> int: ...

    def read(self, block_ids: Sequence[int]) -> list[memoryview]:
        """The views may point into the KV cache itself, so they are valid only until the blocks are next written."""

    def write(self, block_ids: Sequence[int], payloads: Sequence[memoryview]) -> None: ...


class PendingWrite(NamedTuple):
    """A write of one batch. The caller fills `views`, and then commits the leading blocks that it has filled."""

    views: list[memoryview]
    # This takes the number of those blocks and starts copying them. Calling its result waits until they are in place.
    commit: Callable[[int], Callable[[], None]]


class KVCacheBuffer(ABC):
    """The memory in which one process holds its shard of every block. With a single worker, it is a `BlockMemory`."""

    cuda_version: str | None = None  # This is the version of the runtime that allocated a GPU's memory.

    def __init__(self, shard: KVShard, page_bytes: int, address: int, size: int, gpu: int | None) -> None:
        """`address`, `size` and `gpu` say where the memory is, so that NIXL can register it. Host memory has no GPU."""
        self.shard = shard
        self.page_bytes = page_bytes
        self.block_bytes = shard.num_pages * page_bytes
        self.address = address
        self.size = size
        self.gpu = gpu

    def select_device(self) -> None:  # noqa: B027
        """Makes this memory's GPU, if it has one, the calling thread's current device."""

    @abstractmethod
    def start_read(self, block_ids: Sequence[int], part: KVShard) -> Callable[[], list[memoryview]]:
        """Starts copying `part` of these blocks to the host. Calling the result waits for the bytes.

        They come as one view for each range of `KVShard.extents`. If `part` is the whole shard, that is one view for
        each block.
        """

    @abstractmethod
    def prepare_write(self, block_ids: Sequence[int], part: KVShard) -> PendingWrite:
        """Its views are of the same ranges. They may point into the KV cache itself, or into a copy."""

    def read_views(self, block_ids: Sequence[int], part: KVShard) -> list[memoryview]:
        return self.start_read(block_ids, part)()

    @contextlib.contextmanager
    def write_views(self, block_ids: Sequence[int], part: KVShard) -> Iterator[list[memoryview]]:
        """Yields views to fill. They are in the KV cache once the context exits without error."""
        write = self.prepare_write(block_ids, part)
        yield write.views
        wait_for_commit = write.commit(len(block_ids))
        wait_for_commit()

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

    def start_read(self, block_ids: Sequence[int], part: KVShard) -> Callable[[], list[memoryview]]:
        views = self._views(block_ids, part)
        return lambda: views

    def prepare_write(self, block_ids: Sequence[int], part: KVShard) -> PendingWrite:
        return PendingWrite(self._views(block_ids, part), commit=lambda _num_blocks: lambda: None)

    def _views(self, block_ids: Sequence[int], part: KVShard) -> list[memoryview]:
        extents = self.shard.extents(block_ids, part)
        return [self._data[extent.start * self.page_bytes : extent.stop * self.page_bytes] for extent in extents]
