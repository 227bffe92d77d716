"""One simulated data-parallel rank. It runs the real engine and scheduler, and its group advances the clock."""

import collections
from collections.abc import Callable
from typing import NamedTuple

from baton.simulation.clock import Clock
from baton.simulation.costs import SimulatedCosts
from baton.simulation.scheduler import DecodeBatch, SimulatedScheduler
from common_engine.engine import EngineCore
from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.node.cache_log import CacheLog
from common_engine.protocol.block_keys import Tier
from common_engine.protocol.events import Event
from common_engine.protocol.request import Request
from common_engine.scheduler.interface import GrammarMatchers
from common_engine.scheduler.output import Chunk, ChunkOutput, ModelRunnerOutput, SampledToken
from common_engine.scheduler.scheduler import SchedulerConfig
from common_engine.scheduler.step_time import StepWork

FINGERPRINT = "simulated"


class RankStep(NamedTuple):
    batch: DecodeBatch
    has_chunks: bool  # Beside the batch, it computes something that the scheduler chose.
    num_tokens: int
    num_decodes: int
    seconds: float  # as if this rank were alone


class _SimulatedExecutor:
    """It samples token 0."""

    def __init__(self) -> None:
        self._steps: collections.deque[list[Chunk]] = collections.deque()

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._steps)

    def submit(self, chunks: list[Chunk], matchers: GrammarMatchers) -> None:
        self._steps.append(chunks)

    def collect(self) -> ModelRunnerOutput:
        chunks = self._steps.popleft()
        return ModelRunnerOutput(chunks, [ChunkOutput([SampledToken(0)] if chunk.samples else []) for chunk in chunks])

    def discard(self) -> None:
        self._steps.clear()


class SimulatedLockstep:
    """Implements `Lockstep` for all the ranks of a group. Nothing here is timed, so nothing needs a step's size."""

    num_step_tokens = 0

    def __init__(self, dp_rank: int, tpots_by_rank: list[float]) -> None:
        self._dp_rank = dp_rank
        self._tpots_by_rank = tpots_by_rank

    @property
    def strictest_tpot(self) -> float:
        return min(self._tpots_by_rank[: self._dp_rank] + self._tpots_by_rank[self._dp_rank + 1 :])

    def announce_step(self, num_tokens: int, strictest_tpot: float) -> None:
        self._tpots_by_rank[self._dp_rank] = strictest_tpot


class SimulatedNode:
    def __init__(
        self, clock: Clock, costs: SimulatedCosts, lockstep: SimulatedLockstep | None, on_wake: Callable[[], None]
    ) -> None:
        config = SchedulerConfig(
            kv_cache=costs.kv_cache,
            max_num_seqs=costs.capacity.max_num_seqs,
            max_num_batched_tokens=costs.capacity.max_num_batched_tokens,
            fingerprint=FINGERPRINT,
            pp_size=costs.pp_size,
        )
        self.costs = costs
        self.scheduler = SimulatedScheduler(config, costs.step_time, lockstep)
        self.engine = EngineCore(self.scheduler, _SimulatedExecutor())
        self.cache_log = CacheLog()
        self.listeners: dict[int, Callable[[Event], None]] = {}  # by request id
        self.has_changed = False  # The scheduler may have something for the next step.
        self._window = costs.step_time.window
        self._clock = clock
        self._on_wake = on_wake

    def add(
        self, request_id: int, request: Request, listener: Callable[[Event], None], max_fetch_blocks: float
    ) -> None:
        self.listeners[request_id] = listener
        self.engine.add_request(request_id, request, max_fetch_blocks=max_fetch_blocks, arrival_time=self._clock.now)
        self.wake()

    def abort(self, request_id: int) -> None:
        self.engine.abort_request(request_id)
        del self.listeners[request_id]
        self.wake()

    def wake(self) -> None:
        self.has_changed = True
        self._on_wake()

    def start_step(self) -> RankStep | None:
        """Returns None if it has nothing to compute."""
        chunks: list[Chunk] = []
        events: list[Event] = []
        if self.has_changed:
            chunks = self.engine.start_step(events.extend, self._log_cache_events, self._clock.now).chunks
            self.has_changed = bool(chunks)
        batch = self.scheduler.next_batch
        step = None
        if chunks or batch.members:
            work = batch.work.plus(StepWork.of(chunks, self._window)) if chunks else batch.work
            num_decodes = len(batch.members) + sum(chunk.start >= chunk.sequence.num_prompt_tokens for chunk in chunks)
            seconds = self.costs.step_time.seconds(*work) - self._seconds_saved_by_drafts(batch)
            step = RankStep(batch, bool(chunks), work.num_tokens, num_decodes, seconds)
            self.scheduler.begin(batch)
        self._deliver(events)
        return step

    def finish_step(self, step: RankStep, num_repeats: int) -> None:
        if self.scheduler.advance(step.batch, num_repeats):
            self.has_changed = True
        if not step.has_chunks:
            return
        events: list[Event] = []
        self.engine.finish_step(events.extend, self._log_cache_events)
        self.scheduler.batch_decodes(self._clock.now)
        self.has_changed = True
        self._deliver(events)

    def _seconds_saved_by_drafts(self, batch: DecodeBatch) -> float:
        """A simulated step always yields one token for each sequence, so speculative decoding shortens it instead."""
        step_time = self.costs.step_time
        if not (step_time.accepted_per_decode and batch.members):
            return 0
        size = len(batch.members)
        mean_context = batch.num_tokens / size
        return step_time.decode_seconds(size, mean_context) - step_time.token_seconds(size, mean_context)

    def _log_cache_events(self, events: list[KVCacheEvent]) -> None:
        for event in events:
            if event.kind != "released":
                self.cache_log.note(event.key, Tier.POOL, event.kind != "evicted")

    def _deliver(self, events: list[Event]) -> None:
        for event in events:
            if event.request_id in self.listeners:
                self.listeners[event.request_id](event)
