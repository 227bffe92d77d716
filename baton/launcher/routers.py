"""Runs `--api-server-count` router processes on one listening socket, for `baton up` and `baton router`."""

import contextlib
import socket
import tempfile
from collections.abc import Iterator
from functools import partial

from baton.launcher.child import Launch, StartMethod, router_start_method
from baton.launcher.processes import run_router
from baton.launcher.supervisor import Child, exit_on_stop_signals, supervise, wait_for_success
from common_engine.support.logs import configure_logging
from common_engine.support.network import join_address, listen, local_host
from router.config import ProcessSlot, RouterSettings


def run_routers(settings: RouterSettings) -> None:
    """`baton router`. A single process needs no supervisor."""
    if settings.api_server_count == 1:
        run_router(settings)
        return
    configure_logging("router", settings)
    exit_on_stop_signals()
    with listen(settings.host, settings.port) as listener, router_children(settings, listener) as routers:
        # A router may be started long before any node, so its start is over as soon as it answers.
        wait_for_start = partial(wait_for_success, f"{local_url(settings, listener)}/livez")
        supervise(listener, routers, nodes=[], wait_for_start=wait_for_start)


@contextlib.contextmanager
def router_children(
    settings: RouterSettings, listener: socket.socket, expected_nodes: int = 0
) -> Iterator[list[Child]]:
    """All of them accept from `listener`, so while one restarts, the others take the new connections."""
    run = partial(run_router, RouterSettings(**settings.shared_with(RouterSettings)), listener)

    def child(name: str, slot: ProcessSlot | None, start_method: StartMethod) -> Child:
        first_start = Launch(partial(run, expected_nodes, slot), start_method)
        # Only the first start waits for every node. After a restart, one of them may be down too.
        restart = Launch(partial(run, 0, slot and slot._replace(is_restart=True)))
        return Child(name, first_start=first_start, restart=restart)

    if settings.api_server_count == 1:
        yield [child("router", None, router_start_method())]
        return
    with tempfile.TemporaryDirectory(prefix="baton-") as socket_folder:
        slots = [ProcessSlot(number, socket_folder, is_restart=False) for number in range(settings.api_server_count)]
        # A forked router would hold open the pipes by which the earlier ones notice that the launcher has died.
        yield [child(f"router-{slot.number}", slot, "spawn") for slot in slots]


def local_url(settings: RouterSettings, listener: socket.socket) -> str:
    return f"{settings.scheme}://{join_address(local_host(settings.host), listener.getsockname()[1])}"
