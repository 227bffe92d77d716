"""Detects an engine loop that is stuck, without mistaking a slow step for one."""

import threading
import time
from collections.abc import Callable
from functools import partial

# A step's duration depends on the model and the machine, but a working thread always uses CPU time. So a busy engine
# is stuck if it has used next to none for this long.
BLOCKED_SECONDS = 2.5
# A blocked thread uses less than this share of a core, even if it wakes now and then.
LEAST_CPU_SHARE = 0.01
# This limit catches a thread that spins, and is the only check where a thread's CPU time cannot be read.
_MAX_STEP_SECONDS = 600.0


def thread_clock() -> Callable[[], float]:
    """Returns a clock of the calling thread's CPU time, which any thread can read."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.monotonic
    return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))


class Watchdog:
    """The engine's thread reports through `set_busy`, and another thread calls `check` a few times a second."""

    def __init__(self) -> None:
        self.is_stuck = False
        self._busy_since: float | None = None
        self._clock: Callable[[], float] = time.monotonic
        self._cpu_time = 0.0
        self._blocked_for = 0.0

    def watch(self, clock: Callable[[], float]) -> None:
        """Sets the clock from which the engine's CPU time is read."""
        self._clock = clock

    def set_busy(self, busy: bool) -> None:
        """Records whether the engine has work. Each call also counts as progress."""
        self._busy_since = time.monotonic() if busy else None
        self._blocked_for = 0

    def check(self, interval: float) -> None:
        """Updates `is_stuck`. `interval` is the nominal time since the last check.

        Intervals are added up rather than read from a clock, so a pause of the whole process does not count.
        """
        busy_since = self._busy_since
        cpu_time = time.monotonic() if busy_since is None else self._clock()
        if 0 <= cpu_time - self._cpu_time < LEAST_CPU_SHARE * interval:
            self._blocked_for += interval
        else:
            self._blocked_for = 0
        self._cpu_time = cpu_time
        is_overdue = busy_since is not None and time.monotonic() - busy_since > _MAX_STEP_SECONDS
        self.is_stuck = is_overdue or self._blocked_for >= BLOCKED_SECONDS
