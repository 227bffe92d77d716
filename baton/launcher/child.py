"""Starts the processes of `baton up` and `baton router`. Their settings go through a pipe, so no secret shows in `ps`.

Imports are most of a start. So where it is safe, a child is forked from a process that has done them already: a router
from the launcher, and a node from a fork server that imports torch while the launcher reads the model's files.
"""

import contextlib
import multiprocessing
import multiprocessing.forkserver
import multiprocessing.resource_tracker
import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Literal, NamedTuple

import psutil

from baton.launcher.processes import one_line_errors, set_library_defaults

StartMethod = Literal["spawn", "fork", "forkserver"]

STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM)
_ORPHAN_GRACE_SECONDS = 3


class Launch(NamedTuple):
    """How to start a child. All of it must be picklable."""

    run: Callable[[], None]
    method: StartMethod = "spawn"
    cpus: Sequence[int] | None = None
    environment: Mapping[str, str] | None = None


def start_fork_server_for_nodes() -> StartMethod:
    """Starts the fork server where that is possible, and returns the start method for unsharded CPU nodes."""
    if sys.platform != "linux":  # On macOS, the system's libraries do not survive a fork.
        return "spawn"
    multiprocessing.set_forkserver_preload(["baton.launcher.node_imports"])
    _set_child_environment()
    try:
        with _stop_signals_blocked():
            multiprocessing.forkserver.ensure_running()
    except OSError:  # A long TMPDIR leaves no room for the name of the server's socket.
        return "spawn"
    return "forkserver"


def router_start_method() -> StartMethod:
    """Returns "fork" only while the launcher has one thread, as a lock that another holds would never be released."""
    return "fork" if sys.platform == "linux" and psutil.Process().num_threads() == 1 else "spawn"


def start_process(launch: Launch) -> tuple[BaseProcess, Connection]:
    """Returns the process, and the pipe that its standard error goes to."""
    log_reader, log_writer = multiprocessing.Pipe(duplex=False)
    context = multiprocessing.get_context(launch.method)
    process: BaseProcess = context.Process(target=_main, args=(launch, log_writer))  # type: ignore[attr-defined]
    _set_child_environment()
    with log_writer, _stop_signals_blocked():
        process.start()
    return process, log_reader


def _set_child_environment() -> None:
    set_library_defaults()
    # A new interpreter would otherwise prefer the modules in the working folder to the installed ones.
    os.environ["PYTHONSAFEPATH"] = "1"


@contextlib.contextmanager
def _stop_signals_blocked() -> Iterator[None]:
    """Defers SIGINT and SIGTERM while a child starts, since either could make it print a traceback.

    Ctrl-C reaches the child until it has its own session, and an interrupted launcher would send it half its settings.
    """
    # multiprocessing would start this helper itself, and would then unblock the signals.
    multiprocessing.resource_tracker.ensure_running()
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _main(launch: Launch, log_writer: Connection) -> None:
    os.setsid()  # The terminal's Ctrl-C then goes to the launcher alone.
    with log_writer:
        os.dup2(log_writer.fileno(), sys.stderr.fileno())
    os.environ.update(launch.environment or {})
    if launch.cpus:
        # Threads inherit the affinity, so it is set before any starts.
        os.sched_setaffinity(0, launch.cpus)
    # Until the child's event loop handles these signals, they end it without running any Python. A KeyboardInterrupt
    # could print a traceback, and the handler that a fork inherits would remove the launcher's folders.
    for signum in STOP_SIGNALS:
        signal.signal(signum, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)
    with one_line_errors():
        threading.Thread(target=_exit_with_launcher, daemon=True).start()
        launch.run()


def _exit_with_launcher() -> None:
    launcher = multiprocessing.parent_process()
    assert launcher
    launcher.join()  # This returns even if the launcher is killed outright.
    os.kill(os.getpid(), signal.SIGINT)
    time.sleep(_ORPHAN_GRACE_SECONDS)
    os._exit(1)
