"""Turns a pool's changing need into a size that does not flap. It reads no clock."""

import collections

# A pod that takes longer has waited for a machine, which says nothing about the next.
_LONGEST_STARTUP_SECONDS = 1800.0


class Stabilizer:
    """A pool grows at once, and shrinks only to the most that it has needed lately."""

    def __init__(self, delay: float, startup_seconds: float) -> None:
        self.startup_seconds = startup_seconds
        self._delay = delay
        self._needs: collections.deque[tuple[float, int]] = collections.deque()
        self._growing: tuple[float, int] | None = None  # since when, and to what size

    def size(self, need: int, replicas: int, ready: int, now: float) -> int:
        self._time_startup(replicas, ready, now)
        if not self._needs:  # what was needed before is taken to be what there is
            self._needs.append((now, replicas))
        self._needs.append((now, need))
        # A node that takes long to get back is kept for longer.
        while now - self._needs[0][0] > max(self._delay, 2 * self.startup_seconds):
            self._needs.popleft()
        return max(need, min(replicas, max(nodes for _, nodes in self._needs)))

    def forget(self) -> None:
        """After a time in which the need was not known."""
        self._needs.clear()
        self._growing = None  # a pod may have become ready unseen

    def note_growth(self, size: int, now: float) -> None:
        self._growing = self._growing or (now, size)

    def _time_startup(self, replicas: int, ready: int, now: float) -> None:
        if not self._growing:
            return
        since, size = self._growing
        if now - since > _LONGEST_STARTUP_SECONDS or replicas < size:
            self._growing = None
        elif ready >= size:
            self._growing, self.startup_seconds = None, now - since
        else:
            self.startup_seconds = max(self.startup_seconds, now - since)
