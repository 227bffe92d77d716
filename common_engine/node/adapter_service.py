"""Loads adapters on a thread of their own, so that the streams on a node go on meanwhile."""

import queue
import threading
from functools import partial

from common_engine.node.engine_thread import EngineThread
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Event, LoadAdapter
from common_engine.scheduling.scheduler import Scheduler


class AdapterService(Service):
    _engine: EngineThread

    def __init__(self) -> None:
        self._orders: queue.SimpleQueue[LoadAdapter | None] = queue.SimpleQueue()

    async def start(self, engine: EngineThread, address: str) -> None:
        self._engine = engine
        threading.Thread(target=self._load, name="adapters", daemon=True).start()

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, LoadAdapter):
                self._orders.put(event)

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
        self._orders.put(None)

    def _load(self) -> None:
        while order := self._orders.get():
            error = self._engine.engine.adapters.attempt(order)
            self._engine.send(partial(Scheduler.finish_load, load=order, error=error))
