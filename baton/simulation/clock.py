"""The simulator's virtual clock, which is a queue of timed events."""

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
        """Schedules an action. Those that have the same time run in the order in which they were scheduled."""
        heapq.heappush(self._events, (time, next(self._order), action))

    def run_next(self) -> None:
        """Advances the clock to the earliest event, and runs it."""
        time, _, action = heapq.heappop(self._events)
        self.now = time
        action()
