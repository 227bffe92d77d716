"""The processes of a node that has workers: on this host, on other hosts, and for further data-parallel ranks.

The process that the user starts on host 0 is data-parallel rank 0. It gathers the workers of all the ranks, and starts
a process for each further rank, which inherits the connections to its own workers. To routers, each rank is a node.
If any of these processes is lost, all end.
"""

import dataclasses
import os
import secrets
import signal
import socket
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from common_engine.config import NodeSettings
from common_engine.distributed.device_selection import VISIBLE_GPUS
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.executor.multihost.leader import Leader
from common_engine.executor.multihost.protocol import describe, ranks_of_host
from common_engine.executor.multiproc.channel import WorkerChannels
from common_engine.executor.multiproc.child_process import ChildProcess
from common_engine.executor.multiproc.data_parallel import DataParallelPeers, Phase
from common_engine.executor.multiproc.local_workers import (
    LocalWorkers,
    Rendezvous,
    WorkerLink,
    describe_first_loss,
    listen_for_store,
)
from common_engine.executor.multiproc.worker_api import MakeExtension
from common_engine.executor.multiproc.worker_group import HANG_SECONDS
from common_engine.protocol.membership import ClusterToken
from common_engine.support.resources import usable_memory
from common_engine.worker.interface import WorkerConfig

# A further rank gets this long to leave the directory, once all have drained.
_EXIT_SECONDS = 5.0


class RankArguments(NamedTuple):
    """What a further data-parallel rank gets from rank 0."""

    dp_rank: int
    group_id: str
    memory_bytes: int
    workers: list[tuple[str, int, tuple[int, int]]]  # the name, the process id and the channels' descriptors of each
    inbox_fd: int
    outbox_fds: list[int]


class RankProcesses:
    """Implements `WorkerProcesses` for one data-parallel rank, which by itself starts and ends no process."""

    def __init__(self, peers: DataParallelPeers, group_id: str, memory_bytes: int) -> None:
        self.peers = peers
        self.group_id = group_id  # All the data-parallel ranks have the same.
        self.memory_bytes = memory_bytes  # what was free on this host before any of them had started
        self.links: list[WorkerLink] = []

    @classmethod
    def inherit(cls, rank_arguments: RankArguments) -> "RankProcesses":
        inbox, *outboxes = (socket.socket(fileno=fd) for fd in (rank_arguments.inbox_fd, *rank_arguments.outbox_fds))
        peers = DataParallelPeers(rank_arguments.dp_rank, inbox, outboxes)
        processes = cls(peers, rank_arguments.group_id, rank_arguments.memory_bytes)
        processes.links = [
            WorkerLink(name, pid, WorkerChannels.inherited(fds)) for name, pid, fds in rank_arguments.workers
        ]
        return processes

    @property
    def is_drain_asked(self) -> bool:
        """No rank and no host can leave alone, so when one is told to, all drain."""
        return self.peers.has_any_reached(Phase.DRAINING)

    def start(
        self, token: ClusterToken, worker_config: WorkerConfig, layout: ParallelLayout, digests: Callable[[], list[str]]
    ) -> "RankProcesses":
        """With the token given, this is a `StartWorkers`."""
        return self

    def announce_serving(self) -> None:
        self.peers.publish(phase=Phase.SERVING)

    def describe_loss(self) -> str | None:
        return None

    def kill(self, cause: str | None) -> None:
        """The workers end when their channels close, and rank 0 reports the cause."""
        if cause:
            self.peers.publish(failure=cause.encode())

    def join(self) -> None:
        pass


