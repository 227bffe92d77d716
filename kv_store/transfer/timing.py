"""How long fetching takes, for one request and on average."""

import time
from dataclasses import dataclass

from common_engine.kv_cache.memory import BlockMemory

# The weight, in blocks, of all that was measured before.
_MEMORY_BLOCKS = 256


@dataclass
class FetchTimes:
    """Of one request, in seconds."""

    total: float = 0
    at_prefill: float = 0  # of the total, until the prefill node's last offer
    queued_at_prefill: float = 0


class BlockTime:
    """The recent mean time to move one block."""

    def __init__(self, first_guess: float) -> None:
        self.seconds = first_guess
        self._blocks = 1

    def add(self, blocks: int, seconds: float) -> None:
        if blocks:
            self.seconds = (self.seconds * self._blocks + seconds) / (self._blocks + blocks)
            self._blocks = min(self._blocks + blocks, _MEMORY_BLOCKS)


def copy_seconds(memory: BlockMemory) -> float:
    """What a bare copy of a block takes here, from which a transfer is guessed until one is measured."""
    timings = []
    for _ in range(3):
        begun = time.perf_counter()
        bytes(memory.read([0])[0])
        timings.append(time.perf_counter() - begun)
    return min(timings)
