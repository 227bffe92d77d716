"""The paged engine's API. Nodes, `LLM` and the simulator use nothing else of it.

One thread drives an engine. Only the methods that say so may be called from another.
"""

import logging
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from common_engine.executor.dummy_steps import DummySteps
from common_engine.frontend.grammar.matcher import GrammarCompiler, GrammarMatcher
from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.kv_cache.memory import BlockMemory
from common_engine.media_encoder.interface import MediaEncoder
from common_engine.protocol.events import BlocksReady, EncodeMedia, Event, Fetch, LoadAdapter
from common_engine.protocol.fingerprint import Fingerprint
from common_engine.protocol.media import Embeddings
from common_engine.protocol.request import Limits, Request
from common_engine.scheduler.backlog import Backlog
from common_engine.scheduler.interface import Executor, StepHook
from common_engine.scheduler.output import Chunk, SchedulerOutput, SequenceId
from common_engine.scheduler.scheduler import Scheduler
from common_engine.scheduler.step_time import StepTime
from common_engine.scheduler.step_timer import StepStats, StepTimer
from common_engine.support.errors import EngineLost, RequestError, first_line
from common_engine.worker.interface import LoadedModel

log = logging.getLogger("baton.engine")

OnEvents = Callable[[list[Event]], None]
OnCacheEvents = Callable[[list[KVCacheEvent]], None]


class EngineStats(NamedTuple):
    num_running: int
    num_waiting: int
    num_blocks: int
    num_held_blocks: int
    num_evictable_blocks: int
    num_quarantined_blocks: int
    # The rest are totals since the start.
    num_reused_blocks: int
    num_prompt_tokens_computed: int
    num_preemptions: int
    num_draft_tokens: int
    num_accepted_draft_tokens: int


@dataclass(frozen=True)
class LoRAStats:
    resident: list[str]  # the digests of the adapters that are loaded or loading
    are_all_slots_in_use: bool
    num_loads: int
    load_seconds: float  # what a load has lately taken


def _ignore(cache_events: list[KVCacheEvent]) -> None:
    pass


