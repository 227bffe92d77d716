"""A node with the real scheduler, whose steps only take time."""

import math
from collections.abc import Callable
from functools import partial

from baton.simulation.clock import Clock
from common_engine.node.cache_log import CacheLog
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier
from common_engine.protocol.events import Event
from common_engine.protocol.request import Request
from common_engine.scheduler.backlog import Backlog
from common_engine.scheduler.output import ChunkOutput, SchedulerOutput
from common_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from common_engine.scheduler.sequence import Sequence
from common_engine.scheduler.step_time import StepWork
from router.placement.node_view import NodeCosts, NodeView

FINGERPRINT = "simulated"
# Like steps are run as one for at most this long, so that the context's growth is followed closely enough.
_LONGEST_RUN_SECONDS = 0.5


class SimulatedNode(NodeView):
    """It is also the router's view of itself, which learns of it only through `report`."""

    def __init__(self, clock: Clock, costs: NodeCosts) -> None:
        super().__init__()
        self.step_time, self.capacity = costs.step_time, costs.capacity
        capacity = costs.capacity
        limits = (capacity.blocks, capacity.block_size, capacity.max_num_seqs, capacity.max_num_batched_tokens)
        self.scheduler = Scheduler(SchedulerConfig(*limits, enable_prefix_caching=True, fingerprint=FINGERPRINT))
        self.scheduler.step_time = costs.step_time
        self.listeners: dict[int, Callable[[Event], None]] = {}
        self._clock = clock
        self._log = CacheLog()
        self._plan: SchedulerOutput | None = None
        self._steady: list[Sequence] = []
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
            Backlog.of(self.scheduler, now), now, (now - self._begun) % self._seconds if self._plan else 0
        )

    def _begin_step(self) -> None:
        self._is_due = False
        plan = self.scheduler.schedule(self._clock.now)
        if plan.chunks:
            work = StepWork.of(plan.chunks)
            self._plan, self._begun, self._seconds = plan, self._clock.now, max(self.step_time.seconds(*work), 1e-9)
            self._end_after(plan, self._set_aside_steady_answers(plan))
        self._deliver(plan.events)

    def _set_aside_steady_answers(self, plan: SchedulerOutput) -> int:
        """Nobody waits for a token in mid-answer, so it needs no commit. Returns how many like steps can follow."""
        tokens_left = {
            s: left
            for s in self.scheduler.running
            if s.prompt_length < s.scheduled == s.computed + 1 == len(s.tokens)
            and s.params
            and (left := s.prompt_length + (s.params.max_tokens or 0) - s.scheduled) > 1
        }
        self._steady, steady_ids = list(tokens_left), {sequence.id for sequence in tokens_left}
        plan.chunks = [chunk for chunk in plan.chunks if chunk.sequence not in steady_ids]
        if plan.chunks:
            return 0
        room = (self.scheduler.pool.free // len(tokens_left) - 1) * self.capacity.block_size
        return max(min(min(tokens_left.values()) - 2, room, int(_LONGEST_RUN_SECONDS / self._seconds)), 0)

    def _end_after(self, plan: SchedulerOutput, repeats: int) -> None:
        self._repeats = repeats
        self._clock.at(self._begun + (1 + repeats) * self._seconds, partial(self._end_step, plan, repeats))

    def _end_step(self, plan: SchedulerOutput, repeats: int) -> None:
        if plan is not self._plan or repeats != self._repeats:  # it was cut short
            return
        self._plan, tokens = None, [0] * (1 + repeats)
        events = self.scheduler.commit(plan, [ChunkOutput(0 if chunk.draw else None) for chunk in plan.chunks])
        for sequence in self._steady:
            sequence.tokens += tokens
            sequence.computed = sequence.scheduled = sequence.scheduled + repeats
        self._deliver(events)
        self.wake()

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if listener := self.listeners.get(event.request_id):
                listener(event)
