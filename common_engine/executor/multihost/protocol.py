"""What the hosts of one node say to each other. Host 0 is the leader, and the others are its followers.

A follower opens every connection, and first says what it is for. Its "host" connection carries a status in each
direction twice a second. Each of its workers gets two more, and one for torch.distributed's store.
"""

import contextlib
import importlib.metadata
import socket
import threading
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import psutil

from common_engine.config import NodeSettings
from common_engine.config.fields import flag
from common_engine.executor.multihost.handshake import HANDSHAKE_SECONDS
from common_engine.executor.multiproc.channel import Channel
from common_engine.executor.multiproc.messages import wire_type
from common_engine.frontend.model_identity import config_digest
from common_engine.protocol.fingerprint import weights_digest
from common_engine.support.errors import StartupError
from common_engine.worker.interface import WorkerConfig

# A host waits this long for the others, which may first have to download hundreds of gigabytes.
JOIN_SECONDS = 3600.0
STATUS_SECONDS = 0.5
# These settings name places on one host, or share out its own resources.
_HOST_SETTINGS = (
    *("model", "revision", "download_dir", "lora_modules", "speculative_model"),
    *("allowed_lora_sources", "threads", "shared_cores", "weight_cache_size"),
)
_RELAY_BYTES = 1 << 16

# This maps the name of all that the hosts must agree on to its value.
Description = dict[str, str]


@wire_type
class Hello(NamedTuple):
    purpose: Literal["host", "steps", "transfers", "store"]
    rank: int  # the host's for "host", and otherwise the worker's
    description: Description | None = None
    advertise_host: str | None = None


@wire_type
class JoinReply(NamedTuple):
    """The leader's reply to a "host" connection."""

    refusal: str | None


@wire_type
class FollowerStatus(NamedTuple):
    pids: list[int]
    loss: str | None  # It says which worker has been killed, if any.
    wants_drain: bool


@wire_type
class LeaderStatus(NamedTuple):
    is_serving: bool = False
    has_ended: bool = False
    failure: str | None = None


def describe(settings: NodeSettings, worker_config: WorkerConfig, file_digests: list[str]) -> Description:
    shared = {name: value for name, value in vars(worker_config.settings).items() if name not in _HOST_SETTINGS}
    flags = shared | {"nnodes": settings.nnodes, "connector": settings.connector}
    flags["max_lora_rank"] = settings.runtime_lora_rank
    return {
        "Baton's version": importlib.metadata.version("baton"),
        "the weights' digest": weights_digest(file_digests),
        "the config's digest": config_digest(worker_config.checkpoint),
        "the adapters' digests": str(sorted(adapter.digest for adapter in worker_config.adapters)),
        **{flag(name): "not set" if value is None else str(value) for name, value in flags.items()},
        "the layers that the drafter reads": str(worker_config.aux_layers),
    }


def ranks_of_host(settings: NodeSettings, node_rank: int) -> range:
    return range(node_rank * settings.local_world_size, (node_rank + 1) * settings.local_world_size)


def exchange_statuses(
    channel: Channel,
    own_status: Callable[[], object],
    on_status: Callable[[Any], None],
    timeout_seconds: Callable[[], float],
) -> str:
    """Returns how the connection ended. It adds up intervals, so the time that this host was frozen does not count."""
    channel.socket.settimeout(HANDSHAKE_SECONDS)
    has_ended = threading.Event()

    def send_loop() -> None:
        channel.send(own_status())
        while not has_ended.wait(STATUS_SECONDS):
            channel.send(own_status())

    threading.Thread(target=send_loop, name="hosts", daemon=True).start()
    silent_seconds = 0.0
    try:
        while silent_seconds < timeout_seconds():
            if not channel.is_readable(STATUS_SECONDS):
                silent_seconds += STATUS_SECONDS
                continue
            status = channel.receive()
            if status is None:
                return "has hung up"
            silent_seconds = 0
            on_status(status)
    except TimeoutError:
        return "has broken off"
    finally:
        has_ended.set()
    return f"has not answered for {silent_seconds:.0f} s"


def relay(first: socket.socket, second: socket.socket) -> None:
    """Copies bytes both ways, and returns when either connection has closed."""

    def copy(source: socket.socket, destination: socket.socket) -> None:
        with contextlib.suppress(OSError):
            while data := source.recv(_RELAY_BYTES):
                destination.sendall(data)
        Channel(destination).shut_down()

    with first, second:
        first.settimeout(None)
        second.settimeout(None)
        backwards = threading.Thread(target=copy, args=(second, first), name="hosts", daemon=True)
        backwards.start()
        copy(first, second)
        backwards.join()


def own_address(connection: socket.socket) -> str:
    address: str = connection.getsockname()[0]
    return address.removeprefix("::ffff:")


def interface_of(connection: socket.socket) -> str:
    """Returns the name of the network interface that has this end's address."""
    address = own_address(connection)
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            return name
    raise StartupError(f"No network interface has the address {address}. Give --host and --master-addr one that does.")
