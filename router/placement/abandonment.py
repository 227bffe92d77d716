"""Admission control for a tenant whose clients time out in the queue."""

import collections
import dataclasses
import math
import statistics
from typing import NamedTuple

from common_engine.support.errors import RequestError

# A tenant gets a concurrency limit once this many of its latest requests were abandoned.
_ABANDONED_IN_WINDOW = 48
_ABANDONMENT_WINDOW = 64
# A client that disconnects sooner than this has changed its mind, as editors do on each keystroke.
_MIN_CLIENT_TIMEOUT_SECONDS = 0.5
# A request has queued for too long if it had no token for this share of the time that its client waited.
_MAX_QUEUED_SHARE = 0.25
_MIN_CONCURRENCY_LIMIT = 2
_LIMIT_GROWTH_PER_QUICK_REQUEST = 0.5
# A limit is lifted when no request has been shed or abandoned for this long, which is longer than Retry-After.
_CALM_SECONDS = 2.0
# It is also lifted this many client timeouts after the last abandoned request, as the clients may have changed.
_LIMIT_LIFETIME_IN_TIMEOUTS = 20


class Arrival(NamedTuple):
    time: float
    queue_length: int  # This counts the tenant's requests in progress, the new one included.


class _Abandonment(NamedTuple):
    queue_length: int
    waited: float


@dataclasses.dataclass
class _TenantConcurrency:
    num_in_progress: int = 0
    limit: float = math.inf
    client_timeout: float = 0
    last_abandoned_at: float = -math.inf
    last_shed_at: float = -math.inf
    # These are its latest requests, with None for each one that was not abandoned.
    outcomes: collections.deque[_Abandonment | None] = dataclasses.field(
        default_factory=lambda: collections.deque(maxlen=_ABANDONMENT_WINDOW)
    )

    def tighten_limit(self) -> None:
        """If most requests were abandoned, sets the limit to half of the shortest queues that were too long."""
        abandoned = [outcome for outcome in self.outcomes if outcome]
        if len(abandoned) < _ABANDONED_IN_WINDOW:
            return
        queue_lengths = sorted(outcome.queue_length for outcome in abandoned)
        tenth_percentile = queue_lengths[len(abandoned) // 10]
        self.limit = max(min(self.limit, tenth_percentile / 2), _MIN_CONCURRENCY_LIMIT)
        self.client_timeout = statistics.median(outcome.waited for outcome in abandoned)
        self.outcomes.clear()


class AbandonmentLimiter:
    """An adaptive concurrency limit for each tenant whose clients time out in the queue.

    In a queue that is longer than its clients will wait, every request reaches a node just before its client leaves.
    So none finishes, and the retries keep it that way. The disconnects show how long a queue the clients can bear. A
    tenant whose clients wait is never limited.
    """

    def __init__(self) -> None:
        self._tenants = collections.defaultdict[str, _TenantConcurrency](_TenantConcurrency)

    def has_free_place(self, tenant: str) -> bool:
        """Whether the tenant has a limit, and is below it."""
        state = self._tenants[tenant]
        return state.num_in_progress < state.limit < math.inf

    def check(self, tenant: str, arrived: float, now: float) -> None:
        """Raises if the tenant is at its limit, or if it has one and this request has already waited too long."""
        state = self._tenants[tenant]
        if state.limit == math.inf:
            return
        is_calm = now - max(state.last_abandoned_at, state.last_shed_at) > _CALM_SECONDS
        has_expired = now - state.last_abandoned_at > _LIMIT_LIFETIME_IN_TIMEOUTS * state.client_timeout
        if is_calm or has_expired:
            state.limit = math.inf
            state.outcomes.clear()
        elif state.num_in_progress >= state.limit or now - arrived > _MAX_QUEUED_SHARE * state.client_timeout:
            state.last_shed_at = now
            message = (
                f"Clients have been giving up after {state.client_timeout:.1f} s, "
                "and this request would probably take longer. Try again shortly."
            )
            raise RequestError(message, status=429, code="clients_time_out")

    def arrive(self, tenant: str, arrived: float, now: float) -> Arrival:
        """Admits a request or raises. The caller must call `leave` when an admitted request ends."""
        self.check(tenant, arrived, now)
        state = self._tenants[tenant]
        state.num_in_progress += 1
        return Arrival(arrived, state.num_in_progress)

    def leave(self, tenant: str, arrival: Arrival, now: float, *, delay: float | None, has_hung_up: bool) -> None:
        """`delay` is how long the request took to start, or None if it never did."""
        state = self._tenants[tenant]
        state.num_in_progress -= 1
        waited = now - arrival.time
        queued = waited if delay is None else delay
        if has_hung_up and queued >= max(_MIN_CLIENT_TIMEOUT_SECONDS, _MAX_QUEUED_SHARE * waited):
            state.outcomes.append(_Abandonment(arrival.queue_length, waited))
            state.last_abandoned_at = now
            state.tighten_limit()
        elif delay is not None:
            state.outcomes.append(None)
            if delay < _MAX_QUEUED_SHARE * state.client_timeout:
                state.limit += _LIMIT_GROWTH_PER_QUICK_REQUEST
