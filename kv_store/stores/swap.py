"""Host memory for the blocks that a pool evicts. The engine's thread writes it, and the event loop reads it."""

import mmap
import threading
from collections import OrderedDict

from common_engine.engine import BlockMemory


class Swap:
    def __init__(self, size: int, block_bytes: int) -> None:
        self._capacity = size // block_bytes
        self._memory = BlockMemory(memoryview(mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)), block_bytes)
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
            self._memory[slot][:] = block
            self._slots[key] = slot
            return evicted

    def read(self, key: bytes, into: memoryview) -> bool:
        with self._lock:
            if key in self._slots:
                into[:] = self._memory[self._slots[key]]
            return key in self._slots
