"""Runs blocking calls to the directory or the state store, so that an outage there holds up few requests."""

import asyncio
import logging
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from common_engine.support.errors import first_line
from router.clock import RunningClock
from router.fair_queue import FairSemaphore

log = logging.getLogger("baton.router")

T = TypeVar("T")

_THREADS = 4
_RETRY_SECONDS = 2.0


class CircuitBreaker:
    """After a failure, calls fail at once. Only an occasional one tries again, until one succeeds."""

    def __init__(self, clock: RunningClock, *, timeout_seconds: float, subject: str, consequence: str) -> None:
        """The log names the `subject` when an outage begins and ends, and says what its `consequence` is."""
        self._clock = clock
        self._timeout_seconds = timeout_seconds
        self._subject = subject
        self._consequence = consequence
        self._executor = ThreadPoolExecutor(_THREADS, "blocking-call")
        self._free_threads = FairSemaphore(_THREADS)
        self._is_down = False
        self._retry_at = -math.inf

    async def call(self, tenant: str, function: Callable[[], T]) -> T:
        """Raises OSError during an outage."""
        # The time spent waiting for a thread is no sign of an outage, so it is outside the timeout.
        await self._free_threads.acquire(tenant)
        try:
            if self._is_down and self._clock.now() < self._retry_at:
                raise OSError(f"{self._subject} is unavailable.")
            return await self._try(function)
        finally:
            self._free_threads.release()

    def close(self) -> None:
        self._executor.shutdown(wait=False, cancel_futures=True)

    async def _try(self, function: Callable[[], T]) -> T:
        self._retry_at = self._clock.now() + self._timeout_seconds + _RETRY_SECONDS
        try:
            async with self._clock.timeout(self._timeout_seconds):
                result = await asyncio.wrap_future(self._executor.submit(function))
        except OSError as error:
            if not self._is_down:
                log.warning(f"{self._subject} is unavailable ({first_line(error).rstrip('.')}). {self._consequence}")
            self._is_down = True
            self._retry_at = self._clock.now() + _RETRY_SECONDS
            raise
        if self._is_down:
            log.info(f"{self._subject} is available again.")
        self._is_down = False
        return result
