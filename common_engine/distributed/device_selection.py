"""Resolves `--device`, and assigns GPUs to nodes. It loads torch only on a machine that has NVIDIA's driver."""

import ctypes
import dataclasses
import logging
import os
import shutil
from collections import Counter
from typing import NamedTuple, TypeVar

from common_engine.config import EngineSettings
from common_engine.support.errors import StartupError
from common_engine.support.no_torch import call_with_torch
from common_engine.support.sizes import format_size

log = logging.getLogger("baton.engine")
S = TypeVar("S", bound=EngineSettings)

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# NCCL falls back on shared memory between GPUs that cannot reach each other. The chart has this figure too.
SHARED_MEMORY_PER_WORKER = 128 << 20
_NO_DRIVER = "this machine has no NVIDIA driver"


class GpuShare(NamedTuple):
    gpus: list[str]
    fraction: float  # of the memory of each


def find_gpus() -> tuple[list[str], str]:
    """Returns the GPUs' names as CUDA_VISIBLE_DEVICES has them, and the reason to give if there are none."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return [], _NO_DRIVER
    return call_with_torch(_gpus_that_torch_sees)


def _gpus_that_torch_sees() -> tuple[list[str], str]:
    import torch

    if not torch.version.cuda:
        return [], f"torch {torch.__version__} is built without CUDA"
    num_gpus = torch.cuda.device_count()
    listed = os.environ.get(VISIBLE_GPUS)
    names = [name.strip() for name in listed.split(",")] if listed else map(str, range(num_gpus))
    return list(names)[:num_gpus], f"CUDA sees no GPU (check nvidia-smi and {VISIBLE_GPUS})"


def with_device(settings: S) -> S:
    """Returns the settings with `cpu` or `cuda` for their device, and refuses what that device cannot do."""
    wants_cpu = settings.device == "cpu" or (settings.device == "auto" and settings.kernels not in ("auto", "triton"))
    gpus: list[str] = []
    cause = ""
    if not wants_cpu:
        gpus, cause = find_gpus()
    if gpus:
        _check_gpus(settings, gpus)
    elif settings.device == "cuda":
        raise StartupError(f"--device cuda cannot run, as {cause}.")
    elif settings.gpu_memory_utilization is not None:
        raise StartupError("--gpu-memory-utilization is for a GPU. On a CPU, use --kv-cache-size.")
    elif cause not in ("", _NO_DRIVER) and os.environ.get(VISIBLE_GPUS) != "":
        log.warning(f"Running on the CPU, as {cause}.")
    return dataclasses.replace(settings, device="cuda" if gpus else "cpu")


def share_gpus(gpus: list[str], num_nodes: int, world_size: int) -> list[GpuShare]:
    """Each node gets neighbouring GPUs of its own while they last. Then nodes share them."""
    groups = [gpus[first : first + world_size] for first in range(0, len(gpus) - world_size + 1, world_size)]
    assignments = [node % len(groups) for node in range(num_nodes)]
    num_nodes_in_group = Counter(assignments)
    return [GpuShare(groups[group], 1 / num_nodes_in_group[group]) for group in assignments]


def _check_gpus(settings: EngineSettings, gpus: list[str]) -> None:
    if settings.kernels not in ("auto", "triton"):
        raise StartupError(f"--kernels {settings.kernels} is for a CPU. Drop it or --device cuda.")
    if settings.world_size > len(gpus):
        raise StartupError(
            f"--tensor-parallel-size times --pipeline-parallel-size is {settings.world_size}, and each worker needs "
            f"a GPU of its own. This process sees {len(gpus)}. Lower them, or add --device cpu."
        )
    needed = SHARED_MEMORY_PER_WORKER * settings.world_size
    if settings.world_size == 1:
        return
    size = shutil.disk_usage("/dev/shm").total
    if size < needed:
        raise StartupError(
            f"/dev/shm has {format_size(size)}, and {settings.world_size} GPUs need {format_size(needed)}. Enlarge it."
        )
