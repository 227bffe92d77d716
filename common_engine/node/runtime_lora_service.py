"""Takes the LoRA adapters that operators load while the node runs. `LoRAService` reads one when a request needs it."""

import asyncio
import logging
from functools import partial
from typing import Any

import grpc

from common_engine.config import NodeSettings
from common_engine.loading.lora import find_allowed_adapter
from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.adapter_table import MAX_UNLOADED, AdapterTable
from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.errors import StartupError

log = logging.getLogger("baton.node")


class RuntimeLoRAService(Service):
    _engine: EngineClient

    def __init__(self, settings: NodeSettings) -> None:
        self._settings = settings
        self._table = AdapterTable()
        self._sources: dict[str, str] = {}  # by digest, in the order in which they were found
        self._errors: dict[str, str] = {}
        self._lock = asyncio.Lock()

    def register(self, server: grpc.aio.Server) -> None:
        pb_grpc.add_LoRAServicer_to_server(self, server)

    async def start(self, engine: EngineClient, address: str) -> None:
        self._engine = engine

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        status.adapters.table_digest = self._table.digest

    async def CheckAdapter(self, entry: pb.AdapterEntry, context: Any) -> pb.AdapterEntry:
        try:
            return await in_daemon_thread(partial(self._check, entry))
        except StartupError as error:
            await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            raise

    async def SyncAdapters(self, table: pb.AdapterTable, context: Any) -> pb.AdapterTable:
        async with self._lock:
            self._table.merge(table.entries)
            await self._find_new_adapters()
            self._forget_old_adapters()
            self._engine.set_runtime_loras(dict(self._sources))
            return pb.AdapterTable(entries=self._table.entries.values(), servable=self._sources, errors=self._errors)

    async def _find_new_adapters(self) -> None:
        errors = {}
        for name, digest in self._table.loaded.items():
            entry = self._table.entries[name]
            if self._sources.get(digest) == entry.source:
                continue
            try:
                await in_daemon_thread(partial(self._check, entry))
            except StartupError as error:
                errors[name] = str(error)
                if self._errors.get(name) != errors[name]:
                    log.error(error)
            else:
                self._sources[digest] = entry.source
        self._errors = errors

    def _forget_old_adapters(self) -> None:
        """An adapter stays usable for a while after it is unloaded or replaced, for the streams that it has begun."""
        in_use = set(self._table.loaded.values())
        old = [digest for digest in self._sources if digest not in in_use]
        for digest in old[:-MAX_UNLOADED]:
            del self._sources[digest]

    def _check(self, entry: pb.AdapterEntry) -> pb.AdapterEntry:
        adapter = find_allowed_adapter(entry.name, entry.source, self._settings)
        if entry.digest and entry.digest != adapter.digest:
            raise StartupError(f"Cannot serve the adapter {entry.name}: {entry.source} has changed. Load it again.")
        self._engine.check_lora(adapter.digest, adapter.source)
        return pb.AdapterEntry(name=entry.name, source=adapter.source, digest=adapter.digest)
