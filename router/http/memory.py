"""Accounts for the memory that requests hold: the router's budget, a request's reservation, and its unsent output."""

import collections
import pickle
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Generic, TypeVar

from common_engine.protocol.events import Logprobs
from common_engine.support.errors import RequestError
from common_engine.support.sizes import format_size

T = TypeVar("T")

# A tenant may hold at most this many times what is still free, so it can never leave the others without any.
_RATIO_AMONG_TENANTS = 3
_RATIO_OF_LONE_TENANT = 12
# Requests that have been prepared get a higher ratio, so that they can finish while new ones are refused.
_PREPARED_FACTOR = 2
_MAX_SHARE_OF_ONE_REQUEST = 0.4
# A reservation grows by at least this much, so that most tokens need no accounting beyond one addition.
_STEP_BYTES = 4 << 10
_PACKED_BATCH_BYTES = 16 << 10


@dataclass(frozen=True)
class MemoryShares:
    """How `--request-memory` is divided, in bytes."""

    held: int  # Requests in progress hold this share: their bodies, token ids and unsent output.
    threads: int  # The threads that prepare small requests work in this share.
    large_requests: int  # The process that prepares large requests works in this share.
    grammars: int  # The process that checks grammars works in this share.

    @classmethod
    def of(cls, total: int) -> "MemoryShares":
        part = total // 20
        return cls(held=7 * part, threads=3 * part, large_requests=7 * part, grammars=3 * part)


class MemoryBudget:
    """Only the event loop may use it. Nothing waits for memory: a request that finds none is refused."""

    def __init__(self, total: int, *, has_several_tenants: bool = True) -> None:
        self.total = total
        self.used = 0
        self._ratio = _RATIO_AMONG_TENANTS if has_several_tenants else _RATIO_OF_LONE_TENANT
        self._used_by_tenant: collections.Counter[str] = collections.Counter()

    def check_fits(self, size: int) -> None:
        """Refuses a request that would be too large even for an idle router."""
        limit = self.total * _MAX_SHARE_OF_ONE_REQUEST
        if size > limit:
            raise RequestError(
                f"The request needs more than the {format_size(limit)} of the router's memory that one request may "
                "have. Ask for fewer prompts, choices, tokens or logprobs, or raise --request-memory.",
                status=413,
                code="request_too_large",
            )

    def allocate(self, tenant: str, size: int, *, already_held: int, is_prepared: bool) -> None:
        """The larger a request is, the more it must leave free, so large ones never crowd out small ones."""
        self.check_fits(already_held + size)
        ratio = self._ratio * _PREPARED_FACTOR if is_prepared else self._ratio
        must_stay_free = already_held + size + (self._used_by_tenant[tenant] + size) / ratio
        if self.total - self.used - size < must_stay_free:
            message = "The router's memory for requests is full (--request-memory). Try again shortly."
            raise RequestError(message, status=429, code="memory_full")
        self.used += size
        self._used_by_tenant[tenant] += size

    def free(self, tenant: str, size: int) -> None:
        self.used -= size
        self._used_by_tenant[tenant] -= size


class Reservation:
    """The memory that one request holds. `grow` raises a `RequestError` if the budget has no room."""

    def __init__(self, budget: MemoryBudget, tenant: str) -> None:
        self.budget = budget
        self.is_prepared = False
        self._tenant = tenant
        self._needed = 0
        self._allocated = 0
        self._is_closed = False

    def grow(self, size: int) -> None:
        missing = self._needed + size - self._allocated
        if missing > 0 and not self._is_closed:
            step = max(missing, _STEP_BYTES)
            self.budget.allocate(self._tenant, step, already_held=self._allocated, is_prepared=self.is_prepared)
            self._allocated += step
        self._needed += size

    def shrink(self, size: int) -> None:
        self._needed -= size
        spare = self._allocated - self._needed
        if spare > 2 * _STEP_BYTES and not self._is_closed:
            self.budget.free(self._tenant, spare)
            self._allocated -= spare

    def close(self) -> None:
        """Frees everything. A task that is still being cancelled can then allocate nothing more."""
        self.budget.free(self._tenant, self._allocated)
        self._allocated = 0
        self._is_closed = True


def token_object_bytes(logprobs: Logprobs | None) -> int:
    """Estimates the memory that the Python objects of one output token take."""
    if logprobs is None:
        return 500
    return 700 + 120 * len(logprobs.top)


def packed_token_bytes(num_top_logprobs: int | None) -> int:
    """Estimates the memory that one token takes once a `PackedList` has compressed it."""
    if num_top_logprobs is None:
        return 25
    return 50 + 12 * num_top_logprobs


class PackedList(Generic[T]):
    """An append-only list for output, whose size is charged to a reservation if it is given one.

    It keeps all but its latest items pickled and compressed, in a tenth of the memory of the objects themselves.
    """

    def __init__(self, memory: Reservation | None = None) -> None:
        self._memory = memory
        self._batches: list[bytes] = []
        self._latest: list[T] = []
        self._latest_bytes = 0
        self._total_bytes = 0

    def append(self, item: T, size: int) -> None:
        if self._latest_bytes >= _PACKED_BATCH_BYTES:
            batch = zlib.compress(pickle.dumps(self._latest), level=1)
            self._charge(len(batch) - self._latest_bytes)
            self._batches.append(batch)
            self._latest = []
            self._latest_bytes = 0
        self._charge(size)
        self._latest.append(item)
        self._latest_bytes += size

    @property
    def last(self) -> T:
        return self._latest[-1]

    def release(self) -> None:
        """Returns the list's memory to the reservation. Call it once the list has been read."""
        self._charge(-self._total_bytes)

    def __bool__(self) -> bool:
        return bool(self._batches or self._latest)

    def __iter__(self) -> Iterator[T]:
        for batch in self._batches:
            yield from pickle.loads(zlib.decompress(batch))
        yield from self._latest

    def _charge(self, size: int) -> None:
        if self._memory and size > 0:
            self._memory.grow(size)
        elif self._memory:
            self._memory.shrink(-size)
        self._total_bytes += size
