"""Puts a router together and runs it."""

import asyncio
import contextlib
import logging
import signal
import socket
import ssl
from collections.abc import Iterator
from functools import partial

import uvicorn
from starlette.types import ASGIApp

from common_engine.support.garbage_collection import collect_garbage_when_quiet
from common_engine.support.network import join_address, listen
from common_engine.support.resources import allow_many_connections, map_large_allocations
from kv_store.directory.factory import open_directory
from router.batches.runner import BatchRunner
from router.circuit_breaker import CircuitBreaker
from router.clock import RunningClock
from router.config import ProcessSlot, RouterSettings
from router.console.recent_requests import RecentRequests
from router.fair_queue import LoopPacer
from router.http.app import create_app, find_dialects
from router.http.connection import KEEP_ALIVE_SECONDS, BoundedConnection, IdleConnections
from router.http.memory import MemoryBudget, MemoryShares
from router.http.request_io import STALLED_CLIENT_SECONDS
from router.http.tls import Tls
from router.http.workers import Workers
from router.keys.api_keys import ApiKeys
from router.keys.rate_limits import RateLimiter
from router.metrics.router_metrics import Metrics
from router.models.discovery import ModelDiscovery
from router.models.factory import ContextFactory
from router.models.registry import ModelRegistry
from router.models.static_source import StaticModelSource
from router.models.versions import VersionChooser
from router.placement.admission import AbandonmentLimiter
from router.services import Services
from router.siblings import Siblings
from router.state.state import State
from router.state.stores import open_state_store

log = logging.getLogger("baton.router")

_DRAIN_SECONDS = 300
# A request that has limits waits for the directory at most this long.
_DIRECTORY_TIMEOUT_SECONDS = 0.5
# Requests whose connections were closed at the end get this long to cancel their work and write their log lines.
_ABORT_SECONDS = 5
# libuv accepts one connection from each socket in an iteration of the loop. A busy router has long iterations, and
# would leave new clients in the system's queue for seconds, so it listens on this many copies of its socket.
# More would let requests in faster than the `LoopPacer` starts them.
_ACCEPTS_PER_ITERATION = 4
_MAX_REQUESTS_WHEN_QUIET = 256
# By default the operating system would buffer megabytes, and hide a client that has stopped reading.
_SEND_BUFFER_BYTES = 64 << 10


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """SIGTERM lets the streams finish, and SIGINT does not."""

        def stop(at_once: bool) -> None:
            self.should_exit = True
            self.force_exit = at_once

        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop, False)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop, True)
        yield
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def serve(
    settings: RouterSettings,
    listener: socket.socket | None = None,
    expected_nodes: int = 0,
    slot: ProcessSlot | None = None,
) -> None:
    if listener is None:
        listener = listen(settings.host, settings.port)
    # The router's other processes share this flag, and `dup` would otherwise clear it while they accept.
    listener.setblocking(False)
    _limit_buffering(listener)
    allow_many_connections()
    map_large_allocations()
    tls = Tls(settings) if settings.ssl_certfile else None
    services = build_services(settings, expected_nodes, slot)
    with contextlib.closing(services):
        app = create_app(services, find_dialects())
        server = _Server(server_config(app, services.clock, tls.context if tls else None))
        # Cutting off a stalled client is deliberate, and has its own line in the log.
        logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing" not in record.getMessage())
        keys = "with" if services.keys.are_required else "without"
        log.info(f"Listening on {settings.scheme}://{join_address(*listener.getsockname()[:2])}, {keys} API keys.")
        async with asyncio.TaskGroup() as tasks:
            collecting = collect_garbage_when_quiet(lambda: len(server.server_state.tasks) < _MAX_REQUESTS_WHEN_QUIET)
            background: list[asyncio.Task[None]] = [tasks.create_task(collecting)]
            background.append(tasks.create_task(services.metrics.watch_lag()))
            background.append(tasks.create_task(services.keys.watch()))
            background.append(tasks.create_task(services.clock.run()))
            background.append(tasks.create_task(services.models.watch()))
            background.append(tasks.create_task(services.model_source.run()))
            if tls:
                background.append(tasks.create_task(tls.watch()))
            if services.state:
                background.append(tasks.create_task(services.state.remove_expired()))
                background.append(tasks.create_task(BatchRunner(services, services.state, app).run()))
            if services.siblings:
                await services.siblings.listen()
                await services.siblings.catch_up()
            await server.serve([listener, *(listener.dup() for _ in range(_ACCEPTS_PER_ITERATION - 1))])
            if aborted := server.server_state.tasks:
                await asyncio.wait(aborted, timeout=_ABORT_SECONDS)
            for task in background:
                task.cancel()


def build_services(settings: RouterSettings, expected_nodes: int = 0, slot: ProcessSlot | None = None) -> Services:
    keys = ApiKeys(settings)
    state_store = open_state_store(settings)
    directory, token = open_directory(settings)
    clock = RunningClock()
    memory_plan = MemoryShares.of(settings.request_memory_bytes)
    memory = MemoryBudget(memory_plan.held, has_several_tenants=keys.may_be_several)
    workers = Workers(memory_plan)
    models = ModelRegistry(settings)
    metrics = Metrics(settings, memory, models)
    recent_requests = RecentRequests()
    source_type = ModelDiscovery if settings.discover_models else StaticModelSource
    model_source = source_type(
        settings, directory, ContextFactory(token, clock, metrics, models), workers, expected_nodes
    )
    directory_breaker = CircuitBreaker(
        clock,
        timeout_seconds=_DIRECTORY_TIMEOUT_SECONDS,
        subject="The directory",
        consequence="Each router enforces the keys' limits by itself, and no batch starts.",
    )
    return Services(
        keys=keys,
        rate_limiter=RateLimiter(directory, directory_breaker),
        directory=directory,
        directory_breaker=directory_breaker,
        state=State(state_store, settings, clock) if state_store else None,
        settings=settings,
        models=models,
        model_source=model_source,
        versions=VersionChooser(models, directory, directory_breaker),
        clock=clock,
        metrics=metrics,
        recent_requests=recent_requests,
        memory=memory,
        workers=workers,
        seeds=settings.seed_generator(slot.number if slot else 0),
        pacer=LoopPacer(),
        abandonment=AbandonmentLimiter(),
        siblings=Siblings(slot, settings.api_server_count, model_source, metrics, recent_requests) if slot else None,
    )


def server_config(app: ASGIApp, clock: RunningClock, ssl_context: ssl.SSLContext | None = None) -> uvicorn.Config:
    config = uvicorn.Config(
        app,
        http=partial(BoundedConnection, idle_connections=IdleConnections(), clock=clock),  # type: ignore[arg-type]
        backlog=8192,
        lifespan="off",
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=_DRAIN_SECONDS,
    )
    config.load()
    config.ssl = ssl_context
    return config


def _limit_buffering(listener: socket.socket) -> None:
    """Sets options on the listening socket, from which connections inherit them."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Otherwise a connection that was cut off would linger for as long as it has unread bytes.
        timeout_ms = int(6 * STALLED_CLIENT_SECONDS * 1000)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, timeout_ms)
