"""The KV cache of a node whose workers each hold a shard of every block."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Protocol, TypeVar

from common_engine.executor.multiproc.transport import WorkerTransport
from common_engine.executor.multiproc.worker_group import WorkerClient, WorkerGroup, wait_for_results
from common_engine.kv_cache.memory import KVCacheBuffer

Extension = TypeVar("Extension")


class WorkerKVCacheAPI(Protocol):
    """What a node can ask of a worker's shard of the KV cache."""

    async def read_blocks(self, block_ids: Sequence[int]) -> None:
        """Stages the worker's shard of these blocks in the transport."""

    async def write_blocks(self, block_ids: Sequence[int]) -> None:
        """Copies the worker's shard of the blocks that the node has staged into these blocks."""

    async def install_extension(self, make_extension: Callable[[KVCacheBuffer, int], object]) -> None:
        """Creates the worker's extension from its KV cache and its rank."""


class WorkerMemory:
    """Implements `BlockMemory`, for swap and the store, by assembling whole blocks from the workers' shards."""

    def __init__(
        self, workers: WorkerGroup, transport: WorkerTransport, block_bytes: int, distinct_ranks: Sequence[int]
    ) -> None:
        """`distinct_ranks` has one rank for each shard, since workers that replicate a KV head hold the same bytes."""
        self.block_bytes = block_bytes
        self._workers = workers
        self._transport = transport
        self._all_workers = WorkerClient[WorkerKVCacheAPI](workers)
        self._distinct_workers = WorkerClient[WorkerKVCacheAPI](workers, distinct_ranks)
        # The transport stages only one batch at a time.
        self._staging_lock = threading.Lock()

    def read(self, block_ids: Sequence[int]) -> list[memoryview]:
        with self._staging_lock:
            wait_for_results(self._distinct_workers.call(WorkerKVCacheAPI.read_blocks, block_ids))
            return self._transport.take_blocks(len(block_ids))

    def write(self, block_ids: Sequence[int], payloads: Sequence[memoryview]) -> None:
        assert len(block_ids) == len(payloads)
        with self._staging_lock:
            self._transport.put_blocks(payloads)
            wait_for_results(self._all_workers.call(WorkerKVCacheAPI.write_blocks, block_ids))

    def install_extension(
        self, make_extension: Callable[[KVCacheBuffer, int], Extension]
    ) -> tuple[WorkerClient[Extension], list[Future[None]]]:
        """Has each worker create `make_extension(kv_cache, rank)`.

        This is how a KV connector, which the engine knows nothing of, gets to run next to the KV cache. Returns a
        client for the extensions, and the workers' replies. The client may be used once all of those have succeeded.
        """
        replies = self._all_workers.call(WorkerKVCacheAPI.install_extension, make_extension)
        return WorkerClient(self._workers, to_extension=True), replies
