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

_MAX_BACKOFF_SECONDS = 30.0
# A child that fails sooner than this after its start is in a crash loop, so its restarts back off.
_CRASH_LOOP_SECONDS = 10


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
