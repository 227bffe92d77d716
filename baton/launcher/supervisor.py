"""Keeps the child processes of `baton up` or `baton router` running, and stops them in order."""

import asyncio
import atexit
import contextlib
import logging
import multiprocessing
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Callable
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import NoReturn

import httpx
import psutil

from baton.launcher.child import STOP_SIGNALS, Launch, start_process
from baton.launcher.processes import ERROR_PREFIX
from common_engine.support.errors import StartupError, first_line

log = logging.getLogger("baton.up")

_MAX_BACKOFF_SECONDS = 30.0
# A child that fails sooner than this after its start is in a crash loop, so its restarts back off.
_CRASH_LOOP_SECONDS = 10
_STOP_SECONDS = 3.0
_DRAIN_SECONDS = 300.0


class Child:
    """A router or a node. A restart never forks, because the launcher has an event loop and threads by then."""

    _process: BaseProcess
    _signal_target: psutil.Process  # Unlike `os.kill`, this never signals another process that has reused the pid.
    _log_pipe: Connection

    def __init__(self, name: str, *, first_start: Launch, restart: Launch) -> None:
        self.name = name
        self._next_launch = first_start
        self._restart = restart
        self._has_exited = asyncio.Event()
        self._stopping = False

    def start(self) -> None:
        try:
            self._process, self._log_pipe = start_process(self._next_launch)
            self._signal_target = psutil.Process(self._process.pid)
        except (OSError, EOFError, psutil.NoSuchProcess) as error:
            raise StartupError(f"{self.name} cannot be started ({first_line(error)}).") from None
        self._next_launch = self._restart
        self._has_exited.clear()

    async def supervise(self, serving: asyncio.Event) -> None:
        """Restarts the child when it dies. Until the cluster has first become ready, a death is an error instead."""
        backoff = 0.0
        while True:
            started = time.monotonic()
            error = await self._relay_log()
            status = await self._wait_for_exit()
            cause = self._describe_exit(status, error)
            if self._stopping:
                return
            if not serving.is_set():
                raise StartupError(cause)
            has_failed = status not in (0, -signal.SIGKILL)
            if has_failed and time.monotonic() - started < _CRASH_LOOP_SECONDS:
                backoff = min(_MAX_BACKOFF_SECONDS, 2 * backoff + 0.5)
            else:
                backoff = 0.0
            log.warning(f"{cause} Restarting {self.name}.")
            await asyncio.sleep(backoff)
            if self._stopping:
                return
            self.start()

    async def stop(self, first_signal: signal.Signals, grace_seconds: float) -> None:
        """Sends the signal, and kills the child if it is still running after the grace period."""
        self._stopping = True
        for signum, timeout in ((first_signal, grace_seconds), (signal.SIGKILL, _STOP_SECONDS)):
            if not self._has_exited.is_set():
                with contextlib.suppress(psutil.NoSuchProcess, TimeoutError):
                    self._signal_target.send_signal(signum)
                    await asyncio.wait_for(self._has_exited.wait(), timeout)

    async def _relay_log(self) -> str:
        """Copies the child's log to standard error until it closes. A fatal error's line is returned instead."""
        lines = asyncio.StreamReader(limit=1 << 24)
        await asyncio.get_running_loop().connect_read_pipe(lambda: asyncio.StreamReaderProtocol(lines), self._log_pipe)
        error = ""
        async for raw in lines:
            line = raw.decode(errors="replace")
            if line.startswith(ERROR_PREFIX):
                error = line.removeprefix(ERROR_PREFIX).strip()
            else:
                with contextlib.suppress(OSError):
                    print(line, end="", file=sys.stderr, flush=True)
        return error

    async def _wait_for_exit(self) -> int:
        """Returns the exit status.

        `join` in a thread would race with `Process.start`, which collects the status of every child that has exited.
        """
        loop = asyncio.get_running_loop()
        is_exiting = asyncio.Event()
        loop.add_reader(self._process.sentinel, is_exiting.set)
        try:
            await is_exiting.wait()
        finally:
            loop.remove_reader(self._process.sentinel)
        self._process.join()
        status = self._process.exitcode
        assert status is not None
        self._has_exited.set()
        self._process.close()
        return status

    def _describe_exit(self, status: int, error: str) -> str:
        if status < 0:
            return f"{self.name} was ended by {signal.Signals(-status).name}."
        return error or f"{self.name} exited with status {status}."


