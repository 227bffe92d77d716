"""Builds full-size models for H100s on tensors without data, and reports the memory that a GPU's weights take.

    python -m benchmarks.full_size FOLDER...

A folder needs only a model's config files. Each runs in bfloat16, on the fewest GPUs that leave room for KV.
"""

import gc
import sys
from pathlib import Path
from typing import NamedTuple

import torch
from rich.console import Console
from rich.table import Table

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.config.model_size import ModelSize
from common_engine.distributed.device import Device
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.distributed.process_group import ProcessGroup
from common_engine.executor.preflight import Preflight
from common_engine.kernels.triton.backend import TritonKernels
from common_engine.layers.context import ModelContext
from common_engine.loading.model_loader import load_model, open_weights

GPUS_PER_HOST = 8
# An H100 has 85 GB, of which a node takes 90% by default. This much of that is assumed to go to activations and graphs.
USABLE_BYTES = 76e9 - 4e9
MIN_KV_CACHE_BYTES = 8e9


class Fit(NamedTuple):
    settings: EngineSettings
    precision: str
    planned_bytes: float  # what the start-up checks expect of a GPU's weights
    weight_bytes: int  # what the last worker's tensors add up to
    kv_cache_tokens: int


def settings_that_fit(folder: Path) -> EngineSettings:
    settings = EngineSettings(model=str(folder), load_format="dummy", dtype="bfloat16")
    config = Preflight.of(settings, Checkpoint.open(settings)).config
    num_gpus = 1
    while ModelSize(config).weight_bytes / num_gpus > USABLE_BYTES - MIN_KV_CACHE_BYTES:
        num_gpus *= 2
    return EngineSettings(
        model=str(folder),
        load_format="dummy",
        dtype="bfloat16",
        tensor_parallel_size=min(num_gpus, GPUS_PER_HOST),
        pipeline_parallel_size=max(num_gpus // GPUS_PER_HOST, 1),
        enable_expert_parallel=config.moe is not None and num_gpus > 1,
    )


def bytes_without_data() -> int:
    """Adds up all the tensors that are alive on the meta device."""
    gc.collect()
    tensors = (each for each in gc.get_objects() if type(each) is torch.Tensor and each.is_meta)
    storages = {tensor.untyped_storage() for tensor in tensors}
    return sum(storage.nbytes() for storage in storages)


def build_worker(checkpoint: Checkpoint, preflight: Preflight, parallel: ParallelLayout) -> int:
    """Returns the bytes of the worker's weights."""
    config = preflight.config
    kernels = TritonKernels(config.dtype, Device("meta"), deterministic=False)
    process_group = ProcessGroup(parallel, reduce_dtype=getattr(torch, config.dtype))
    weights = open_weights(config, [], torch.device("meta"))
    ctx = ModelContext(config, weights, kernels, process_group, preflight.memory_plan.layout)
    bytes_before = bytes_without_data()
    model = load_model(ctx, checkpoint)
    weight_bytes = bytes_without_data() - bytes_before
    del model
    return weight_bytes


def measure(folder: Path) -> Fit:
    settings = settings_that_fit(folder)
    checkpoint = Checkpoint.open(settings)
    preflight = Preflight.of(settings, checkpoint)
    plan = preflight.memory_plan
    weight_bytes = build_worker(checkpoint, preflight, plan.parallel.ranks[-1])
    num_tokens = plan.blocks_on_gpus(round(USABLE_BYTES - weight_bytes)) * plan.layout.block_size
    planned_bytes = ModelSize(preflight.config).weight_bytes / settings.world_size
    return Fit(settings, preflight.config.precision, planned_bytes, weight_bytes, num_tokens)


if __name__ == "__main__":
    table = Table("Model", "Precision", "TP x PP", "Planned, GB", "Weights, GB", "KV cache, tokens", box=None)
    for model_folder in map(Path, sys.argv[1:]):
        fit = measure(model_folder)
        sizes = f"{fit.settings.tensor_parallel_size} x {fit.settings.pipeline_parallel_size}"
        gigabytes = (f"{size / 1e9:.1f}" for size in (fit.planned_bytes, fit.weight_bytes))
        table.add_row(model_folder.name, fit.precision, sizes, *gigabytes, f"{fit.kv_cache_tokens:,}")
    Console(width=140).print(table)
