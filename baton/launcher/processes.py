"""Runs a router, a node or the autoscaler in this process, whether the user or `baton up` started it."""

import asyncio
import contextlib
import dataclasses
import os
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Literal, NoReturn

from common_engine.config import ClusterSettings, NodeSettings
from common_engine.support.errors import StartupError
from common_engine.support.garbage_collection import stop_full_collections
from common_engine.support.logs import configure_logging
from common_engine.support.no_torch import hide_torch
from common_engine.support.tracing import configure_tracing, flush_traces
from router.autoscaler.config import PlannerSettings
from router.config import ProcessSlot, RouterSettings

if TYPE_CHECKING:
    from common_engine.loading.parsed_checkpoint import ParsedCheckpoint
    from common_engine.node.node_processes import RankArguments
    from common_engine.node.server import Node
    from common_engine.node.worker_host import WorkerHost

ERROR_PREFIX = "baton: error: "


@contextlib.contextmanager
def one_line_errors() -> Iterator[None]:
    """Ends the process with one line instead of a traceback, for the errors that are the user's to fix."""
    try:
        yield
    except StartupError as error:
        sys.exit(f"{ERROR_PREFIX}{error}")
    except MemoryError:
        sys.exit(f"{ERROR_PREFIX}Too little memory. Free some, lower --kv-cache-size or choose a smaller model.")
    except KeyboardInterrupt:
        sys.exit(130)


def run_router(
    settings: RouterSettings,
    listener: socket.socket | None = None,
    expected_nodes: int = 0,
    slot: ProcessSlot | None = None,
) -> None:
    _prepare_process("router", f"router-{slot.number}" if slot else "router", settings)
    hide_torch()
    import uvloop

    from router.main import serve

    uvloop.run(serve(settings, listener, expected_nodes, slot))
    flush_traces()


def run_encode(settings: NodeSettings, parsed: "ParsedCheckpoint | None" = None) -> None:
    _prepare_node("encode", settings)
    from prefill_node.encode_node import EncodeNode

    _run_node(lambda: EncodeNode(settings, parsed))


def run_prefill(settings: NodeSettings, parsed: "ParsedCheckpoint | None" = None) -> None:
    if settings.role == "fixed":
        # This node will never sample a token, but may be given the flags of the whole cluster.
        settings = dataclasses.replace(settings, speculative=None, speculative_model=None, num_speculative_tokens=None)
    _run_engine_node("prefill", settings, parsed=parsed)


def run_decode(settings: NodeSettings, parsed: "ParsedCheckpoint | None" = None) -> None:
    _run_engine_node("decode", settings, parsed=parsed)


def run_planner(settings: PlannerSettings) -> None:
    configure_logging("planner", settings)
    from router.autoscaler.autoscaler import run

    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    run(settings)


def set_library_defaults() -> None:
    """Call this before the libraries are imported."""
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    # These two would each start a thread for every core of the machine, whatever the quota.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")


def _run_engine_node(
    role: Literal["prefill", "decode"],
    settings: NodeSettings,
    rank_arguments: "RankArguments | None" = None,
    *,
    parsed: "ParsedCheckpoint | None" = None,
) -> None:
    """With `rank_arguments`, this process is a further data-parallel rank of the node that has started it."""
    _prepare_node(role, settings)
    from common_engine.node.node_processes import NodeProcesses, RankProcesses
    from kv_store.connectors.factory import worker_extension
    from kv_store.directory.factory import open_directory

    if settings.node_rank > 0:
        from common_engine.node.worker_host import WorkerHost

        _run_node(lambda: WorkerHost(settings, *open_directory(settings), worker_extension))
    from baton.launcher.engine_node import build_node

    if rank_arguments:
        processes = RankProcesses.inherit(rank_arguments)
    else:
        processes = NodeProcesses(settings, worker_extension(settings), run_rank=partial(_run_engine_node, role))
    _run_node(lambda: build_node(role, settings, processes, parsed))


def _prepare_node(role: str, settings: NodeSettings) -> None:
    _prepare_process(role, settings.node_id or role, settings)


def _prepare_process(role: str, log_name: str, settings: ClusterSettings) -> None:
    stop_full_collections()
    configure_logging(log_name, settings)
    configure_tracing(role, settings.otlp_traces_endpoint)
    # The event loop waits this long for the GIL each time that the engine's thread or a worker holds it.
    sys.setswitchinterval(0.001)
    set_library_defaults()


def _run_node(build: Callable[[], "Node | WorkerHost"]) -> NoReturn:
    # The process ends with `os._exit`, because a thread may be inside a kernel or hung on storage. The interpreter's
    # own shutdown would then crash or wait.
    async def run() -> NoReturn:
        try:
            await node.run_until_signalled()
        except StartupError as error:
            print(f"{ERROR_PREFIX}{error}", file=sys.stderr, flush=True)
            os._exit(1)
        flush_traces()
        os._exit(0)

    node = build()
    asyncio.run(run())
