"""Listening sockets and addresses."""

import errno
import socket

from common_engine.support.errors import StartupError

_WILDCARDS = ("0.0.0.0", "::", "")


def listen(host: str, port: int, flag: str = "--port") -> socket.socket:
    """Opens a listening socket. `flag` is the option that an error message tells the user to change."""
    try:
        # `::` stands for every address, on a system with both families or with IPv4 alone.
        if host == "::" and not socket.has_dualstack_ipv6():
            host = "0.0.0.0"
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048, dualstack_ipv6=host == "::")
    except (OSError, UnicodeError, TypeError) as error:
        if getattr(error, "errno", None) == errno.EADDRINUSE:
            raise StartupError(
                f"Port {port} is in use. Stop what is using it, or choose another with {flag}."
            ) from None
        raise StartupError(f"Cannot listen on {join_address(host, port)} ({error}). Check --host and {flag}.") from None


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def reachable_host(host: str) -> str:
    """Returns the name under which other machines reach a server that listens on `host`."""
    return socket.gethostname() if is_wildcard(host) else host


def local_host(host: str) -> str:
    """Returns the name under which this machine reaches a server that listens on `host`."""
    return "127.0.0.1" if is_wildcard(host) else host


def is_wildcard(host: str) -> bool:
    return host in _WILDCARDS


def is_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")
