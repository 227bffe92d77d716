"""The Prefill service: computes a prompt, and offers its blocks as they fill."""

import asyncio
import itertools
from collections.abc import AsyncIterator
from typing import Any

import grpc

from common_engine.errors import RequestError
from common_engine.node.engine_thread import EngineThread
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.events import BlocksReady, Event, Failure
from common_engine.protocol.fingerprint import differences
from common_engine.protocol.membership import Role
from common_engine.protocol.request import Request
from common_engine.protocol.wire import decode_request
from kv_store.connectors.interface import BlockSource

# What a call waits for: the engine's events, the reader's questions, and None once the reader is done.
_Inbox = asyncio.Queue[Event | pb.PrefillCommand | None]


class PrefillService:
    role: Role = "prefill"

    def __init__(self, source: BlockSource) -> None:
        self._source = source
        self._engine: EngineThread | None = None
        self._calls: dict[int, _Inbox] = {}
        self._ids = itertools.count()

    @property
    def idle(self) -> bool:
        return not self._calls

    def register(self, server: grpc.aio.Server) -> None:
        pb_grpc.add_PrefillServicer_to_server(self, server)

    async def start(self, engine: EngineThread) -> None:
        await self._source.start(engine.engine.memory)
        self._engine = engine

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            if inbox := self._calls.get(event.request_id):
                inbox.put_nowait(event)

    def transfer_load(self) -> pb.Load:
        return pb.Load(kv_bytes_sent=self._source.bytes_sent)

    async def close(self) -> None:
        await self._source.close()

    async def Prefill(self, commands: AsyncIterator[pb.PrefillCommand], context: Any) -> None:
        commands = aiter(commands)
        try:
            engine, request = self._accept((await anext(commands, pb.PrefillCommand())).start)
        except RequestError as error:
            return await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))  # type: ignore[no-any-return]
        request_id = next(self._ids)
        inbox = self._calls[request_id] = _Inbox()
        listener = asyncio.create_task(_forward(commands, inbox))
        engine.send(lambda scheduler: scheduler.add(request_id, request))
        try:
            await self._serve(inbox, context)
        finally:
            listener.cancel()
            del self._calls[request_id]
            engine.send(lambda scheduler: scheduler.abort(request_id))

    def _accept(self, start: pb.PrefillStart) -> tuple[EngineThread, Request]:
        if self._engine is None:
            raise RequestError("it is still starting")
        if mismatch := differences(self._engine.engine.fingerprint, start.fingerprint):
            raise RequestError(f"its KV differs in {mismatch}")
        start.request.ClearField("params")
        request = decode_request(start.request)
        self._engine.engine.limits.check(request)
        return self._engine, request

    async def _serve(self, inbox: _Inbox, context: Any) -> None:
        with self._source.lease() as lease:
            while (item := await inbox.get()) is not None:
                if isinstance(item, BlocksReady) and item.blocks:
                    ticket = lease.offer(item.blocks)
                    offer = pb.Offer(blocks=len(item.blocks), cached_tokens=item.cached_tokens, ticket=ticket)
                    await context.write(pb.PrefillUpdate(offer=offer))
                elif isinstance(item, pb.PrefillCommand):
                    await context.write(pb.PrefillUpdate(blocks_confirmed=item.blocks_read))
                elif isinstance(item, Failure):
                    await context.abort(grpc.StatusCode.INTERNAL, item.message)


async def _forward(commands: AsyncIterator[pb.PrefillCommand], inbox: _Inbox) -> None:
    try:
        async for command in commands:
            inbox.put_nowait(command)
    finally:
        inbox.put_nowait(None)
