"""Keeps the child processes of `baton up` or `baton router` running, and stops them in order."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import socket
import sys
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any

import httpx

from baton.launcher.processes import ERROR_PREFIX
from common_engine.support.errors import StartupError

log = logging.getLogger("baton.up")

_MAX_BACKOFF_SECONDS = 30.0
# A child that fails sooner than this after its start is in a crash loop, so its restarts back off.
_CRASH_LOOP_SECONDS = 10
_STOP_SECONDS = 3.0
_DRAIN_SECONDS = 300.0


class Child:
    """A router or a node. `launch_spec` is the JSON that `baton.launcher.child` reads on its standard input."""

    def __init__(
        self,
        name: str,
        role: str,
        launch_spec: dict[str, Any],
        descriptors: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self._role = role
        self._launch_spec = launch_spec
        self._descriptors = descriptors
        self._environment = {**os.environ, **(environment or {})}
        self._process: asyncio.subprocess.Process | None = None
        self._stopping = False

    async def supervise(self, serving: asyncio.Event) -> None:
        """Restarts the child when it dies. Until the cluster has first become ready, a death is an error instead."""
        backoff = 0.0
        while not self._stopping:
            started = time.monotonic()
            cause = await self._run_once()
            if self._stopping:
                return
            if not serving.is_set():
                raise StartupError(cause)
            has_failed = not cause.endswith(("SIGKILL.", "status 0."))
            if has_failed and time.monotonic() - started < _CRASH_LOOP_SECONDS:
                backoff = min(_MAX_BACKOFF_SECONDS, 2 * backoff + 0.5)
            else:
                backoff = 0.0
            self._launch_spec["restarted"] = True
            log.warning(f"{cause} Restarting {self.name}.")
            await asyncio.sleep(backoff)

    async def stop(self, first_signal: signal.Signals, grace_seconds: float) -> None:
        """Sends the signal, and kills the child if it is still running after the grace period."""
        self._stopping = True
        for signum, timeout in ((first_signal, grace_seconds), (signal.SIGKILL, None)):
            if self._process and self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError, TimeoutError):
                    self._process.send_signal(signum)
                    await asyncio.wait_for(self._process.wait(), timeout)

    async def _run_once(self) -> str:
        """Relays the child's log until it exits, and returns a sentence that says why it did."""
        command = [sys.executable, "-P", "-m", "baton.launcher.child", self._role]
        process = await asyncio.create_subprocess_exec(
            *command,
            stdin=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=self._environment,
            pass_fds=self._descriptors,
            start_new_session=True,  # The terminal's Ctrl-C then goes to the launcher alone.
            limit=1 << 24,
        )
        self._process = process
        if self._stopping:  # `stop` came while the process was being created, and could not signal it.
            process.kill()
        assert process.stdin
        assert process.stderr
        process.stdin.write(json.dumps(self._launch_spec).encode() + b"\n")
        error = ""
        async for raw in process.stderr:
            line = raw.decode(errors="replace")
            if line.startswith(ERROR_PREFIX):
                error = line.removeprefix(ERROR_PREFIX).strip()
            else:
                with contextlib.suppress(OSError):
                    print(line, end="", file=sys.stderr, flush=True)
        status = await process.wait()
        process.stdin.close()
        if status < 0:
            return f"{self.name} was ended by {signal.Signals(-status).name}."
        return error or f"{self.name} exited with status {status}."


async def supervise(
    listener: socket.socket, routers: list[Child], nodes: list[Child], started: Awaitable[None]
) -> None:
    """Runs the children until a signal comes. Until `started` has ended, a child's death is an error."""
    loop = asyncio.get_running_loop()
    serving = asyncio.Event()
    signals: asyncio.Queue[signal.Signals] = asyncio.Queue()
    for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        is_under_nohup = signum == signal.SIGHUP and signal.getsignal(signum) == signal.SIG_IGN
        if not is_under_nohup:
            loop.add_signal_handler(signum, signals.put_nowait, signum)

    async def wait_for_start() -> None:
        await started
        serving.set()

    supervisors = [asyncio.create_task(child.supervise(serving)) for child in (*routers, *nodes)]
    starting = asyncio.create_task(wait_for_start())
    signalled = asyncio.create_task(signals.get())
    try:
        done, _ = await asyncio.wait([signalled, *supervisors], return_when=asyncio.FIRST_COMPLETED)
        if done.pop().result() == signal.SIGTERM and serving.is_set():
            # Nobody will accept a new connection, so it should be refused rather than left waiting.
            listener.close()
            # The routers finish their streams first, unless another signal comes.
            waits = [_stop_all(routers, signal.SIGTERM, _DRAIN_SECONDS), signals.get()]
            await asyncio.wait(map(asyncio.ensure_future, waits), return_when=asyncio.FIRST_COMPLETED)
    finally:
        starting.cancel()
        # The routers go first, or they would report their nodes as lost.
        await _stop_all(routers, signal.SIGINT, _STOP_SECONDS)
        await _stop_all(nodes, signal.SIGINT, _STOP_SECONDS)
        await asyncio.wait(supervisors, timeout=1)
        for supervisor in supervisors:
            supervisor.cancel()
        await asyncio.gather(*supervisors, return_exceptions=True)


async def wait_for_success(url: str) -> None:
    async with httpx.AsyncClient(trust_env=False) as client:
        while True:
            await asyncio.sleep(0.05)
            with contextlib.suppress(httpx.TransportError):
                response = await client.get(url)
                if response.is_success:
                    return


async def _stop_all(children: list[Child], first_signal: signal.Signals, grace_seconds: float) -> None:
    await asyncio.gather(*(child.stop(first_signal, grace_seconds) for child in children))
