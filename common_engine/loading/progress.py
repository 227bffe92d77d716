"""Shows how much of a checkpoint has been loaded: as a bar on a terminal, and otherwise in the log."""

import logging
import sys
import time
from datetime import timedelta

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

from common_engine.support.sizes import format_size

log = logging.getLogger("baton.engine")

# A model that loads faster than this shows nothing.
_BAR_DELAY_SECONDS = 2.0
_LOG_INTERVAL_SECONDS = 10.0


class LoadProgress:
    def __init__(self, total_bytes: int) -> None:
        self._total_bytes = total_bytes
        self._done_bytes = 0
        self._start = time.monotonic()
        self._last_logged = self._start
        columns = ("Loading weights", BarColumn(), DownloadColumn(binary_units=True), TimeRemainingColumn())
        self._bar = Progress(*columns, console=Console(stderr=True), transient=True)
        self._task = self._bar.add_task("", total=total_bytes)

    def advance(self, num_bytes: int) -> None:
        self._done_bytes = min(self._done_bytes + num_bytes, self._total_bytes)
        now = time.monotonic()
        if sys.stderr.isatty():
            self._bar.update(self._task, completed=self._done_bytes)
            if now - self._start >= _BAR_DELAY_SECONDS:
                self._bar.start()
        elif self._done_bytes and now - self._last_logged >= _LOG_INTERVAL_SECONDS:
            self._last_logged = now
            seconds_left = round((now - self._start) * (self._total_bytes / self._done_bytes - 1))
            sizes = f"{format_size(self._done_bytes)} of {format_size(self._total_bytes)}"
            log.info(f"Loading weights: {sizes}, about {timedelta(seconds=seconds_left)} left.")

    def close(self) -> None:
        if self._bar.live.is_started:
            self._bar.stop()
