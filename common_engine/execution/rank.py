"""One process's part of the model, on its device. With no parallelism, that is all of it."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator

import torch

from common_engine.devices.cuda import CudaDevice
from common_engine.devices.device import Device
from common_engine.errors import StartupError
from common_engine.execution.loaded import Blueprint, Traits
from common_engine.execution.runner import ModelRunner
from common_engine.kernels.pages import PageLayout
from common_engine.kernels.selection import select_kernels
from common_engine.memory.blocks import Pool
from common_engine.models.llama import Llama
from common_engine.models.peers import Peers
from common_engine.models.rope import rotary_table
from common_engine.models.split import Split
from common_engine.models.tensors import RandomTensors, StoredTensors
from common_engine.models.weights import Weights
from common_engine.settings import format_size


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


class Rank:
    def __init__(self, blueprint: Blueprint, split: Split, *, owns_process: bool) -> None:
        """With `owns_process`, torch's global thread count is set too."""
        settings, config, files = self._settings, self._config, _ = blueprint
        self.workers, self._device = ThisProcess(), open_device(settings.device)
        threads = settings.threads or 1
        self._kernels = kernels = select_kernels(
            *(settings.kernels, config.dtype, threads, settings.quantization),
            device=self._device,
            deterministic=settings.deterministic,
        )
        if owns_process:
            # Beside the native threads, torch's own would only spin and take their cores.
            torch.set_num_threads(threads if kernels.name == "reference" else 1)
        is_exact = settings.deterministic or not kernels.queues_work
        self._peers = Peers(split, None if is_exact else getattr(torch, config.dtype))
        tensors = StoredTensors(files, config.layers) if files else RandomTensors(self._device.place, config.dtype)
        with _fitting("the weights. Raise --tensor-parallel-size, or choose a smaller model"):
            self._model = Llama(config, Weights(tensors, kernels, self._peers))
        most_rows = min(settings.max_num_seqs, settings.max_num_batched_tokens)
        sizes = [] if settings.enforce_eager else kernels.replay_sizes(most_rows, with_peers=split.width > 1)
        self.traits = Traits(kernels.name, kernels.page_layout, kernels.queues_work, sizes)
        if isinstance(self._device, CudaDevice):
            self._device.begin_profile()

    def open(self, num_blocks: int, context: int) -> tuple[ModelRunner, Pool]:
        config, kernels, split, block_size = self._config, self._kernels, self._peers.split, self._settings.block_size
        shard = split.shard(config)
        layout = dataclasses.replace(PageLayout.of(config, block_size), layers=shard.layers, kv_heads=shard.heads)
        with _fitting(f"{format_size(num_blocks * layout.block_bytes)} of KV. Lower --kv-cache-size"):
            data, pool = kernels.allocate(num_blocks, shard, layout.page_bytes)
        rotary = torch.from_numpy(rotary_table(config.rope, config.head_size, context))
        attention = kernels.attention(layout, config.heads // split.width, data, rotary)
        sizes, blocks_per_sequence = self.traits.replay_sizes, -(-context // block_size)
        runner = ModelRunner(self._model, kernels, attention, self._peers, sizes, blocks_per_sequence)
        runner.settle()  # transfers do not wait for the steps' stream, which clears the pool
        return runner, pool

    def room(self) -> int:
        assert isinstance(self._device, CudaDevice)
        return self._device.room(self._settings.gpu_share)


def open_device(name: str) -> Device:
    return CudaDevice() if name == "cuda" else Device()


@contextlib.contextmanager
def _fitting(what_and_remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(f"Too little GPU memory for {what_and_remedy}.") from None
    except OSError:
        raise StartupError(f"Too little memory for {what_and_remedy}.") from None
