"""Runs a tensor-parallel or pipeline-parallel model in worker processes, one for each rank."""

import concurrent.futures
import sys
from collections.abc import Callable
from concurrent.futures import Future
from typing import Protocol

from common_engine.config.pooler import PoolingMode
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.executor.multiproc.local_transport import LocalTransport
from common_engine.executor.multiproc.memory import WorkerKVCacheAPI, WorkerMemory
from common_engine.executor.multiproc.transport import WorkerTransport
from common_engine.executor.multiproc.worker_group import WorkerClient, WorkerGroup, WorkerHealthAPI, wait_for_results
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.support.logs import LogOptions, logging_setup
from common_engine.worker.input_batch import InputBatch
from common_engine.worker.interface import WorkerConfig, WorkerInfo

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
# By default, gloo and NCCL would listen on the machine's public address.
_WORKER_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "OPENBLAS_NUM_THREADS": "1"}


class WorkerAPI(WorkerHealthAPI, WorkerKVCacheAPI, Protocol):
    """Everything that a node can ask of a worker.

    `WorkerService` implements it. The node calls through this Protocol because importing that class imports torch.
    """

    def load(
        self, worker_config: WorkerConfig, layout: ParallelLayout, node_name: str, log_options: LogOptions
    ) -> WorkerInfo:
        """Joins the process group, and loads the weights of the rank in `layout`."""

    def open(self, num_blocks: int, max_model_len: int) -> None:
        """Allocates the KV cache, and creates the model runner."""

    def available_kv_cache_bytes(self) -> int:
        """Frees what `open` created for the profiling run, and returns the GPU memory that a KV cache may take."""

    def forward(self, inputs: InputBatch) -> None: ...

    def sample(self, metadata: SamplingMetadata) -> Future[SamplerOutput]:
        """Samples from the last forward pass. The worker goes on to its next call while the device finishes."""

    def pool(self, lengths: list[int], mode: PoolingMode) -> Future[SamplerOutput]:
        """A pooling model's `sample`."""

    def wait_for_steps(self) -> None:
        """Does nothing. Its reply shows that the steps that were sent before it have run."""

    async def load_adapter(self, slot: int, digest: str) -> None: ...


class MultiprocExecutor:
    """Implements `LoadedModel` by forwarding each call to the workers."""

    def __init__(self, worker_config: WorkerConfig, layout: ParallelLayout) -> None:
        blocks = worker_config.block_layout
        environments = [_WORKER_ENVIRONMENT] * len(layout.ranks)
        transport: WorkerTransport = LocalTransport(environments, blocks.whole_block, blocks.page_bytes)
        self.workers = WorkerGroup(transport)
        self._all_workers = WorkerClient[WorkerAPI](self.workers)
        try:
            self.info = self._load(worker_config, layout)
        except BaseException:
            self.workers.close()
            raise
        last_stage_ranks = [worker.rank for worker in layout.ranks if worker.is_last]
        self._runner = _RemoteModelRunner(self.workers, last_stage_ranks)
        rank_by_shard = {worker.shard(blocks): worker.rank for worker in layout.ranks}
        self._memory = WorkerMemory(
            self.workers,
            transport,
            block_bytes=blocks.block_bytes,
            distinct_ranks=list(rank_by_shard.values()),
        )

    def open(self, num_blocks: int, context: int) -> tuple["_RemoteModelRunner", WorkerMemory]:
        wait_for_results(self._all_workers.call(WorkerAPI.open, num_blocks, context))
        return self._runner, self._memory

    def load_adapter(self, slot: int, digest: str) -> None:
        # A step that was abandoned at Ctrl-C may still be reading the slot.
        wait_for_results(self._all_workers.call(WorkerAPI.wait_for_steps))
        replies = self._all_workers.call(WorkerAPI.load_adapter, slot, digest)
        # Even if one worker fails, the slot is not free until all have finished writing it.
        concurrent.futures.wait(replies)
        wait_for_results(replies)

    def available_kv_cache_bytes(self) -> int:
        return min(wait_for_results(self._all_workers.call(WorkerAPI.available_kv_cache_bytes)))

    def _load(self, worker_config: WorkerConfig, layout: ParallelLayout) -> WorkerInfo:
        node_name, log_options = logging_setup()
        replies = []
        for worker_layout in layout.ranks:
            worker = WorkerClient[WorkerAPI](self.workers, ranks=[worker_layout.rank])
            replies += worker.call(WorkerAPI.load, worker_config, worker_layout, node_name, log_options)
        return wait_for_results(replies)[0]


class _RemoteModelRunner:
    """Stands in for the workers' model runners. It only queues work, so each pipeline stage can run its own step."""

    def __init__(self, workers: WorkerGroup, last_stage_ranks: list[int]) -> None:
        self._workers = workers
        self._all_workers = WorkerClient[WorkerAPI](workers)
        self._last_stage = WorkerClient[WorkerAPI](workers, last_stage_ranks)

    def forward(self, inputs: InputBatch) -> None:
        self._all_workers.notify(WorkerAPI.forward, inputs)

    def sample(self, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        """Every worker of the last stage samples the same tokens. The step's KV is complete only once all reply."""
        return self._first_result(self._last_stage.call(WorkerAPI.sample, metadata))

    def pool(self, lengths: list[int], mode: PoolingMode) -> Callable[[], SamplerOutput]:
        return self._first_result(self._last_stage.call(WorkerAPI.pool, lengths, mode))

    def _first_result(self, replies: list[Future[SamplerOutput]]) -> Callable[[], SamplerOutput]:
        self._workers.expect_work_until(replies)
        return lambda: wait_for_results(replies)[0]

    def synchronize(self) -> None:
        self._workers.check()
