"""A pool that the host cannot address. Scattered pages pass through a staging buffer, and cross the bus in one copy."""

import contextlib
import threading
from collections.abc import Iterator, Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from common_engine.distributed.device import Device
from common_engine.kv_cache.memory import KVCacheBuffer, batch_size
from common_engine.kv_cache.shard import KVShard

_TILE = 1024  # words


class StagedKVCacheBuffer(KVCacheBuffer):
    def __init__(self, device: Device, data: torch.Tensor, shard: KVShard, page_bytes: int) -> None:
        super().__init__(shard, page_bytes, data.data_ptr(), data.numel(), data.device.index)
        self._device, self._words = device, data.view(torch.int32)
        self._staging = data.new_empty(batch_size(self.block_bytes) * self.block_bytes)
        self._lock = threading.Lock()

    def read_views(self, blocks: Sequence[int], part: KVShard) -> list[memoryview]:
        extents = self.shard.extents(blocks, part)
        host, pieces = self._host_buffer(extents)
        with self._lock, self._device.transfer_stream():
            self._move(_gather_pages, extents)
            host.copy_(self._staging[: len(host)], non_blocking=True)
        return pieces

    @contextlib.contextmanager
    def write_views(self, blocks: Sequence[int], part: KVShard) -> Iterator[list[memoryview]]:
        extents = self.shard.extents(blocks, part)
        host, pieces = self._host_buffer(extents)
        yield pieces
        with self._lock, self._device.transfer_stream():
            self._staging[: len(host)].copy_(host, non_blocking=True)
            self._move(_scatter_pages, extents)

    def _host_buffer(self, extents: list[range]) -> tuple[torch.Tensor, list[memoryview]]:
        size = len(extents[0]) * self.page_bytes
        assert len(extents) * size <= len(self._staging), "more than one batch"
        host = self._device.allocate_pinned(len(extents) * size)
        view = host.numpy().data
        return host, [view[start : start + size] for start in range(0, len(view), size)]

    def _move(self, kernel: triton.JITFunction, extents: list[range]) -> None:
        pages = np.add.outer([extent.start for extent in extents], np.arange(len(extents[0]), dtype=np.int64)).ravel()
        words = self.page_bytes // 4
        kernel[len(pages), triton.cdiv(words, _TILE)](
            self._words, self._device.upload(pages), self._staging.view(torch.int32), WORDS=words, TILE=_TILE
        )


@triton.jit
def _places(pages: tl.tensor, WORDS: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A tile of one page: where it lies in the pool and in the staging buffer, and which words are real."""
    index, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    return tl.load(pages + index) * WORDS + k, index * WORDS + k, k < WORDS


@triton.jit
def _gather_pages(pool: tl.tensor, pages: tl.tensor, out: tl.tensor, WORDS: tl.constexpr, TILE: tl.constexpr) -> None:
    pooled, staged, is_real = _places(pages, WORDS, TILE)
    tl.store(out + staged, tl.load(pool + pooled, is_real), is_real)


@triton.jit
def _scatter_pages(pool: tl.tensor, pages: tl.tensor, new: tl.tensor, WORDS: tl.constexpr, TILE: tl.constexpr) -> None:
    pooled, staged, is_real = _places(pages, WORDS, TILE)
    tl.store(pool + pooled, tl.load(new + staged, is_real), is_real)
