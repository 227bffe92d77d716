"""Puts a router together and runs it."""

import asyncio
import contextlib
import logging
import signal
import socket
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import uvicorn

from common_engine.checkpoint import Checkpoint
from common_engine.commit_agreement import pin_model
from common_engine.network import join_address, listen
from common_engine.resources import allow_many_connections, usable_cores
from common_engine.text.frontend import Frontend
from kv_store.directory.factory import open_directory
from router.api.endpoint import ServedModel
from router.app import create_app
from router.cluster import Cluster
from router.config import RouterSettings
from router.dispatcher import Dispatcher
from router.metrics import Metrics
from router.model_binding import ModelBinding
from router.outlet import STALLED_CLIENT_SECONDS
from router.services import Services

log = logging.getLogger("baton.router")

_DRAIN_SECONDS = 300
# Longer than the idle time of common proxies, so that they are the ones to close a connection.
_KEEP_ALIVE_SECONDS = 75
# The system would buffer megabytes, and hide a client that has stopped reading.
_SEND_BUFFER_BYTES = 64 << 10


class _Server(uvicorn.Server):
    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """SIGTERM lets the streams finish, and SIGINT does not."""

        def stop(at_once: bool) -> None:
            self.should_exit, self.force_exit = True, at_once

        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stop, False)
        asyncio.get_running_loop().add_signal_handler(signal.SIGINT, stop, True)
        yield
        for connection in list(self.server_state.connections):
            connection.transport.abort()


async def serve(settings: RouterSettings, listener: socket.socket | None = None, expected_nodes: int = 0) -> None:
    listener = listener or listen(settings.host, settings.port)
    _limit_buffering(listener)
    allow_many_connections()
    directory, token = open_directory(settings)
    checkpoint = Checkpoint.open(pin_model(settings, directory))
    frontend = Frontend(checkpoint, settings.chat_template)
    cluster = Cluster(directory, token, settings, ModelBinding(settings, checkpoint), expected_nodes)
    # Two spare threads, so that a few huge prompts do not hold up the short ones.
    with ThreadPoolExecutor(usable_cores() + 2, "prepare") as workers, ThreadPoolExecutor(2, "grammar") as checkers:
        model = ServedModel(settings.served_model_name or [settings.model], frontend, lambda: cluster.adapters)
        metrics = Metrics(cluster, settings)
        dispatcher = Dispatcher(cluster, settings, metrics)
        config = uvicorn.Config(
            create_app(Services(settings, model, cluster, dispatcher, metrics, workers, checkers)),
            lifespan="off",
            ws="none",
            log_config=None,
            access_log=False,
            server_header=False,
            timeout_keep_alive=_KEEP_ALIVE_SECONDS,
            timeout_graceful_shutdown=_DRAIN_SECONDS,
        )
        # Cutting off a stalled client is deliberate, and has its own line in the log.
        logging.getLogger("uvicorn.error").addFilter(lambda record: "without completing" not in record.getMessage())
        keys = "with" if settings.api_key else "without"
        log.info(f"Listening on http://{join_address(*listener.getsockname()[:2])}, {keys} API keys.")
        async with asyncio.TaskGroup() as tasks:
            background = [tasks.create_task(work) for work in (cluster.watch(), dispatcher.run(), metrics.watch_lag())]
            await _Server(config).serve([listener])
            await asyncio.sleep(0.05)  # lets aborted requests end
            for task in background:
                task.cancel()


def _limit_buffering(listener: socket.socket) -> None:
    """Connections inherit these options."""
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _SEND_BUFFER_BYTES)
    if hasattr(socket, "TCP_USER_TIMEOUT"):
        # Otherwise a connection that was cut off would linger for as long as it has unread bytes.
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, int(6e3 * STALLED_CLIENT_SECONDS))
