"""Turns a pool's changing need into a size that does not flap. It reads no clock."""

import collections


class Damper:
    """A pool grows at once, and shrinks only to the most that it has needed lately."""

    def __init__(self, delay: float, startup_seconds: float) -> None:
        self.startup_seconds = startup_seconds
        self._delay = delay
        self._needs: collections.deque[tuple[float, int]] = collections.deque()
        self._growing: tuple[float, int] | None = None  # since when, and to what size

    def size(self, need: int, replicas: int, ready: int, now: float) -> int:
        self._time_startup(replicas, ready, now)
        # What was needed before a start, or during a gap in the readings, is taken to be what there is.
        if not self._needs or now - self._needs[-1][0] > self._hold_seconds:
            self._needs.append((now, replicas))
        self._needs.append((now, need))
        while now - self._needs[0][0] > self._hold_seconds:
            self._needs.popleft()
        return max(need, min(replicas, max(nodes for _, nodes in self._needs)))

    @property
    def _hold_seconds(self) -> float:
        """A node that takes long to get back is kept for longer."""
        return max(self._delay, 2 * self.startup_seconds)

    def note_growth(self, size: int, now: float) -> None:
        self._growing = self._growing or (now, size)

    def _time_startup(self, replicas: int, ready: int, now: float) -> None:
        if self._growing and ready >= self._growing[1]:
            # At most doubled, since one pod may have waited hours for a machine.
            self.startup_seconds = min(now - self._growing[0], max(2 * self.startup_seconds, 60))
        if self._growing and not ready < self._growing[1] <= replicas:
            self._growing = None
