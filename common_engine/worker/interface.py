"""A model whose weights are in place, be it in this process or split over workers."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.config.model_config import ModelConfig
from common_engine.executor.step_executor import Runner
from common_engine.kv_cache.memory import BlockMemory
from common_engine.loading.lora import LoRAAdapter


class WorkerConfig(NamedTuple):
    """What a process needs to load its part."""

    settings: EngineSettings  # with its device, and the threads of one process
    checkpoint: Checkpoint
    config: ModelConfig
    files: list[Path]  # none, for random weights
    adapters: Sequence[LoRAAdapter] = ()


class WorkerInfo(NamedTuple):
    kernels: str
    page_layout: str
    queues_work: bool
    replay_sizes: list[int]


class Workers(Protocol):
    """The processes that run the model."""

    pids: list[int]

    @property
    def cpu_seconds(self) -> float:
        """The CPU time that other processes have spent on steps."""

    def watch(self) -> None:
        """Ends the start-up, so that from now on a worker that hangs is given up within seconds."""

    def check(self) -> None:
        """Raises EngineLost if a worker has died or hung."""

    def close(self) -> None: ...


class LoadedModel(Protocol):
    @property
    def traits(self) -> WorkerInfo: ...

    @property
    def workers(self) -> Workers: ...

    def open(self, num_blocks: int, context: int) -> tuple[Runner, BlockMemory]:
        """Makes a pool, for sequences of at most `context` tokens."""

    def load_adapter(self, slot: int, digest: str) -> None:
        """Any thread may call it, for a slot that no step uses."""

    def room(self) -> int:
        """The bytes that each GPU has for a pool, given the steps so far. What was opened must have been let go."""


class ThisProcess:
    """In place of workers."""

    cpu_seconds = 0.0

    def __init__(self) -> None:
        self.pids = [os.getpid()]

    def watch(self) -> None:
        pass

    def check(self) -> None:
        pass

    def close(self) -> None:
        pass
