"""A model that is split over worker processes, as its node sees it."""

import concurrent.futures
import mmap
import os
import socket
import sys
import tempfile
from collections.abc import Callable
from typing import IO

from common_engine.distributed.device_selection import VISIBLE_GPUS, find_gpus
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.executor.multiproc.memory import WorkerMemory
from common_engine.executor.multiproc.messages import Inheritance
from common_engine.executor.multiproc.worker_group import WorkerGroup, results_of
from common_engine.kv_cache.memory import HostKVCacheBuffer, batch_size
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.support.logs import logging_setup
from common_engine.worker.input_batch import InputBatch
from common_engine.worker.interface import WorkerConfig, WorkerInfo

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


class MultiprocExecutor:
    def __init__(self, worker_config: WorkerConfig, split: ParallelLayout, page_bytes: int) -> None:
        whole = ParallelLayout().shard(worker_config.config)
        size = batch_size(whole.pages * page_bytes) * whole.pages * page_bytes
        with socket.create_server(("127.0.0.1", 0)) as listener, _shared_memory(size) as file:
            staging = HostKVCacheBuffer(memoryview(mmap.mmap(file.fileno(), size)), whole, page_bytes)
            shared = Inheritance(listener.fileno(), listener.getsockname()[1], file.fileno(), size)
            self.workers = workers = WorkerGroup(_environments(worker_config), [shared.rendezvous, shared.staging])
        try:
            loads = [
                workers.call("load", worker_config, own, shared, logging_setup(), ranks=[own.rank])
                for own in split.ranks
            ]
            self.traits: WorkerInfo = results_of([load for [load] in loads])[0]
        except BaseException:
            workers.close()
            raise
        self._runner = _WorkerRunner(workers, [own.rank for own in split.ranks if own.is_last])
        holders = {own.shard(worker_config.config): own.rank for own in split.ranks}
        self._memory = WorkerMemory(workers, staging, list(holders.values()))

    def open(self, num_blocks: int, context: int) -> tuple["_WorkerRunner", WorkerMemory]:
        results_of(self.workers.call("open", num_blocks, context))
        return self._runner, self._memory

    def load_adapter(self, slot: int, digest: str) -> None:
        results_of(self.workers.call("catch_up"))  # a step that was given up at Ctrl-C may still read the slot
        loads = self.workers.call("load_adapter", slot, digest)
        concurrent.futures.wait(loads)  # if one fails, the slot is still not free until all have ended
        results_of(loads)

    def room(self) -> int:
        return int(min(results_of(self.workers.call("room"))))


class _WorkerRunner:
    def __init__(self, workers: WorkerGroup, last_stage: list[int]) -> None:
        self._workers, self._last_stage = workers, last_stage

    def forward(self, inputs: InputBatch) -> None:
        self._workers.tell("forward", inputs)

    def sample(self, orders: SamplingMetadata) -> Callable[[], SamplerOutput]:
        """Each worker of the last stage draws the same tokens. Only when all have is all the step's KV in place."""
        replies = self._workers.call("sample", orders, ranks=self._last_stage)
        self._workers.expect_work_until(replies)
        return lambda: list(results_of(replies)[0])

    def settle(self) -> None:
        self._workers.check()


def _environments(worker_config: WorkerConfig) -> list[dict[str, str]]:
    # Left to themselves, these libraries listen on the machine's own address.
    common = {"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK, "OPENBLAS_NUM_THREADS": "1"}
    if worker_config.settings.device == "cpu":
        return [common] * worker_config.settings.workers
    # Each sees its own GPU first, and the others behind it so that NCCL can reach them directly.
    gpus = find_gpus()[0][: worker_config.settings.workers]
    return [common | {VISIBLE_GPUS: ",".join(gpus[rank:] + gpus[:rank])} for rank in range(len(gpus))]


def _shared_memory(size: int) -> IO[bytes]:
    """Not in /dev/shm, which a container keeps small."""
    file = os.fdopen(os.memfd_create("baton-staging"), "r+b") if sys.platform == "linux" else tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size)
    return file
