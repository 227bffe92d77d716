"""Shortens the queue of a tenant whose clients time out in it. It reads no clock.

In a queue that is longer than its clients will wait, every request reaches a node just before its client leaves, so
none finishes, and the retries keep it that way. The hang-ups show how long a queue the clients can bear. A tenant
whose clients wait is never limited.
"""

import collections
import math
import statistics
from dataclasses import dataclass, field
from typing import NamedTuple

from common_engine.support.errors import RequestError

# A tenant is limited once so many of its latest requests were abandoned.
_WINDOW = 64
_ABANDONED_IN_WINDOW = 48
# A client that leaves sooner than this has changed its mind, as editors do on each keystroke.
_MIN_WAIT_SECONDS = 0.5
# A request has queued for too long if it had no token for this share of the time that its client waited.
_QUEUED_SHARE = 0.25
_MIN_LIMIT = 2
_GROWTH_PER_QUICK_REQUEST = 0.5
# A limit is lifted when no client has been refused or has hung up for this long, which is above Retry-After.
_CALM_SECONDS = 2.0
# It is also lifted this many client timeouts after the last hang-up, since the clients may now be patient ones.
_TIMEOUTS_REMEMBERED = 20


class Arrival(NamedTuple):
    time: float
    queue_length: int  # the tenant's requests in progress, this one included


class _HangUp(NamedTuple):
    queue_length: int
    waited: float


@dataclass
class _Tenant:
    in_progress: int = 0
    limit: float = math.inf
    client_timeout: float = 0
    last_hang_up_at: float = -math.inf
    last_refusal_at: float = -math.inf
    outcomes: collections.deque[_HangUp | None] = field(default_factory=lambda: collections.deque(maxlen=_WINDOW))


class AbandonmentLimiter:
    def __init__(self) -> None:
        self._tenants = collections.defaultdict[str, _Tenant](_Tenant)

    def has_free_place(self, tenant: str) -> bool:
        """Whether the tenant is limited, and is below its limit."""
        state = self._tenants[tenant]
        return state.in_progress < state.limit < math.inf

    def check(self, tenant: str, arrived: float, now: float) -> None:
        state = self._tenants[tenant]
        if state.limit == math.inf:
            return
        is_calm = now - max(state.last_hang_up_at, state.last_refusal_at) > _CALM_SECONDS
        if is_calm or now - state.last_hang_up_at > _TIMEOUTS_REMEMBERED * state.client_timeout:
            state.limit = math.inf
            state.outcomes.clear()
        elif state.in_progress >= state.limit or now - arrived > _QUEUED_SHARE * state.client_timeout:
            state.last_refusal_at = now
            message = (
                f"Clients have been giving up after {state.client_timeout:.1f} s, "
                "and this request would probably take longer. Try again shortly."
            )
            raise RequestError(message, status=429, code="clients_time_out")

    def arrive(self, tenant: str, arrived: float, now: float) -> Arrival:
        """Admits a request, which must then `leave`."""
        self.check(tenant, arrived, now)
        state = self._tenants[tenant]
        state.in_progress += 1
        return Arrival(arrived, state.in_progress)

    def leave(self, tenant: str, arrival: Arrival, now: float, *, delay: float | None, has_hung_up: bool) -> None:
        """`delay` is how long the request took to start, or None if it never did."""
        state = self._tenants[tenant]
        state.in_progress -= 1
        waited = now - arrival.time
        queued = waited if delay is None else delay
        if has_hung_up and queued >= max(_MIN_WAIT_SECONDS, _QUEUED_SHARE * waited):
            state.outcomes.append(_HangUp(arrival.queue_length, waited))
            state.last_hang_up_at = now
            _tighten_limit(state)
        elif delay is not None:
            state.outcomes.append(None)
            if delay < _QUEUED_SHARE * state.client_timeout:
                state.limit += _GROWTH_PER_QUICK_REQUEST


def _tighten_limit(state: _Tenant) -> None:
    """The limit becomes half of the shortest queues that were too long."""
    hang_ups = [outcome for outcome in state.outcomes if outcome]
    if len(hang_ups) >= _ABANDONED_IN_WINDOW:
        too_long = sorted(hang_up.queue_length for hang_up in hang_ups)[len(hang_ups) // 10]
        state.limit = max(min(state.limit, too_long / 2), _MIN_LIMIT)
        state.client_timeout = statistics.median(hang_up.waited for hang_up in hang_ups)
        state.outcomes.clear()
