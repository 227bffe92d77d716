"""The router's memory budget for requests, and each request's reservation in it."""

import collections
from dataclasses import dataclass

from common_engine.support.errors import RequestError
from common_engine.support.sizes import format_size

# A tenant may hold at most this many times what is still free, so it can never leave the others without any.
_RATIO_AMONG_TENANTS = 3
_RATIO_OF_LONE_TENANT = 12
# Requests that have been prepared get a higher ratio, so that they can finish while new ones are refused.
_PREPARED_FACTOR = 2
_MAX_SHARE_OF_ONE_REQUEST = 0.4
# A reservation grows by at least this much, so that most tokens need no accounting beyond one addition.
_STEP_BYTES = 4 << 10


@dataclass(frozen=True)
class MemoryPlan:
    """How `--request-memory` is divided, in bytes."""

    held: int  # by requests in progress: their bodies, tokens and unsent output
    threads: int  # as working memory for preparing small requests
    large_requests: int  # as working memory of the process that prepares the others
    grammars: int  # as working memory of the process that checks grammars

    @classmethod
    def of(cls, total: int) -> "MemoryPlan":
        part = total // 20
        return cls(held=7 * part, threads=3 * part, large_requests=7 * part, grammars=3 * part)


class MemoryBudget:
    """Only the event loop may use it. Nothing waits for memory: a request that finds none is refused."""

    def __init__(self, total: int, *, has_several_tenants: bool = True) -> None:
        self.total = total
        self._ratio = _RATIO_AMONG_TENANTS if has_several_tenants else _RATIO_OF_LONE_TENANT
        self.used = 0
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

    def take(self, tenant: str, size: int, *, already_held: int, is_prepared: bool) -> None:
        """The larger a request is, the more it must leave free, so large ones never crowd out small ones."""
        self.check_fits(already_held + size)
        ratio = self._ratio * _PREPARED_FACTOR if is_prepared else self._ratio
        must_stay_free = already_held + size + (self._used_by_tenant[tenant] + size) / ratio
        if self.total - self.used - size < must_stay_free:
            message = "The router's memory for requests is full (--request-memory). Try again shortly."
            raise RequestError(message, status=429, code="memory_full")
        self.used += size
        self._used_by_tenant[tenant] += size

    def give_back(self, tenant: str, size: int) -> None:
        self.used -= size
        self._used_by_tenant[tenant] -= size


class Reservation:
    """The memory that one request holds. `grow` raises a refusal if the budget has no room."""

    def __init__(self, budget: MemoryBudget, tenant: str) -> None:
        self.budget = budget
        self.is_prepared = False
        self._tenant = tenant
        self._needed = 0
        self._taken = 0
        self._is_closed = False

    def grow(self, size: int) -> None:
        missing = self._needed + size - self._taken
        if missing > 0 and not self._is_closed:
            step = max(missing, _STEP_BYTES)
            self.budget.take(self._tenant, step, already_held=self._taken, is_prepared=self.is_prepared)
            self._taken += step
        self._needed += size

    def shrink(self, size: int) -> None:
        self._needed -= size
        spare = self._taken - self._needed
        if spare > 2 * _STEP_BYTES and not self._is_closed:
            self.budget.give_back(self._tenant, spare)
            self._taken -= spare

    def close(self) -> None:
        """Gives everything back. Tasks that are still being cancelled can then take nothing more."""
        self.budget.give_back(self._tenant, self._taken)
        self._taken = 0
        self._is_closed = True
