"""Queues that serve tenants round-robin: for workers, for the calls to nodes, and for the event loop itself."""

import asyncio
import collections
import heapq
import itertools
import time
from collections.abc import AsyncIterator, Iterable
from typing import Generic, NamedTuple, TypeVar

T = TypeVar("T")

# This many jobs for single requests may start in one iteration of the event loop, between two rounds of relaying.
_JOBS_PER_ITERATION = 8
_SLICE_SECONDS = 0.005
_NEW_REQUEST_DELAY_SECONDS = 30.0


class _Waiter(NamedTuple):
    sort_time: float
    arrival_index: int
    weight: int
    granted: asyncio.Future[None]


class FairSemaphore:
    """A weighted semaphore that serves its tenants round-robin."""

    def __init__(self, capacity: int) -> None:
        self._free = capacity
        self._waiters: dict[str, list[_Waiter]] = {}  # Each tenant has a heap, and the next tenant comes first.
        self._arrival_indices = itertools.count()

    async def acquire(self, tenant: str, weight: int = 1, *, delay: float = 0) -> None:
        """A tenant's waiters go in the order of arrival plus `delay`, so short jobs pass long ones and none starves."""
        if not self._waiters and weight <= self._free:
            self._free -= weight
            return
        granted = asyncio.get_running_loop().create_future()
        waiter = _Waiter(time.monotonic() + delay, next(self._arrival_indices), weight, granted)
        heapq.heappush(self._waiters.setdefault(tenant, []), waiter)
        self._grant()
        try:
            await granted
        except asyncio.CancelledError:
            self.release(0 if granted.cancelled() else weight)
            raise

    def release(self, weight: int = 1) -> None:
        self._free += weight
        self._grant()

    def _grant(self) -> None:
        while self._waiters:
            tenant, waiters = next(iter(self._waiters.items()))
            waiter = waiters[0]
            if not waiter.granted.cancelled():
                if waiter.weight > self._free:
                    return
                self._free -= waiter.weight
                waiter.granted.set_result(None)
            heapq.heappop(waiters)
            del self._waiters[tenant]
            if waiters:
                self._waiters[tenant] = waiters


class FairQueue(Generic[T]):
    """A queue for one reader. Each tenant's items stay in order, and the tenants are served round-robin."""

    def __init__(self) -> None:
        self._items: dict[str, collections.deque[T]] = {}  # The next tenant comes first.
        self._has_items = asyncio.Event()

    def put(self, tenant: str, item: T) -> None:
        self._items.setdefault(tenant, collections.deque()).append(item)
        self._has_items.set()

    async def get(self) -> T:
        while not self._items:
            self._has_items.clear()
            await self._has_items.wait()
        tenant = next(iter(self._items))
        items = self._items.pop(tenant)
        item = items.popleft()
        if items:
            self._items[tenant] = items
        return item


class LoopPacer:
    """Spreads bookkeeping over iterations of the event loop, so that a burst of it does not hold up the streams."""

    def __init__(self) -> None:
        self._jobs = FairSemaphore(_JOBS_PER_ITERATION)

    async def wait(self, tenant: str, *, is_long: bool = False, is_new: bool = False) -> None:
        """Returns when the caller may do its work.

        Long work gets an iteration to itself. Work for a new request goes after its tenant's other work, so that a
        flood of arrivals cannot keep the admitted requests from finishing.
        """
        weight = _JOBS_PER_ITERATION if is_long else 1
        await self._jobs.acquire(tenant, weight, delay=_NEW_REQUEST_DELAY_SECONDS if is_new else 0)
        asyncio.get_running_loop().call_soon(self._jobs.release, weight)

    async def each(self, items: Iterable[T], tenant: str) -> AsyncIterator[T]:
        """Yields the items, and lets other tasks run whenever the work on them has taken a few milliseconds."""
        slice_started = time.thread_time()
        for item in items:
            if time.thread_time() - slice_started > _SLICE_SECONDS:
                await asyncio.sleep(0)
                await self.wait(tenant)
                slice_started = time.thread_time()
            yield item
