"""A node of either pool. It listens, announces itself in the directory, loads the model, serves, and drains."""

import asyncio
import contextlib
import dataclasses
import logging
import os
import secrets
import signal
import time
from functools import partial
from typing import Any

import grpc

from common_engine.checkpoint.commit_agreement import pin_model_and_adapters
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import NodeSettings
from common_engine.engine import Engine, EngineStats
from common_engine.frontend.model_identity import config_digest, tokenizer_digest, weights_origin
from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.loading.parsed_checkpoint import ParsedCheckpoint
from common_engine.node.engine_client import EngineClient
from common_engine.node.lora_service import LoRAService
from common_engine.node.rollout import RouterVerdicts
from common_engine.node.service import Service
from common_engine.node.status import add_engine_status
from common_engine.node.unique_id import refuse_duplicate_id
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.events import Event
from common_engine.protocol.membership import HEARTBEAT_SECONDS, ClusterToken, Directory, Member, Role, poll_directory
from common_engine.protocol.rpc import add_health_checks, new_server
from common_engine.protocol.wire import TASKS_BY_ROLE, encode_limits
from common_engine.support.daemon_thread import in_daemon_thread
from common_engine.support.errors import StartupError
from common_engine.support.garbage_collection import collect_garbage_when_quiet
from common_engine.support.network import join_address, listen, reachable_host

log = logging.getLogger("baton.node")

# Routers need this long to notice a drain, and other nodes to come for the KV of the streams that they take over.
_LINGER_SECONDS = 2.0
_DRAIN_SECONDS = 300.0
# A node that stays for its routers takes no new requests after this long, which leaves time to finish the last ones.
_STAY_SECONDS = 270.0
_CHECK_SECONDS = 0.5
# With fewer sequences than this, a full garbage collection is short enough to run.
_QUIET_SEQUENCES = 256
# A node whose engine is stuck, or whose blocks are quarantined, exits after this long, so that it is restarted.
_STUCK_SECONDS = 60.0
_QUARANTINE_SECONDS = 5.0


