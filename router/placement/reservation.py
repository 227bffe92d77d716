"""A request's entries in the books, from the moment that it is placed."""

from typing import Generic

from common_engine.protocol.request import SchedulingHints
from common_engine.scheduler.backlog import QueuedPrefill
from router.placement.admission import USABLE_SHARE, Admission
from router.placement.policy import N, Placement, PlacementRequest

_LEAST_PROTECTED_STEPS = 3


class LoadReservation(Generic[N]):
    def __init__(
        self, demand: PlacementRequest, plan: Placement[N], admission: Admission, ticket: int, now: float
    ) -> None:
        way = plan.computing
        self.plan = plan
        # Others may pass it only for as long as that leaves time for all that follows the computing.
        ttft = USABLE_SHARE * demand.time_left - (plan.ttft - way.seconds)
        tpot = _protected_tpot(demand, plan)
        is_remote = plan.prefill is not None
        self.hints = SchedulingHints(
            ttft, tpot, way.turn, ticket, way.cached_tokens, remote_prefill=is_remote, tenant=demand.tenant
        )
        self.choices = demand.choices
        self._admission = admission
        self._tenant = demand.tenant
        self._context = demand.choices * demand.tokens
        self._is_queued = True
        # Its share of a node's time: the prompt, and a seat for as long as it answers.
        seconds = way.work + demand.choices * demand.answer_tokens * plan.tpot / plan.decode.capacity.max_num_seqs
        plan.decode.ledger.book(self.choices, self._context, tpot)
        plan.decode.ledger.await_starts(self.choices, now + plan.ttft)
        way.node.ledger.enqueue(QueuedPrefill(demand.priority, now + way.turn, now + ttft, way.work, ticket))
        self._seconds_per_choice = seconds / self.choices
        admission.count(demand.tenant, sequences=self.choices, seconds=seconds, prompt_seconds=way.work)
        for node in (plan.decode, way.node):
            node.adapters.expect(demand.adapter, now)
        self._keys = demand.keys(plan.decode) if demand.uses_caches else ()
        self._expecting = {plan.decode.cache: now + plan.ttft} | {way.node.cache: now + way.seconds}
        for cache, due in self._expecting.items():
            cache.expect(self._keys, due)

    def add_tokens(self, count: int) -> None:
        self._leave_queue()
        self._context += count
        self.plan.decode.ledger.grow(count)

    def end_choices(self, count: int) -> None:
        if self._is_queued:  # it was given up, so its blocks will not come
            for cache, due in self._expecting.items():
                cache.retract(self._keys, due)
        self._leave_queue()
        context = self._context * count // max(self.choices, 1)
        self.choices -= count
        self._context -= context
        self.plan.decode.ledger.book(-count, -context, self.hints.tpot)
        self._admission.count(self._tenant, sequences=-count, seconds=-count * self._seconds_per_choice)

    def _leave_queue(self) -> None:
        if self._is_queued:
            self._is_queued = False
            self.plan.decode.ledger.await_starts(-self.choices)
            self.plan.computing.node.ledger.dequeue(self.hints.reservation_id)
            self._admission.count(self._tenant, prompt_seconds=-self.plan.computing.work)


def _protected_tpot(demand: PlacementRequest, plan: Placement[N]) -> float:
    """A limit near one step's time would keep all other work off the node, which no single tenant may do."""
    if (demand.tenant and demand.sets_tpot) or plan.tpot > demand.tpot:
        return max(demand.tpot, _LEAST_PROTECTED_STEPS * plan.decode.step_seconds(1, demand.tokens, share=0))
    return demand.tpot
