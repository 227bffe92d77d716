"""A node with the real engine and scheduler, whose steps only take time."""

import math
from collections.abc import Callable
from functools import partial

from baton.simulation.clock import Clock
from common_engine.engine import EngineCore
from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.kv_cache.spec import KVCacheConfig
from common_engine.node.cache_log import CacheLog
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier
from common_engine.protocol.events import Event
from common_engine.protocol.request import Request
from common_engine.scheduler.interface import GrammarMatchers
from common_engine.scheduler.output import Chunk, ChunkOutput, ModelRunnerOutput, SampledToken
from common_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from common_engine.scheduler.step_time import StepWork
from router.placement.node_view import NodeCosts, NodeView

FINGERPRINT = "simulated"
# A run of like steps is simulated as one for at most this long, so that the context's growth is followed closely.
_MAX_RUN_SECONDS = 0.5


class _SimulatedExecutor:
    """It samples token 0. Nobody waits for a token in the middle of a completion, so it sets those decodes aside."""

    def __init__(self) -> None:
        self.num_steps_in_flight = 0
        self.skipped: list[Chunk] = []
        self.reported: list[Chunk] = []

    def submit(self, chunks: list[Chunk], matchers: GrammarMatchers) -> None:
        self.num_steps_in_flight = 1
        self.skipped = []
        self.reported = []
        for chunk in chunks:
            sequence = chunk.sequence
            has_output = sequence.num_prompt_tokens <= chunk.start == len(sequence.token_ids) - 1
            if has_output and sequence.num_tokens_left > 1:
                self.skipped.append(chunk)
            else:
                self.reported.append(chunk)

    def collect(self) -> ModelRunnerOutput:
        self.num_steps_in_flight = 0
        outputs = [ChunkOutput([SampledToken(0)] if chunk.samples else []) for chunk in self.reported]
        return ModelRunnerOutput(self.reported, outputs)

    def discard(self) -> None:
        self.num_steps_in_flight = 0


class SimulatedNode(NodeView):
    """It is also the router's view of itself, which learns about it only through `report`."""

    def __init__(self, clock: Clock, costs: NodeCosts) -> None:
        super().__init__()
        self.step_time = costs.step_time
        self.capacity = costs.capacity
        config = SchedulerConfig(
            kv_cache=KVCacheConfig(costs.capacity.blocks, costs.capacity.block_size),
            max_num_seqs=costs.capacity.max_num_seqs,
            max_num_batched_tokens=costs.capacity.max_num_batched_tokens,
            fingerprint=FINGERPRINT,
        )
        self._executor = _SimulatedExecutor()
        self.engine = EngineCore(Scheduler(config, costs.step_time), self._executor)
        self.listeners: dict[int, Callable[[Event], None]] = {}  # by request id
        self._clock = clock
        self._cache_log = CacheLog()
        self._is_step_due = False
        # These describe the run of like steps that is in flight. The number tells it from one that was cut short.
        self._run_number = 0
        self._run_start = 0.0
        self._step_seconds = 0.0
        self._num_steps = 0

    def add(self, request_id: int, request: Request, listener: Callable[[Event], None], *, fetch: bool) -> None:
        self.listeners[request_id] = listener
        self.engine.add_request(request_id, request, may_fetch=fetch, arrival_time=self._clock.now)
        self.wake()

    def wake(self) -> None:
        """Something has changed, so the next step will not be like the last."""
        now = self._clock.now
        if self._executor.num_steps_in_flight:
            num_steps_begun = 1 + math.floor((now - self._run_start) / self._step_seconds)
            if num_steps_begun < self._num_steps:
                self._finish_after(num_steps_begun)
        elif not self._is_step_due:
            self._is_step_due = True
            self._clock.at(now, self._start_step)

    def report(self) -> None:
        now = self._clock.now
        update = pb.CacheUpdate()
        self._cache_log.write_update(update, self.cache.last_event)
        self.cache.apply(update, now)
        step_age = (now - self._run_start) % self._step_seconds if self._executor.num_steps_in_flight else 0
        self.load.observe(self.engine.backlog(now), now, step_age)

    def _start_step(self) -> None:
        self._is_step_due = False
        events: list[Event] = []
        scheduled = self.engine.start_step(events.extend, self._log_cache_events, self._clock.now)
        if scheduled.chunks:
            self._run_start = self._clock.now
            self._step_seconds = max(
                self.step_time.seconds(*StepWork.of(scheduled.chunks, self.step_time.window)), 1e-9
            )
            self._finish_after(self._num_like_steps())
        self._deliver(events)

    def _num_like_steps(self) -> int:
        """Returns how many steps can pass before a sequence nears its end or the blocks run short."""
        skipped = self._executor.skipped
        if self._executor.reported:
            return 1
        stats = self.engine.stats()
        num_free_blocks = stats.num_blocks - stats.num_held_blocks
        num_further_steps = min(
            min(chunk.sequence.num_tokens_left for chunk in skipped) - 2,
            (num_free_blocks // len(skipped) - 1) * self.capacity.block_size,
            int(_MAX_RUN_SECONDS / self._step_seconds),
        )
        return 1 + max(num_further_steps, 0)

    def _finish_after(self, num_steps: int) -> None:
        self._num_steps = num_steps
        self._run_number += 1
        self._clock.at(self._run_start + num_steps * self._step_seconds, partial(self._finish_run, self._run_number))

    def _finish_run(self, run_number: int) -> None:
        if run_number != self._run_number:
            return
        events: list[Event] = []
        self.engine.finish_step(events.extend, self._log_cache_events)
        self.engine.skip_decode_steps([chunk.sequence.id for chunk in self._executor.skipped], self._num_steps)
        self._deliver(events)
        self.wake()

    def _log_cache_events(self, events: list[KVCacheEvent]) -> None:
        for event in events:
            if event.kind != "released":
                self._cache_log.note(event.key, Tier.POOL, event.kind != "evicted")

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if event.request_id in self.listeners:
                self.listeners[event.request_id](event)
