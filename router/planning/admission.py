"""Decides which requests to refuse, and how far a tenant's requests yield to the others'. It reads no clock."""

import collections
import dataclasses
import math
from typing import Any

from common_engine.errors import RequestError
from router.planning.planner import Demand, Plan

MAX_SEQUENCES_PER_NODE = 4096
# Predictions err, so a request is admitted only with this much of its SLOs.
USABLE_SHARE = 0.95
# Those who must give way first get less, which leaves the rest for the others.
_USABLE_WHEN_YIELDING = 0.75
_RECENT_SECONDS = 10.0
_ROUNDING = 1e-6
# An idle node learns nothing, so if it has been misjudged, it needs a request now and then to show it.
# A calibration beside other starting processes can be far off.
_DOUBT, _DOUBT_OF_A_NEW_NODE = 1.5, 5


class Overloaded(RequestError):
    def __init__(self, message: str, reason: str, seconds: float, plan: Plan[Any]) -> None:
        super().__init__(message, status=429, code=reason)
        self.plan = plan  # the best that there was
        self.retry_after = math.ceil(min(max(seconds, 1), 60))


class Admission:
    def __init__(self) -> None:
        # Each tenant's share of the nodes' time, in seconds: of all its requests, and of those with no token yet.
        self._held: dict[str, float] = collections.defaultdict(float)
        self._unstarted: dict[str, float] = collections.defaultdict(float)
        self._tenants_seen: dict[str, float] = {}
        # The most urgent of late, with its time. It is by tenant, or one could outbid all the others.
        self._best_priorities: dict[str, tuple[int, float]] = {}
        self._doubted_at = -math.inf

    def arrive(self, demand: Demand, nodes: int, now: float) -> Demand:
        """With the priority that it really gets, and with how far it yields."""
        tenant, priority = demand.tenant, demand.priority
        self._tenants_seen[tenant] = now
        asking = sum(now - seen < _RECENT_SECONDS for seen in self._tenants_seen.values())
        if is_greedy := asking > 1 and self._held[tenant] > sum(self._held.values()) / asking + _ROUNDING:
            priority = max(priority, 0)
        best, seen = self._best_priorities.get(tenant, (priority, now))
        if is_best := priority <= best or now - seen > _RECENT_SECONDS:
            self._best_priorities[tenant] = priority, now
        yields = is_greedy or not is_best
        return dataclasses.replace(
            demand,
            priority=priority,
            yields=yields,
            usable_share=_USABLE_WHEN_YIELDING if yields else USABLE_SHARE,
            # Behind its own tenant's waiting requests, which lets another tenant's pass.
            yields_seconds=self._unstarted[tenant] / nodes if asking > 1 else 0,
            may_displace=asking == 1,
        )

    def check(self, demand: Demand, plan: Plan[Any], now: float) -> None:
        ledger, computer = plan.decode.ledger, plan.computing.node
        if ledger.sequences + demand.choices > MAX_SEQUENCES_PER_NODE * (_USABLE_WHEN_YIELDING if demand.yields else 1):
            raise Overloaded("The queues are full. Try again shortly.", "queue_full", 1, plan)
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

    def count(self, tenant: str, *, held: float = 0, unstarted: float = 0) -> None:
        """Negative numbers take them off again."""
        self._held[tenant] = max(self._held[tenant] + held, 0)
        self._unstarted[tenant] = max(self._unstarted[tenant] + unstarted, 0)


def _refusal(demand: Demand, plan: Plan[Any], is_idle: bool) -> Overloaded:
    own = {"ttft": (plan.ttft, demand.time_left), "tpot": (plan.tpot, demand.tpot)}
    reason = max(own, key=lambda name: own[name][0] / own[name][1])
    predicted, limit = own[reason][0], own[reason][1] * demand.usable_share
    if predicted <= limit:
        return Overloaded("It would make running requests miss their SLO. Try again shortly.", "others_slo", 1, plan)
    what = "time to first token" if reason == "ttft" else "time per token"
    message = f"Its {what} would be about {predicted * 1e3:.1f} ms, and its SLO safely allows {limit * 1e3:.1f} ms."
    if is_idle:
        message += " Even an idle node would take that long, so loosen the limit or ask for less."
    elif demand.yields:
        message += " It gets less of it, for its low priority or for its key's large share of the nodes."
    return Overloaded(message, f"{reason}_slo", predicted - limit, plan)
