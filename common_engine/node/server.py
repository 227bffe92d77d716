"""The life of a node of any pool. It listens, announces itself in the directory, loads the model, serves and drains."""

import asyncio
import contextlib
import logging
import os
import secrets
import signal
import time
from abc import ABC, abstractmethod
from collections.abc import Awaitable
from functools import partial
from typing import Any

import grpc

from common_engine.checkpoint.commit_agreement import pin_model_and_adapters
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import NodeSettings
from common_engine.frontend.model_identity import config_digest, tokenizer_digest, weights_origin
from common_engine.node.metrics_server import serve_metrics
from common_engine.node.rollout import RouterVerdicts
from common_engine.node.service import Service
from common_engine.node.unique_id import refuse_duplicate_id
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.membership import (
    HEARTBEAT_SECONDS,
    ClusterToken,
    Directory,
    Member,
    Role,
    poll_directory,
    possible_roles,
)
from common_engine.protocol.rpc import add_health_checks, new_server
from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.errors import StartupError
from common_engine.support.network import join_address, listen, reachable_host

log = logging.getLogger("baton.node")

# Routers need this long to notice a drain, and other nodes to come for the KV of the streams that they take over.
_LINGER_SECONDS = 2.0
_DRAIN_SECONDS = 300.0
# A node that stays for its routers takes no new requests after this long, which leaves time to finish the last ones.
_STAY_SECONDS = 270.0
CHECK_SECONDS = 0.5