class EngineCore:
    """A scheduler and an executor, with no knowledge of the model. The simulator runs one with a simulated executor."""

    def __init__(self, scheduler: Scheduler, executor: Executor) -> None:
        self.config = scheduler.config
        self._scheduler = scheduler
        self._executor = executor
        self._hooks: list[StepHook] = []
        self._matchers: dict[SequenceId, GrammarMatcher] = {}

    def add_hook(self, hook: StepHook) -> None:
        """Adds a feature to every step. It runs before the hooks that were added earlier."""
        self._hooks.insert(0, hook)

    def add_request(
        self,
        request_id: int,
        request: Request,
        *,
        matchers: Sequence[GrammarMatcher] = (),
        max_fetch_blocks: float = 0,
        arrival_time: float = 0,
    ) -> None:
        """Adds a request that has passed `Limits.check`. Its id may be used again only once the engine is idle.

        A request with a grammar needs a matcher for each choice. `max_fetch_blocks` is the longest prefix that the
        caller could fetch. If less is cached here, a `Fetch` event asks for the rest before it is computed.
        """
        if request.grammar:
            for choice, matcher in zip(request.choices, matchers, strict=True):
                self._matchers[SequenceId(request_id, choice)] = matcher
        self._scheduler.add_request(request_id, request, max_fetch_blocks=max_fetch_blocks, now=arrival_time)

    def abort_request(self, request_id: int, choice: int | None = None) -> None:
        """Finishes one choice or all of them, and releases any blocks that are pinned under this id."""
        self._scheduler.kv_cache.unpin(request_id)
        self._scheduler.abort_request(request_id, choice)

    def step(self, on_events: OnEvents, on_cache_events: OnCacheEvents = _ignore, now: float = 0) -> bool:
        """Starts a step, and finishes the oldest one unless more may be in flight.

        It returns False if the engine is idle: nothing can happen until another of its methods is called.
        """
        scheduled = self.start_step(on_events, on_cache_events, now)
        num_in_flight = self._executor.num_steps_in_flight
        if num_in_flight == self.config.max_steps_in_flight or (num_in_flight and not scheduled.chunks):
            self.finish_step(on_events, on_cache_events)
        return bool(num_in_flight or scheduled.chunks or scheduled.events)

    def start_step(self, on_events: OnEvents, on_cache_events: OnCacheEvents, now: float) -> SchedulerOutput:
        scheduled = self._scheduler.schedule(now)
        self._forget_sequences(scheduled)
        # An evicted block can still be offloaded now, and a transfer that starts now overlaps the step.
        on_cache_events(self._scheduler.kv_cache.block_pool.take_events())
        if scheduled.events:
            on_events(scheduled.events)
        chunks = scheduled.chunks
        if chunks and self._must_commit_before(chunks):
            self.finish_step(on_events, on_cache_events)
            chunks = self._scheduler.fill_placeholders(chunks)
        if chunks:
            for hook in self._hooks:
                chunks = hook.before_step(chunks, self._matchers)
            self._executor.submit(chunks, self._matchers)
        return scheduled

    def finish_step(self, on_events: OnEvents, on_cache_events: OnCacheEvents) -> None:
        step = self._executor.collect()
        for hook in self._hooks:
            hook.after_step(step)
        events = self._scheduler.update_from_output(step.chunks, step.outputs)
        on_cache_events(self._scheduler.kv_cache.block_pool.take_events())
        on_events(events)

    def reset(self) -> None:
        """Drops every request, the steps in flight and the prefix cache."""
        self._executor.discard()
        for hook in self._hooks:
            hook.reset()
        self._matchers.clear()
        self._scheduler.reset()

    def pin_cached_blocks(self, request_id: int, keys: list[bytes]) -> BlocksReady:
        """Keeps the leading blocks that are cached here for another node to read, until `abort_request`."""
        block_ids = self._scheduler.kv_cache.pin(request_id, keys)
        return BlocksReady(request_id, block_ids, keys[: len(block_ids)], num_cached_tokens=0, is_last=True)

    def advance_fetch(self, fetch: Fetch, num_blocks: int, num_cached_at_prefill: int | None = None) -> None:
        """Reports that all the KV for a prefix of `num_blocks` blocks is in place.

        If a prefill node supplied it, only the tokens that were cached there count as cache hits.
        """
        self._scheduler.advance_fetch(fetch, num_blocks, num_cached_at_prefill)

    def finish_fetch(self, fetch: Fetch, unsafe_block_ids: list[int] | None = None) -> None:
        """Lets the sequence compute what is still missing.

        An abandoned transfer may still write to the unsafe blocks, so they stay out of use until `end_quarantine`.
        """
        self._scheduler.finish_fetch(fetch, unsafe_block_ids)

    def finish_encoding(self, event: EncodeMedia, result: dict[bytes, Embeddings] | RequestError) -> None:
        """Lets the sequence run with these embeddings, whose keys are their items' digests, or fails its request."""
        self._scheduler.finish_encoding(event, result)

    def end_quarantine(self, block_ids: list[int]) -> None:
        self._scheduler.kv_cache.block_pool.end_quarantine(block_ids)

    def stats(self) -> EngineStats:
        scheduler = self._scheduler
        block_pool = scheduler.kv_cache.block_pool
        return EngineStats(
            num_running=scheduler.num_running,
            num_waiting=len(scheduler.waiting),
            num_blocks=block_pool.num_blocks,
            num_held_blocks=block_pool.num_held,
            num_evictable_blocks=block_pool.num_evictable,
            num_quarantined_blocks=block_pool.num_quarantined,
            num_reused_blocks=scheduler.kv_cache.num_blocks_reused,
            num_prompt_tokens_computed=scheduler.num_prompt_tokens_computed,
            num_preemptions=scheduler.num_preemptions,
            num_draft_tokens=scheduler.num_draft_tokens,
            num_accepted_draft_tokens=scheduler.num_accepted_draft_tokens,
        )

    def backlog(self, now: float) -> Backlog:
        """Any thread may call this."""
        return Backlog.of(self._scheduler, now)

    @property
    def step_time(self) -> StepTime:
        """Any thread may read this."""
        return self._scheduler.step_time

    def _must_commit_before(self, chunks: list[Chunk]) -> bool:
        if not self.config.async_scheduling or not self._executor.num_steps_in_flight:
            return False
        return any(hook.needs_previous_output(chunks, self._matchers) for hook in self._hooks)

    def _forget_sequences(self, scheduled: SchedulerOutput) -> None:
        if not scheduled.finished_ids and not scheduled.preempted_ids:
            return
        for sequence_id in scheduled.finished_ids:
            self._matchers.pop(sequence_id, None)
        for hook in self._hooks:
            hook.forget(scheduled.finished_ids + scheduled.preempted_ids)


