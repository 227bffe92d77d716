"""The offered load, from the routers' counters. It does no I/O and reads no clock."""

import collections
from collections.abc import Mapping

from router.metrics.offered_load import OfferedLoad

# A trend is followed to at most this many times the present load.
_MOST_GROWTH = 2


class LoadHistory:
    def __init__(self, window: float) -> None:
        self._window = window
        self._routers: dict[str, tuple[float, OfferedLoad]] = {}  # when each was last read, and its counters then
        self._totals: collections.deque[tuple[float, OfferedLoad]] = collections.deque()

    def add(self, counters: Mapping[str, OfferedLoad], now: float) -> None:
        """By router. One that is new, or has restarted, counts from this reading on."""
        total = self._totals[-1][1] if self._totals else OfferedLoad()
        for router, reading in counters.items():
            rise = reading.plus(self._routers.get(router, (now, reading))[1].times(-1))
            total = total.plus(rise) if min(rise) >= 0 else total
            self._routers[router] = now, reading
        self._routers = {name: last for name, last in self._routers.items() if now - last[0] <= self._window}
        self._totals.append((now, total))
        while len(self._totals) > 2 and now - self._totals[1][0] >= 2 * self._window:
            self._totals.popleft()

    def forecast(self, seconds_ahead: float) -> OfferedLoad | None:
        """The last window's rates, raised if they have risen since the one before. None until half a window is in."""
        first, last = self._totals[0], self._totals[-1]
        if last[0] - first[0] < self._window / 2:
            return None
        middle = next((entry for entry in reversed(self._totals) if last[0] - entry[0] >= self._window), first)
        rates = _rates(middle, last)
        if middle[0] - first[0] < self._window / 2 or not rates.prompts:
            return rates
        # Two windows' counts differ by chance, and only what exceeds that is a trend.
        chance = 2 * (2 * rates.prompts / self._window) ** 0.5
        rise = max(rates.prompts - _rates(first, middle).prompts - chance, 0)
        return rates.times(min(1 + rise / rates.prompts * (0.5 + seconds_ahead / self._window), _MOST_GROWTH))


def _rates(start: tuple[float, OfferedLoad], end: tuple[float, OfferedLoad]) -> OfferedLoad:
    return end[1].plus(start[1].times(-1)).times(1 / (end[0] - start[0]))
