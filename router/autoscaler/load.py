"""Turns the routers' counters of offered load into rates, and forecasts them. It does no I/O and reads no clock."""

import collections
from collections.abc import Mapping
from typing import NamedTuple

# A trend is extrapolated to at most this many times the present load.
_MAX_GROWTH = 2


class OfferedLoad(NamedTuple):
    """The work that clients asked for, shed requests included. It holds either totals or rates per second."""

    prompts: float = 0
    cached_tokens: float = 0
    uncached_tokens: float = 0
    sequences: float = 0
    output_tokens: float = 0

    def times(self, factor: float) -> "OfferedLoad":
        return OfferedLoad._make(value * factor for value in self)

    def plus(self, other: "OfferedLoad") -> "OfferedLoad":
        return OfferedLoad._make(ours + theirs for ours, theirs in zip(self, other, strict=True))

    def minus(self, other: "OfferedLoad") -> "OfferedLoad":
        return self.plus(other.times(-1))


class _Sample(NamedTuple):
    time: float
    totals: OfferedLoad


class LoadHistory:
    def __init__(self, window: float) -> None:
        self._window = window
        self._last_by_router: dict[str, _Sample] = {}
        self._samples: collections.deque[_Sample] = collections.deque()  # These are sums over all routers.

    def add(self, counters: Mapping[str, OfferedLoad], now: float) -> None:
        """Takes each router's counters. A router that is new, or has restarted, counts from this reading on."""
        totals = self._samples[-1].totals if self._samples else OfferedLoad()
        for router, reading in counters.items():
            if router in self._last_by_router:
                increase = reading.minus(self._last_by_router[router].totals)
                if min(increase) >= 0:
                    totals = totals.plus(increase)
            self._last_by_router[router] = _Sample(now, reading)
        self._last_by_router = {
            router: last for router, last in self._last_by_router.items() if now - last.time <= self._window
        }
        self._samples.append(_Sample(now, totals))
        while len(self._samples) > 2 and now - self._samples[1].time >= 2 * self._window:
            self._samples.popleft()

    def forecast(self, seconds_ahead: float) -> OfferedLoad | None:
        """Returns the last window's rates, extrapolated if they have risen since the window before.

        Returns None until half a window has been measured.
        """
        first = self._samples[0]
        last = self._samples[-1]
        if last.time - first.time < self._window / 2:
            return None
        middle = next((sample for sample in reversed(self._samples) if last.time - sample.time >= self._window), first)
        rates = _rates(middle, last)
        if middle.time - first.time < self._window / 2 or not rates.prompts:
            return rates
        # With Poisson arrivals, two windows' rates differ by chance. Only a rise of over two standard deviations is a
        # trend.
        noise = 2 * (2 * rates.prompts / self._window) ** 0.5
        rise = max(rates.prompts - _rates(first, middle).prompts - noise, 0)
        # The rates are those of the window's midpoint, which is half a window in the past.
        windows_ahead = 0.5 + seconds_ahead / self._window
        return rates.times(min(1 + rise / rates.prompts * windows_ahead, _MAX_GROWTH))


def _rates(start: _Sample, end: _Sample) -> OfferedLoad:
    return end.totals.minus(start.totals).times(1 / (end.time - start.time))
