"""Host 0's side of a node that spans hosts: it admits the others, and notices when one is lost."""

import contextlib
import logging
import socket
import threading
import time
from dataclasses import dataclass

from common_engine.config import NodeSettings
from common_engine.executor.multihost.handshake import WrongToken, authenticate
from common_engine.executor.multihost.protocol import (
    JOIN_SECONDS,
    Description,
    FollowerStatus,
    Hello,
    JoinReply,
    LeaderStatus,
    exchange_statuses,
    interface_of,
    own_address,
    ranks_of_host,
    relay,
)
from common_engine.executor.multiproc.channel import Channel, WorkerChannels
from common_engine.executor.multiproc.local_workers import WorkerLink
from common_engine.executor.multiproc.worker_group import HANG_SECONDS, STARTUP_HANG_SECONDS
from common_engine.protocol.membership import ClusterToken
from common_engine.support.errors import EngineLost, StartupError
from common_engine.support.network import join_address, listen

log = logging.getLogger("baton.hosts")

_POLL_SECONDS = 0.02
_REMINDER_SECONDS = 30.0
# Each connection that has yet to prove itself takes a thread, and any more are closed at once.
_MAX_HANDSHAKES = 256


@dataclass
class _Follower:
    channel: Channel
    status: FollowerStatus | None = None


