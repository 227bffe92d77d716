"""A child process for work whose time and memory depend on what a client sent.

The operating system enforces the limits, so they hold for native code too, and work that exceeds a limit fails only
the request that caused it.
"""

import contextlib
import os
import pickle
import resource
import signal
import subprocess
import sys
import threading
import weakref
import zlib
from collections.abc import Callable
from multiprocessing.connection import Connection, Pipe
from pathlib import Path
from typing import Literal, NamedTuple

from common_engine.support.errors import RequestError
from common_engine.support.no_torch import hide_torch
from common_engine.support.resources import return_freed_memory

Handler = Callable[[bytes], bytes]
Resource = Literal["cpu", "memory", "stack"]

# An unused process exits after this long, which gives its memory back.
IDLE_SECONDS = 60
_RESOURCE_BY_SIGNAL: dict[int, Resource] = {
    signal.SIGPROF: "cpu",
    signal.SIGABRT: "memory",
    signal.SIGSEGV: "stack",
    signal.SIGBUS: "stack",
}


class ProcessLimits(NamedTuple):
    # The CPU time is for one call. Unlike a deadline, it does not depend on the machine's load.
    cpu_seconds: float
    # The memory is in addition to what the handler holds when it is idle.
    memory_bytes: int
    stack_bytes: int = 8 << 20


class LimitExceeded(Exception):
    def __init__(self, resource: Resource) -> None:
        super().__init__(resource)
        self.resource = resource


class LimitedProcess:
    """Runs one call at a time in a child process, which starts on the first call and again whenever it has ended."""

    def __init__(self, make_handler: Callable[[], Handler], limits: ProcessLimits) -> None:
        """`make_handler` is pickled now, so that every process starts from the same state."""
        self._setup = zlib.compress(pickle.dumps((make_handler, tuple(limits))), level=1)
        self._child: _Child | None = None

    def call(self, message: bytes) -> bytes:
        """Sends a message to the handler, and blocks until it returns its response."""
        for _ in range(2):
            is_new = self._child is None or self._child.was_killed or self._child.process.poll() is not None
            if self._child is None or is_new:
                self._child = _Child()
            with contextlib.suppress(EOFError, ConnectionError):
                if is_new:
                    self._child.connection.send_bytes(self._setup)
                self._child.connection.send_bytes(message)
                return self._child.connection.recv_bytes()
            status = self._child.process.wait()
            if -status in _RESOURCE_BY_SIGNAL:
                raise LimitExceeded(_RESOURCE_BY_SIGNAL[-status])
            # Status 0 means that the child exited for being idle just as it was called, so a new one is tried.
            if status != 0:
                break
        reason = f"The process that prepared the request ended with status {status}. Try again."
        raise RequestError(reason, status=503, code="worker_lost")

    def kill(self) -> None:
        """Aborts the call in progress. It is safe to call from any thread."""
        child = self._child
        if child:
            child.was_killed = True
            child.process.kill()


class _Child:
    def __init__(self) -> None:
        self.was_killed = False
        self.connection, child_end = Pipe()
        with child_end:
            # Its own process group keeps a terminal's Ctrl-C from the child, which ends when its parent does.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__],
                stdin=child_end.fileno(),
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                process_group=0,
            )
        weakref.finalize(self, _stop, self.process)


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()


def _serve_calls(connection: Connection, handler: Handler, cpu_seconds: float) -> None:
    """Runs in the child. The parent learns which limit was exceeded from the signal that ends the process."""
    try:
        while connection.poll(IDLE_SECONDS):
            signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
            connection.send_bytes(handler(connection.recv_bytes()))
            signal.setitimer(signal.ITIMER_PROF, 0)
            return_freed_memory()
    except (EOFError, ConnectionError):
        pass
    except MemoryError:
        os.abort()
    except Exception:
        os._exit(1)
    except BaseException:  # A Rust extension reports a failed Python allocation as a panic.
        os.abort()


def _limit_memory(extra_bytes: int) -> None:
    """Caps the data segment at its present size plus `extra_bytes`. Only Linux enforces this limit."""
    if sys.platform == "linux":
        data_pages = int(Path("/proc/self/statm").read_text().split()[5])
        limit = data_pages * resource.getpagesize() + extra_bytes
        resource.setrlimit(resource.RLIMIT_DATA, (limit, limit))


def _main() -> None:
    hide_torch()
    connection = Connection(sys.stdin.fileno())
    make_handler, limits = pickle.loads(zlib.decompress(connection.recv_bytes()))
    cpu_seconds, memory_bytes, stack_bytes = limits
    handler = make_handler()
    del make_handler
    return_freed_memory()
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    _limit_memory(memory_bytes + stack_bytes)
    # Only a new thread's stack can be given a size.
    threading.stack_size(stack_bytes)
    thread = threading.Thread(target=_serve_calls, args=(connection, handler, cpu_seconds))
    thread.start()
    thread.join()
    os._exit(0)


if __name__ == "__main__":
    _main()
