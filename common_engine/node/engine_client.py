"""Runs the engine on a thread of its own, so that a step never holds up the node's event loop."""

import asyncio
import dataclasses
import itertools
import queue
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from functools import partial

from common_engine.engine import Engine, LoRAStats, OnCacheEvents, OnEvents
from common_engine.frontend.grammar.matcher import GrammarMatcher
from common_engine.protocol.events import EncodeMedia, Event, Fetch, LoadAdapter
from common_engine.protocol.media import Embeddings
from common_engine.protocol.request import Limits, Request
from common_engine.scheduler.backlog import Backlog
from common_engine.scheduler.step_time import StepTime
from common_engine.scheduler.step_timer import StepStats
from common_engine.support.errors import RequestError
from common_engine.support.watchdog import Watchdog, thread_clock


class EngineClient:
    """The engine's API, for the event loop. `Engine` describes each method.

    Calls that change the engine return at once, and run in order between steps. Events arrive on the event loop.
    """

    _on_events: OnEvents

    def __init__(self, engine: Engine, limits: Limits) -> None:
        """`limits` are the engine's, narrowed to the tasks of this node."""
        self.limits = limits
        self.config = engine.config
        self.fingerprint = engine.fingerprint
        self.kernels = engine.kernels
        self.block_layout = engine.block_layout
        self.memory = engine.memory
        self.workers = engine.workers
        self.grammar_compiler = engine.grammar_compiler
        self.media_encoder = engine.media_encoder
        self.stats = engine.stats()  # as of the latest step
        self.watchdog = Watchdog()
        self._engine = engine
        self._loop = asyncio.get_running_loop()
        self._calls: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        self._request_ids = itertools.count()
        self.stopped: asyncio.Future[None] = self._loop.create_future()

    @property
    def is_stuck(self) -> bool:
        return self.watchdog.is_stuck

    def start(self, on_events: OnEvents, on_cache_events: OnCacheEvents) -> None:
        """`on_cache_events` runs on the engine's thread, while the blocks still hold the KV that the events name."""
        self._on_events = on_events
        threading.Thread(target=self._run, args=(on_cache_events,), name="engine", daemon=True).start()

    def stop(self) -> None:
        self._calls.put(None)

    def new_request_id(self) -> int:
        return next(self._request_ids)

    def add_request(
        self,
        request_id: int,
        request: Request,
        *,
        matchers: Sequence[GrammarMatcher] = (),
        max_fetch_blocks: float,
        arrival_time: float,
    ) -> None:
        add = partial(
            self._engine.add_request, matchers=matchers, max_fetch_blocks=max_fetch_blocks, arrival_time=arrival_time
        )
        self._calls.put(partial(add, request_id, request))

    def abort_request(self, request_id: int, choice: int | None = None) -> None:
        self._calls.put(partial(self._engine.abort_request, request_id, choice))

    def pin_cached_blocks(self, request_id: int, keys: list[bytes]) -> None:
        """The result arrives as a `BlocksReady` event."""
        self._calls.put(lambda: self._report([self._engine.pin_cached_blocks(request_id, keys)]))

    def advance_fetch(self, fetch: Fetch, num_blocks: int, num_cached_at_prefill: int | None = None) -> None:
        self._calls.put(partial(self._engine.advance_fetch, fetch, num_blocks, num_cached_at_prefill))

    def finish_fetch(self, fetch: Fetch, unsafe_block_ids: list[int] | None = None) -> None:
        self._calls.put(partial(self._engine.finish_fetch, fetch, unsafe_block_ids))

    def finish_encoding(self, event: EncodeMedia, result: dict[bytes, Embeddings] | RequestError) -> None:
        self._calls.put(partial(self._engine.finish_encoding, event, result))

    def end_quarantine(self, block_ids: list[int]) -> None:
        self._calls.put(partial(self._engine.end_quarantine, block_ids))

    def check_lora(self, digest: str, source: str) -> None:
        """It blocks, so call it on a thread of its own."""
        self._engine.check_lora(digest, source)

    def set_runtime_loras(self, sources: Mapping[str, str]) -> None:
        """From now on, requests may name these digests too."""
        self._engine.runtime_lora_sources = sources
        self.limits = dataclasses.replace(self.limits, runtime_adapters=frozenset(sources))

    def load_lora(self, event: LoadAdapter) -> str | None:
        """This blocks, so the caller runs it on another thread."""
        return self._engine.load_lora(event)

    def finish_lora_load(self, event: LoadAdapter, load: asyncio.Future[str | None]) -> None:
        """If the load has lost the workers, that is raised on the engine's thread, which ends the node."""
        self._calls.put(lambda: self._engine.finish_lora_load(event, load.result()))

    def fail_pending_lora_requests(self, reason: str) -> None:
        self._calls.put(partial(self._engine.fail_pending_lora_requests, reason))

    def backlog(self) -> Backlog:
        return self._engine.backlog(time.monotonic())

    def step_time(self) -> StepTime:
        return self._engine.step_time

    def step_stats(self) -> StepStats:
        return self._engine.step_stats()

    def lora_stats(self) -> LoRAStats:
        return self._engine.lora_stats()

    def _run(self, on_cache_events: OnCacheEvents) -> None:
        try:
            thread_seconds = thread_clock()
            self.watchdog.watch(lambda: thread_seconds() + self.workers.cpu_seconds)
            is_busy = False
            while self._run_queued_calls(wait=not is_busy):
                is_busy = self._engine.step(self._report, on_cache_events, time.monotonic())
                self.watchdog.set_busy(is_busy)
                if not is_busy:
                    self.stats = self._engine.stats()
        except BaseException as error:
            self.watchdog.set_busy(False)  # the watchdog must not read the clock of a thread that has ended
            self._loop.call_soon_threadsafe(self.stopped.set_exception, error)
        else:
            self._loop.call_soon_threadsafe(self.stopped.set_result, None)

    def _run_queued_calls(self, *, wait: bool) -> bool:
        """Returns False once the engine is to stop."""
        num_calls = self._calls.qsize()
        for _ in range(max(num_calls, 1) if wait else num_calls):
            call = self._calls.get()
            if call is None:
                return False
            self.watchdog.set_busy(True)
            call()
        return True

    def _report(self, events: list[Event]) -> None:
        # The stats go first, so that whoever has seen a token also sees the work behind it counted.
        self.stats = self._engine.stats()
        if events:
            self._loop.call_soon_threadsafe(self._on_events, events)
