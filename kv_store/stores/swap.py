"""Host memory for the blocks that a pool evicts. The engine's thread writes it, and the event loop reads it."""

import itertools
import mmap
import threading
from collections import OrderedDict
from collections.abc import Sequence

from common_engine.kv_cache.memory import BlockMemory


class Swap:
    def __init__(self, size: int, block_bytes: int) -> None:
        self._capacity = size // block_bytes
        self._block_bytes = block_bytes
        self._data = memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS))
        self._slots: OrderedDict[bytes, int] = OrderedDict()  # in order of eviction
        self._lock = threading.Lock()

    def __len__(self) -> int:
        return len(self._slots)

    def put(self, key: bytes, block: memoryview) -> bytes | None:
        """Returns the key that had to give way, if any."""
        with self._lock:
            if key in self._slots:
                self._slots.move_to_end(key)
                return None
            evicted, slot = self._slots.popitem(last=False) if len(self) == self._capacity else (None, len(self))
            self._slot(slot)[:] = block
            self._slots[key] = slot
            return evicted

    def read(self, keys: Sequence[bytes], blocks: Sequence[int], memory: BlockMemory) -> int:
        """Fills the leading blocks that it has, and returns how many."""
        with self._lock:
            found = [self._slot(self._slots[key]) for key in itertools.takewhile(self._slots.__contains__, keys)]
            if found:
                memory.write(blocks[: len(found)], found)
            return len(found)

    def _slot(self, slot: int) -> memoryview:
        return self._data[slot * self._block_bytes : (slot + 1) * self._block_bytes]
