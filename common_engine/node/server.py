"""A node's life, in either pool: listen, announce, load, serve, drain."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, Protocol

import grpc

from common_engine.checkpoint import Checkpoint
from common_engine.config import NodeSettings
from common_engine.engine import Engine
from common_engine.network import join_address, listen, reachable_host
from common_engine.node.engine_thread import EngineThread
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.events import Event
from common_engine.protocol.fingerprint import file_digest
from common_engine.protocol.membership import HEARTBEAT_SECONDS, Directory, Member, Role
from common_engine.protocol.rpc import new_server
from common_engine.protocol.wire import encode_limits

log = logging.getLogger("baton.node")

# A step this long means that the engine is stuck, whatever the model.
STUCK_SECONDS = 120.0
# Routers need this long to notice a drain, and may send work until then.
_DRAIN_NOTICE_SECONDS = 1.0
_DRAIN_SECONDS = 60.0


class Service(Protocol):
    """What makes a node a prefill node or a decode node."""

    role: Role

    @property
    def idle(self) -> bool: ...

    def register(self, server: grpc.aio.Server) -> None: ...

    async def start(self, engine: EngineThread) -> None: ...

    def on_events(self, events: list[Event]) -> None: ...

    def transfer_load(self) -> pb.Load: ...

    async def close(self) -> None: ...


class Node:
    def __init__(self, settings: NodeSettings, service: Service, directory: Directory, token: str) -> None:
        self._settings = settings
        self._service = service
        self._directory = directory
        self._token = token
        self._status = pb.NodeStatus(
            start_id=secrets.token_hex(8), state="starting", pid=os.getpid(), model=settings.model
        )
        self._engine: EngineThread | None = None
        self._drain_asked = asyncio.Event()

    async def run_until_signalled(self) -> None:
        """SIGTERM drains the node, and SIGINT stops it at once."""
        task, loop = asyncio.create_task(self.run()), asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        loop.add_signal_handler(signal.SIGTERM, lambda: self.drain() if self._engine else task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task

    def drain(self) -> None:
        self._drain_asked.set()

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            cleanup.push_async_callback(self._service.close)
            checkpoint = await _in_daemon_thread(lambda: Checkpoint.open(self._settings))
            self._status.tokenizer_digest = file_digest(checkpoint.file("tokenizer.json"))
            member = await self._listen(cleanup)
            cleanup.callback(self._withdraw, member)
            cleanup.callback(asyncio.create_task(self._heartbeat(member)).cancel)

            engine = EngineThread(await _in_daemon_thread(lambda: self._load(checkpoint)))
            await self._service.start(engine)
            engine.start(self._service.on_events)
            cleanup.push_async_callback(asyncio.wait, [engine.ended], timeout=2)
            cleanup.callback(engine.stop)
            self._become_ready(engine)
            log.info(f"{member.id} is ready at {member.address}.")

            drained = asyncio.create_task(self._drain())
            cleanup.callback(drained.cancel)
            done, _ = await asyncio.wait([drained, engine.ended], return_when=asyncio.FIRST_COMPLETED)
            for future in done:
                future.result()

    async def Status(self, request: pb.StatusRequest, context: Any) -> pb.NodeStatus:
        if self._engine:
            if (age := self._engine.step_age) > STUCK_SECONDS:
                await context.abort(grpc.StatusCode.UNAVAILABLE, f"its engine has been in one step for {age:.0f} s")
            self._status.load.CopyFrom(self._engine.load)
            self._status.load.MergeFrom(self._service.transfer_load())
        return self._status

    async def _listen(self, cleanup: contextlib.AsyncExitStack) -> Member:
        settings, role, start_id = self._settings, self._service.role, self._status.start_id
        # gRPC does not say why it cannot bind, and a plain socket does.
        listen(settings.host, settings.port).close()
        server = new_server(self._token)
        pb_grpc.add_NodeServicer_to_server(self, server)
        self._service.register(server)
        port = server.add_insecure_port(join_address(settings.host, settings.port))
        await server.start()
        cleanup.push_async_callback(server.stop, None)
        address = join_address(settings.advertise_host or reachable_host(settings.host), port)
        return Member(settings.node_id or f"{role}-{start_id[:6]}", role, address, start_id)

    def _load(self, checkpoint: Checkpoint) -> Engine:
        # Importing torch takes seconds, in which the node already shows as starting.
        from common_engine.loader import load_engine

        return load_engine(self._settings, checkpoint, owns_process=True)

    def _become_ready(self, engine: EngineThread) -> None:
        self._engine = engine
        ready = pb.NodeStatus(
            state="ready",
            workers=[os.getpid()],
            kernels=engine.engine.kernels,
            fingerprint=engine.engine.fingerprint,
            limits=encode_limits(engine.engine.limits),
            block_size=self._settings.block_size,
        )
        self._status.MergeFrom(ready)

    async def _heartbeat(self, member: Member) -> None:
        failing = False
        while True:
            try:
                await asyncio.to_thread(self._directory.announce, member)
                failing = False
            except OSError as error:
                if not failing:
                    log.warning(f"Cannot reach the directory ({error}). New routers will not find this node.")
                failing = True
            await asyncio.sleep(HEARTBEAT_SECONDS)

    def _withdraw(self, member: Member) -> None:
        with contextlib.suppress(OSError):
            self._directory.withdraw(member)

    async def _drain(self) -> None:
        await self._drain_asked.wait()
        self._status.state = "draining"
        log.info("Draining.")
        await asyncio.sleep(_DRAIN_NOTICE_SECONDS)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while not self._service.idle:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
        await asyncio.sleep(0.1)  # lets the last tokens leave


def _in_daemon_thread(work: Callable[[], Any]) -> asyncio.Future[Any]:
    """Unlike `asyncio.to_thread`, this does not keep a cancelled node alive until a long download ends."""
    future: Future[Any] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)
