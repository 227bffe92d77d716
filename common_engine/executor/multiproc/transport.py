"""The messages between a node and its worker processes, and the interface of whatever carries them.

Nothing else in this package knows where a worker runs. To run workers on other hosts, implement `WorkerTransport`
and give each worker the matching `NodeConnection`, as local_transport.py does for child processes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from common_engine.kv_cache.shard import KVShard


class Call(NamedTuple):
    """A method call from the node. `WorkerClient` builds it from a typed method, and nothing else should."""

    id: int | None  # A call without an id gets no reply.
    to_extension: bool  # Whether the method belongs to the worker's extension rather than to the worker itself.
    method: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


class Reply(NamedTuple):
    """What a call returned or raised."""

    id: int
    value: Any = None
    error: BaseException | None = None


class Crash(NamedTuple):
    """A step has failed in one worker. The others may be waiting for it in a collective, so none can go on."""

    message: str
    traceback: str  # This is empty if the message says all that the user needs.


class Rendezvous(NamedTuple):
    """The address at which the workers find each other to form a torch.distributed process group."""

    host: str
    port: int
    listener_fd: int | None  # Rank 0 serves the address, and may be handed a socket that already listens on it.


class WorkerTransport(Protocol):
    """The node's end. A transport starts one worker for each rank, and keeps each worker's messages in order.

    Pickles are only for a transport between a process and its own children. Loading a pickle runs code, so a
    transport that crosses a network must encode messages in another way, and must authenticate its peer.
    """

    @property
    def pids(self) -> list[int]:
        """The process id of each rank."""

    def encode(self, call: Call) -> bytes:
        """Serialises a call, once for all the ranks that will get it."""

    def send(self, rank: int, message: bytes) -> None:
        """Sends an encoded call, and may block. It drops the call if the worker is gone, which `receive` reports."""

    def receive(self, rank: int) -> Reply | Crash | None:
        """Waits for a worker's next message. Returns None once the connection has closed."""

    def put_blocks(self, payloads: Sequence[memoryview]) -> None:
        """Stages one batch of whole KV blocks, from which each worker will take its shard."""

    def take_blocks(self, num_blocks: int) -> list[memoryview]:
        """Returns copies of the whole KV blocks whose shards the workers have staged."""

    def exit_status(self, rank: int) -> int | None:
        """Returns None while the worker runs. As in `subprocess`, a negative status names the signal that ended it."""

    def kill(self) -> None:
        """Ends every worker without waiting. Any thread may call it, any number of times."""

    def join(self) -> None:
        """Waits briefly for the killed workers to be gone."""


class NodeConnection(Protocol):
    """A worker's end of the transport."""

    @property
    def rendezvous(self) -> Rendezvous: ...

    def receive(self) -> Call | None:
        """Waits for the next call. Returns None once the node is gone."""

    def send(self, message: Reply | Crash) -> None:
        """Any thread may call it. The message is dropped if the node is gone."""

    def put_shards(self, shard: KVShard, payloads: Sequence[memoryview]) -> None:
        """Stages this worker's shard of each block in a batch, for `WorkerTransport.take_blocks`."""

    def take_shards(self, shard: KVShard, destinations: Sequence[memoryview]) -> None:
        """Copies out this worker's shard of each block that `WorkerTransport.put_blocks` has staged."""
