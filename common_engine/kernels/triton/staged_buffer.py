"""Moves KV blocks between a GPU and the host.

Scattered pages are gathered into a staging buffer on the GPU, so that they cross the bus in one copy. One staging
buffer serves every thread, because the transfer stream runs their work in the order in which it was queued.
"""

import threading
from collections.abc import Callable, Sequence

import numpy as np
import torch
import triton
import triton.language as tl

from common_engine.distributed.device import Device
from common_engine.kv_cache.memory import KVCacheBuffer, PendingWrite, batch_size
from common_engine.kv_cache.shard import KVShard
from common_engine.support.math import cdiv

_TILE = 1024  # int32 words


class StagedKVCacheBuffer(KVCacheBuffer):
    cuda_version = torch.version.cuda

    def __init__(self, device: Device, data: torch.Tensor, shard: KVShard, page_bytes: int) -> None:
        super().__init__(shard, page_bytes, data.data_ptr(), data.numel(), data.device.index)
        self._device = device
        self._words = data.view(torch.int32)
        self._staging = data.new_empty(batch_size(self.block_bytes) * self.block_bytes)
        self._staging_words = self._staging.view(torch.int32)
        # This keeps a kernel and its copy together in the stream. Nobody holds it while waiting for the GPU.
        self._lock = threading.Lock()

    def select_device(self) -> None:
        self._device.select()

    def start_read(self, block_ids: Sequence[int], part: KVShard) -> Callable[[], list[memoryview]]:
        extents = self.shard.extents(block_ids, part)
        host, views = self._host_buffer(extents)

        def gather_and_download() -> None:
            self._launch(_gather_pages, extents)
            host.copy_(self._staging[: len(host)], non_blocking=True)

        with self._lock:
            wait_for_copy = self._device.start_transfer(gather_and_download)

        def wait_for_views() -> list[memoryview]:
            wait_for_copy()
            return views

        return wait_for_views

    def prepare_write(self, block_ids: Sequence[int], part: KVShard) -> PendingWrite:
        host, views = self._host_buffer(self.shard.extents(block_ids, part))

        def commit(num_blocks: int) -> Callable[[], None]:
            def upload_and_scatter() -> None:
                # torch keeps a pinned buffer from reuse until the copy out of it has run.
                self._staging[: len(host)].copy_(host, non_blocking=True)
                self._launch(_scatter_pages, self.shard.extents(block_ids[:num_blocks], part))

            with self._lock:
                return self._device.start_transfer(upload_and_scatter)

        return PendingWrite(views, commit)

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
        kernel[len(pages), cdiv(page_words, _TILE)](
            self._words, self._device.upload(pages), self._staging_words, PAGE_WORDS=page_words, TILE=_TILE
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
