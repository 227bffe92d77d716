"""Moves KV blocks between a GPU and the host.

Scattered pages are gathered into a staging buffer on the GPU, so that they cross the bus in one copy.
"""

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

_TILE = 1024  # int32 words


class StagedKVCacheBuffer(KVCacheBuffer):
    def __init__(self, device: Device, data: torch.Tensor, shard: KVShard, page_bytes: int) -> None:
        super().__init__(shard, page_bytes, data.data_ptr(), data.numel(), data.device.index)
        self._device = device
        self._words = data.view(torch.int32)
        self._staging = data.new_empty(batch_size(self.block_bytes) * self.block_bytes)
        self._lock = threading.Lock()

    def read_views(self, blocks: Sequence[int], part: KVShard) -> list[memoryview]:
        extents = self.shard.extents(blocks, part)
        host, pieces = self._host_buffer(extents)
        with self._lock, self._device.transfer_stream():
            self._launch(_gather_pages, extents)
            host.copy_(self._staging[: len(host)], non_blocking=True)
        return pieces

    @contextlib.contextmanager
    def write_views(self, blocks: Sequence[int], part: KVShard) -> Iterator[list[memoryview]]:
        extents = self.shard.extents(blocks, part)
        host, pieces = self._host_buffer(extents)
        yield pieces
        with self._lock, self._device.transfer_stream():
            self._staging[: len(host)].copy_(host, non_blocking=True)
            self._launch(_scatter_pages, extents)

    def _host_buffer(self, extents: list[range]) -> tuple[torch.Tensor, list[memoryview]]:
        size = len(extents[0]) * self.page_bytes
        assert len(extents) * size <= len(self._staging), "The staging buffer holds only one batch of blocks."
        host = self._device.allocate_pinned(len(extents) * size)
        view = host.numpy().data
        return host, [view[start : start + size] for start in range(0, len(view), size)]

    def _launch(self, kernel: triton.JITFunction, extents: list[range]) -> None:
        first_pages = [extent.start for extent in extents]
        pages = np.add.outer(first_pages, np.arange(len(extents[0]), dtype=np.int64)).ravel()
        page_words = self.page_bytes // 4
        kernel[len(pages), triton.cdiv(page_words, _TILE)](
            self._words, self._device.upload(pages), self._staging.view(torch.int32), PAGE_WORDS=page_words, TILE=_TILE
        )


@triton.jit
def _tile_offsets(pages: tl.tensor, PAGE_WORDS: tl.constexpr, TILE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Returns the offsets of this program's tile of a page, in the KV cache and in the staging buffer, and its mask."""
    index = tl.program_id(0).to(tl.int64)
    offsets = tl.program_id(1) * TILE + tl.arange(0, TILE)
    return tl.load(pages + index) * PAGE_WORDS + offsets, index * PAGE_WORDS + offsets, offsets < PAGE_WORDS


@triton.jit
def _gather_pages(
    kv_cache: tl.tensor, pages: tl.tensor, staging: tl.tensor, PAGE_WORDS: tl.constexpr, TILE: tl.constexpr
) -> None:
    cache_offsets, staging_offsets, mask = _tile_offsets(pages, PAGE_WORDS, TILE)
    tl.store(staging + staging_offsets, tl.load(kv_cache + cache_offsets, mask), mask)


@triton.jit
def _scatter_pages(
    kv_cache: tl.tensor, pages: tl.tensor, staging: tl.tensor, PAGE_WORDS: tl.constexpr, TILE: tl.constexpr
) -> None:
    cache_offsets, staging_offsets, mask = _tile_offsets(pages, PAGE_WORDS, TILE)
    tl.store(kv_cache + cache_offsets, tl.load(staging + staging_offsets, mask), mask)