class NodeProcesses(RankProcesses):
    """Rank 0 also starts, watches and ends the processes of the whole node."""

    _workers: LocalWorkers

    def __init__(
        self,
        settings: NodeSettings,
        make_extension: MakeExtension,
        run_rank: Callable[[NodeSettings, RankArguments], None],
    ) -> None:
        """`run_rank` is the entry point of a further rank's process."""
        pairs = [socket.socketpair(type=socket.SOCK_DGRAM) for _ in range(settings.data_parallel_size)]
        self._inboxes, self._outboxes = zip(*pairs, strict=True)
        super().__init__(DataParallelPeers(0, self._inboxes[0], self._outboxes), secrets.token_hex(4), usable_memory())
        self._settings = settings
        self._make_extension = make_extension
        self._run_rank = run_rank
        self._leader: Leader | None = None
        self._ranks: list[ChildProcess] = []

    @property
    def is_drain_asked(self) -> bool:
        return super().is_drain_asked or (self._leader is not None and self._leader.is_drain_asked)

    def start(
        self, token: ClusterToken, worker_config: WorkerConfig, layout: ParallelLayout, digests: Callable[[], list[str]]
    ) -> "NodeProcesses":
        settings = self._settings
        self._workers = LocalWorkers(worker_config, layout, self._make_extension)
        if settings.data_parallel_size > 1:
            digests()  # The further ranks then find them in the cache, and do not each read all the weights.
        remote_links = []
        with listen_for_store() as store:
            rendezvous = Rendezvous(store.getsockname()[1], store.fileno())
            if settings.nnodes > 1:
                description = describe(settings, worker_config, digests())
                self._leader = Leader(settings, token, description, rendezvous.store_port)
                remote_links = self._leader.wait_for_workers()
                rendezvous = rendezvous._replace(interface=self._leader.interface)
            links = [self._workers.start_linked(rank, rendezvous) for rank in ranks_of_host(settings, 0)]
        links += remote_links
        size = settings.world_size
        self.links = links[:size]
        for dp_rank in range(1, settings.data_parallel_size):
            own_links = links[dp_rank * size : (dp_rank + 1) * size]
            self._start_rank(dp_rank, own_links, is_on_gpus=worker_config.settings.device == "cuda")
        return self

    def announce_serving(self) -> None:
        super().announce_serving()
        if self._leader:
            self._leader.announce_serving()

    def describe_loss(self) -> str | None:
        remote_loss = self._leader.loss if self._leader else None
        return remote_loss or self._failure_of_a_rank() or describe_first_loss([*self._ranks, *self._workers.processes])

    def kill(self, cause: str | None) -> None:
        if cause is None:
            # The further ranks stop first, or they would take the end of their workers for a failure.
            for rank in self._ranks:
                rank.signal(signal.SIGINT)
            for rank in self._ranks:
                rank.join(_EXIT_SECONDS)
        for rank in self._ranks:
            rank.signal(signal.SIGKILL)
        if self._leader:
            self._leader.end(cause)
        self._workers.kill()

    def join(self) -> None:
        self._workers.join()

    def _failure_of_a_rank(self) -> str | None:
        # A rank cannot know that another process was killed, and would blame whichever worker then hung up on it.
        if any(process.was_killed for process in (*self._ranks, *self._workers.processes)):
            return None
        for dp_rank, state in self.peers.others.items():
            if state.failure:
                return state.failure.decode(errors="replace")
            if state.phase >= Phase.SERVING and self.peers.silent_seconds[dp_rank] >= HANG_SECONDS:
                return f"{self._ranks[dp_rank - 1].name} has not answered for {HANG_SECONDS:.0f} s."
        return None

    def _start_rank(self, dp_rank: int, links: list[WorkerLink], *, is_on_gpus: bool) -> None:
        settings = self._settings
        rank_arguments = RankArguments(
            dp_rank=dp_rank,
            group_id=self.group_id,
            memory_bytes=self.memory_bytes,
            workers=[(link.name, link.pid, link.channels.fds) for link in links],
            inbox_fd=self._inboxes[dp_rank].fileno(),
            outbox_fds=[outbox.fileno() for outbox in self._outboxes],
        )
        rank_settings = dataclasses.replace(
            settings,
            node_id=settings.node_id and f"{settings.node_id}-dp{dp_rank}",
            port=settings.port and settings.port + dp_rank,
            metrics_port=settings.metrics_port and settings.metrics_port + dp_rank,
            kv_port=settings.kv_port and settings.kv_port + dp_rank,  # A rank's own process has only the media's port.
        )
        fds = [rank_arguments.inbox_fd, *rank_arguments.outbox_fds, *(fd for link in links for fd in link.channels.fds)]
        environment = (
            _starting_at_gpu(settings.drafter_gpu_of(dp_rank), settings.local_world_size) if is_on_gpus else {}
        )
        process = ChildProcess(f"Data-parallel rank {dp_rank}", fds, environment)
        process.run(partial(self._run_rank, rank_settings, rank_arguments))
        self._ranks.append(process)
        for link in links:
            link.channels.close()


def _starting_at_gpu(first: int, num_gpus: int) -> dict[str, str]:
    """Returns the variable under which a process sees the same GPUs as this one, but takes another as its first."""
    visible = os.environ.get(VISIBLE_GPUS)
    ids = visible.split(",")[:num_gpus] if visible else [str(index) for index in range(num_gpus)]
    return {VISIBLE_GPUS: ",".join(ids[first:] + ids[:first])}
