"""One data-parallel rank with the real engine and scheduler. Its steps only take time, which its group passes."""

import collections
import math
from collections.abc import Callable
from typing import NamedTuple

from baton.simulation.clock import Clock
from baton.simulation.costs import SimulatedCosts
from common_engine.engine import EngineCore
from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.node.cache_log import CacheLog
from common_engine.node.status import window_groups
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.block_keys import Tier
from common_engine.protocol.events import Event
from common_engine.protocol.request import Request
from common_engine.scheduler.interface import GrammarMatchers
from common_engine.scheduler.output import Chunk, ChunkOutput, ModelRunnerOutput, SampledToken
from common_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from common_engine.scheduler.step_time import StepWork
from router.placement.node_view import NodeView

FINGERPRINT = "simulated"
# A run of like steps is simulated as one for at most this long, so that the context's growth is followed closely.
_MAX_RUN_SECONDS = 0.5


class _Step(NamedTuple):
    skipped: list[Chunk]  # Nobody waits for a token in the middle of a completion, so these decodes are set aside.
    reported: list[Chunk]


class _SimulatedExecutor:
    """It samples token 0."""

    def __init__(self) -> None:
        self.steps: collections.deque[_Step] = collections.deque()

    @property
    def num_steps_in_flight(self) -> int:
        return len(self.steps)

    def submit(self, chunks: list[Chunk], matchers: GrammarMatchers) -> None:
        step = _Step([], [])
        for chunk in chunks:
            sequence = chunk.sequence
            has_output = sequence.num_prompt_tokens <= chunk.start == len(sequence.token_ids) - 1
            if has_output and sequence.num_tokens_left > 1:
                step.skipped.append(chunk)
            else:
                step.reported.append(chunk)
        self.steps.append(step)

    def collect(self) -> ModelRunnerOutput:
        chunks = self.steps.popleft().reported
        return ModelRunnerOutput(chunks, [ChunkOutput([SampledToken(0)] if chunk.samples else []) for chunk in chunks])

    def discard(self) -> None:
        self.steps.clear()


class _SimulatedLockstep:
    """Implements `Lockstep`. Nothing here is timed, so nothing needs the size of the others' steps."""

    num_step_tokens = 0

    def __init__(self, dp_rank: int, tpots_by_rank: list[float]) -> None:
        self._dp_rank = dp_rank
        self._tpots_by_rank = tpots_by_rank

    @property
    def strictest_tpot(self) -> float:
        return min(self._tpots_by_rank[: self._dp_rank] + self._tpots_by_rank[self._dp_rank + 1 :])

    def announce_step(self, num_tokens: int, strictest_tpot: float) -> None:
        self._tpots_by_rank[self._dp_rank] = strictest_tpot


class SimulatedNode(NodeView):
    """It is also the router's view of itself, which learns about it only through `report`.

    It works in runs. A run is one step for each pipeline stage, which repeats for as long as nothing changes.
    """

    def __init__(
        self, clock: Clock, costs: SimulatedCosts, dp_rank: int, tpots_by_rank: list[float], on_wake: Callable[[], None]
    ) -> None:
        super().__init__()
        self.step_time = costs.step_time
        self.capacity = costs.capacity
        self.pp_size = costs.pp_size
        self.cache.set_window_groups(window_groups(costs.kv_cache), costs.kv_cache.block_size)
        config = SchedulerConfig(
            kv_cache=costs.kv_cache,
            max_num_seqs=costs.capacity.max_num_seqs,
            max_num_batched_tokens=costs.capacity.max_num_batched_tokens,
            fingerprint=FINGERPRINT,
            pp_size=costs.pp_size,
        )
        lockstep = _SimulatedLockstep(dp_rank, tpots_by_rank) if costs.dp_size > 1 else None
        self._executor = _SimulatedExecutor()
        self.engine = EngineCore(Scheduler(config, costs.step_time, lockstep), self._executor)
        self.listeners: dict[int, Callable[[Event], None]] = {}  # by request id
        self.has_changed = False  # Its next step will not be like the last.
        # These describe the run in flight. The first two are of its longest step, as if this rank were alone.
        self.step_seconds = 0.0
        self.num_step_tokens = 0
        self.num_decodes = 0
        self.num_repeats_left = 0
        self._num_repeats_done = 0
        self._clock = clock
        self._on_wake = on_wake
        self._cache_log = CacheLog()

    def add(self, request_id: int, request: Request, listener: Callable[[Event], None], *, fetch: bool) -> None:
        self.listeners[request_id] = listener
        self.engine.add_request(request_id, request, may_fetch=fetch, arrival_time=self._clock.now)
        self.wake()

    def wake(self) -> None:
        self.has_changed = True
        self._on_wake()

    def report(self, step_age: float) -> None:
        now = self._clock.now
        update = pb.CacheUpdate()
        self._cache_log.write_update(update, self.cache.last_event)
        self.cache.apply(update, now)
        self.load.observe(self.engine.backlog(now), now, step_age)

    def start_run(self) -> None:
        """`num_repeats_left` is then 0 if it has nothing to compute."""
        self.has_changed = False
        events: list[Event] = []
        works = []
        for _ in range(self.pp_size):
            chunks = self.engine.start_step(events.extend, self._log_cache_events, self._clock.now).chunks
            if not chunks:
                break
            works.append(StepWork.of(chunks, self.step_time.window))
        if works:
            self.step_seconds, self.num_step_tokens = max((self.step_time.seconds(*w), w.num_tokens) for w in works)
            self.num_decodes = sum(len(step.skipped) for step in self._executor.steps)
            self.num_repeats_left = self._max_repeats()
        self._deliver(events)

    def advance(self, num_repeats: int) -> None:
        """Lets that many of the run's repeats pass. It ends the run if no more are left, or something has changed."""
        self._num_repeats_done += num_repeats
        self.num_repeats_left -= num_repeats
        if self.num_repeats_left and not self.has_changed:
            return
        events: list[Event] = []
        while self._executor.steps:
            skipped_ids = [chunk.sequence.id for chunk in self._executor.steps[0].skipped]
            self.engine.finish_step(events.extend, self._log_cache_events)
            self.engine.skip_decode_steps(skipped_ids, self._num_repeats_done)
        self._num_repeats_done = 0
        self.num_repeats_left = 0
        self.has_changed = True
        self._deliver(events)

    def _max_repeats(self) -> int:
        """Returns how often the steps can run before a sequence nears its end or the blocks run short."""
        steps = self._executor.steps
        if any(step.reported for step in steps):
            return 1
        stats = self.engine.stats()
        num_free_blocks = (stats.num_blocks - stats.num_held_blocks) // len(self.engine.config.kv_cache.groups)
        num_further_repeats = min(
            min(chunk.sequence.num_tokens_left for step in steps for chunk in step.skipped) - 2,
            (num_free_blocks // self.num_decodes - 1) * self.capacity.block_size,
            math.floor(_MAX_RUN_SECONDS / max(self.step_seconds, 1e-9)),
        )
        return 1 + max(num_further_repeats, 0)

    def _log_cache_events(self, events: list[KVCacheEvent]) -> None:
        for event in events:
            if event.kind != "released":
                self._cache_log.note(event.key, Tier.POOL, event.kind != "evicted")

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if event.request_id in self.listeners:
                self.listeners[event.request_id](event)