class Leader:
    def __init__(self, settings: NodeSettings, token: ClusterToken, description: Description, store_port: int) -> None:
        """Starts listening. `store_port` is where torch.distributed's store listens on this host's loopback."""
        self.loss: str | None = None
        self._settings = settings
        self._token = token
        self._description = description
        self._store_port = store_port
        self._status = LeaderStatus()
        self._followers: dict[int, _Follower] = {}
        self._worker_channels: dict[tuple[int, str], Channel] = {}  # The key is a rank and a purpose.
        self._links: list[WorkerLink] = []  # This is empty until all the followers have joined.
        self._membership_lock = threading.Lock()
        self._handshakes = threading.Semaphore(_MAX_HANDSHAKES)
        self._listener = listen(settings.host, settings.master_port, "--master-port")
        threading.Thread(target=self._accept_loop, name="hosts", daemon=True).start()

    @property
    def interface(self) -> str:
        """The network interface at which the followers reach this host."""
        return interface_of(self._followers[1].channel.socket)

    @property
    def is_drain_asked(self) -> bool:
        return any(follower.status and follower.status.wants_drain for follower in list(self._followers.values()))

    def wait_for_workers(self) -> list[WorkerLink]:
        """Returns the links to the other hosts' workers, in the order of their ranks."""
        deadline = time.monotonic() + JOIN_SECONDS
        next_reminder = 0.0
        while missing := ", ".join(map(str, self._link_unless_any_is_missing())):
            if self.loss:
                raise EngineLost(self.loss)
            if time.monotonic() > deadline:
                raise StartupError(f"No host has joined with --node-rank {missing}. Check their --master-addr.")
            if time.monotonic() > next_reminder:
                address = join_address(self._settings.host, self._settings.master_port)
                log.info(f"Waiting at {address} for the hosts with --node-rank {missing}.")
                next_reminder = time.monotonic() + _REMINDER_SECONDS
            time.sleep(_POLL_SECONDS)
        return self._links

    def announce_serving(self) -> None:
        self._announce(self._status._replace(is_serving=True))

    def end(self, failure: str | None) -> None:
        """Tells the followers to exit."""
        self._announce(LeaderStatus(has_ended=True, failure=failure))
        Channel(self._listener).shut_down()

    def _announce(self, status: LeaderStatus) -> None:
        self._status = status
        for follower in list(self._followers.values()):
            follower.channel.send(status)

    def _link_unless_any_is_missing(self) -> list[int]:
        """Returns the ranks of the hosts that have yet to join."""
        node_ranks = range(1, self._settings.nnodes)
        with self._membership_lock:
            missing = [node_rank for node_rank in node_ranks if not self._has_joined(node_rank)]
            if not missing:
                self._links = [link for node_rank in node_ranks for link in self._links_of(node_rank)]
        return missing

    def _on_follower_lost(self, node_rank: int, cause: str) -> None:
        """Until all the hosts have joined, no worker has begun to load, so another host can take its place."""
        with self._membership_lock:
            if self._links:
                self.loss = self.loss or cause
                return
            log.warning(f"{cause} Waiting for it to join again.")
            for key in self._channel_keys(node_rank):
                if channel := self._worker_channels.pop(key, None):
                    channel.socket.close()
            self._followers.pop(node_rank).channel.socket.close()

    def _channel_keys(self, node_rank: int) -> list[tuple[int, str]]:
        return [(rank, name) for rank in ranks_of_host(self._settings, node_rank) for name in WorkerChannels._fields]

    def _has_joined(self, node_rank: int) -> bool:
        follower = self._followers.get(node_rank)
        keys = self._channel_keys(node_rank)
        return bool(follower and follower.status) and all(key in self._worker_channels for key in keys)

    def _links_of(self, node_rank: int) -> list[WorkerLink]:
        status = self._followers[node_rank].status
        assert status
        links = []
        for rank, pid in zip(ranks_of_host(self._settings, node_rank), status.pids, strict=True):
            channels = WorkerChannels(*(self._worker_channels[rank, name] for name in WorkerChannels._fields))
            links.append(WorkerLink(f"Worker {rank} (pid {pid} on host {node_rank})", pid, channels))
        return links

    def _accept_loop(self) -> None:
        while not self._status.has_ended:
            try:
                connection, (address, *_) = self._listener.accept()
            except OSError:
                time.sleep(_POLL_SECONDS)
                continue
            if self._handshakes.acquire(blocking=False):
                threading.Thread(target=self._serve, args=(connection, address), name="hosts", daemon=True).start()
            else:
                connection.close()

    def _serve(self, connection: socket.socket, address: str) -> None:
        hello = None
        try:
            channel = authenticate(connection, self._token, is_leader=True)
            hello = channel.receive()
        except WrongToken:
            log.warning(f"Refused {address}, which does not hold the cluster token.")
        except (OSError, ValueError):
            pass
        finally:
            self._handshakes.release()
        if not isinstance(hello, Hello):
            connection.close()
        elif hello.purpose == "host":
            self._serve_follower(channel, hello, address.removeprefix("::ffff:"))
        elif hello.purpose == "store":
            with contextlib.suppress(OSError):
                relay(connection, socket.create_connection(("127.0.0.1", self._store_port)))
        else:
            connection.settimeout(None)
            self._worker_channels.setdefault((hello.rank, hello.purpose), channel)

    def _serve_follower(self, channel: Channel, hello: Hello, address: str) -> None:
        follower = _Follower(channel)
        refusal = self._find_difference(hello.description or {})
        is_other_machine = address != own_address(channel.socket)
        if is_other_machine and hello.advertise_host and hello.advertise_host == self._settings.advertise_host:
            refusal = f"--advertise-host is {hello.advertise_host} on both, and each needs its own"
        if not refusal and self._followers.setdefault(hello.rank, follower) is not follower:
            refusal = f"another host has joined with --node-rank {hello.rank}"
        channel.send(JoinReply(refusal))
        if refusal:
            log.warning(f"Refused {address}, as {refusal}.")
            channel.socket.close()
            return

        def on_status(status: FollowerStatus) -> None:
            follower.status = status
            if status.loss:
                self.loss = self.loss or f"On host {hello.rank}: {status.loss}"

        def timeout_seconds() -> float:
            return HANG_SECONDS if self._status.is_serving else STARTUP_HANG_SECONDS

        ending = exchange_statuses(channel, lambda: self._status, on_status, timeout_seconds)
        self._on_follower_lost(hello.rank, f"Host {hello.rank} at {address} {ending}.")

    def _find_difference(self, description: Description) -> str | None:
        for name, own in self._description.items():
            if description.get(name) != own:
                return f"{name} is {own} on host 0, and {description.get(name)} on the host that would join it"
        return None