class Engine(EngineCore):
    """An engine with a loaded model. `engine_builder.load_engine` makes one."""

    def __init__(
        self,
        scheduler: Scheduler,
        executor: Executor,
        *,
        model: LoadedModel,
        memory: BlockMemory,
        limits: Limits,
        media_encoder: MediaEncoder | None,
        fingerprint: Fingerprint,
        grammar_compiler: GrammarCompiler,
    ) -> None:
        super().__init__(scheduler, executor)
        self.limits = limits
        self.media_encoder = media_encoder
        self.fingerprint = fingerprint
        self.kernels = model.info.kernels
        self.block_layout = model.info.block_layout
        self.workers = model.workers
        self.grammar_compiler = grammar_compiler
        # KV transfers, swap and the store read and write the blocks' bytes through this.
        self.memory = memory
        self.dummy_steps = DummySteps(executor, scheduler.config, memory)
        self._model = model
        self._step_timer: StepTimer | None = None
        self._lora_load_seconds = 0.0
        self.runtime_lora_sources: Mapping[str, str] = {}  # by digest, for the adapters that came after the start

    def step(self, on_events: OnEvents, on_cache_events: OnCacheEvents = _ignore, now: float = 0) -> bool:
        is_busy = super().step(on_events, on_cache_events, now)
        if not is_busy:
            self._model.set_idle()
        return is_busy

    def start_timing_steps(self) -> StepTimer:
        """Calibrates the step-time model with dummy steps, and keeps it up to date from then on."""
        self._step_timer = StepTimer(self._scheduler, self.dummy_steps.calibrate(self.limits.context))
        self.add_hook(self._step_timer)
        return self._step_timer

    def step_stats(self) -> StepStats:
        """Any thread may call this, after `start_timing_steps`."""
        assert self._step_timer
        return self._step_timer.stats()

    def preload_loras(self) -> None:
        """Fills the adapter slots before the first request."""
        loras = self._scheduler.loras
        digests = dict.fromkeys(self.limits.adapters.values())
        for slot, digest in zip(list(loras.adapters), digests, strict=False):
            self._load_lora(slot, digest)
            loras.touch(slot, digest)

    def check_lora(self, digest: str, source: str) -> None:
        """Raises a StartupError if the adapter could not be loaded. Any thread may call this, while steps run."""
        self._model.check_adapter(digest, source)

    def load_lora(self, event: LoadAdapter) -> str | None:
        """Any thread may call this, while steps run. It returns why the load failed, for `finish_lora_load`."""
        try:
            self._load_lora(event.slot, event.adapter)
        except EngineLost:
            raise
        except Exception as error:
            log.error(f"An adapter cannot be loaded: {first_line(error)}")
            return first_line(error)
        return None

    def finish_lora_load(self, event: LoadAdapter, error: str | None = None) -> None:
        """Lets the adapter's requests start, or fails them."""
        self._scheduler.finish_lora_load(event, error)

    def fail_pending_lora_requests(self, reason: str) -> None:
        """Fails the requests that wait for an adapter, because a load is overdue. No other starts until that ends."""
        self._scheduler.fail_pending_lora_requests(reason)

    def lora_stats(self) -> LoRAStats:
        """Any thread may call this."""
        loras = self._scheduler.loras
        slots_in_use = {sequence.lora_index for sequence in self._scheduler.running.copy()}
        return LoRAStats(
            loras.resident, slots_in_use >= loras.adapters.keys(), loras.num_loads, self._lora_load_seconds
        )

    def _load_lora(self, slot: int, digest: str) -> None:
        start = time.monotonic()
        self._model.load_adapter(slot, digest, self.runtime_lora_sources.get(digest, ""))
        seconds = time.monotonic() - start
        self._lora_load_seconds = ((self._lora_load_seconds or seconds) + seconds) / 2
