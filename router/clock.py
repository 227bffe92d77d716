"""A clock that stands still while the router is stalled, so that its own stalls count against no node or client."""

import asyncio
import contextlib
import math
import time
from collections.abc import AsyncIterator, Callable
from typing import Any, NoReturn

_TICK_SECONDS = 0.1
# One iteration of the event loop counts for at most this long. A deadline therefore spans many iterations however slow
# they are, and a reply that has already arrived is read before the deadline passes.
_MAX_ITERATION_SECONDS = 0.2
# Keep-alives take four seconds to close a connection, so a stall shorter than this is harmless.
_STALL_SECONDS = 1.0
# The router notices within this time that a connection was closed while it was stalled.
_RECOVERY_SECONDS = 5.0


class RunningClock:
    """Counts the seconds in which the event loop has been running. It advances only while `run` runs."""

    def __init__(self) -> None:
        self._seconds = 0.0
        self._last_tick = time.monotonic()
        self._last_stall = -math.inf

    def now(self) -> float:
        return self._seconds + min(time.monotonic() - self._last_tick, _MAX_ITERATION_SECONDS)

    @property
    def stalled_recently(self) -> bool:
        """Whether a broken connection could be the router's own fault."""
        has_just_resumed = time.monotonic() - self._last_tick > _STALL_SECONDS
        return has_just_resumed or self.now() - self._last_stall < _RECOVERY_SECONDS

    async def run(self) -> NoReturn:
        self._last_tick = time.monotonic()
        while True:
            await asyncio.sleep(_TICK_SECONDS)
            tick = time.monotonic()
            elapsed = tick - self._last_tick
            self._last_tick = tick
            self._seconds += min(elapsed, _MAX_ITERATION_SECONDS)
            if elapsed > _STALL_SECONDS:
                self._last_stall = self._seconds

    async def wait(self, future: asyncio.Future[Any], deadline: float) -> bool:
        """Waits until the future is done or this clock reaches the deadline. Returns whether it is done."""
        while not future.done() and self.now() < deadline:
            await asyncio.wait([future], timeout=max(deadline - self.now(), _TICK_SECONDS))
        return future.done()

    @contextlib.asynccontextmanager
    async def timeout(self, seconds: float) -> AsyncIterator[None]:
        """Works like `asyncio.timeout`, but measures the time on this clock."""
        async with asyncio.timeout(None) as timeout:
            timer = Timer(self, seconds, lambda: timeout.reschedule(0))
            try:
                yield
            finally:
                timer.cancel()


class Timer:
    """Calls back once the clock has advanced by the given number of seconds."""

    def __init__(self, clock: RunningClock, seconds: float, callback: Callable[[], None]) -> None:
        self._clock = clock
        self._deadline = clock.now() + seconds
        self._callback = callback
        self._handle = asyncio.get_running_loop().call_later(seconds, self._check)

    def cancel(self) -> None:
        self._handle.cancel()

    def _check(self) -> None:
        remaining = self._deadline - self._clock.now()
        if remaining > 0:
            self._handle = asyncio.get_running_loop().call_later(max(remaining, _TICK_SECONDS), self._check)
        else:
            self._callback()
