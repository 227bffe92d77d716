"""Host memory on huge pages. Weights and KV are streamed through, and small pages would miss the TLB."""

import contextlib
import mmap

import torch

from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.shard import KVShard

_HUGE_PAGE = 2 << 20
_ARENA_CHUNK = 64 << 20
_ALIGNMENT = 4096


def host_bytes(size: int) -> torch.Tensor:
    """Zeroed uint8 [size], which becomes resident only as it is touched."""
    mapping = mmap.mmap(-1, size + _HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    if hasattr(mmap, "MADV_HUGEPAGE"):
        with contextlib.suppress(OSError):
            mapping.madvise(mmap.MADV_HUGEPAGE)
    memory = torch.frombuffer(mapping, dtype=torch.uint8)
    start = -memory.data_ptr() % _HUGE_PAGE
    return memory[start : start + size]


def host_pool(num_blocks: int, shard: KVShard, page_bytes: int) -> tuple[torch.Tensor, HostKVCacheBuffer]:
    data = host_bytes(num_blocks * shard.num_pages * page_bytes)
    return data.view(num_blocks, -1), HostKVCacheBuffer(data.numpy().data, shard, page_bytes)


class Arena:
    """Places buffers end to end, since most matrices are smaller than a huge page."""

    def __init__(self) -> None:
        self._rest = torch.empty(0, dtype=torch.uint8)

    def take(self, size: int) -> torch.Tensor:
        padded = size + -size % _ALIGNMENT
        if padded > len(self._rest):
            self._rest = host_bytes(max(padded, _ARENA_CHUNK))
        taken, self._rest = self._rest[:size], self._rest[padded:]
        return taken
