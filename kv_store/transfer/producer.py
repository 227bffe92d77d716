"""The KV producer: lets other nodes read this one's blocks. The open gRPC call is the lease that keeps them pinned."""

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
from common_engine.protocol.fingerprint import Fingerprint, differences
from common_engine.support.errors import RequestError
from kv_store.connectors.interface import KVConnector, Lease, TransferError

# A call waits for the engine's events and the consumer's commands. None means that the consumer is done.
_InboxItem = Event | pb.LeaseCommand | None
# This has the engine pin blocks under the given request id, which is aborted when the lease ends.
BlockSupplier = Callable[[EngineClient, int, pb.LeaseStart], AbstractContextManager[object]]
_HEALTH_CHECK_SECONDS = 1.0


def transfer_fingerprint(engine: EngineClient) -> Fingerprint:
    """Two nodes can exchange blocks only if they also divide the model's layers into the same KV cache groups."""
    grouping = engine.config.kv_cache.grouping_digest
    return {**engine.fingerprint, "kv_cache_groups": grouping} if grouping else engine.fingerprint


class KVProducer(Service):
    def __init__(self, connector: KVConnector, connector_name: str) -> None:
        self._connector = connector
        self._connector_name = connector_name
        self._engine: EngineClient | None = None
        self._inboxes: dict[int, asyncio.Queue[_InboxItem]] = {}  # by request id
        self._num_bytes_sent = 0

    @property
    def is_idle(self) -> bool:
        return not self._inboxes

    def register(self, server: grpc.aio.Server) -> None:
        pb_grpc.add_BlocksServicer_to_server(self, server)

    async def start(self, engine: EngineClient, address: str) -> None:
        await self._connector.start(engine.memory)
        self._engine = engine

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            if event.request_id in self._inboxes:
                self._inboxes[event.request_id].put_nowait(event)

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        status.connector = self._connector_name
        status.transport = self._connector.transport
        status.load.kv_bytes_sent = self._num_bytes_sent

    async def close(self) -> None:
        await self._connector.close()

    async def Lend(self, commands: AsyncIterator[pb.LeaseCommand], context: Any) -> None:
        """Offers blocks that are cached already, and computes nothing."""
        await self.serve_lease(commands, context, _pin_cached_blocks)

    async def serve_lease(self, commands: AsyncIterator[pb.LeaseCommand], context: Any, supply: BlockSupplier) -> None:
        commands = aiter(commands)
        first_command = await anext(commands, pb.LeaseCommand())
        try:
            engine = self._accept(first_command.start)
            with contextlib.ExitStack() as cleanup:
                request_id = engine.new_request_id()
                inbox = asyncio.Queue[_InboxItem]()
                self._inboxes[request_id] = inbox
                cleanup.callback(self._inboxes.pop, request_id)
                cleanup.callback(engine.abort_request, request_id)
                cleanup.enter_context(supply(engine, request_id, first_command.start))
                cleanup.callback(asyncio.create_task(_forward_commands(commands, inbox)).cancel)
                lease = cleanup.enter_context(self._connector.lease())
                await self._send_updates(engine, inbox, lease, context)
        except (RequestError, TransferError) as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))

    def _accept(self, start: pb.LeaseStart) -> EngineClient:
        if self._engine is None:
            raise TransferError("it is still starting")
        mismatch = differences(transfer_fingerprint(self._engine), start.fingerprint)
        if mismatch:
            raise TransferError(f"its KV differs in {mismatch}")
        if start.connector != self._connector_name:
            raise TransferError(f"its connector is {self._connector_name}, and not {start.connector}")
        return self._engine

    async def _send_updates(
        self, engine: EngineClient, inbox: asyncio.Queue[_InboxItem], lease: Lease, context: Any
    ) -> None:
        num_confirmed = 0
        while (item := await _next_item(engine, inbox)) is not None:
            if isinstance(item, BlocksReady):
                offer = pb.Offer(
                    blocks=len(item.block_ids),
                    cached_tokens=item.num_cached_tokens,
                    ticket=await lease.offer(item.block_ids, item.keys) if item.block_ids else b"",
                    last=item.is_last,
                    queue_seconds=item.queue_seconds,
                )
                await context.write(pb.LeaseUpdate(offer=offer))
            elif isinstance(item, pb.LeaseCommand):
                self._num_bytes_sent += max(0, item.blocks_read - num_confirmed) * engine.memory.block_bytes
                num_confirmed = item.blocks_read
                await context.write(pb.LeaseUpdate(blocks_confirmed=num_confirmed))
            elif isinstance(item, Failure):
                if item.status == 400:
                    await context.abort(grpc.StatusCode.INVALID_ARGUMENT, item.message)
                raise TransferError(item.message)


def _pin_cached_blocks(engine: EngineClient, request_id: int, start: pb.LeaseStart) -> AbstractContextManager[None]:
    engine.pin_cached_blocks(request_id, list(start.keys))
    return contextlib.nullcontext()


async def _next_item(engine: EngineClient, inbox: asyncio.Queue[_InboxItem]) -> _InboxItem:
    while True:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_HEALTH_CHECK_SECONDS):
                return await inbox.get()
        if engine.is_stuck:
            raise TransferError("its engine is stuck")


async def _forward_commands(commands: AsyncIterator[pb.LeaseCommand], inbox: asyncio.Queue[_InboxItem]) -> None:
    try:
        async for command in commands:
            inbox.put_nowait(command)
    finally:
        inbox.put_nowait(None)
