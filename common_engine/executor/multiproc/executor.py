"""Runs a model in worker processes, one for each tensor-parallel and pipeline-parallel rank."""

import concurrent.futures
import time

from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.executor.multiproc.data_parallel import Phase
from common_engine.executor.multiproc.local_workers import WorkerProcesses
from common_engine.executor.multiproc.memory import WorkerMemory
from common_engine.executor.multiproc.remote_runner import RemoteModelRunner
from common_engine.executor.multiproc.worker_api import WorkerAPI
from common_engine.executor.multiproc.worker_group import WorkerClient, WorkerGroup, wait_for_results
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.support.errors import StartupError
from common_engine.worker.interface import WorkerInfo

_POLL_SECONDS = 0.01


class MultiprocExecutor:
    """Implements `LoadedModel` by forwarding each call to the workers."""

    def __init__(self, processes: WorkerProcesses, layout: ParallelLayout, blocks: BlockLayout) -> None:
        self.workers = WorkerGroup(processes)
        self._peers = processes.peers
        self.lockstep = processes.peers if layout.dp_size > 1 else None
        self._all_workers = WorkerClient[WorkerAPI](self.workers)
        last_stage_ranks = [worker.rank for worker in layout.ranks if worker.is_last]
        self._runner = RemoteModelRunner(self.workers, last_stage_ranks, processes.peers)
        self._memory = WorkerMemory(self.workers, blocks, [worker.shard(blocks) for worker in layout.ranks])
        try:
            self.info = self._load(blocks)
        except BaseException:
            self.workers.close()
            raise

    def open(self, num_blocks: int, context: int) -> tuple[RemoteModelRunner, WorkerMemory]:
        wait_for_results(self._all_workers.call(WorkerAPI.open, num_blocks, context))
        return self._runner, self._memory

    def check_adapter(self, digest: str, source: str) -> None:
        wait_for_results(self._all_workers.call(WorkerAPI.check_adapter, digest, source))

    def load_adapter(self, slot: int, digest: str, source: str) -> None:
        # A step that was abandoned at Ctrl-C may still be reading the slot.
        wait_for_results(self._all_workers.call(WorkerAPI.wait_for_steps))
        replies = self._all_workers.call(WorkerAPI.load_adapter, slot, digest, source)
        # Even if one worker fails, the slot is not free until all have finished writing it.
        concurrent.futures.wait(replies)
        wait_for_results(replies)

    def available_kv_cache_bytes(self) -> int:
        return min(wait_for_results(self._all_workers.call(WorkerAPI.available_kv_cache_bytes)))

    def finish_loading(self) -> None:
        self._runner.set_idle()
        self._peers.publish(phase=Phase.LOADED)
        # A step would wait for a rank that is still loading, and would then seem to hang.
        while not self._peers.have_all_reached(Phase.LOADED):
            self.workers.check()
            time.sleep(_POLL_SECONDS)
        self.workers.watch()

    def start_serving(self) -> None:
        self._all_workers.notify(WorkerAPI.start_serving)
        self._runner.set_idle()

    def set_idle(self) -> None:
        self._runner.set_idle()

    def _load(self, blocks: BlockLayout) -> WorkerInfo:
        first, *others = wait_for_results(self._all_workers.call(WorkerAPI.load))
        for other in others:
            if other.kernels != first.kernels:
                raise StartupError(
                    f"One host would use the {first.kernels} kernels and another the {other.kernels} ones, which round "
                    "differently. Give every host the same --kernels."
                )
        return WorkerInfo(first.kernels, first.page_layout, first.is_async, first.capture_sizes, blocks)
