"""Admission control: decides which requests are shed with status 429.

`Admission` sheds a request that is predicted to miss an SLO or finds the queue full. `AbandonmentLimiter` sheds one
whose client would probably time out. A tenant is an API key. Neither class reads a clock.
"""

import collections
import dataclasses
import math
import statistics
from collections.abc import Sequence
from typing import Any, NamedTuple

from common_engine.protocol.request import BACKGROUND_TENANT
from common_engine.support.errors import RequestError
from router.placement.estimates import Placement, PlacementRequest
from router.placement.node_view import NodeView, TenantLoad

MAX_SEQUENCES_PER_NODE = 4096
QUEUE_FULL = "The queues are full. Try again shortly."
# Predictions err, so a request is admitted only if its predicted latencies are within this share of its SLOs.
MAX_SLO_RATIO = 0.95
# Requests that are shed first may use only this share of their SLOs, which leaves the rest for the others.
_SHED_FIRST_RATIO = 0.75
_RECENT_SECONDS = 10.0
_ROUNDING_ERROR = 1e-6
# An idle node measures no steps, so it would never correct a step-time model that is too pessimistic. It therefore
# gets an occasional probe: a request that is predicted at up to this many times its SLO.
_PROBE_SLO_RATIO = 1.5
# A new node has only its calibration, which can be far off if other processes were starting beside it.
_NEW_NODE_PROBE_SLO_RATIO = 5
# These two factors balance when about one admitted request in fifty is late.
_TTFT_SCALE_AFTER_MISS = 0.95
_TTFT_SCALE_AFTER_HIT = 1.001
_MIN_TTFT_SCALE = 0.5
# The scale also recovers with time, or it would stay low while nothing is admitted.
_TTFT_SCALE_RECOVERY_PER_SECOND = 0.001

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


class Overloaded(RequestError):
    """A request was shed. The error carries the best placement that was found, for the log and the metrics."""

    def __init__(self, message: str, placement: Placement[Any], *, code: str, retry_after: float = 1) -> None:
        super().__init__(message, status=429, code=code)
        self.placement = placement
        self.retry_after = math.ceil(min(max(retry_after, 1), 60))


class TtftMargin:
    """Shrinks the share of the TTFT SLO that placement may use while admitted requests are late.

    This feedback covers the delays that no prediction foresees.
    """

    def __init__(self) -> None:
        self._scale = 1.0
        self._updated_at = 0.0

    def scale(self, now: float) -> float:
        return min(self._scale + (now - self._updated_at) * _TTFT_SCALE_RECOVERY_PER_SECOND, 1)

    def observe(self, *, met_slo: bool, now: float) -> None:
        factor = _TTFT_SCALE_AFTER_HIT if met_slo else _TTFT_SCALE_AFTER_MISS
        self._scale = min(max(self.scale(now) * factor, _MIN_TTFT_SCALE), 1)
        self._updated_at = now


@dataclasses.dataclass
class _TenantUsage:
    weight: float = 1
    num_sequences: int = 0
    node_seconds: float = 0  # Its requests in progress are predicted to take this much of the nodes' time.
    prefill_seconds: float = 0  # Its prompts that have no output token yet need this much compute.
    last_request_at: float = -math.inf
    best_priority: float = math.inf  # This is the most urgent priority that it has sent recently.
    best_priority_at: float = -math.inf

    def is_active(self, now: float) -> bool:
        return self.num_sequences != 0 or now - self.last_request_at < _RECENT_SECONDS