class Node:
    def __init__(
        self,
        settings: NodeSettings,
        role: Role,
        services: list[Service],
        directory: Directory,
        token: ClusterToken,
        parsed: ParsedCheckpoint | None = None,
    ) -> None:
        self._parsed = parsed
        self._settings = settings
        self._role = role
        self._services = [*services, LoRAService()] if settings.lora_modules else services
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
        self._engine: EngineClient | None = None
        self._drain_asked = asyncio.Event()

    async def run_until_signalled(self) -> None:
        """SIGTERM drains the node, and SIGINT stops it at once."""
        task = asyncio.create_task(self.run())
        loop = asyncio.get_running_loop()
        loop.add_signal_handler(signal.SIGINT, task.cancel)
        loop.add_signal_handler(signal.SIGTERM, lambda: self.drain() if self._engine else task.cancel())
        with contextlib.suppress(asyncio.CancelledError):
            await task

    def drain(self) -> None:
        self._drain_asked.set()

    async def run(self) -> None:
        async with contextlib.AsyncExitStack() as cleanup:
            for service in self._services:
                cleanup.push_async_callback(service.close)
            checkpoint = await in_daemon_thread(self._open_checkpoint)
            member = await self._listen(cleanup)
            cleanup.push_async_callback(self._withdraw, member)
            cleanup.callback(asyncio.create_task(self._heartbeat(member)).cancel)
            work = [self._serve(member, checkpoint, cleanup)]
            if self._settings.node_id:
                work.append(refuse_duplicate_id(member, self._status, self._directory, self._token))
            await _until_one_ends([asyncio.create_task(each) for each in work])

    async def _serve(self, member: Member, checkpoint: Checkpoint, cleanup: contextlib.AsyncExitStack) -> None:
        loaded = await in_daemon_thread(lambda: self._load(checkpoint))
        engine = EngineClient(loaded, dataclasses.replace(loaded.limits, tasks=TASKS_BY_ROLE[self._role]))
        cleanup.callback(engine.workers.close)
        for service in self._services:
            await service.start(engine, member.address)
        engine.start(self._on_events, self._on_cache_events)
        cleanup.push_async_callback(asyncio.wait, [engine.stopped], timeout=2)
        cleanup.callback(engine.stop)
        collecting = collect_garbage_when_quiet(
            lambda: engine.stats.num_running + engine.stats.num_waiting < _QUIET_SEQUENCES
        )
        cleanup.callback(asyncio.create_task(collecting).cancel)
        self._become_ready(engine)
        weights = engine.fingerprint["weights"]
        log.info(f"{member.id} is ready at {member.address}. Its weights digest is {weights}.")
        tasks = [asyncio.create_task(work) for work in (self._drain(), self._check_health(engine))]
        await _until_one_ends([*tasks, asyncio.shield(engine.stopped)])

    async def Status(self, request: pb.StatusRequest, context: Any) -> pb.NodeStatus:
        status = pb.NodeStatus()
        status.CopyFrom(self._status)
        self._verdicts.note(request.verdict)
        status.in_use = self._verdicts.in_use
        status.serves_while_draining = self._serves_while_draining()
        if self._engine:
            if self._engine.is_stuck:
                await context.abort(grpc.StatusCode.UNAVAILABLE, "its engine is stuck")
            add_engine_status(status, self._engine)
            for service in self._services:
                service.add_status(status, request)
        return status

    def _is_alive(self) -> bool:
        return not (self._engine and self._engine.is_stuck)

    def _is_ready(self) -> bool:
        return self._status.state == "ready" and self._is_alive() and not self._verdicts.lacks_a_router

    def _serves_while_draining(self) -> bool:
        return self._role == "decode" and time.monotonic() < self._stays_until and self._verdicts.must_stay

    def _on_events(self, events: list[Event]) -> None:
        for service in self._services:
            service.on_events(events)

    def _on_cache_events(self, events: list[KVCacheEvent]) -> None:
        if not events:
            return
        for service in self._services:
            service.on_cache_events(events)

    async def _check_health(self, engine: EngineClient) -> None:
        stuck_for = 0.0
        short_of_blocks_for = 0.0
        while stuck_for < _STUCK_SECONDS:
            await asyncio.sleep(_CHECK_SECONDS)
            engine.workers.check()
            engine.watchdog.check(_CHECK_SECONDS)
            stuck_for = stuck_for + _CHECK_SECONDS if engine.is_stuck else 0
            short_of_blocks_for = short_of_blocks_for + _CHECK_SECONDS if _is_short_of_blocks(engine.stats) else 0
            if short_of_blocks_for == _QUARANTINE_SECONDS:
                log.error(f"{engine.stats.num_quarantined_blocks} blocks wait for transfers that do not end. Leaving.")
                self.drain()
                # A stream that can neither start here nor move goes on only once this node is restarted.
                await asyncio.sleep(_QUARANTINE_SECONDS)
                return
        raise StartupError(f"The engine has been stuck for {_STUCK_SECONDS:.0f} s. Restart this node.")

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
        return Member(settings.node_id or f"{role}-{start_id[:6]}", role, address, start_id)

    def _open_checkpoint(self) -> Checkpoint:
        self._settings = pin_model_and_adapters(self._settings, self._directory)
        checkpoint = Checkpoint.open(self._settings)
        self._status.commit = checkpoint.commit or ""
        self._status.tokenizer_digest = tokenizer_digest(checkpoint)
        self._status.config_digest = config_digest(checkpoint)
        self._status.weights_origin = weights_origin(checkpoint)
        return checkpoint

    def _load(self, checkpoint: Checkpoint) -> Engine:
        # Importing torch takes seconds, in which the node already shows as starting.
        from common_engine.engine_builder import load_engine

        settings = self._settings
        parsed = self._parsed if self._parsed and self._parsed.is_current(checkpoint) else None
        engine = load_engine(
            settings, checkpoint, parsed=parsed, owns_process=True, swap_bytes=settings.swap_bytes, time_steps=True
        )
        # The fingerprint is taken after the load, so it could otherwise vouch for weights that are not in memory.
        if weights_origin(checkpoint) != self._status.weights_origin:
            engine.workers.close()
            raise StartupError(f"The weights in {settings.model} changed while they were loaded. Start the node again.")
        return engine

    def _become_ready(self, engine: EngineClient) -> None:
        self._engine = engine
        ready = pb.NodeStatus(
            state="ready",
            workers=engine.workers.pids,
            tensor_parallel_size=self._settings.tensor_parallel_size,
            pipeline_parallel_size=self._settings.pipeline_parallel_size,
            expert_parallel=self._settings.enable_expert_parallel and self._settings.tensor_parallel_size > 1,
            kernels=engine.kernels,
            fingerprint=engine.fingerprint,
            limits=encode_limits(engine.limits),
            block_size=engine.config.kv_cache.block_size,
            caching_is_off=not self._settings.enable_prefix_caching,
        )
        self._status.MergeFrom(ready)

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
                    await asyncio.sleep(_CHECK_SECONDS)
                    is_idle = all(service.is_idle for service in self._services) and not self._serves_while_draining()
                    idle_for = idle_for + _CHECK_SECONDS if is_idle else 0


async def _until_one_ends(futures: list[asyncio.Future[None]]) -> None:
    """Raises what that one raised, and cancels the others."""
    try:
        done, _ = await asyncio.wait(futures, return_when=asyncio.FIRST_COMPLETED)
        for future in done:
            future.result()
    finally:
        for future in futures:
            future.cancel()


def _is_short_of_blocks(stats: EngineStats) -> bool:
    """Returns whether quarantined blocks take a quarter of the KV cache, or keep a request from ever starting."""
    if not stats.num_quarantined_blocks:
        return False
    is_starved = stats.num_waiting > 0 and stats.num_running == 0
    return is_starved or 4 * stats.num_quarantined_blocks > stats.num_blocks
