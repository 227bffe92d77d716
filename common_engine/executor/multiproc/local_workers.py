"""Starts the worker processes of this host."""

import os
import pkgutil
import signal
import socket
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Protocol

from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.executor.multiproc.channel import Channel, WorkerChannels
from common_engine.executor.multiproc.child_process import ChildProcess
from common_engine.executor.multiproc.data_parallel import DataParallelPeers
from common_engine.executor.multiproc.worker_api import MakeExtension, WorkerStart
from common_engine.support.logs import logging_setup
from common_engine.worker.interface import WorkerConfig

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_INTERFACE_VARIABLES = ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME")
_WORKER_ENVIRONMENT = {
    "OPENBLAS_NUM_THREADS": "1",
    # Otherwise torch would end a worker whose collective fails, which the node can recover from.
    "TORCH_NCCL_ASYNC_ERROR_HANDLING": "0",
}


class WorkerLink(NamedTuple):
    """The node's end of its connections to one worker."""

    name: str
    pid: int  # on the worker's own host
    channels: WorkerChannels


class WorkerProcesses(Protocol):
    """The workers of one data-parallel rank, wherever they run and whoever has started them."""

    links: list[WorkerLink]
    peers: DataParallelPeers

    def describe_loss(self) -> str | None:
        """Says which process or host is gone, if that is known here."""

    def kill(self, cause: str | None) -> None:
        """Ends every worker without waiting. A `cause` means a failure."""

    def join(self) -> None:
        """Waits briefly for the killed workers to be gone."""


# This takes what the workers load, the layout of rank 0, and a call that returns the digests of the weights' files.
StartWorkers = Callable[[WorkerConfig, ParallelLayout, Callable[[], list[str]]], WorkerProcesses]


class Rendezvous(NamedTuple):
    """How a host's workers find all the others."""

    store_port: int  # torch.distributed's store is at this port of the loopback address.
    store_fd: int | None  # Rank 0 serves the store, on this listening socket.
    interface: str | None = None  # This reaches the other hosts, if there are any.

    def environment(self) -> dict[str, str]:
        if self.interface is None:
            # By default, gloo and NCCL would listen on the machine's public address.
            return dict.fromkeys(_INTERFACE_VARIABLES, LOOPBACK)
        return {name: os.environ.get(name, self.interface) for name in _INTERFACE_VARIABLES}


class LocalWorkers:
    """Child processes, one for each of the ranks that this host runs."""

    def __init__(
        self, worker_config: WorkerConfig, layout: ParallelLayout, make_extension: MakeExtension | None
    ) -> None:
        self.processes: list[ChildProcess] = []
        self._worker_config = worker_config
        self._layout = layout
        self._make_extension = make_extension

    def start(self, global_rank: int, channels: WorkerChannels, rendezvous: Rendezvous) -> ChildProcess:
        """`channels` lead to the node, and pass to the worker."""
        store_fd = rendezvous.store_fd if global_rank == 0 else None
        node_name, log_options = logging_setup()
        start = WorkerStart(
            worker_config=self._worker_config,
            layout=self._layout.at_global_rank(global_rank),
            local_rank=len(self.processes),
            channel_fds=channels.fds,
            store_port=rendezvous.store_port,
            store_fd=store_fd,
            make_extension=self._make_extension,
            log_name=f"{node_name}/{global_rank}",
            log_options=log_options,
        )
        fds = channels.fds if store_fd is None else (*channels.fds, store_fd)
        process = ChildProcess(f"Worker {global_rank}", fds, _WORKER_ENVIRONMENT | rendezvous.environment())
        process.run(partial(_run_worker, start))
        self.processes.append(process)
        channels.close()
        return process

    def start_linked(self, global_rank: int, rendezvous: Rendezvous) -> WorkerLink:
        """Starts a worker for a node on this host."""
        node_ends, worker_ends = zip(socket.socketpair(), socket.socketpair(), strict=True)
        process = self.start(global_rank, WorkerChannels(*map(Channel, worker_ends)), rendezvous)
        return WorkerLink(process.name, process.pid, WorkerChannels(*map(Channel, node_ends)))

    def describe_loss(self) -> str | None:
        return describe_first_loss(self.processes)

    def kill(self, cause: str | None = None) -> None:
        for process in self.processes:
            process.signal(signal.SIGKILL)

    def join(self) -> None:
        for process in self.processes:
            process.join()


def _run_worker(start: WorkerStart) -> None:
    # The function is found by its name, because its module imports torch, and the node's own process does not.
    pkgutil.resolve_name("common_engine.executor.multiproc.worker_service:run_worker")(start)


def describe_first_loss(processes: Sequence[ChildProcess]) -> str | None:
    """A process that was killed is likelier to be the cause than one that has exited."""
    in_order = sorted(processes, key=lambda process: not process.was_killed)
    return next(filter(None, (process.describe_end() for process in in_order)), None)


class SingleHostWorkers(LocalWorkers):
    """Implements `WorkerProcesses` for a model with one host and one data-parallel rank."""

    def __init__(
        self, worker_config: WorkerConfig, layout: ParallelLayout, make_extension: MakeExtension | None = None
    ) -> None:
        super().__init__(worker_config, layout, make_extension)
        self.peers = DataParallelPeers.alone()
        with listen_for_store() as listener:
            rendezvous = Rendezvous(listener.getsockname()[1], listener.fileno())
            self.links = [self.start_linked(rank, rendezvous) for rank in range(layout.num_workers)]


def listen_for_store() -> socket.socket:
    """The store takes anyone's word, so it listens only on loopback. Other hosts reach it through their connection."""
    return socket.create_server(("127.0.0.1", 0))