def exit_on_stop_signals() -> None:
    """Makes SIGINT and SIGTERM end the launcher at once, until `supervise` handles them.

    The handler exits instead of raising. An exception in the middle of an import or a finaliser can be swallowed, and
    the cluster would then start in spite of the signal.
    """
    launcher = psutil.Process()
    # A shell that ran `exec baton` leaves its background jobs to this process, and those must live on.
    inherited_children = set(launcher.children())

    def exit_at_once(signum: int, _frame: object) -> NoReturn:
        for child in set(launcher.children()) - inherited_children:
            _kill_with_descendants(child)
        atexit._run_exitfuncs()  # These remove the temporary folders.
        os._exit(128 + signum)

    for signum in STOP_SIGNALS:
        signal.signal(signum, exit_at_once)


def _kill_with_descendants(process: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        children = process.children()
        process.kill()
        for child in children:
            _kill_with_descendants(child)


def supervise(
    listener: socket.socket,
    routers: list[Child],
    nodes: list[Child],
    wait_for_start: Callable[[], Awaitable[None]],
    job: Callable[[], Awaitable[None]] = asyncio.Future,
) -> None:
    """Runs the children until a signal comes or the job ends, which by default it never does.

    The job begins once `wait_for_start` has returned. Until then, a child's death is an error.
    """
    try:
        for child in (*routers, *nodes):
            child.start()
        asyncio.run(_supervise(listener, routers, nodes, wait_for_start(), job))
    finally:
        # If a start failed, the interpreter would wait at its exit for those that have started.
        for process in multiprocessing.active_children():
            process.kill()


async def _supervise(
    listener: socket.socket,
    routers: list[Child],
    nodes: list[Child],
    started: Awaitable[None],
    job: Callable[[], Awaitable[None]],
) -> None:
    loop = asyncio.get_running_loop()
    serving = asyncio.Event()
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for signum in (*STOP_SIGNALS, signal.SIGHUP):
        is_under_nohup = signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN
        if not is_under_nohup:
            loop.add_signal_handler(signum, signals.put_nowait, signum)

    async def start_and_work() -> None:
        await started
        serving.set()
        await job()

    supervisors = [asyncio.create_task(child.supervise(serving)) for child in (*routers, *nodes)]
    working = asyncio.create_task(start_and_work())
    signalled = asyncio.create_task(signals.get())
    try:
        done, _ = await asyncio.wait([signalled, working, *supervisors], return_when=asyncio.FIRST_COMPLETED)
        if done.pop().result() == signal.SIGTERM and serving.is_set():
            # Nobody will accept a new connection, so it should be refused rather than left waiting.
            listener.close()
            # The routers finish their streams first, unless another signal comes.
            waits = [_stop_all(routers, signal.SIGTERM, _DRAIN_SECONDS), signals.get()]
            await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
    finally:
        working.cancel()
        # The routers go first, or they would report their nodes as lost.
        await _stop_all(routers, signal.SIGINT, _STOP_SECONDS)
        await _stop_all(nodes, signal.SIGINT, _STOP_SECONDS)
        await asyncio.wait(supervisors, timeout=1)
        for supervisor in supervisors:
            supervisor.cancel()
        await asyncio.gather(*supervisors, return_exceptions=True)


async def wait_for_success(url: str) -> None:
    # The server is this process's own child, whose certificate is for its public name.
    async with httpx.AsyncClient(trust_env=False, verify=False) as client:
        while True:
            await asyncio.sleep(0.05)
            with contextlib.suppress(httpx.TransportError):
                response = await client.get(url)
                if response.is_success:
                    return


async def _stop_all(children: list[Child], first_signal: signal.Signals, grace_seconds: float) -> None:
    await asyncio.gather(*(child.stop(first_signal, grace_seconds) for child in children))
