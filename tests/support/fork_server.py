"""Starts the tests' routers and nodes by forking a process that has already imported the large libraries.

Importing torch and transformers is most of a node's start, and the tests start hundreds of nodes. A forked process is
still a real one, with its own process id, environment, log and signals, and it imports Baton itself from scratch.
Set TEST_COLD_STARTS=1 to start every process in a new interpreter instead.
"""

import atexit
import contextlib
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path

_ROOT = str(Path(__file__).parents[2])
_COMMON_LIBRARIES = [
    "click",
    "numpy",
    "httpx",
    "huggingface_hub.hf_api",
    "jinja2.sandbox",
    "pydantic.main",
    "redis",
    "transformers.models.auto.configuration_auto",
    "transformers.models.auto.tokenization_auto",
]
_ROUTER_LIBRARIES = [*_COMMON_LIBRARIES, "fastapi", "uvicorn", "transformers.tokenization_utils_tokenizers"]
_NODE_LIBRARIES = ["torch", *_COMMON_LIBRARIES, "transformers.modeling_utils", "transformers.models.auto.modeling_auto"]
# Python or one of the libraries reads these variables as it loads, so a fork cannot be given other values.
_READ_AT_IMPORT = (
    "PYTHON",
    "HF_",
    "HOME",
    "XDG_",
    "TMPDIR",
    "OMP_",
    "CUDA_",
    "TORCH_",
    "TRANSFORMERS_",
    "TRITON_",
    "LD_",
)

_servers = {}
_lock = threading.Lock()
_is_enabled = False


def enable():
    """Only pytest calls this, so the benchmarks still measure processes that start as a user's do."""
    global _is_enabled
    # Once torch is loaded, it is unsafe to fork on macOS or with a GPU.
    is_safe = sys.platform == "linux" and os.environ.get("TEST_DEVICE") != "cuda"
    _is_enabled = is_safe and not os.environ.get("TEST_COLD_STARTS")


def is_enabled():
    return _is_enabled


def can_fork(environment):
    """A process that is given its own value of a variable that is read at import needs a new interpreter."""
    return _is_enabled and _variables_read_at_import(environment) == _variables_read_at_import(os.environ)


def fork(module, arguments, *, environment, log_path, with_torch):
    """Does what `python -m module arguments` would, and returns an object that acts like a `subprocess.Popen`."""
    # A fixture may have changed such variables for a whole test, which then gets a server of its own.
    key = (with_torch, _variables_read_at_import(environment))
    ours, theirs = socket.socketpair()
    with _lock, theirs:
        if key not in _servers:
            _servers[key] = _start_server(environment, with_torch)
        socket.send_fds(_servers[key], [b"!"], [theirs.fileno()])
    request = {
        "module": module,
        "arguments": arguments,
        "environment": environment,
        "log_path": str(log_path),
        "cwd": str(Path.cwd()),
    }
    ours.sendall(json.dumps(request).encode() + b"\n")
    return ForkedProcess(ours)


class ForkedProcess:
    """The parent of the forked process sends its id on the connection, and later its exit status."""

    def __init__(self, connection):
        self._connection = connection
        self._lock = threading.Lock()
        self.pid = self._receive_number()
        self.returncode = None

    def poll(self):
        with self._lock:
            if self.returncode is None and _is_readable(self._connection, seconds=0):
                self.returncode = self._receive_number()
                self._connection.close()
        return self.returncode

    def wait(self, timeout=None):
        if self.poll() is None and not _is_readable(self._connection, timeout):
            raise subprocess.TimeoutExpired(f"process {self.pid}", timeout)
        return self.poll()

    def send_signal(self, signum):
        if self.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signum)

    def kill(self):
        self.send_signal(signal.SIGKILL)

    def _receive_number(self):
        data = self._connection.recv(4, socket.MSG_WAITALL)
        assert len(data) == 4, "The fork server has ended. To do without it, set TEST_COLD_STARTS=1."
        return int.from_bytes(data, signed=True)


def _is_readable(connection, seconds):
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return bool(poller.poll(None if seconds is None else 1000 * seconds))


def _variables_read_at_import(environment):
    variables = {name: value for name, value in environment.items() if name.startswith(_READ_AT_IMPORT)}
    # The repository is always on a server's path.
    folders = variables.get("PYTHONPATH", "").split(os.pathsep)
    variables["PYTHONPATH"] = tuple(folder for folder in folders if folder not in ("", _ROOT))
    return frozenset(variables.items())


def _start_server(environment, with_torch):
    """Returns the socket on which the server takes requests. It exits when that closes."""
    ours, theirs = socket.socketpair()
    # Baton sets these before it imports the libraries. OpenBLAS's threads would also make forking unsafe.
    environment = {"OPENBLAS_NUM_THREADS": "1", "TRANSFORMERS_NO_ADVISORY_WARNINGS": "1"} | environment
    command = [sys.executable, "-m", __name__, *(_NODE_LIBRARIES if with_torch else _ROUTER_LIBRARIES)]
    with theirs:
        server = subprocess.Popen(command, stdin=theirs, stdout=subprocess.DEVNULL, env=environment, cwd=_ROOT)

    @atexit.register
    def stop():
        server.kill()
        server.wait()
        ours.close()

    return ours


def _serve(libraries):
    """Returns only in a forked process, with the request that it is to run."""
    if "torch" not in libraries:
        sys.modules["torch"] = None  # A router hides torch from transformers in the same way.
    for name in libraries:
        importlib.import_module(name)
    # Garbage collection would otherwise touch, and so copy, the libraries' memory in every fork.
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # The kernel then reaps the server's children.
    control = socket.socket(fileno=sys.stdin.fileno())
    while True:
        _, descriptors, _, _ = socket.recv_fds(control, 1, 1)
        if not descriptors:
            os._exit(0)
        with socket.socket(fileno=descriptors[0]) as connection:
            if os.fork() == 0:
                control.detach()
                return _fork_and_report(connection)


def _fork_and_report(connection):
    """Forks again. The child returns the request, and the parent stays to report how the child ends."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    with connection.makefile() as lines:
        request = json.loads(lines.readline())
    pid = os.fork()
    if pid == 0:
        return request
    try:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        connection.sendall(pid.to_bytes(4, signed=True))
        _, status = os.waitpid(pid, 0)
        connection.sendall(os.waitstatus_to_exitcode(status).to_bytes(4, signed=True))
    finally:
        os._exit(0)


def _run(request):
    with Path(os.devnull).open() as nothing, Path(request["log_path"]).open("w") as log:
        os.dup2(nothing.fileno(), 0)
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["environment"])
    sys.argv[1:] = request["arguments"]
    runpy.run_module(request["module"], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    _run(_serve(sys.argv[1:]))
