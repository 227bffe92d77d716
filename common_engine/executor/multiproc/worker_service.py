"""The worker's implementation of `WorkerAPI`, whose docstrings give each method's contract."""

import asyncio
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import torch
from torch import distributed
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from common_engine.config.pooler import PoolingMode
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.executor.multiproc.executor import WorkerAPI
from common_engine.executor.multiproc.transport import NodeConnection
from common_engine.kv_cache.memory import KVCacheBuffer
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.support.logs import LogOptions, configure_logging
from common_engine.support.watchdog import thread_clock
from common_engine.worker.input_batch import InputBatch
from common_engine.worker.interface import WorkerConfig, WorkerInfo
from common_engine.worker.model_runner import ModelRunner
from common_engine.worker.worker import Worker


class WorkerService(WorkerAPI):
    _rank: int
    _worker: Worker
    _runner: ModelRunner
    _kv_cache: KVCacheBuffer

    def __init__(self, node: NodeConnection, step_clock: Callable[[], float]) -> None:
        """`step_clock` reads the CPU time of the thread that runs the plain methods."""
        self.extension: object = None
        self._node = node
        # This thread waits for the sampler's output, so that the step thread can queue the next step meanwhile.
        self._output_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="outputs")
        self._clocks = [step_clock, self._output_thread.submit(thread_clock).result()]
        self._adapter_lock = asyncio.Lock()

    def load(
        self, worker_config: WorkerConfig, layout: ParallelLayout, node_name: str, log_options: LogOptions
    ) -> WorkerInfo:
        configure_logging(f"{node_name}/{layout.rank}", log_options)
        self._rank = layout.rank
        backend = "gloo"
        if worker_config.settings.device == "cuda":
            backend = "nccl"
            # Every worker sees all the node's GPUs in one order, so an index means the same GPU in each of them.
            torch.cuda.set_device(layout.rank)
        self._init_process_group(backend, world_size=len(layout.ranks))
        self._worker = Worker.load(worker_config, layout, owns_process=True)
        return self._worker.info

    def open(self, num_blocks: int, max_model_len: int) -> None:
        self._runner, self._kv_cache = self._worker.open(num_blocks, max_model_len)

    def available_kv_cache_bytes(self) -> int:
        del self._runner
        del self._kv_cache
        return self._worker.available_kv_cache_bytes()

    def forward(self, inputs: InputBatch) -> None:
        self._runner.forward(inputs)

    def sample(self, metadata: SamplingMetadata) -> Future[SamplerOutput]:
        wait_for_output = self._runner.sample(metadata)
        return self._output_thread.submit(wait_for_output)

    def pool(self, lengths: list[int], mode: PoolingMode) -> Future[SamplerOutput]:
        wait_for_output = self._runner.pool(lengths, mode)
        return self._output_thread.submit(wait_for_output)

    def wait_for_steps(self) -> None:
        pass

    async def load_adapter(self, slot: int, digest: str) -> None:
        async with self._adapter_lock:
            await asyncio.to_thread(self._worker.load_adapter, slot, digest)

    async def cpu_seconds(self) -> float:
        return sum(clock() for clock in self._clocks)

    async def read_blocks(self, block_ids: Sequence[int]) -> None:
        await asyncio.to_thread(self._stage_blocks, block_ids)

    async def write_blocks(self, block_ids: Sequence[int]) -> None:
        await asyncio.to_thread(self._take_staged_blocks, block_ids)

    async def install_extension(self, make_extension: Callable[[KVCacheBuffer, int], object]) -> None:
        self.extension = make_extension(self._kv_cache, self._rank)

    def _stage_blocks(self, block_ids: Sequence[int]) -> None:
        self._node.put_shards(self._kv_cache.shard, self._kv_cache.read(block_ids))

    def _take_staged_blocks(self, block_ids: Sequence[int]) -> None:
        shard = self._kv_cache.shard
        with self._kv_cache.write_views(block_ids, shard) as destinations:
            self._node.take_shards(shard, destinations)

    def _init_process_group(self, backend: str, world_size: int) -> None:
        host, port, listener_fd = self._node.rendezvous
        store = TCPStore(host, port, world_size, is_master=self._rank == 0, master_listen_fd=listener_fd)
        distributed.init_process_group(backend, store=store, rank=self._rank, world_size=world_size)
