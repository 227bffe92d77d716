"""Loads adapters on a thread of their own, so that the streams on a node go on meanwhile."""

import asyncio
import logging
from functools import partial

from common_engine.node.daemon_thread import in_daemon_thread
from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Event, LoadAdapter
from common_engine.scheduler.scheduler import Scheduler

log = logging.getLogger("baton.node")

_LOAD_SECONDS = 60.0
_REFUSAL_SECONDS = 0.5


class LoRAService(Service):
    _engine: EngineClient

    def __init__(self) -> None:
        self._orders = asyncio.Queue[LoadAdapter]()
        self._loading: asyncio.Task[None] | None = None

    async def start(self, engine: EngineClient, address: str) -> None:
        self._engine, self._loading = engine, asyncio.create_task(self._load_in_order())

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, LoadAdapter):
                self._orders.put_nowait(event)

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        engine = self._engine.engine
        slots, in_use = engine.scheduler.adapters, {sequence.slot for sequence in engine.scheduler.running.copy()}
        status.adapters.resident.extend(slots.resident)
        status.adapters.load_seconds, status.adapters.all_in_use = (
            engine.adapters.seconds,
            in_use >= slots.contents.keys(),
        )
        status.load.adapter_loads = slots.loads

    async def close(self) -> None:
        if self._loading:
            self._loading.cancel()

    async def _load_in_order(self) -> None:
        while True:
            await self._load(await self._orders.get())

    async def _load(self, order: LoadAdapter) -> None:
        attempt = in_daemon_thread(partial(self._engine.engine.adapters.attempt, order))
        await asyncio.wait([attempt], timeout=_LOAD_SECONDS)
        reason = f"a load on this node has not ended in {_LOAD_SECONDS:g} s"
        if not attempt.done():
            log.error(f"Only the adapters in memory are served, since {reason}. Check their disk.")
        # A read cannot be called off, so until it ends, requests are sent away rather than kept waiting.
        while not attempt.done():
            self._engine.send(partial(Scheduler.give_up_on_loads, reason=reason))
            await asyncio.wait([attempt], timeout=_REFUSAL_SECONDS)
        # If the workers were lost, that is raised on the engine's thread, which ends the node.
        self._engine.send(lambda scheduler: scheduler.finish_load(order, attempt.result()))
