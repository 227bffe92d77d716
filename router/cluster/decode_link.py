"""The single streaming gRPC call, Generate, that carries all of this router's requests to a decode node."""

import asyncio
import contextlib
import itertools
from collections.abc import Awaitable, Callable
from typing import NamedTuple

import grpc

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.events import Failure, Pooled, Token
from common_engine.protocol.membership import ClusterToken
from common_engine.protocol.rpc import credentials, describe
from common_engine.protocol.wire import decode_pooled, decode_token
from router.fair_queue import FairQueue


class NodeLost(NamedTuple):
    """The event that each request's listener gets when the call ends."""

    had_requests: bool  # This is false if the node never accepted the call.
    is_alive: bool = False  # Only the call was lost, because the router had stalled.


Listener = Callable[[Token | Pooled | Failure | NodeLost], None]


class DecodeLink:
    """No method blocks. Commands are queued fairly by tenant, and a request's listener is called with its events."""

    def __init__(
        self,
        channel: grpc.aio.Channel,
        token: ClusterToken,
        start_id: str,
        on_broken: Callable[[str], Awaitable[None]],
    ) -> None:
        """`on_broken` is called with the reason when the call fails, and must then call `drop`."""
        self._start_id = start_id
        self._on_broken = on_broken
        self._connected = False
        self._stub = pb_grpc.DecodeStub(channel)
        self._token = token
        self._ids = itertools.count()
        self._listeners: dict[int, Listener] = {}
        self._tenants: dict[int, str] = {}
        self._commands = FairQueue[pb.Command]()
        self._call: asyncio.Task[None] | None = None

    def submit(self, submit: pb.Submit, listener: Listener) -> int:
        """Returns the request's id on this call, which the caller must `release` when the request ends."""
        wire_id = next(self._ids)
        self._listeners[wire_id] = listener
        self._tenants[wire_id] = submit.request.hints.tenant
        self._commands.put(self._tenants[wire_id], pb.Command(id=wire_id, submit=submit))
        if self._call is None:
            self._call = asyncio.create_task(self._run(self._commands))
        return wire_id

    def cancel(self, wire_id: int, choice: int | None = None) -> None:
        if wire_id in self._listeners:
            self._commands.put(self._tenants[wire_id], pb.Command(id=wire_id, cancel=pb.Cancel(choice=choice)))

    def release(self, wire_id: int) -> None:
        self._listeners.pop(wire_id, None)
        self._tenants.pop(wire_id, None)

    def drop(self, *, is_alive: bool = False) -> None:
        """Ends the call and every request on it. The next request opens a new one."""
        if self._call:
            self._call.cancel()
        listeners = self._listeners
        self._listeners = {}
        self._tenants = {}
        self._commands = FairQueue()
        self._call = None
        loss = NodeLost(self._connected, is_alive)
        self._connected = False
        for listener in listeners.values():
            listener(loss)

    async def _run(self, commands: FairQueue[pb.Command]) -> None:
        # The call names the node's start id, because the channel reconnects by itself, and by then a node with other
        # weights may have the address.
        call = self._stub.Generate(metadata=credentials(self._token(), self._start_id))
        sender = asyncio.create_task(self._send(call, commands))
        try:
            # A node sends initial metadata only if it accepts the call.
            metadata = await call.initial_metadata()
            self._connected = metadata is not None and len(metadata) > 0
            async for outputs in call:
                self._deliver(outputs)
            reason = "it ended the call"
        except Exception as error:
            reason = describe(error)
        finally:
            sender.cancel()
            call.cancel()
        await self._on_broken(reason)

    def _deliver(self, outputs: pb.Outputs) -> None:
        for token in outputs.tokens:
            if listener := self._listeners.get(token.id):
                listener(decode_token(token))
        for pooled in outputs.pooled:
            if listener := self._listeners.get(pooled.id):
                listener(decode_pooled(pooled))
        for failure in outputs.failures:
            if listener := self._listeners.get(failure.id):
                listener(Failure(failure.id, failure.message, failure.status))

    async def _send(self, call: grpc.aio.StreamStreamCall, commands: FairQueue[pb.Command]) -> None:
        # These errors mean that the call broke, which `_run` reports with the reason.
        with contextlib.suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            while True:
                command = await commands.get()
                # A request that ended while it was queued here, as when a later prompt of it is shed, is never sent.
                if command.id in self._listeners or not command.HasField("submit"):
                    await call.write(command)
