"""A network namespace for each node, on a bridge in the caller's own namespace."""

import contextlib
import ctypes
import os
import subprocess
import sys
from pathlib import Path

import pytest

BRIDGE_ADDRESS = "10.99.0.1"
_CLONE_NEWNET = 0x40000000


def _ip(*words):
    subprocess.run(["ip", *words], check=True)


@contextlib.contextmanager
def own_network_namespace():
    """Moves the calling thread, and all that it starts meanwhile, to a new network namespace. It needs root."""
    if sys.platform != "linux":
        pytest.skip("this needs network namespaces")
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as original:
        if libc.unshare(_CLONE_NEWNET):
            pytest.skip("this needs the right to make a network namespace")
        try:
            yield
        finally:
            assert libc.setns(original.fileno(), _CLONE_NEWNET) == 0


class Network(contextlib.ExitStack):
    def __init__(self, names):
        super().__init__()
        self._numbers = {name: number for number, name in enumerate(names, 2)}
        _ip("link", "set", "lo", "up")
        _ip("link", "add", "bridge0", "up", "type", "bridge")
        _ip("address", "add", f"{BRIDGE_ADDRESS}/24", "dev", "bridge0")
        for name, number in self._numbers.items():
            namespace = self._namespace(name)
            _ip("netns", "add", namespace)
            self.callback(_ip, "netns", "delete", namespace)
            peer = ["peer", "eth0", "netns", namespace]
            _ip("link", "add", f"veth{number}", "up", "master", "bridge0", "type", "veth", *peer)
            _ip("-n", namespace, "address", "add", f"10.99.0.{number}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _ip("-n", namespace, "link", "set", device, "up")

    def settings(self, name):
        return {"prefix": ["ip", "netns", "exec", self._namespace(name)], "host": f"10.99.0.{self._numbers[name]}"}

    def connect(self, name, connected):
        """Attaches or detaches a node. A detached node's packets vanish without an error."""
        attachment = ["master", "bridge0"] if connected else ["nomaster"]
        _ip("link", "set", f"veth{self._numbers[name]}", *attachment)

    @staticmethod
    def _namespace(name):
        return f"baton-test-{os.getpid()}-{name}"
