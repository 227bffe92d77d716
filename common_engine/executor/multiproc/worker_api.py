"""What a worker is started with, and everything that a node can then ask of it.

`WorkerService` implements it. The node calls through a Protocol because importing that class imports torch.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import NamedTuple, Protocol

from common_engine.config.pooler import PoolingMode
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.executor.multiproc.messages import wire_type
from common_engine.kv_cache.memory import KVCacheBuffer
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.support.logs import LogOptions
from common_engine.worker.input_batch import InputBatch
from common_engine.worker.interface import WorkerConfig

# This takes a worker's KV cache and its global rank. Through it a KV connector, which the engine knows nothing of, gets
# to run next to the KV cache.
MakeExtension = Callable[[KVCacheBuffer, int], object]


class WorkerStart(NamedTuple):
    """What a worker gets from the process on its own host that starts it. None of it crosses the network."""

    worker_config: WorkerConfig
    layout: ParallelLayout
    local_rank: int  # its number on this host, and so that of its GPU
    channel_fds: tuple[int, int]
    store_port: int
    store_fd: int | None
    make_extension: MakeExtension | None
    log_name: str
    log_options: LogOptions


@wire_type
class KernelInfo(NamedTuple):
    """The fields of `WorkerInfo` that only a worker knows."""

    kernels: str
    page_layout: str
    is_async: bool
    capture_sizes: list[int]


@wire_type
class WorkerStats(NamedTuple):
    cpu_seconds: float  # spent on steps
    expert_imbalance: float = 0
    num_experts_moved: int = 0


class WorkerAPI(Protocol):
    def load(self) -> KernelInfo:
        """Joins the process group, and loads the worker's part of the weights."""

    def open(self, num_blocks: int, max_model_len: int) -> None:
        """Allocates the KV cache, and creates the model runner."""

    def available_kv_cache_bytes(self) -> int:
        """Frees what `open` created for the profiling run, and returns the GPU memory that a KV cache may take."""

    def start_serving(self) -> None:
        """Says that the steps from here on are real ones, whose tokens count towards the experts' loads."""

    def forward(self, inputs: InputBatch) -> None:
        """If any part of a step fails, the worker sends a `StepFailure`, and skips all steps until `reconnect`."""

    def run_empty_step(self) -> None:
        """Serves the tokens that other data-parallel ranks send to this worker's experts."""

    def sample(self, metadata: SamplingMetadata) -> Future[SamplerOutput | None]:
        """Samples from the last forward pass. The worker goes on to its next call while the device finishes."""

    def pool(self, lengths: list[int], mode: PoolingMode) -> Future[SamplerOutput | None]:
        """A pooling model's `sample`."""

    async def abort_collectives(self, epoch: int) -> None:
        """Frees the step thread if it waits for another worker in this epoch."""

    def reconnect(self, epoch: int) -> None:
        """Forms a new process group with all the other workers."""

    def wait_for_steps(self) -> None:
        """Does nothing. Its reply shows that the steps that were sent before it have run."""

    async def stats(self) -> WorkerStats: ...

    async def check_adapter(self, digest: str, source: str) -> None: ...

    async def load_adapter(self, slot: int, digest: str, source: str) -> None: ...

    async def read_blocks(self, block_ids: Sequence[int]) -> list[bytes]:
        """Returns the worker's shard of each block."""

    async def write_blocks(self, block_ids: Sequence[int], shards: list[bytes]) -> None: ...

    async def install_extension(self) -> None:
        """Creates the extension that the worker was started with, beside its KV cache."""
