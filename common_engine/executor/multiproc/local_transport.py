"""The transport for workers that are child processes of their node.

Messages are pickles, on a socket pair that only the parent and one child hold. KV blocks are staged in shared memory.
The children inherit the descriptors of both, so neither has a name that another process could open.
"""

import contextlib
import mmap
import os
import pickle
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from multiprocessing.connection import Connection
from typing import IO, NamedTuple

from common_engine.executor.multiproc.transport import Call, Crash, Rendezvous, Reply
from common_engine.kv_cache.memory import HostKVCacheBuffer, batch_size
from common_engine.kv_cache.shard import KVShard

_WORKER_MODULE = "common_engine.executor.multiproc.worker_process"


class _StagingMemory(NamedTuple):
    """Shared memory with room for one batch of whole blocks."""

    fd: int
    num_bytes: int
    whole_block: KVShard
    page_bytes: int

    def map(self) -> HostKVCacheBuffer:
        data = memoryview(mmap.mmap(self.fd, self.num_bytes))
        return HostKVCacheBuffer(data, self.whole_block, self.page_bytes)


class LocalTransport:
    """Implements `WorkerTransport`."""

    def __init__(self, environments: Sequence[Mapping[str, str]], whole_block: KVShard, page_bytes: int) -> None:
        """Starts one worker for each item of `environments`, with those variables added to this process's own."""
        self._processes: list[subprocess.Popen[bytes]] = []
        self._connections: list[Connection] = []
        block_bytes = whole_block.num_pages * page_bytes
        staging_bytes = batch_size(block_bytes) * block_bytes
        with socket.create_server(("127.0.0.1", 0)) as listener, _anonymous_file() as file:
            file.truncate(staging_bytes)
            staging = _StagingMemory(file.fileno(), staging_bytes, whole_block, page_bytes)
            self._staging = staging.map()
            host, port = listener.getsockname()
            for rank, environment in enumerate(environments):
                rendezvous = Rendezvous(host, port, listener_fd=listener.fileno() if rank == 0 else None)
                self._start_worker(environment, rendezvous, staging)
                self.send(rank, pickle.dumps((rendezvous, staging)))

    @property
    def pids(self) -> list[int]:
        return [process.pid for process in self._processes]

    def encode(self, call: Call) -> bytes:
        return pickle.dumps(call)

    def send(self, rank: int, message: bytes) -> None:
        with contextlib.suppress(OSError):
            self._connections[rank].send_bytes(message)

    def receive(self, rank: int) -> Reply | Crash | None:
        try:
            message: Reply | Crash = self._connections[rank].recv()
        except (EOFError, OSError):
            return None
        return message

    def put_blocks(self, payloads: Sequence[memoryview]) -> None:
        self._staging.write(range(len(payloads)), payloads)

    def take_blocks(self, num_blocks: int) -> list[memoryview]:
        return [memoryview(bytes(block)) for block in self._staging.read(range(num_blocks))]

    def exit_status(self, rank: int) -> int | None:
        return self._processes[rank].poll()

    def kill(self) -> None:
        for process in self._processes:
            process.kill()

    def join(self) -> None:
        for process in self._processes:
            # A process that is stuck in a GPU driver outlives even SIGKILL.
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(timeout=1)

    def _start_worker(self, environment: Mapping[str, str], rendezvous: Rendezvous, staging: _StagingMemory) -> None:
        node_end, worker_end = socket.socketpair()
        inherited_fds = [worker_end.fileno(), staging.fd]
        if rendezvous.listener_fd is not None:
            inherited_fds.append(rendezvous.listener_fd)
        python_path = os.pathsep.join(map(os.path.abspath, sys.path))
        with worker_end:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", _WORKER_MODULE, str(worker_end.fileno())],
                stdin=subprocess.DEVNULL,
                env={**os.environ, **environment, "PYTHONPATH": python_path},
                pass_fds=inherited_fds,
                # In a process group of its own, a worker does not get the node's Ctrl-C. And if the node is killed
                # while the worker is stopped, the system ends the orphaned group with SIGHUP.
                process_group=0,
            )
        self._processes.append(process)
        self._connections.append(Connection(node_end.detach()))


class LocalNodeConnection:
    """Implements `NodeConnection`, in a worker that `LocalTransport` has started."""

    rendezvous: Rendezvous

    def __init__(self, socket_fd: int) -> None:
        self._connection = Connection(socket_fd)
        self._send_lock = threading.Lock()
        self.rendezvous, staging = self._connection.recv()
        self._staging: HostKVCacheBuffer = staging.map()

    def receive(self) -> Call | None:
        try:
            call: Call = self._connection.recv()
        except (EOFError, OSError):
            return None
        return call

    def send(self, message: Reply | Crash) -> None:
        with self._send_lock, contextlib.suppress(OSError):
            self._connection.send(message)

    def put_shards(self, shard: KVShard, payloads: Sequence[memoryview]) -> None:
        for own, staged in self._pair_with_staging(shard, payloads):
            staged[:] = own

    def take_shards(self, shard: KVShard, destinations: Sequence[memoryview]) -> None:
        for own, staged in self._pair_with_staging(shard, destinations):
            own[:] = staged

    def _pair_with_staging(
        self, shard: KVShard, buffers: Sequence[memoryview]
    ) -> Iterator[tuple[memoryview, memoryview]]:
        """A shard is contiguous in the worker, but may be scattered in the whole block. Yields the matching slices."""
        for slot, buffer in enumerate(buffers):
            for index, staged in enumerate(self._staging.read_views([slot], shard)):
                start = index * len(staged)
                yield buffer[start : start + len(staged)], staged


def _anonymous_file() -> IO[bytes]:
    """This avoids /dev/shm, which is small in a container."""
    if sys.platform == "linux":
        return os.fdopen(os.memfd_create("baton-staging"), "r+b")
    return tempfile.TemporaryFile()
