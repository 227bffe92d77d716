"""The connector of a node with several workers, each of which holds a shard of every block.

Each worker runs a TCP or NIXL connector of its own and moves its own heads and layers, so no KV passes through the
node's process. The node forwards every lease and pull to all of them, under an id.
"""

import asyncio
import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from common_engine.executor.multiproc.memory import WorkerMemory
from common_engine.executor.multiproc.messages import wire_type
from common_engine.executor.multiproc.worker_group import WorkerClient, wait_for_results
from common_engine.kv_cache.memory import BlockMemory, KVCacheBuffer
from common_engine.support.errors import EngineLost
from kv_store.connectors.interface import AbandonedTransfer, KVConnector, Lease, Pull, TransferError

T = TypeVar("T")


class MultiprocConnector:
    """The node's side."""

    _workers: WorkerClient["ConnectorWorker"]

    def __init__(self, name: str) -> None:
        self.transport = name
        self._ids = itertools.count()

    async def start(self, memory: BlockMemory) -> None:
        assert isinstance(memory, WorkerMemory)
        self._workers, replies = memory.install_extension()
        await _gather(replies)
        await _gather(self._workers.call(ConnectorWorker.start))

    @contextlib.contextmanager
    def lease(self) -> Iterator["_MultiprocLease"]:
        lease_id = next(self._ids)
        try:
            yield _MultiprocLease(self._workers, lease_id)
        finally:
            self._workers.call(ConnectorWorker.end_lease, lease_id)

    def pull(self) -> contextlib.closing["_MultiprocPull"]:
        return contextlib.closing(_MultiprocPull(self, self._workers, pull_id=next(self._ids)))

    async def close(self) -> None:
        """The workers' connectors end with their processes."""


class _MultiprocLease:
    def __init__(self, workers: WorkerClient["ConnectorWorker"], lease_id: int) -> None:
        self._workers = workers
        self._lease_id = lease_id

    async def offer(self, block_ids: list[int], keys: list[bytes]) -> bytes:
        try:
            tickets = await _gather(self._workers.call(ConnectorWorker.offer, self._lease_id, block_ids))
        except EngineLost as error:
            raise TransferError(str(error)) from None
        return b"".join(tickets)


@wire_type
class _ReadResult(NamedTuple):
    failure: str | None
    is_abandoned: bool  # Whether the read may still write to its blocks.
    transport: str


class _MultiprocPull:
    def __init__(self, connector: MultiprocConnector, workers: WorkerClient["ConnectorWorker"], pull_id: int) -> None:
        self.abandoned: AbandonedTransfer | None = None
        self._connector = connector
        self._workers = workers
        self._pull_id = pull_id

    async def read(self, ticket: bytes, start: int, local_block_ids: list[int]) -> None:
        try:
            replies = self._workers.call(ConnectorWorker.read, self._pull_id, ticket, start, local_block_ids)
            results = await _gather(replies)
        except BaseException:
            # If this task was cancelled, the workers keep writing until they hear of it.
            self._abandon(local_block_ids)
            raise
        if any(result.is_abandoned for result in results):
            self._abandon(local_block_ids)
        self._connector.transport = results[0].transport
        for result in results:
            if result.failure is not None:
                raise TransferError(result.failure)

    def close(self) -> None:
        if not self.abandoned:
            self._workers.call(ConnectorWorker.end_pull, self._pull_id)

    def _abandon(self, block_ids: list[int]) -> None:
        replies = self._workers.call(ConnectorWorker.end_pull, self._pull_id)

        async def wait_for_workers() -> None:
            # Workers that are lost have been killed, so they write no more either.
            with contextlib.suppress(EngineLost):
                await _gather(replies)

        self.abandoned = AbandonedTransfer(block_ids, asyncio.create_task(wait_for_workers()))


async def _gather(replies: Sequence[Future[T]]) -> list[T]:
    """Waits for every worker, even if one has failed, and then returns the results or raises the first error."""
    await asyncio.gather(*map(asyncio.wrap_future, replies), return_exceptions=True)
    return wait_for_results(replies)


@dataclass
class _OpenLease:
    lease: Lease
    context: contextlib.ExitStack


@dataclass
class _OpenPull:
    pull: Pull
    context: contextlib.ExitStack
    last_read: asyncio.Task[None] | None = None


class ConnectorWorker:
    """A worker's side: its own connector, with the leases and pulls that the node has open. Each opens on first use."""

    def __init__(self, make_connector: Callable[[int], KVConnector], kv_cache: KVCacheBuffer, rank: int) -> None:
        self._kv_cache = kv_cache
        self._connector = make_connector(rank)
        self._leases: dict[int, _OpenLease] = {}
        self._pulls: dict[int, _OpenPull] = {}

    async def start(self) -> None:
        await self._connector.start(self._kv_cache)

    async def offer(self, lease_id: int, block_ids: list[int]) -> bytes:
        if lease_id not in self._leases:
            context = contextlib.ExitStack()
            self._leases[lease_id] = _OpenLease(context.enter_context(self._connector.lease()), context)
        # Only the store connector needs the blocks' keys, and it runs in the node's process.
        return await self._leases[lease_id].lease.offer(block_ids, keys=[])

    async def end_lease(self, lease_id: int) -> None:
        if lease_id in self._leases:
            self._leases.pop(lease_id).context.close()

    async def read(self, pull_id: int, ticket: bytes, start: int, local_block_ids: list[int]) -> _ReadResult:
        if pull_id not in self._pulls:
            context = contextlib.ExitStack()
            self._pulls[pull_id] = _OpenPull(context.enter_context(self._connector.pull()), context)
        opened = self._pulls[pull_id]
        # The read is a task of its own so that `end_pull` can cancel it.
        opened.last_read = asyncio.create_task(opened.pull.read(ticket, start, local_block_ids))
        failure = None
        try:
            await opened.last_read
        except EngineLost:
            raise
        except (Exception, asyncio.CancelledError) as error:
            failure = str(error) or type(error).__name__
        return _ReadResult(failure, is_abandoned=opened.pull.abandoned is not None, transport=self._connector.transport)

    async def end_pull(self, pull_id: int) -> None:
        """Returns once the pull can write nothing more."""
        opened = self._pulls.pop(pull_id, None)
        if opened is None:
            return
        if opened.last_read:
            opened.last_read.cancel()
            await asyncio.wait([opened.last_read])
        opened.context.close()
        if opened.pull.abandoned:
            await asyncio.wait([opened.pull.abandoned.ended])
