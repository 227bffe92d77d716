"""A network namespace for each node, on a bridge in the caller's own namespace."""

import contextlib
import os
import subprocess

BRIDGE_ADDRESS = "10.99.0.1"


def _ip(*words):
    subprocess.run(["ip", *words], check=True)


class Network(contextlib.ExitStack):
    def __init__(self, names):
        super().__init__()
        self._numbers = {name: number for number, name in enumerate(names, 2)}
        _ip("link", "set", "lo", "up")
        _ip("link", "add", "bridge0", "up", "type", "bridge")
        _ip("address", "add", f"{BRIDGE_ADDRESS}/24", "dev", "bridge0")
        for name, number in self._numbers.items():
            space = self._space(name)
            _ip("netns", "add", space)
            self.callback(_ip, "netns", "delete", space)
            _ip(
                "link",
                "add",
                f"veth{number}",
                "up",
                "master",
                "bridge0",
                "type",
                "veth",
                "peer",
                "eth0",
                "netns",
                space,
            )
            _ip("-n", space, "address", "add", f"10.99.0.{number}/24", "dev", "eth0")
            for device in ("lo", "eth0"):
                _ip("-n", space, "link", "set", device, "up")

    def settings(self, name):
        return {"prefix": ["ip", "netns", "exec", self._space(name)], "host": f"10.99.0.{self._numbers[name]}"}

    def connect(self, name, connected):
        """Off the bridge, its packets vanish without an error."""
        _ip("link", "set", f"veth{self._numbers[name]}", *(("master", "bridge0") if connected else ("nomaster",)))

    @staticmethod
    def _space(name):
        return f"baton-chaos-{os.getpid()}-{name}"
