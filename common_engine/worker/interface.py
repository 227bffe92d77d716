"""What the engine sees of a model, whether it is in this process or spread over worker processes. It needs no torch."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.config.pooler import PoolingMode
from common_engine.kv_cache.block_layout import BlockLayout
from common_engine.kv_cache.memory import BlockMemory
from common_engine.loading.lora import LoRAAdapter
from common_engine.sampling.metadata import SamplerOutput, SamplingMetadata
from common_engine.scheduler.interface import Lockstep
from common_engine.worker.input_batch import InputBatch


class WorkerConfig(NamedTuple):
    """What a process needs to load its part of the model."""

    settings: EngineSettings  # Its device is settled, and its threads are those of one process.
    checkpoint: Checkpoint
    config: ModelConfig
    block_layout: BlockLayout
    files: list[Path]  # This is empty for random weights.
    adapters: Sequence[LoRAAdapter] = ()
    aux_layers: tuple[int, ...] = ()  # the layers whose outputs a drafter takes


class WorkerInfo(NamedTuple):
    """What the engine must know of a worker and the kernels that it has chosen."""

    kernels: str
    page_layout: str
    is_async: bool  # whether a step may return before its work is done, as on a GPU
    capture_sizes: list[int]  # the numbers of tokens that are captured for replay
    block_layout: BlockLayout


class Runner(Protocol):
    """The model, in this process or in workers. It may only queue what it is told to do, and does it in order."""

    def forward(self, inputs: InputBatch) -> None: ...

    def sample(self, metadata: SamplingMetadata) -> Callable[[], SamplerOutput]:
        """Samples from the last `forward`. Calling the result waits for the output."""

    def pool(self, lengths: list[int], mode: PoolingMode) -> Callable[[], SamplerOutput]:
        """Pools the output rows of the last `forward` into one array. `lengths` has each prompt's number of rows."""

    def synchronize(self) -> None:
        """Waits for all queued work after an error. Raises EngineLost if no further step can run."""


class ExpertStats(NamedTuple):
    imbalance: float = 0  # the busiest expert-parallel worker's tokens over the mean, or 0 if none have been counted
    num_moved: int = 0  # the experts that this node's workers have taken over from others


class Workers(Protocol):
    """The processes that run the model."""

    pids: list[int]
    expert_stats: ExpertStats

    @property
    def cpu_seconds(self) -> float:
        """The CPU time that other processes have spent on steps."""

    def check(self) -> None:
        """Raises EngineLost if a worker has died or hung."""

    def close(self) -> None: ...


class LoadedModel(Protocol):
    """A model whose weights are in place."""

    @property
    def info(self) -> WorkerInfo: ...

    @property
    def workers(self) -> Workers: ...

    @property
    def lockstep(self) -> Lockstep | None:
        """This is None unless there are other data-parallel ranks."""

    def open(self, num_blocks: int, max_model_len: int) -> tuple[Runner, BlockMemory]:
        """Allocates a KV cache, and returns the runner that uses it and the means of reaching its blocks."""

    def check_adapter(self, digest: str, source: str) -> None:
        """Raises a StartupError unless every worker finds an adapter with this digest there, and could load it."""

    def load_adapter(self, slot: int, digest: str, source: str) -> None:
        """Loads a LoRA adapter into a slot that no step uses. Any thread may call it."""

    def available_kv_cache_bytes(self) -> int:
        """Returns the bytes that each GPU has for a KV cache, given the memory that the steps so far have needed.

        The caller must first drop all that `open` returned.
        """

    def finish_loading(self) -> None:
        """Waits for any other data-parallel ranks. From now on, a worker that hangs is given up within seconds."""

    def start_serving(self) -> None:
        """Says that no more dummy steps will follow."""

    def set_idle(self) -> None:
        """Says that the engine has no step to run, so that other data-parallel ranks need not wait for one."""


class ThisProcess:
    """The `Workers` of a model that runs in the engine's own process, where there is nothing to watch or close."""

    cpu_seconds = 0.0
    expert_stats = ExpertStats()

    def __init__(self) -> None:
        self.pids = [os.getpid()]

    def check(self) -> None:
        pass

    def close(self) -> None:
        pass
