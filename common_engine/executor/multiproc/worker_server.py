"""What a node can ask of a worker. Plain methods run in order on the steps' thread, and coroutines beside them."""

import asyncio
import mmap
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from typing import Any

from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from common_engine.config import LogSettings
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.executor.multiproc.messages import Inheritance
from common_engine.kv_cache.memory import HostKVCacheBuffer, KVCacheBuffer
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.kv_cache.shard import KVShard
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.support.logs import configure_logging
from common_engine.worker.input_batch import InputBatch
from common_engine.worker.interface import WorkerConfig, WorkerInfo
from common_engine.worker.model_runner import ModelRunner
from common_engine.worker.worker import Worker


class Server:
    _number: int
    _rank: Worker
    _staging: HostKVCacheBuffer
    _runner: ModelRunner
    _pool: KVCacheBuffer
    _guest: Any

    def __init__(self, outcomes: Executor, clock: Callable[[], float]) -> None:
        self._outcomes, self._clock = outcomes, clock
        self._loading = asyncio.Lock()

    def load(
        self, worker_config: WorkerConfig, split: ParallelLayout, shared: Inheritance, logs: tuple[str, LogSettings]
    ) -> WorkerInfo:
        settings, config = worker_config.settings, worker_config.config
        configure_logging(f"{logs[0]}/{split.rank}", logs[1])
        _join(split, shared, "nccl" if settings.device == "cuda" else "gloo")
        whole, page_bytes = ParallelLayout().shard(config), PageLayout.of(config, settings.block_size).page_bytes
        self._staging = HostKVCacheBuffer(
            memoryview(mmap.mmap(shared.staging, shared.staging_bytes)), whole, page_bytes
        )
        self._number, self._rank = split.rank, Worker.load(worker_config, split, owns_process=True)
        return self._rank.traits

    def open(self, num_blocks: int, context: int) -> None:
        self._runner, self._pool = self._rank.open(num_blocks, context)

    def room(self) -> int:
        del self._runner, self._pool
        return self._rank.room()

    def forward(self, inputs: InputBatch) -> None:
        self._runner.forward(inputs)

    def sample(self, orders: SamplingMetadata) -> Future[SamplerOutput]:
        return self._outcomes.submit(self._runner.sample(orders))

    def catch_up(self) -> None:
        """Its reply shows that the steps before it have been run."""

    async def load_adapter(self, slot: int, digest: str) -> None:
        async with self._loading:
            await asyncio.to_thread(self._rank.load_adapter, slot, digest)

    async def cpu_seconds(self) -> float:
        return self._clock()

    async def stage(self, blocks: Sequence[int]) -> None:
        """Copies its shard of these blocks to its place in the staging memory."""
        for slot, shard in enumerate(self._pool.read(blocks)):
            for own, staged in self._beside_staging(shard, slot, self._pool.shard):
                staged[:] = own

    async def unstage(self, blocks: Sequence[int]) -> None:
        with self._pool.filling(blocks, self._pool.shard) as shards:
            for slot, shard in enumerate(shards):
                for own, staged in self._beside_staging(shard, slot, self._pool.shard):
                    own[:] = staged

    async def host(self, make: Callable[..., Any], *arguments: Any) -> None:
        """Makes an object that works on this worker's pool, such as a connector."""
        self._guest = make(self._pool, self._number, *arguments)

    async def ask_guest(self, method: str, *arguments: Any) -> Any:
        return await getattr(self._guest, method)(*arguments)

    def _beside_staging(self, data: memoryview, slot: int, shard: KVShard) -> list[tuple[memoryview, memoryview]]:
        pieces = self._staging.pieces([slot], shard)
        size = len(pieces[0])
        return [(data[index * size : (index + 1) * size], piece) for index, piece in enumerate(pieces)]


def _join(split: ParallelLayout, shared: Inheritance, backend: str) -> None:
    is_host, count = split.rank == 0, len(split.ranks)
    if not is_host:
        os.close(shared.rendezvous)
    listener = shared.rendezvous if is_host else None
    store = TCPStore("127.0.0.1", shared.port, count, is_host, master_listen_fd=listener)
    distributed.init_process_group(backend, store=store, rank=split.rank, world_size=count)
