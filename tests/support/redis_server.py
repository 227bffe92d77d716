"""A real Redis server on a free port. It keeps nothing on disk, so it is empty after a restart."""

import contextlib
import os
import shutil
import socket
import subprocess
from pathlib import Path

from tests.support.cluster import free_port, wait_until

_TOOLS_FOLDER = Path(__file__).parents[2] / "build/tools/bin"


class RedisServer(contextlib.AbstractContextManager):
    def __init__(self, *options, host="127.0.0.1", port_option="--port"):
        """`options` are added to redis-server's command line. For TLS, `port_option` is "--tls-port"."""
        self.port = free_port()
        self.url = f"redis://{host}:{self.port}"
        self._host = host
        program = shutil.which("redis-server", path=f"{os.environ['PATH']}:{_TOOLS_FOLDER}")
        assert program, "run scripts/install-tool redis-server"
        # Port 0 turns the plain port off, unless `port_option` sets it again.
        defaults = ["--bind", host, "--protected-mode", "no", "--save", "", "--port", 0, port_option, self.port]
        self._command = [str(argument) for argument in [program, *defaults, *options]]
        self.start()

    def start(self):
        self.popen = subprocess.Popen(self._command, stdout=subprocess.DEVNULL)
        wait_until(self._is_listening, 10, "Redis listening")

    def kill(self):
        self.popen.kill()
        self.popen.wait()

    def __exit__(self, *_):
        self.kill()

    def _is_listening(self):
        try:
            socket.create_connection((self._host, self.port)).close()
        except OSError:
            return False
        return True
