"""A node with the real scheduler, whose steps only take time."""

import math
from collections.abc import Callable
from functools import partial

from baton.simulation.clock import Clock
from baton.simulation.costs import NodeCosts
from common_engine.node.cache_log import CacheLog
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier
from common_engine.protocol.events import Event
from common_engine.protocol.request import Request
from common_engine.scheduling.outlook import Outlook
from common_engine.scheduling.plan import ChunkResult, Plan
from common_engine.scheduling.scheduler import Scheduler, SchedulerConfig
from common_engine.scheduling.sequence import Sequence, State
from common_engine.scheduling.step_time import Work
from router.planning.node_view import NodeView

FINGERPRINT = "simulated"
# Like steps are run as one for at most this long, so that the context's growth is followed closely enough.
_LONGEST_RUN_SECONDS = 0.5


class SimulatedNode(NodeView):
    """It is also the router's view of itself, which learns of it only through `report`."""

    def __init__(self, clock: Clock, costs: NodeCosts) -> None:
        super().__init__()
        self.step_time, self.capacity = costs
        capacity = costs.capacity
        limits = (capacity.blocks, capacity.block_size, capacity.max_num_seqs, capacity.max_num_batched_tokens)
        self.scheduler = Scheduler(SchedulerConfig(*limits, enable_prefix_caching=True, fingerprint=FINGERPRINT))
        self.scheduler.step_time = costs.step_time
        self.listeners: dict[int, Callable[[Event], None]] = {}
        self._clock = clock
        self._log = CacheLog()
        self._plan: Plan | None = None
        self._begun = self._seconds = 0.0
        self._repeats = 0
        self._is_due = False

    def add(self, request_id: int, request: Request, listener: Callable[[Event], None], *, fetch: bool) -> None:
        self.listeners[request_id] = listener
        self.scheduler.add(request_id, request, fetch=fetch, now=self._clock.now)
        self.wake()

    def wake(self) -> None:
        """Something has changed, so the next step is not like the last."""
        now = self._clock.now
        if self._plan is None and not self._is_due:
            self._is_due = True
            self._clock.at(now, self._begin_step)
        elif self._plan and (repeats := math.floor((now - self._begun) / self._seconds)) < self._repeats:
            self._end_after(self._plan, repeats)

    def report(self) -> None:
        for kind, key, _ in self.scheduler.pool.take_changes():
            if kind != "released":
                self._log.note(key, Tier.POOL, kind != "evicted")
        update, now = pb.CacheUpdate(), self._clock.now
        self._log.write_update(update, self.cache.last_event)
        self.cache.apply(update, now)
        self.ledger.observe(
            Outlook.of(self.scheduler, now), now, (now - self._begun) % self._seconds if self._plan else 0
        )

    def _begin_step(self) -> None:
        self._is_due = False
        plan = self.scheduler.schedule(self._clock.now)
        if plan.chunks:
            work = Work.of(plan.chunks)
            self._plan, self._begun, self._seconds = plan, self._clock.now, max(self.step_time.seconds(*work), 1e-9)
            self._end_after(plan, self._like_steps(work))
        self._deliver(plan.events)

    def _like_steps(self, work: Work) -> int:
        """How many steps after this one would do just the same: no answer begins or ends, and none runs out of room."""
        answers, size = self._answers(), self.capacity.block_size
        if not work.tokens == work.draws == len(answers) or any(len(s.tokens) == s.prompt_length for s in answers):
            return 0
        left = min(s.prompt_length + (s.params.max_tokens or 0) - len(s.tokens) for s in answers if s.params)
        room = (self.scheduler.pool.free // len(answers) - 1) * size
        return max(min(left - 2, room, int(_LONGEST_RUN_SECONDS / self._seconds)), 0)

    def _answers(self) -> list[Sequence]:
        return [s for s in self.scheduler.running if s.state is State.RUNNING and s.in_use]

    def _end_after(self, plan: Plan, repeats: int) -> None:
        self._repeats = repeats
        self._clock.at(self._begun + (1 + repeats) * self._seconds, partial(self._end_step, plan, repeats))

    def _end_step(self, plan: Plan, repeats: int) -> None:
        if plan is not self._plan or repeats != self._repeats:  # it was cut short
            return
        self._plan, answers = None, self._answers() if repeats else []
        events = self.scheduler.commit(plan, [ChunkResult(0 if chunk.draw else None) for chunk in plan.chunks])
        for sequence in answers:
            sequence.tokens += [0] * repeats
            sequence.computed = sequence.scheduled = sequence.computed + repeats
        self._deliver(events)
        self.wake()

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if listener := self.listeners.get(event.request_id):
                listener(event)
