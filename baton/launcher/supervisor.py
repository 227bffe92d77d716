"""Keeps one child process of `baton up` running."""

import asyncio
import contextlib
import json
import logging
import os
import signal
import sys
import time
from collections.abc import Mapping, Sequence
from typing import Any

from baton.launcher.processes import ERROR_PREFIX
from common_engine.support.errors import StartupError

log = logging.getLogger("baton.up")

_LONGEST_BACKOFF_SECONDS = 30.0


class Child:
    def __init__(
        self,
        name: str,
        role: str,
        orders: dict[str, Any],
        descriptors: Sequence[int] = (),
        environment: Mapping[str, str] | None = None,
    ) -> None:
        self.name = name
        self._role = role
        self._orders = orders
        self._descriptors = descriptors
        self._environment = {**os.environ, **(environment or {})}
        self._process: asyncio.subprocess.Process | None = None
        self._stopping = False

    async def supervise(self, serving: asyncio.Event) -> None:
        """Restarts the child when it dies. Before the cluster first serves, that is an error instead."""
        backoff = 0.0
        while not self._stopping:
            started = time.monotonic()
            cause = await self._run_once()
            if self._stopping:
                return
            if not serving.is_set():
                raise StartupError(cause)
            crashing = time.monotonic() - started < 10 and not cause.endswith(("SIGKILL.", "status 0."))
            backoff = min(_LONGEST_BACKOFF_SECONDS, 2 * backoff + 0.5) if crashing else 0.0
            self._orders["restarted"] = True
            log.warning(f"{cause} Restarting {self.name}.")
            await asyncio.sleep(backoff)

    async def stop(self, first_signal: signal.Signals, seconds: float) -> None:
        self._stopping = True
        for signum, patience in ((first_signal, seconds), (signal.SIGKILL, None)):
            if self._process and self._process.returncode is None:
                with contextlib.suppress(ProcessLookupError, TimeoutError):
                    self._process.send_signal(signum)
                    await asyncio.wait_for(self._process.wait(), patience)

    async def _run_once(self) -> str:
        """Relays the child's log until it ends, and returns why it did."""
        self._process = process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-P", "-m", "baton.launcher.child", self._role),
            stdin=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            env=self._environment,
            pass_fds=self._descriptors,
            start_new_session=True,  # the terminal's Ctrl-C goes to the launcher alone
            limit=1 << 24,
        )
        assert process.stdin and process.stderr  # noqa: PT018
        process.stdin.write(json.dumps(self._orders).encode() + b"\n")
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
