"""The requests that the console shows. Only their timings and placements are kept, and no prompt or output."""

import collections
import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import NamedTuple

from router.api.interface import Json

MAX_SHOWN = 50
WINDOW_SECONDS = 60
_MAX_SAMPLES = 2000
# A flood of requests that are still running must leave room for those that have ended.
_MAX_RUNNING_SHOWN = 20


class Sample(NamedTuple):
    """How one request fared against its SLO."""

    ended_at: float
    model: str  # This is the title of the model's version.
    met_slo: bool
    ttft: float | None
    tpot: float | None


class RecentRequests:
    def __init__(self) -> None:
        self._started_at = time.time()
        self._running: dict[Callable[[], Json], None] = {}
        self._ended = collections.deque[Json](maxlen=MAX_SHOWN)
        self._samples = collections.deque[Sample](maxlen=_MAX_SAMPLES)

    @contextlib.contextmanager
    def track(self, describe: Callable[[], Json]) -> Iterator[None]:
        """Shows a request while it runs, and afterwards as it was at its end."""
        self._running[describe] = None
        try:
            yield
        finally:
            del self._running[describe]
            self._ended.append(describe() | {"has_ended": True})

    def add_sample(self, sample: Sample) -> None:
        self._samples.append(sample)

    def report(self) -> Json:
        """`seconds` is the time that the samples cover, which is shorter than the window if there were too many."""
        now = time.time()
        start = max(now - WINDOW_SECONDS, self._started_at)
        if len(self._samples) == _MAX_SAMPLES:
            start = max(start, self._samples[0].ended_at)
        running = [describe() for describe in itertools.islice(reversed(self._running), _MAX_RUNNING_SHOWN)]
        return {
            "requests": [*running, *self._ended],
            "samples": [tuple(sample) for sample in self._samples if sample.ended_at >= start],
            "seconds": now - start,
        }
