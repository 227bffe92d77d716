"""A host other than host 0. It runs some of the node's workers, for as long as it hears from host 0."""

import logging
import socket
import threading
import time
from collections.abc import Callable

from common_engine.config import NodeSettings
from common_engine.executor.multihost.handshake import HANDSHAKE_SECONDS, WrongToken, authenticate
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
from common_engine.executor.multiproc.local_workers import LocalWorkers, Rendezvous, listen_for_store
from common_engine.executor.multiproc.worker_group import HANG_SECONDS, STARTUP_HANG_SECONDS
from common_engine.protocol.membership import ClusterToken
from common_engine.support.errors import EngineLost, StartupError
from common_engine.support.network import join_address

log = logging.getLogger("baton.hosts")

_RETRY_SECONDS = 0.25
_REMINDER_SECONDS = 30.0


class Follower:
    def __init__(self, settings: NodeSettings, token: ClusterToken) -> None:
        assert settings.master_addr
        self.wants_drain = False
        self.leader_status = LeaderStatus()
        self._settings = settings
        self._token = token
        self._leader_address = (settings.master_addr, settings.master_port)
        self._leader_name = f"Host 0 at {join_address(*self._leader_address)}"

    def run(self, make_workers: Callable[[str], LocalWorkers], description: Description) -> None:
        """Returns when host 0 has stopped, and raises EngineLost if the node has failed.

        `make_workers` takes the address at which host 0 sees this host.
        """
        channel = self._join(description)
        workers = make_workers(own_address(channel.socket))
        try:
            self._start_workers(workers, interface_of(channel.socket))
            ending = exchange_statuses(channel, lambda: self._status(workers), self._on_status, self._timeout_seconds)
        finally:
            workers.kill()
            workers.join()
        if self.leader_status.failure:
            raise EngineLost(f"{self._leader_name} has stopped the node: {self.leader_status.failure}")
        if not self.leader_status.has_ended:
            raise EngineLost(f"{self._leader_name} {ending}.")
        log.info(f"{self._leader_name} has stopped the node.")

    def _join(self, description: Description) -> Channel:
        hello = Hello("host", self._settings.node_rank, description, self._settings.advertise_host)
        deadline = time.monotonic() + JOIN_SECONDS
        next_reminder = 0.0
        while True:
            try:
                channel = self._connect(hello)
                reply = channel.receive()
                if not isinstance(reply, JoinReply):
                    raise ConnectionError("the connection was closed")
                break
            except OSError as error:
                cause = f"{self._leader_name} does not answer ({error})."
            if time.monotonic() > deadline:
                raise StartupError(f"{cause} Check --master-addr, and that host's --host.")
            if time.monotonic() > next_reminder:
                log.info(f"{cause} Waiting for it.")
                next_reminder = time.monotonic() + _REMINDER_SECONDS
            time.sleep(_RETRY_SECONDS)
        if reply.refusal:
            raise StartupError(f"{self._leader_name} refuses this one, as {reply.refusal}.")
        # A name may come to mean another host, and all the connections must go to this one.
        self._leader_address = channel.socket.getpeername()[:2]
        log.info(f"Joined as host {self._settings.node_rank} of {self._settings.nnodes}.")
        return channel

    def _connect(self, hello: Hello) -> Channel:
        connection = socket.create_connection(self._leader_address, HANDSHAKE_SECONDS)
        try:
            channel = authenticate(connection, self._token, is_leader=False)
        except WrongToken:
            raise StartupError(
                f"{self._leader_name} holds another cluster token. "
                "Give every host the same --cluster-token, or the same --directory."
            ) from None
        channel.send(hello)
        return channel

    def _start_workers(self, workers: LocalWorkers, interface: str) -> None:
        store_listener = listen_for_store()
        threading.Thread(target=self._relay_store, args=(store_listener,), name="hosts", daemon=True).start()
        rendezvous = Rendezvous(store_listener.getsockname()[1], store_fd=None, interface=interface)
        try:
            for rank in ranks_of_host(self._settings, self._settings.node_rank):
                channels = WorkerChannels(self._connect(Hello("steps", rank)), self._connect(Hello("transfers", rank)))
                workers.start(rank, channels, rendezvous)
        except OSError as error:
            raise EngineLost(f"{self._leader_name} was lost while this host joined it ({error}).") from None

    def _relay_store(self, listener: socket.socket) -> None:
        while True:
            connection, _ = listener.accept()
            try:
                to_leader = self._connect(Hello("store", self._settings.node_rank)).socket
            except (OSError, StartupError):
                connection.close()
            else:
                threading.Thread(target=relay, args=(connection, to_leader), name="hosts", daemon=True).start()

    def _status(self, workers: LocalWorkers) -> FollowerStatus:
        # A worker exits by itself only after its node has hung up on it, which is no news to host 0.
        killed = [process.describe_end() for process in workers.processes if process.was_killed]
        pids = [process.pid for process in workers.processes]
        return FollowerStatus(pids, killed[0] if killed else None, self.wants_drain)

    def _on_status(self, status: LeaderStatus) -> None:
        self.leader_status = status

    def _timeout_seconds(self) -> float:
        if self.leader_status.has_ended:
            return 0
        return HANG_SECONDS if self.leader_status.is_serving else STARTUP_HANG_SECONDS