class Node(ABC):
    def __init__(
        self, settings: NodeSettings, role: Role, services: list[Service], directory: Directory, token: ClusterToken
    ) -> None:
        self._settings = settings
        self._role = role
        self._possible_roles = possible_roles(role, settings.role)
        self._services = services
        self._directory = directory
        self._token = token
        self._status = pb.NodeStatus(
            start_id=secrets.token_hex(8),
            state="starting",
            pid=os.getpid(),
            model=settings.model,
            started_at=time.time(),
        )
        self._verdicts = RouterVerdicts()
        self._stays_until = 0.0
        self._drain_asked = asyncio.Event()

    async def run_until_signalled(self) -> None:
        """SIGTERM drains the node, and SIGINT stops it at once."""
        task = asyncio.create_task(self.run())
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        loop.add_signal_handler(signal.SIGTERM, lambda: self.drain() if self._has_started else task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task

    def drain(self) -> None:
        self._drain_asked.set()

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            for service in self._services:
                cleanup.push_async_callback(service.close)
            self._checkpoint = checkpoint = await in_daemon_thread(self._open_checkpoint)
            member = await self._listen(cleanup)
            self._status.metrics_port = await cleanup.enter_async_context(
                serve_metrics(self._settings, member, self._read_status)
            )
            cleanup.push_async_callback(self._withdraw, member)
            cleanup.callback(asyncio.create_task(self._heartbeat(member)).cancel)
            work = [self._serve(member, checkpoint, cleanup)]
            if self._settings.node_id:
                work.append(refuse_duplicate_id(member, self._status, self._directory, self._token))
            await _until_one_ends([asyncio.create_task(each) for each in work])

    async def _serve(self, member: Member, checkpoint: Checkpoint, cleanup: contextlib.AsyncExitStack) -> None:
        description, monitors = await self._start(checkpoint, member.address, cleanup)
        watched = [asyncio.ensure_future(each) for each in (*monitors, self._check_services())]
        for future in watched:
            cleanup.callback(future.cancel)
        # The fingerprint is taken after the load, so it could otherwise vouch for weights that are not in memory.
        if weights_origin(checkpoint) != self._status.weights_origin:
            model = self._settings.model
            raise StartupError(f"The weights in {model} changed while they were loaded. Start the node again.")
        self._status.MergeFrom(description)
        self._status.state = "ready"
        weights = description.fingerprint["weights"]
        log.info(f"{member.id} is ready at {member.address}. Its weights digest is {weights}.")
        await _until_one_ends([asyncio.create_task(self._drain()), *watched])

    @abstractmethod
    async def _start(
        self, checkpoint: Checkpoint, address: str, cleanup: contextlib.AsyncExitStack
    ) -> tuple[pb.NodeStatus, list[Awaitable[None]]]:
        """Loads the model and starts the services.

        It returns the fields of the status that never change, and any monitors. The node exits when one of those ends.
        """

    @abstractmethod
    def _add_load(self, status: pb.NodeStatus) -> None:
        """Fills in the fields of the status that change, apart from those of the services."""

    async def _check_services(self) -> None:
        while True:
            await asyncio.sleep(CHECK_SECONDS)
            for service in self._services:
                service.check_health()

    async def Status(self, request: pb.StatusRequest, context: Any) -> pb.NodeStatus:
        self._verdicts.note(request.verdict)
        if self._has_started and not self._is_alive():
            await context.abort(grpc.StatusCode.UNAVAILABLE, "its engine is stuck")
        return self._read_status(request)

    def _read_status(self, request: pb.StatusRequest | None = None) -> pb.NodeStatus:
        status = pb.NodeStatus()
        status.CopyFrom(self._status)
        status.in_use = self._verdicts.in_use
        status.serves_while_draining = self._serves_while_draining()
        if self._has_started:
            self._add_load(status)
            for service in self._services:
                service.add_status(status, request or pb.StatusRequest())
        return status

    async def DescribeModel(self, request: pb.ModelCardRequest, context: Any) -> pb.ModelCard:
        try:
            card = await in_daemon_thread(partial(self._make_model_card, with_files=request.with_files))
        except (StartupError, OSError) as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        card.weights_digest = self._status.fingerprint.get("weights", "")
        card.started_at = self._status.started_at
        return card

    @property
    def _has_started(self) -> bool:
        return self._status.state != "starting"

    def _is_alive(self) -> bool:
        return True

    def _is_ready(self) -> bool:
        return self._status.state == "ready" and self._is_alive() and not self._verdicts.lacks_a_router

    def _serves_while_draining(self) -> bool:
        can_decode = "decode" in self._possible_roles
        return can_decode and time.monotonic() < self._stays_until and self._verdicts.must_stay

    async def _listen(self, cleanup: contextlib.AsyncExitStack) -> Member:
        settings = self._settings
        role = self._role
        start_id = self._status.start_id
        # gRPC does not say why it cannot bind, and a plain socket does.
        listen(settings.host, settings.port).close()
        server = new_server(self._token, start_id)
        pb_grpc.add_NodeServicer_to_server(self, server)
        add_health_checks(server, {"": self._is_ready, "readiness": self._is_ready, "liveness": self._is_alive})
        for service in self._services:
            service.register(server)
        port = server.add_insecure_port(join_address(settings.host, settings.port))
        await server.start()
        cleanup.push_async_callback(server.stop, None)
        address = join_address(settings.advertise_host or reachable_host(settings.host), port)
        prefix = role if len(self._possible_roles) == 1 else "node"
        return Member(settings.node_id or f"{prefix}-{start_id[:6]}", role, address, start_id)

    def _open_checkpoint(self) -> Checkpoint:
        self._settings = pin_model_and_adapters(self._settings, self._directory)
        checkpoint = Checkpoint.open(self._settings)
        self._status.commit = checkpoint.commit or ""
        self._status.tokenizer_digest = tokenizer_digest(checkpoint)
        self._status.config_digest = config_digest(checkpoint)
        self._status.weights_origin = weights_origin(checkpoint)
        return checkpoint

    def _make_model_card(self, *, with_files: bool) -> pb.ModelCard:
        # This imports the libraries of chat templates, which only a node that is asked should pay for.
        from common_engine.frontend.model_card import make_model_card

        card = make_model_card(self._settings, self._checkpoint, with_files=with_files)
        digests = (tokenizer_digest(self._checkpoint), config_digest(self._checkpoint))
        if digests != (self._status.tokenizer_digest, self._status.config_digest):
            raise StartupError(f"The files in {self._settings.model} have changed since it started. Restart it.")
        return card

    async def _heartbeat(self, member: Member) -> None:
        announce = partial(in_daemon_thread, lambda: self._directory.announce(member))
        await poll_directory(announce, lambda: HEARTBEAT_SECONDS, "New routers will not find this node.")

    async def _withdraw(self, member: Member) -> None:
        with contextlib.suppress(OSError):
            await in_daemon_thread(lambda: self._directory.withdraw(member))

    async def _drain(self) -> None:
        await self._drain_asked.wait()
        self._status.state = "draining"
        self._stays_until = time.monotonic() + _STAY_SECONDS
        self._verdicts.begin_drain()
        if self._serves_while_draining():
            log.info("Draining. The model is being changed, so this node first serves any router that has no other.")
        else:
            log.info("Draining.")
        idle_for = 0.0
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_DRAIN_SECONDS):
                while idle_for < _LINGER_SECONDS:
                    await asyncio.sleep(CHECK_SECONDS)
                    is_idle = all(service.is_idle for service in self._services) and not self._serves_while_draining()
                    idle_for = idle_for + CHECK_SECONDS if is_idle else 0


async def _until_one_ends(futures: list[asyncio.Future[None]]) -> None:
    """Raises what that one raised, and cancels the others."""
    try:
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        for future in done:
            future.result()
    finally:
        for future in futures:
            future.cancel()
