"""Host memory on huge pages. Each step streams the weights and the KV cache, and small pages would miss the TLB."""

import contextlib
import mmap

import torch

from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from common_engine.support.math import cdiv

_HUGE_PAGE = 2 << 20
_ARENA_CHUNK = 64 << 20
_ALIGNMENT = 4096


def host_bytes(size: int) -> torch.Tensor:
    """Returns zeroed uint8 [size], which becomes resident only as it is touched."""
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    return memory[start : start + size]


def allocate_host_kv_cache(num_blocks: int, shard: KVShard, page_bytes: int) -> tuple[torch.Tensor, HostKVCacheBuffer]:
    data = host_bytes(num_blocks * shard.num_pages * page_bytes)
    return data.view(num_blocks, -1), HostKVCacheBuffer(data.numpy().data, shard, page_bytes)


class Arena:
    """A bump allocator that packs buffers into huge pages, since most weight matrices are smaller than one."""

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8)

    def allocate(self, size: int) -> torch.Tensor:
        padded = cdiv(size, _ALIGNMENT) * _ALIGNMENT
        if padded > len(self._free):
            self._free = host_bytes(max(padded, _ARENA_CHUNK))
        buffer = self._free[:size]
        self._free = self._free[padded:]
        return buffer
