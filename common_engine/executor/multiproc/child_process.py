"""Runs a function in a new interpreter, which ends when its parent does.

The function is pickled into the child's standard input, which only the parent holds.
"""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence


class ChildProcess:
    def __init__(self, name: str, inherited_fds: Sequence[int], environment: Mapping[str, str]) -> None:
        """`environment` is added to this process's own. The child then waits for `run`."""
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", __name__],
            stdin=subprocess.PIPE,
            env={**os.environ, **environment, "PYTHONPATH": python_path},
            pass_fds=inherited_fds,
            # In a process group of its own, a child does not get its parent's Ctrl-C. And if the parent is killed
            # while the child is stopped, the system ends the orphaned group with SIGHUP.
            process_group=0,
        )
        self.pid = self._process.pid
        self.name = f"{name} (pid {self.pid})"

    def run(self, function: Callable[[], object]) -> None:
        # A pipe holds little, so the write would wait for a child that is slow to start.
        threading.Thread(target=self._write, args=(pickle.dumps(function),), daemon=True).start()

    def describe_end(self) -> str | None:
        """Returns None while the child runs."""
        status = self._process.poll()
        if status is None:
            return None
        return f"{self.name} was ended by {signal.Signals(-status).name}." if status < 0 else f"{self.name} has exited."

    @property
    def was_killed(self) -> bool:
        return (self._process.poll() or 0) < 0

    def signal(self, signum: int) -> None:
        self._process.send_signal(signum)

    def join(self, seconds: float = 1) -> None:
        # A process that is stuck in a GPU driver outlives even SIGKILL.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _write(self, data: bytes) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.write(data)
            self._process.stdin.flush()


def _exit_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(1)


if __name__ == "__main__":
    # A service manager signals every process at once, and a node needs its children while it drains.
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    try:
        _function = pickle.load(sys.stdin.buffer)
    except (EOFError, pickle.UnpicklingError):
        sys.exit(1)  # The parent has ended before it sent the function.
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    _function()