class Admission:
    def __init__(self) -> None:
        self._usage = collections.defaultdict[str, _TenantUsage](_TenantUsage)
        self._ttft_margins = collections.defaultdict[str, TtftMargin](TtftMargin)
        self._last_probe_at = -math.inf

    def set_margins(
        self, request: PlacementRequest, num_decode_nodes: int, num_prefill_nodes: int, now: float
    ) -> PlacementRequest:
        """Notes the request's arrival. Returns it with the share of its SLOs that it may use, and its tenant's load."""
        usage = self._usage[request.tenant]
        usage.weight = request.tenant_weight
        usage.last_request_at = now
        if request.priority <= usage.best_priority or now - usage.best_priority_at > _RECENT_SECONDS:
            usage.best_priority = request.priority
            usage.best_priority_at = now
        has_low_priority = request.priority > usage.best_priority
        rivals = (other for tenant, other in self._usage.items() if tenant not in (request.tenant, BACKGROUND_TENANT))
        active = [usage, *(other for other in rivals if other.is_active(now))]
        share = usage.weight / sum(other.weight for other in active)
        total_seconds = sum(other.node_seconds for other in active)
        is_over_share = usage.node_seconds > share * total_seconds + _ROUNDING_ERROR
        is_shed_first = is_over_share or has_low_priority
        if is_shed_first:
            max_slo_ratio = _SHED_FIRST_RATIO
        elif len(active) > 1 and not usage.num_sequences:
            # Other tenants may have filled the nodes up to the usual ratio, so only the margin is left for this one.
            max_slo_ratio = 1
        else:
            max_slo_ratio = MAX_SLO_RATIO
        tenant_load = None
        if len(active) > 1:
            tenant_load = TenantLoad(
                share=share,
                num_sequences=usage.num_sequences / num_decode_nodes,
                prefill_seconds=usage.prefill_seconds / (num_decode_nodes + num_prefill_nodes),
            )
        return dataclasses.replace(
            request,
            ttft_scale=self._ttft_margins[request.tenant].scale(now),
            max_slo_ratio=max_slo_ratio,
            is_shed_first=is_shed_first,
            has_low_priority=has_low_priority,
            tenant_load=tenant_load,
        )

    def check(self, request: PlacementRequest, placement: Placement[Any], num_decode_nodes: int, now: float) -> None:
        """Raises `Overloaded` unless the request may run with this placement."""
        decode = placement.decode
        prefill_node = placement.prefill_estimate.node
        if request.has_low_priority:
            room = MAX_SEQUENCES_PER_NODE * _SHED_FIRST_RATIO - decode.load.num_sequences
        else:
            room = self._queue_room_on(decode, request.tenant, num_decode_nodes)
        if request.num_choices > room:
            raise Overloaded(QUEUE_FULL, placement, code="queue_full")
        if placement.slo_ratio <= request.max_slo_ratio:
            return
        is_idle = not decode.load.num_sequences and not prefill_node.load.num_queued_prompts
        if is_idle:
            # There is no other request to delay and no queue to misjudge, so the request needs no margin.
            slo_ratio = max((request.waited + placement.ttft) / request.ttft, placement.tpot / request.tpot)
            if slo_ratio <= 1:
                return
            is_measured = decode.is_measured and prefill_node.is_measured
            probe_ratio = _PROBE_SLO_RATIO if is_measured else _NEW_NODE_PROBE_SLO_RATIO
            if slo_ratio < probe_ratio and now - self._last_probe_at > _RECENT_SECONDS:
                self._last_probe_at = now
                return
        raise _slo_error(request, placement, is_idle=is_idle)

    def queue_room(self, tenant: str, decode_nodes: Sequence[NodeView]) -> int:
        """Returns an upper bound on the sequences that this tenant could add. It is far cheaper than a placement."""
        return sum(self._queue_room_on(node, tenant, len(decode_nodes)) for node in decode_nodes)

    def add_usage(
        self, tenant: str, *, num_sequences: int = 0, node_seconds: float = 0, prefill_seconds: float = 0
    ) -> None:
        """Charges a tenant for work in progress. Negative numbers release it."""
        usage = self._usage[tenant]
        usage.num_sequences += num_sequences
        usage.node_seconds = max(usage.node_seconds + node_seconds, 0)
        usage.prefill_seconds = max(usage.prefill_seconds + prefill_seconds, 0)

    def observe_ttft(self, tenant: str, ttft: float, slo: float, now: float) -> None:
        if slo < math.inf:
            self._ttft_margins[tenant].observe(met_slo=ttft <= slo, now=now)

    def _queue_room_on(self, node: NodeView, tenant: str, num_decode_nodes: int) -> int:
        room = max(MAX_SEQUENCES_PER_NODE - node.load.num_sequences, 0)
        if not tenant:
            return room
        # The queue has as many slots again in reserve, so that one tenant cannot lock the others out. A tenant may use
        # them only while it holds fewer slots than are free, which always leaves some for the next tenant.
        num_free = 2 * MAX_SEQUENCES_PER_NODE - node.load.num_sequences
        num_held = self._usage[tenant].num_sequences // num_decode_nodes
        return max(room, (num_free - num_held) // 2)


def _slo_error(request: PlacementRequest, placement: Placement[Any], *, is_idle: bool) -> Overloaded:
    """Builds the error that names the SLO which the request would miss by most."""
    ttft_limit = request.ttft_limit(placement.prefill_estimate.compute_seconds)
    if placement.ttft / ttft_limit >= placement.tpot / request.tpot:
        code = "ttft_slo"
        metric = "time to first token"
        excess = placement.ttft - ttft_limit * request.max_slo_ratio
        predicted = request.waited + placement.ttft
        slo = request.ttft
    else:
        code = "tpot_slo"
        metric = "time per token"
        excess = placement.tpot - request.tpot * request.max_slo_ratio
        predicted = placement.tpot
        slo = request.tpot
    if excess <= 0:
        message = "It would make running requests miss their SLO. Try again shortly."
        return Overloaded(message, placement, code="others_slo")
    relation = "over" if predicted > slo else "too close to"
    message = f"Its {metric} would be about {predicted * 1e3:.1f} ms, which is {relation} its SLO of {slo * 1e3:g} ms."
    if is_idle:
        message += " Even an idle node would take that long, so loosen the limit or ask for less."
    elif request.is_shed_first:
        message += " It must keep a wider margin, for its low priority or for its key's large share of the nodes."
    return Overloaded(message, placement, code=code, retry_after=excess)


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

    def is_below_limit(self, tenant: str) -> bool:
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
