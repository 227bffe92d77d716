"""Virtual time."""

import heapq
import itertools
from collections.abc import Callable


class Clock:
    def __init__(self) -> None:
        self.now = 0.0
        self._events: list[tuple[float, int, Callable[[], object]]] = []
        self._order = itertools.count()

    @property
    def has_events(self) -> bool:
        return bool(self._events)

    def at(self, time: float, action: Callable[[], object]) -> None:
        heapq.heappush(self._events, (time, next(self._order), action))

    def run_next(self) -> None:
        self.now, _, action = heapq.heappop(self._events)
        action()
