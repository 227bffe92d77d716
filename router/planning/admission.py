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
# An idle node learns nothing, so if it has been misjudged, it needs a request now and then to show it.
_DOUBT = 1.5


class Overloaded(RequestError):
    def __init__(self, message: str, reason: str, seconds: float) -> None:
        super().__init__(message, status=429, code=reason)
        self.retry_after = math.ceil(min(max(seconds, 1), 60))


class Admission:
    def __init__(self) -> None:
        self._open: collections.Counter[str] = collections.Counter()  # sequences, by tenant
        self._unstarted_seconds: dict[str, float] = collections.defaultdict(float)
        self._tenants_seen: dict[str, float] = {}
        # The most urgent of late, with its time. It is by tenant, or one could outbid all the others.
        self._best_priorities: dict[str, tuple[int, float]] = {}
        self._doubted_at = -math.inf

    def arrive(self, demand: Demand, now: float) -> Demand:
        """With the priority that it really gets, and with how far it yields."""
        tenant, priority = demand.tenant, demand.priority
        self._tenants_seen[tenant] = now
        if is_greedy := self._is_greedy(tenant, now):
            priority = max(priority, 0)
        best, seen = self._best_priorities.get(tenant, (priority, now))
        if is_best := priority <= best or now - seen > _RECENT_SECONDS:
            self._best_priorities[tenant] = priority, now
        return dataclasses.replace(
            demand,
            priority=priority,
            usable_share=USABLE_SHARE if is_best and not is_greedy else _USABLE_WHEN_YIELDING,
            # Behind its own tenant's waiting requests, which lets another tenant's pass.
            yields_seconds=self._unstarted_seconds[tenant] if tenant else 0,
        )

    def check(self, demand: Demand, plan: Plan[Any], now: float) -> None:
        ledger, yields = plan.decode.ledger, demand.usable_share < USABLE_SHARE
        if ledger.sequences + demand.choices > MAX_SEQUENCES_PER_NODE * (_USABLE_WHEN_YIELDING if yields else 1):
            raise Overloaded("The queues are full. Try again shortly.", "queue_full", 1)
        is_idle = not (ledger.sequences or plan.computing.node.ledger.queued_prompts)
        if plan.strain <= (1 if is_idle else demand.usable_share):
            return
        if is_idle and plan.strain < _DOUBT and now - self._doubted_at > _RECENT_SECONDS:
            self._doubted_at = now
            return
        raise _refusal(demand, plan)

    def count(self, tenant: str, sequences: int = 0, unstarted_seconds: float = 0) -> None:
        """Negative numbers take them off again."""
        self._open[tenant] += sequences
        self._unstarted_seconds[tenant] = (
            max(self._unstarted_seconds[tenant] + unstarted_seconds, 0) if self._open[tenant] else 0
        )

    def _is_greedy(self, tenant: str, now: float) -> bool:
        """Whether it holds more than an equal share, among the tenants that have asked lately."""
        asking = sum(now - seen < _RECENT_SECONDS for seen in self._tenants_seen.values())
        return asking > 1 and self._open[tenant] > self._open.total() / asking


def _refusal(demand: Demand, plan: Plan[Any]) -> Overloaded:
    shares = {"ttft": plan.ttft / demand.ttft, "tpot": plan.tpot / demand.tpot}
    reason = max(shares, key=shares.__getitem__)
    if shares[reason] < plan.strain:
        return Overloaded("It would make running requests miss their SLO. Try again shortly.", "others_slo", 1)
    what, predicted, limit = (
        ("time to first token", plan.ttft, demand.ttft)
        if reason == "ttft"
        else ("time per token", plan.tpot, demand.tpot)
    )
    message = f"Its {what} would be about {predicted * 1e3:.0f} ms, and its SLO safely allows {limit * 1e3:.0f} ms."
    return Overloaded(message, f"{reason}_slo", predicted - limit)
