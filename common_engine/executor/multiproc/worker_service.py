"""The worker's implementation of `WorkerAPI`, whose docstrings give each method's contract."""

import asyncio
import gc
import logging
import os
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import NoReturn, TypeVar

import torch
from torch.distributed import TCPStore  # type: ignore[attr-defined]

from common_engine.config.pooler import PoolingMode
from common_engine.distributed.process_group import CommunicationError, ProcessGroup
from common_engine.executor.multiproc.channel import WorkerChannels
from common_engine.executor.multiproc.messages import StepFailure
from common_engine.executor.multiproc.worker_api import KernelInfo, WorkerAPI, WorkerStart, WorkerStats
from common_engine.executor.multiproc.worker_server import WorkerServer
from common_engine.kv_cache.memory import KVCacheBuffer
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.support.errors import StartupError, first_line
from common_engine.support.logs import configure_logging
from common_engine.support.watchdog import thread_clock
from common_engine.worker.input_batch import InputBatch
from common_engine.worker.model_runner import ModelRunner
from common_engine.worker.worker import Worker, create_process_group

log = logging.getLogger("baton.workers")

T = TypeVar("T")


class WorkerService(WorkerAPI):
    _store: TCPStore
    _worker: Worker
    _runner: ModelRunner
    _kv_cache: KVCacheBuffer

    def __init__(
        self, start: WorkerStart, report_failure: Callable[[StepFailure], None], step_clock: Callable[[], float]
    ) -> None:
        """`step_clock` reads the CPU time of the thread that runs the plain methods."""
        self.extension: object = None
        self._start = start
        self._report_failure = report_failure
        self._is_on_gpu = start.worker_config.settings.device == "cuda"
        self._process_group: ProcessGroup = create_process_group(start.worker_config, start.layout)
        self._is_loaded = False
        self._epoch = 0
        self._num_steps = 0  # in this epoch
        self._has_failed = False
        # This thread waits for the sampler's output, so that the step thread can queue the next step meanwhile.
        self._output_thread = ThreadPoolExecutor(max_workers=1, thread_name_prefix="outputs")
        self._clocks = [step_clock, self._output_thread.submit(thread_clock).result()]
        self._adapter_lock = asyncio.Lock()

    def load(self) -> KernelInfo:
        start = self._start
        if self._is_on_gpu:
            # Every worker sees all the host's GPUs in one order, so an index means the same GPU in each of them.
            torch.cuda.set_device(start.local_rank)
        self._store = TCPStore(
            "127.0.0.1",
            start.store_port,
            start.layout.num_workers,
            is_master=start.store_fd is not None,
            master_listen_fd=start.store_fd,
        )
        # This waits for the other workers, so it must come before the weight cache's lock, for which they may wait.
        self._connect()
        self._worker = Worker.load(start.worker_config, self._process_group, owns_process=True)
        self._is_loaded = True
        info = self._worker.info
        return KernelInfo(info.kernels, info.page_layout, info.is_async, info.capture_sizes)

    def open(self, num_blocks: int, max_model_len: int) -> None:
        self._runner, self._kv_cache = self._worker.open(num_blocks, max_model_len)

    def available_kv_cache_bytes(self) -> int:
        del self._runner
        del self._kv_cache
        return self._worker.available_kv_cache_bytes()

    def start_serving(self) -> None:
        if self._worker.expert_parallel:
            self._worker.expert_parallel.start_counting()

    def forward(self, inputs: InputBatch) -> None:
        self._num_steps += 1
        self._attempt(partial(self._runner.forward, inputs))

    @torch.inference_mode()
    def run_empty_step(self) -> None:
        self._num_steps += 1
        # A pipeline stage may have no layer with experts.
        if self._worker.expert_parallel:
            self._attempt(self._worker.expert_parallel.run_empty_step)

    def sample(self, metadata: SamplingMetadata) -> Future[SamplerOutput | None]:
        return self._collect(self._attempt(partial(self._runner.sample, metadata)))

    def pool(self, lengths: list[int], mode: PoolingMode) -> Future[SamplerOutput | None]:
        return self._collect(self._attempt(partial(self._runner.pool, lengths, mode)))

    async def abort_collectives(self, epoch: int) -> None:
        await asyncio.to_thread(self._process_group.abort, epoch)

    def reconnect(self, epoch: int) -> None:
        if self._is_on_gpu:
            # The graphs hold collectives of the old group, and its abort waits for them to be freed.
            self._runner.forget_graphs()
            gc.collect()
        self._process_group.abort(self._epoch)
        # This raises after a fault that leaves CUDA unusable, and the worker then ends.
        self._runner.synchronize()
        self._process_group.disconnect()
        self._epoch = epoch
        self._num_steps = 0
        self._has_failed = False
        self._connect()
        if self._worker.expert_parallel:
            self._worker.expert_parallel.reset()
        self._runner.capture_largest_graph_again()

    def wait_for_steps(self) -> None:
        pass

    async def stats(self) -> WorkerStats:
        cpu_seconds = sum(clock() for clock in self._clocks)
        experts = self._worker.expert_parallel if self._is_loaded else None
        if experts is None:
            return WorkerStats(cpu_seconds)
        return WorkerStats(cpu_seconds, experts.imbalance, experts.num_experts_moved)

    async def check_adapter(self, digest: str, source: str) -> None:
        await asyncio.to_thread(self._worker.check_adapter, digest, source)

    async def load_adapter(self, slot: int, digest: str, source: str) -> None:
        async with self._adapter_lock:
            await asyncio.to_thread(self._worker.load_adapter, slot, digest, source)

    async def read_blocks(self, block_ids: Sequence[int]) -> list[bytes]:
        return await asyncio.to_thread(lambda: list(map(bytes, self._kv_cache.read(block_ids))))

    async def write_blocks(self, block_ids: Sequence[int], shards: list[bytes]) -> None:
        await asyncio.to_thread(self._kv_cache.write, block_ids, [memoryview(shard) for shard in shards])

    async def install_extension(self) -> None:
        assert self._start.make_extension
        self.extension = self._start.make_extension(self._kv_cache, self._start.layout.global_rank)

    def _connect(self) -> None:
        self._process_group.connect(self._store, torch.device("cuda" if self._is_on_gpu else "cpu"), self._epoch)

    def _attempt(self, part_of_step: Callable[[], T]) -> T | None:
        if self._has_failed:
            return None
        try:
            return part_of_step()
        except StartupError:
            raise
        except Exception as error:
            self._has_failed = True
            if not isinstance(error, CommunicationError) and not self._process_group.is_aborted:
                log.warning("This worker's part of a step has failed.", exc_info=True)
            self._report_failure(StepFailure(self._epoch, self._num_steps - 1, first_line(error)))
            return None

    def _collect(self, wait_for_output: Callable[[], SamplerOutput] | None) -> Future[SamplerOutput | None]:
        return self._output_thread.submit(lambda: wait_for_output() if wait_for_output else None)


def run_worker(start: WorkerStart) -> NoReturn:
    """Serves the node for as long as it lives, and then ends this process."""
    configure_logging(start.log_name, start.log_options)
    channels = WorkerChannels.inherited(start.channel_fds)
    server = WorkerServer(channels)
    server.serve(WorkerService(start, channels.steps.send, server.step_clock))
    # A normal exit would wait for the step thread, which may be inside a kernel or a collective.
    os._exit(0)
