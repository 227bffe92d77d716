"""A real Redis, which keeps nothing on disk."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

from tests.support.cluster import free_port, wait_until

_INSTALLED = Path(__file__).parents[2] / "build/tools/bin"


class RedisServer(contextlib.AbstractContextManager):
    def __init__(self, *options, host="127.0.0.1", port_option="--port"):
        self.port, self._host = free_port(), host
        self.url = f"redis://{host}:{self.port}"
        program = shutil.which("redis-server", path=f"{os.environ['PATH']}:{_INSTALLED}")
        assert program, "run scripts/install-tool redis-server"
        basics = ["--bind", host, "--protected-mode", "no", "--save", "", "--port", 0, port_option, self.port]
        self._command = [program, *map(str, [*basics, *options])]
        self.start()

    def start(self):
        self.popen = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._listens, 10, "Redis listening")

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def __exit__(self, *_):
        self.kill()

    def _listens(self):
        with contextlib.suppress(OSError), socket.create_connection((self._host, self.port)):
            return True
