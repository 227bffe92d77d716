"""A list that keeps most of its items pickled and compressed, in a tenth of the memory of the objects themselves."""

import pickle
import zlib
from collections.abc import Iterator
from typing import Generic, TypeVar

from common_engine.protocol.events import Logprobs
from router.http.memory import Reservation

T = TypeVar("T")

_BATCH_BYTES = 16 << 10


def object_bytes(logprobs: Logprobs | None) -> int:
    """About how much memory one token's objects take."""
    return 500 + (200 + 120 * len(logprobs.top) if logprobs else 0)


def packed_bytes(top_logprobs: int | None) -> int:
    """About how much one token takes once it is packed."""
    return 25 + (0 if top_logprobs is None else 25 + 12 * top_logprobs)


class PackedList(Generic[T]):
    """It can only be appended to and read in order. Its size is charged to `memory`, if there is one."""

    def __init__(self, memory: Reservation | None = None) -> None:
        self._memory = memory
        self._batches: list[bytes] = []
        self._latest: list[T] = []
        self._latest_bytes = 0
        self._total_bytes = 0

    def append(self, item: T, size: int) -> None:
        if self._latest_bytes >= _BATCH_BYTES:
            batch = zlib.compress(pickle.dumps(self._latest), level=1)
            self._charge(len(batch) - self._latest_bytes)
            self._batches.append(batch)
            self._latest = []
            self._latest_bytes = 0
        self._charge(size)
        self._latest.append(item)
        self._latest_bytes += size

    @property
    def last(self) -> T:
        return self._latest[-1]

    def release(self) -> None:
        """Gives its memory back to the reservation, once it has been read."""
        self._charge(-self._total_bytes)

    def __bool__(self) -> bool:
        return bool(self._batches or self._latest)

    def __iter__(self) -> Iterator[T]:
        for batch in self._batches:
            yield from pickle.loads(zlib.decompress(batch))
        yield from self._latest

    def _charge(self, size: int) -> None:
        if self._memory and size > 0:
            self._memory.grow(size)
        elif self._memory:
            self._memory.shrink(-size)
        self._total_bytes += size
