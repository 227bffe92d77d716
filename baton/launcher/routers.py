"""Runs `--api-server-count` router processes on one listening socket, for `baton up` and `baton router`."""

import asyncio
import contextlib
import socket
import tempfile
from collections.abc import Iterator

from baton.launcher.processes import run_router
from baton.launcher.supervisor import Child, supervise, wait_for_success
from common_engine.support.logs import configure_logging
from common_engine.support.network import join_address, listen, local_host
from router.config import RouterSettings


def run_routers(settings: RouterSettings) -> None:
    """`baton router`. A single process needs no supervisor."""
    if settings.api_server_count == 1:
        run_router(settings)
        return
    configure_logging("router", settings)
    with listen(settings.host, settings.port) as listener, router_children(settings, listener) as routers:
        # A router may be started long before any node, so its start is over as soon as it answers.
        started = wait_for_success(f"{local_url(settings, listener)}/livez")
        asyncio.run(supervise(listener, routers, nodes=[], started=started))


@contextlib.contextmanager
def router_children(
    settings: RouterSettings, listener: socket.socket, expected_nodes: int = 0
) -> Iterator[list[Child]]:
    """All of them accept from `listener`, so while one restarts, the others take the new connections."""
    launch_spec = {
        "settings": settings.shared_with(RouterSettings),
        "listener": listener.fileno(),
        "expected_nodes": expected_nodes,
    }
    descriptors = [listener.fileno()]
    if settings.api_server_count == 1:
        yield [Child("router", "router", launch_spec, descriptors)]
        return
    with tempfile.TemporaryDirectory(prefix="baton-") as socket_folder:
        yield [
            Child(f"router-{number}", "router", launch_spec | {"slot": (number, socket_folder)}, descriptors)
            for number in range(settings.api_server_count)
        ]


def local_url(settings: RouterSettings, listener: socket.socket) -> str:
    return f"http://{join_address(local_host(settings.host), listener.getsockname()[1])}"
