"""Runs the engine on a thread of its own, so that a step never holds up the node's event loop."""

import asyncio
import itertools
import queue
import threading
import time
from collections.abc import Callable

from common_engine.engine import Engine
from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Event
from common_engine.scheduler.scheduler import Scheduler
from common_engine.support.watchdog import Watchdog, thread_clock

Command = Callable[[Scheduler], None]
OnEvents = Callable[[list[Event]], None]
OnCacheChanges = Callable[[list[KVCacheEvent]], None]


class EngineClient:
    """Commands run between steps, in order. Events are delivered on the event loop."""

    def __init__(self, engine: Engine) -> None:
        assert engine.meter
        self.engine, self.meter = engine, engine.meter
        self.load = self._measure_load()
        self._loop = asyncio.get_running_loop()
        self._commands: queue.SimpleQueue[Command | None] = queue.SimpleQueue()
        self._ids = itertools.count()
        self.watchdog = Watchdog()
        self.ended: asyncio.Future[None] = self._loop.create_future()

    @property
    def is_stuck(self) -> bool:
        return self.watchdog.is_stuck

    def new_id(self) -> int:
        return next(self._ids)

    def start(self, on_events: OnEvents, on_cache_changes: OnCacheChanges) -> None:
        threading.Thread(target=self._run, args=(on_events, on_cache_changes), name="engine", daemon=True).start()

    def send(self, command: Command) -> None:
        self._commands.put(command)

    def stop(self) -> None:
        self._commands.put(None)

    def _run(self, on_events: OnEvents, on_cache_changes: OnCacheChanges) -> None:
        def report(events: list[Event]) -> None:
            # First, so that whoever has seen a token also sees the work behind it counted.
            self.load = self._measure_load()
            if events:
                self._loop.call_soon_threadsafe(on_events, events)

        try:
            busy, own_seconds = False, thread_clock()
            self.watchdog.watch(lambda: own_seconds() + self.engine.workers.cpu_seconds)
            while self._apply_commands(wait=not busy):
                busy = self.engine.step(report, on_cache_changes, time.monotonic())
                self.watchdog.set_busy(busy)
                if not busy:
                    report([])
        except BaseException as error:
            self.watchdog.set_busy(False)  # its clock ends with it
            self._loop.call_soon_threadsafe(self.ended.set_exception, error)
        else:
            self._loop.call_soon_threadsafe(self.ended.set_result, None)

    def _apply_commands(self, *, wait: bool) -> bool:
        for _ in range(max(self._commands.qsize(), wait)):
            if (command := self._commands.get()) is None:
                return False
            self.watchdog.set_busy(True)
            command(self.engine.scheduler)
        return True

    def _measure_load(self) -> pb.Load:
        scheduler = self.engine.scheduler
        return pb.Load(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            blocks_total=scheduler.pool.size,
            blocks_held=scheduler.pool.held,
            blocks_cached=scheduler.pool.cached,
            blocks_quarantined=scheduler.pool.quarantined,
            prompt_tokens_computed=scheduler.prompt_tokens_computed,
            blocks_from_pool=scheduler.blocks_reused,
            preemptions=scheduler.preemptions,
            draft_tokens=scheduler.draft_tokens,
            draft_tokens_accepted=scheduler.draft_tokens_accepted,
        )
