"""Decides which requests to refuse, and how far a tenant's requests yield to the others'. It reads no clock."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any

from common_engine.support.errors import RequestError
from router.placement.node_view import NodeView, TenantLoad
from router.placement.policy import Placement, PlacementRequest

MAX_SEQUENCES_PER_NODE = 4096
QUEUE_FULL = "The queues are full. Try again shortly."
# Predictions err, so a request is admitted only with this much of its SLOs.
USABLE_SHARE = 0.95
# Those who must give way first get less, which leaves the rest for the others.
_USABLE_WHEN_YIELDING = 0.75
_RECENT_SECONDS = 10.0
_ROUNDING = 1e-6
# An idle node learns nothing, so if it has been misjudged, it needs a request now and then to show it.
# A calibration beside other starting processes can be far off.
_DOUBT = 1.5
_DOUBT_OF_A_NEW_NODE = 5


class Overloaded(RequestError):
    def __init__(self, message: str, reason: str, seconds: float, plan: Placement[Any]) -> None:
        super().__init__(message, status=429, code=reason)
        self.plan = plan  # the best that there was
        self.retry_after = math.ceil(min(max(seconds, 1), 60))


@dataclasses.dataclass
class _Tenant:
    sequences: int = 0
    seconds: float = 0  # of the nodes' time, that its requests are expected to take
    prompt_seconds: float = 0  # of the nodes' time, that its prompts with no token yet need
    last_request_at: float = -math.inf
    best_priority: float = math.inf  # the most urgent that it has sent lately
    best_priority_at: float = -math.inf


class Admission:
    def __init__(self) -> None:
        self._tenants = collections.defaultdict[str, _Tenant](_Tenant)
        self._doubted_at = -math.inf

    def arrive(self, demand: PlacementRequest, decoders: int, prefillers: int, now: float) -> PlacementRequest:
        """Returns the demand with the share of its limits that it may use, and with its tenant's load."""
        tenant = self._tenants[demand.tenant]
        tenant.last_request_at = now
        active = [t for t in self._tenants.values() if t.sequences or now - t.last_request_at < _RECENT_SECONDS]
        is_over_share = tenant.seconds * len(active) > sum(other.seconds for other in active) + _ROUNDING
        if demand.priority <= tenant.best_priority or now - tenant.best_priority_at > _RECENT_SECONDS:
            tenant.best_priority = demand.priority
            tenant.best_priority_at = now
        has_low_priority = demand.priority > tenant.best_priority
        yields = is_over_share or has_low_priority
        load = TenantLoad(len(active), tenant.sequences / decoders, tenant.prompt_seconds / (decoders + prefillers))
        if yields:
            usable_share = _USABLE_WHEN_YIELDING
        elif len(active) > 1 and not tenant.sequences:
            # The others may have been admitted up to the usual share, so the margin is all that is left for it.
            usable_share = 1
        else:
            usable_share = USABLE_SHARE
        return dataclasses.replace(
            demand,
            yields=yields,
            has_low_priority=has_low_priority,
            usable_share=usable_share,
            tenant_load=load if len(active) > 1 else None,
        )

    def queue_room(self, tenant: str, decoders: Sequence[NodeView]) -> int:
        """At most how many more sequences this tenant could be admitted with. It costs far less than a plan."""
        return sum(self._room_on(node, tenant, len(decoders)) for node in decoders)

    def _room_on(self, node: NodeView, tenant: str, decoders: int) -> int:
        room = max(MAX_SEQUENCES_PER_NODE - node.ledger.sequences, 0)
        if not tenant:
            return room
        # So that one key cannot lock the others out, the queue has as many places again in reserve. A key may use
        # them only while it holds fewer places than are left, which always leaves some for the next key.
        left = 2 * MAX_SEQUENCES_PER_NODE - node.ledger.sequences
        return max(room, (left - self._tenants[tenant].sequences // decoders) // 2)

    def check(self, demand: PlacementRequest, plan: Placement[Any], decoders: int, now: float) -> None:
        ledger = plan.decode.ledger
        computer = plan.computing.node
        if demand.has_low_priority:
            room = MAX_SEQUENCES_PER_NODE * _USABLE_WHEN_YIELDING - ledger.sequences
        else:
            room = self._room_on(plan.decode, demand.tenant, decoders)
        if demand.choices > room:
            raise Overloaded(QUEUE_FULL, "queue_full", 1, plan)
        if plan.strain <= demand.usable_share:
            return
        if is_idle := not (ledger.sequences or computer.ledger.queued_prompts):
            # With nobody to harm and no queue to misjudge, it gets its whole limits.
            strain = max((demand.waited + plan.ttft) / demand.ttft, plan.tpot / demand.tpot)
            if strain <= 1:
                return
            doubt = _DOUBT if plan.decode.is_proven and computer.is_proven else _DOUBT_OF_A_NEW_NODE
            if strain < doubt and now - self._doubted_at > _RECENT_SECONDS:
                self._doubted_at = now
                return
        raise _refusal(demand, plan, is_idle)

    def count(self, tenant: str, *, sequences: int = 0, seconds: float = 0, prompt_seconds: float = 0) -> None:
        """Negative numbers take them off again."""
        counts = self._tenants[tenant]
        counts.sequences += sequences
        counts.seconds = max(counts.seconds + seconds, 0)
        counts.prompt_seconds = max(counts.prompt_seconds + prompt_seconds, 0)


def _refusal(demand: PlacementRequest, plan: Placement[Any], is_idle: bool) -> Overloaded:
    if plan.ttft / demand.time_left >= plan.tpot / demand.tpot:
        code = "ttft_slo"
        what = "time to first token"
        excess = plan.ttft - demand.time_left * demand.usable_share
        predicted = demand.waited + plan.ttft
        limit = demand.ttft
    else:
        code = "tpot_slo"
        what = "time per token"
        excess = plan.tpot - demand.tpot * demand.usable_share
        predicted = plan.tpot
        limit = demand.tpot
    if excess <= 0:
        return Overloaded("It would make running requests miss their SLO. Try again shortly.", "others_slo", 1, plan)
    relation = "over" if predicted > limit else "too close to"
    message = f"Its {what} would be about {predicted * 1e3:.1f} ms, which is {relation} its SLO of {limit * 1e3:g} ms."
    if is_idle:
        message += " Even an idle node would take that long, so loosen the limit or ask for less."
    elif demand.yields:
        message += " It must keep a wider margin, for its low priority or for its key's large share of the nodes."
    return Overloaded(message, code, excess, plan)
