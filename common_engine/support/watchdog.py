"""Tells a stuck engine from a slow one."""

import threading
import time
from collections.abc import Callable
from functools import partial

# A step's length depends on the model and the machine, but a thread that is at work uses CPU time.
BLOCKED_SECONDS = 2.5
LEAST_CPU_SHARE = 0.01  # a thread that is blocked uses less, even if it wakes now and then
# This catches a thread that spins, and is all there is where a thread's CPU time cannot be read.
_LONGEST_STEP_SECONDS = 600.0


def thread_clock() -> Callable[[], float]:
    """The CPU time of the thread that asks for it, which any thread can then read."""
    if not hasattr(time, "pthread_getcpuclockid"):
        return time.monotonic
    return partial(time.clock_gettime, time.pthread_getcpuclockid(threading.get_ident()))


class Watchdog:
    """`check` is called a few times a second, from another thread."""

    def __init__(self) -> None:
        self.is_stuck = False
        self._busy_since: float | None = None
        self._clock: Callable[[], float] = time.monotonic
        self._cpu_time = 0.0
        self._blocked_for = 0.0

    def watch(self, clock: Callable[[], float]) -> None:
        self._clock = clock

    def set_busy(self, busy: bool) -> None:
        """Each call is also a sign of progress."""
        self._busy_since = time.monotonic() if busy else None
        self._blocked_for = 0

    def check(self, interval: float) -> None:
        """Intervals are added up, rather than read from a clock, so a process that was frozen whole is not stuck."""
        since = self._busy_since
        cpu_time = time.monotonic() if since is None else self._clock()
        self._blocked_for = (
            self._blocked_for + interval if 0 <= cpu_time - self._cpu_time < LEAST_CPU_SHARE * interval else 0
        )
        self._cpu_time = cpu_time
        too_long = since is not None and time.monotonic() - since > _LONGEST_STEP_SECONDS
        self.is_stuck = too_long or self._blocked_for >= BLOCKED_SECONDS
