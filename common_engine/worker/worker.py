"""One process's part of the model, on its device. With no parallelism, that is all of it."""

import contextlib
import dataclasses
from collections.abc import Iterator

import torch

from common_engine.distributed.cuda import CudaDevice, open_device
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.distributed.process_group import ProcessGroup
from common_engine.kernels.interface import Kernels
from common_engine.kernels.selection import select_kernels
from common_engine.kv_cache.memory import KVCacheBuffer
from common_engine.kv_cache.page_layout import PageLayout
from common_engine.layers.lora import Banks
from common_engine.layers.rotary_embedding import compute_cos_sin_cache
from common_engine.loading.tensors import RandomTensors, StoredTensors, Tensors
from common_engine.models.decoder import Decoder
from common_engine.models.weights import Weights
from common_engine.support.errors import StartupError
from common_engine.support.sizes import format_size
from common_engine.worker.interface import ThisProcess, WorkerConfig, WorkerInfo
from common_engine.worker.model_runner import Model, ModelRunner


class Worker:
    def __init__(
        self,
        worker_config: WorkerConfig,
        kernels: Kernels,
        peers: ProcessGroup,
        model: Model,
        banks: Banks | None = None,
    ) -> None:
        settings = worker_config.settings
        self._config = worker_config.config
        self._peers = peers
        self._banks = banks
        self._settings = settings
        self.kernels = kernels
        self.model = model
        self.workers = ThisProcess()
        # What transformers' own module does between the kernels may not be fit to record.
        is_eager = settings.enforce_eager or self._config.hosted
        sizes = [] if is_eager else kernels.capture_sizes(settings.most_draws, has_collectives=peers.split.width > 1)
        self.traits = WorkerInfo(kernels.name, kernels.page_layout, kernels.is_async, sizes)
        kernels.device.begin_profile()

    @classmethod
    def load(cls, worker_config: WorkerConfig, split: ParallelLayout, *, owns_process: bool) -> "Worker":
        settings = worker_config.settings
        config = worker_config.config
        kernels = open_kernels(worker_config, owns_process=owns_process)
        is_exact = settings.deterministic or not kernels.is_async
        peers = ProcessGroup(split, None if is_exact else getattr(torch, config.dtype))
        banks = Banks(worker_config.adapters, settings.adapter_slots, config.dtype)
        with fitting("the weights. Raise --tensor-parallel-size, or choose a smaller model"):
            model = build_model(worker_config, weights_of(worker_config, kernels, peers, banks))
        banks.check(set(range(config.layers)) - set(split.layers(config.layers)))
        rank = cls(worker_config, kernels, peers, model, banks)
        kernels.device.synchronize()  # adapters do not wait for the steps' stream, which clears their slots
        return rank

    def load_adapter(self, slot: int, digest: str) -> None:
        assert self._banks
        self._banks.load(slot, digest)

    def open(self, num_blocks: int, context: int) -> tuple[ModelRunner, KVCacheBuffer]:
        config = self._config
        kernels = self.kernels
        split = self._peers.split
        block_size = self._settings.block_size
        shard = split.shard(config)
        layout = dataclasses.replace(
            PageLayout.of(config, block_size), num_layers=shard.layers, num_kv_heads=shard.heads
        )
        with fitting(f"{format_size(num_blocks * layout.block_bytes)} of KV. Lower --kv-cache-size"):
            data, pool = kernels.allocate_kv_cache(num_blocks, shard, layout.page_bytes)
        rotary = torch.from_numpy(compute_cos_sin_cache(config.rope, config.head_size, context)).to(
            kernels.device.torch_device
        )
        attention = kernels.create_attention(layout, config.heads // split.width, data, context)
        sizes = self.traits.replay_sizes
        blocks_per_sequence = -(-context // block_size)
        runner = ModelRunner(self.model, kernels, attention, rotary, self._peers, sizes, blocks_per_sequence)
        runner.settle()  # transfers do not wait for the steps' stream, which clears the pool
        return runner, pool

    def room(self) -> int:
        assert isinstance(self.kernels.device, CudaDevice)
        return self.kernels.device.room(self._settings.gpu_share)


def open_kernels(worker_config: WorkerConfig, *, owns_process: bool) -> Kernels:
    """With `owns_process`, torch's global thread count is set too."""
    settings = worker_config.settings
    threads = worker_config.settings.threads or 1
    kernels = select_kernels(
        *(settings.kernels, worker_config.config.dtype, threads),
        device=open_device(settings.device),
        deterministic=settings.deterministic,
    )
    if owns_process:
        # Beside the native threads, torch's own would only spin and take their cores.
        torch.set_num_threads(threads if kernels.name == "reference" else 1)
    return kernels


def build_model(worker_config: WorkerConfig, weights: Weights) -> Model:
    if not worker_config.config.hosted:
        return Decoder(worker_config.config, weights)
    from common_engine.models.transformers_backend.model import (
        HostedModel,  # transformers' models take seconds to import
    )

    return HostedModel(worker_config.config, worker_config.checkpoint, weights)


def weights_of(
    worker_config: WorkerConfig, kernels: Kernels, peers: ProcessGroup, banks: Banks | None = None
) -> Weights:
    config = worker_config.config
    tensors: Tensors = RandomTensors(kernels.device.torch_device, config.dtype, config.scheme)
    if worker_config.files:
        tensors = StoredTensors(worker_config.files, config.scheme)
        tensors.check(config.layers, scales_activations=bool(config.hosted))
        if config.kv_dtype == "float8":
            tensors.check_fp8_kv()
    return Weights(tensors, kernels, peers, round_to_int8=config.rounds_to_int8, banks=banks)


@contextlib.contextmanager
def fitting(what_and_remedy: str) -> Iterator[None]:
    try:
        yield
    except torch.OutOfMemoryError:
        raise StartupError(f"Too little GPU memory for {what_and_remedy}.") from None
    except OSError:
        raise StartupError(f"Too little memory for {what_and_remedy}.") from None
