"""The pool of a node whose workers each hold a shard of it."""

import threading
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from common_engine.executor.multiproc.worker_group import WorkerGroup, results_of
from common_engine.kv_cache.memory import HostKVCacheBuffer


class WorkerMemory:
    """Whole blocks, for swap and the store. Each worker copies its own shard, through memory that all share."""

    def __init__(self, workers: WorkerGroup, staging: HostKVCacheBuffer, holders: list[int]) -> None:
        self.block_bytes = staging.block_bytes
        self._workers, self._staging, self._holders = workers, staging, holders
        self._lock = threading.Lock()

    def read(self, blocks: Sequence[int]) -> list[memoryview]:
        with self._lock:
            results_of(self._workers.call("stage", blocks, ranks=self._holders))
            return [memoryview(bytes(block)) for block in self._staging.read(range(len(blocks)))]

    def write(self, blocks: Sequence[int], payloads: Sequence[memoryview]) -> None:
        with self._lock:
            self._staging.write(range(len(blocks)), payloads)
            results_of(self._workers.call("unstage", blocks))

    def host(self, make: Callable[..., Any], *arguments: Any) -> list[Future[None]]:
        """Puts `make(pool, rank, *arguments)` in each worker."""
        return self._workers.call("host", make, *arguments)

    def ask_guests(self, method: str, *arguments: Any) -> list[Future[Any]]:
        """Runs a coroutine of each, on its worker's event loop. They start in the order of these calls."""
        return self._workers.call("ask_guest", method, *arguments)
