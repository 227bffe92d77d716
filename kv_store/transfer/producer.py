"""Lets other nodes read blocks from this one's pool. The open gRPC call is the lease."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable
from contextlib import AbstractContextManager
from typing import Any

import grpc

from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.events import BlocksReady, Event, Failure
from common_engine.protocol.fingerprint import differences
from common_engine.support.errors import RequestError
from kv_store.connectors.interface import Connector, Lease, TransferError

# What a call waits for: the engine's events, the reader's questions, and None once the reader is done.
_Inbox = asyncio.Queue[Event | pb.LeaseCommand | None]
# Has the engine pin blocks under the given request id, which is aborted when the lease ends.
Supplier = Callable[[EngineClient, int, pb.LeaseStart], AbstractContextManager[object]]
_HEALTH_CHECK_SECONDS = 1.0


class KVProducer(Service):
    def __init__(self, connector: Connector, connector_name: str) -> None:
        self._connector = connector
        self._connector_name = connector_name
        self._engine: EngineClient | None = None
        self._calls: dict[int, _Inbox] = {}
        self._bytes_sent = 0

    @property
    def idle(self) -> bool:
        return not self._calls

    def register(self, server: grpc.aio.Server) -> None:
        pb_grpc.add_BlocksServicer_to_server(self, server)

    async def start(self, engine: EngineClient, address: str) -> None:
        await self._connector.start(engine.engine.memory)
        self._engine = engine

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            if inbox := self._calls.get(event.request_id):
                inbox.put_nowait(event)

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        status.connector, status.transport = self._connector_name, self._connector.transport
        status.load.kv_bytes_sent = self._bytes_sent

    async def close(self) -> None:
        await self._connector.close()

    async def Lend(self, commands: AsyncIterator[pb.LeaseCommand], context: Any) -> None:
        await self.serve(commands, context, _pin_cached)

    async def serve(self, commands: AsyncIterator[pb.LeaseCommand], context: Any, supply: Supplier) -> None:
        commands = aiter(commands)
        start = (await anext(commands, pb.LeaseCommand())).start
        try:
            engine = self._accept(start)
            with contextlib.ExitStack() as cleanup:
                request_id, inbox = engine.new_id(), _Inbox()
                self._calls[request_id] = inbox
                cleanup.callback(self._calls.pop, request_id)
                cleanup.callback(engine.send, lambda scheduler: scheduler.abort(request_id))
                cleanup.enter_context(supply(engine, request_id, start))
                cleanup.callback(asyncio.create_task(_forward(commands, inbox)).cancel)
                await self._answer(engine, inbox, cleanup.enter_context(self._connector.lease()), context)
        except (RequestError, TransferError) as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def _accept(self, start: pb.LeaseStart) -> EngineClient:
        if self._engine is None:
            raise TransferError("it is still starting")
        if mismatch := differences(self._engine.engine.fingerprint, start.fingerprint):
            raise TransferError(f"its KV differs in {mismatch}")
        if start.connector != self._connector_name:
            raise TransferError(f"its connector is {self._connector_name}, and not {start.connector}")
        return self._engine

    async def _answer(self, engine: EngineClient, inbox: _Inbox, lease: Lease, context: Any) -> None:
        confirmed = 0
        while (item := await _next_item(engine, inbox)) is not None:
            if isinstance(item, BlocksReady):
                ticket = await lease.offer(item.blocks, item.keys) if item.blocks else b""
                offer = pb.Offer(
                    blocks=len(item.blocks),
                    cached_tokens=item.cached_tokens,
                    ticket=ticket,
                    last=item.last,
                    queue_seconds=item.queue_seconds,
                )
                await context.write(pb.LeaseUpdate(offer=offer))
            elif isinstance(item, pb.LeaseCommand):
                self._bytes_sent += max(0, item.blocks_read - confirmed) * engine.engine.memory.block_bytes
                confirmed = item.blocks_read
                await context.write(pb.LeaseUpdate(blocks_confirmed=confirmed))
            elif isinstance(item, Failure):
                raise TransferError(item.message)


def _pin_cached(engine: EngineClient, request_id: int, start: pb.LeaseStart) -> AbstractContextManager[None]:
    keys = list(start.keys)
    engine.send(lambda scheduler: scheduler.lend(request_id, keys))
    return contextlib.nullcontext()


async def _next_item(engine: EngineClient, inbox: _Inbox) -> Event | pb.LeaseCommand | None:
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEALTH_CHECK_SECONDS):
                return await inbox.get()
        if engine.is_stuck:
            raise TransferError("its engine is stuck")


async def _forward(commands: AsyncIterator[pb.LeaseCommand], inbox: _Inbox) -> None:
    try:
        async for command in commands:
            inbox.put_nowait(command)
    finally:
        inbox.put_nowait(None)
