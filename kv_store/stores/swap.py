"""Swap space: host memory that keeps the blocks which the KV cache evicts."""

import itertools
import mmap
import threading
from collections import OrderedDict
from collections.abc import Sequence

from common_engine.kv_cache.memory import BlockMemory


class SwapSpace:
    """The engine's thread writes it while another reads it. When it is full, the oldest block makes room."""

    def __init__(self, num_bytes: int, block_bytes: int) -> None:
        self._num_slots = num_bytes // block_bytes
        self._block_bytes = block_bytes
        self._data = memoryview(mmap.mmap(-1, num_bytes, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        self._slot_by_key: OrderedDict[bytes, int] = OrderedDict()  # The first is the next to be evicted.
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._slot_by_key)

    def __contains__(self, key: bytes) -> bool:
        return key in self._slot_by_key

    def put(self, key: bytes, block: memoryview) -> bytes | None:
        """Returns the key of the block that was evicted to make room, if any."""
        with self._lock:
            if key in self._slot_by_key:
                self._slot_by_key.move_to_end(key)
                return None
            if len(self) < self._num_slots:
                evicted_key = None
                slot = len(self)
            else:
                evicted_key, slot = self._slot_by_key.popitem(last=False)
            self._view(slot)[:] = block
            self._slot_by_key[key] = slot
            return evicted_key

    def read(self, keys: Sequence[bytes], block_ids: Sequence[int], memory: BlockMemory) -> int:
        """Copies blocks into the KV cache, up to the first key that is missing. Returns how many it copied."""
        with self._lock:
            present_keys = itertools.takewhile(lambda key: key in self._slot_by_key, keys)
            payloads = [self._view(self._slot_by_key[key]) for key in present_keys]
            if payloads:
                memory.write(block_ids[: len(payloads)], payloads)
            return len(payloads)

    def _view(self, slot: int) -> memoryview:
        start = slot * self._block_bytes
        return self._data[start : start + self._block_bytes]
