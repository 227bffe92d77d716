"""Loads LoRA adapters on a thread of their own, so that the node's streams go on meanwhile."""

import asyncio
import logging
from functools import partial

from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Event, LoadAdapter
from common_engine.support.daemon_thread import in_daemon_thread

log = logging.getLogger("baton.node")

_LOAD_SECONDS = 60.0
_REFUSAL_INTERVAL_SECONDS = 0.5


class LoRAService(Service):
    _engine: EngineClient

    def __init__(self, num_slots: int) -> None:
        self._num_slots = num_slots
        self._queue = asyncio.Queue[LoadAdapter]()
        self._task: asyncio.Task[None] | None = None

    async def start(self, engine: EngineClient, address: str) -> None:
        self._engine = engine
        self._task = asyncio.create_task(self._load_in_order())

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, LoadAdapter):
                self._queue.put_nowait(event)

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        stats = self._engine.lora_stats()
        status.adapters.resident.extend(stats.resident)
        status.adapters.slots = self._num_slots
        status.adapters.load_seconds = stats.load_seconds
        status.adapters.all_in_use = stats.are_all_slots_in_use
        status.load.adapter_loads = stats.num_loads

    async def close(self) -> None:
        if self._task:
            self._task.cancel()

    async def _load_in_order(self) -> None:
        while True:
            await self._load(await self._queue.get())

    async def _load(self, event: LoadAdapter) -> None:
        load = in_daemon_thread(partial(self._engine.load_lora, event))
        await asyncio.wait([load], timeout=_LOAD_SECONDS)
        reason = f"a load on this node has not ended in {_LOAD_SECONDS:g} s"
        if not load.done():
            log.error(f"Only the adapters in memory are served, since {reason}. Check their disk.")
        # A file read cannot be cancelled, so until it ends, requests are sent elsewhere rather than kept waiting.
        while not load.done():
            self._engine.fail_pending_lora_requests(reason)
            await asyncio.wait([load], timeout=_REFUSAL_INTERVAL_SECONDS)
        self._engine.finish_lora_load(event, load)
