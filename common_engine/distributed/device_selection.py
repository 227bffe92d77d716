"""Resolves `--device` and the defaults that depend on it, and assigns GPUs to nodes.

It loads torch only on a machine that has NVIDIA's driver or one of its devices.
"""

import ctypes
import dataclasses
import logging
import os
import shutil
from collections import Counter
from pathlib import Path
from typing import NamedTuple, TypeVar

from common_engine.config import EngineSettings
from common_engine.config.scheduler import CPU_BATCH_LIMITS, gpu_batch_limits
from common_engine.support.errors import StartupError, first_line
from common_engine.support.no_torch import call_with_torch
from common_engine.support.sizes import format_size

log = logging.getLogger("baton.engine")
S = TypeVar("S", bound=EngineSettings)

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
# NCCL falls back on shared memory between GPUs that cannot reach each other. The chart has this figure too.
SHARED_MEMORY_PER_WORKER = 128 << 20
_MIN_CAPABILITY = (8, 0)
# This is the first series of NVIDIA's drivers that runs each major version of CUDA.
_FIRST_DRIVER = {12: 525, 13: 580}
_DRIVER_LIBRARY = "libcuda.so.1"
_DEVICE_FOLDER = Path("/dev")
_NO_DRIVER = f"NVIDIA's driver, {_DRIVER_LIBRARY}, is not installed or not on LD_LIBRARY_PATH"
_NO_CUDA_IN_TORCH = "torch is built without CUDA"


class Gpu(NamedTuple):
    id: str  # This is its entry in CUDA_VISIBLE_DEVICES.
    name: str
    memory_bytes: int
    capability: tuple[int, int]


class GpuShare(NamedTuple):
    gpus: list[Gpu]
    fraction: float  # This is the node's share of each GPU's memory.


def with_device(settings: S) -> S:
    """Returns the settings with `cpu` or `cuda` for their device, and that device's defaults for the batch limits."""
    gpus = select_gpus(settings)
    limits = min((gpu_batch_limits(gpu.name, gpu.memory_bytes) for gpu in gpus), default=CPU_BATCH_LIMITS)
    return dataclasses.replace(
        settings,
        device="cuda" if gpus else "cpu",
        max_num_seqs=settings.max_num_seqs or limits.max_num_seqs,
        max_num_batched_tokens=settings.max_num_batched_tokens or limits.max_num_batched_tokens,
    )


def select_gpus(settings: EngineSettings, num_nodes: int = 1) -> list[Gpu]:
    """Returns the GPUs for up to that many nodes, or none for the CPU. It refuses what the device cannot do."""
    wants_cpu = settings.device == "cpu" or (settings.device == "auto" and settings.kernels not in ("auto", "triton"))
    if not wants_cpu:
        gpus, cause = find_gpus()
        if gpus:
            gpus = gpus[: num_nodes * settings.local_world_size]
            _check_gpus(settings, gpus)
            return gpus
        if settings.device == "cuda":
            raise StartupError(f"--device cuda cannot run, as {cause}.")
        _check_fallback_to_cpu(cause)
    if settings.attention_backend != "auto" and settings.kernels != "triton":
        raise StartupError("--attention-backend is for a GPU, and this runs on the CPU. Drop it.")
    return []


def share_gpus(gpus: list[Gpu], num_nodes: int, world_size: int) -> list[GpuShare]:
    """Each node gets neighbouring GPUs of its own while they last. Then nodes share them."""
    groups = [gpus[first : first + world_size] for first in range(0, len(gpus) - world_size + 1, world_size)]
    assignments = [node % len(groups) for node in range(num_nodes)]
    num_nodes_in_group = Counter(assignments)
    return [GpuShare(groups[group], 1 / num_nodes_in_group[group]) for group in assignments]


def find_gpus() -> tuple[list[Gpu], str]:
    """Returns the GPUs that CUDA can use, and the reason to give if there are none."""
    if _driver_cuda_version() is None and not _device_files():
        return [], _NO_DRIVER
    return call_with_torch(_gpus_that_torch_sees)


def torch_cuda_version() -> str | None:
    import torch

    return torch.version.cuda


def _gpus_that_torch_sees() -> tuple[list[Gpu], str]:
    import torch

    if not torch.version.cuda:
        return [], _NO_CUDA_IN_TORCH
    driver_version = _driver_cuda_version()
    if driver_version is None:
        return [], _NO_DRIVER
    driver_major, driver_minor = driver_version
    torch_major = int(torch.version.cuda.partition(".")[0])
    if driver_major < torch_major:
        needed = f"driver {_FIRST_DRIVER[torch_major]} or later" if torch_major in _FIRST_DRIVER else "a newer driver"
        return [], (
            f"NVIDIA's driver supports only CUDA {driver_major}.{driver_minor}, "
            f"and torch is built for CUDA {torch.version.cuda}, which needs {needed}"
        )
    try:
        # Until CUDA has started, torch counts GPUs through NVML, which also lists those that CUDA cannot use.
        torch.cuda.init()
        devices = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
    except RuntimeError as error:
        return [], f"CUDA cannot start ({first_line(error)})"
    listed = os.environ.get(VISIBLE_GPUS)
    ids = [entry.strip() for entry in listed.split(",")] if listed else map(str, range(len(devices)))
    gpus = [
        Gpu(gpu_id, device.name, device.total_memory, (device.major, device.minor))
        for gpu_id, device in zip(ids, devices, strict=False)
    ]
    return gpus, f"CUDA sees no GPU (check nvidia-smi and {VISIBLE_GPUS})"


def _driver_cuda_version() -> tuple[int, int] | None:
    """Returns the latest version of CUDA that the driver supports, or None if there is no driver."""
    try:
        driver = ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return None
    version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10


def _device_files() -> list[Path]:
    return sorted(_DEVICE_FOLDER.glob("nvidia[0-9]*"))


def _check_fallback_to_cpu(cause: str) -> None:
    """Refuses the CPU where a GPU was meant, because the node would look healthy and be far too slow."""
    if os.environ.get(VISIBLE_GPUS) in ("", "-1"):  # These are the usual ways to hide every GPU on purpose.
        return
    evidence = _evidence_of_gpu(cause)
    if evidence:
        raise StartupError(f"{evidence}, but no GPU can be used, as {cause}. Fix that, or add --device cpu.")
    if cause != _NO_DRIVER:
        log.warning(f"Running on the CPU, as {cause}. --device cpu confirms that.")


def _evidence_of_gpu(cause: str) -> str | None:
    """Returns a clause that says why this process seems meant for a GPU, or None."""
    if VISIBLE_GPUS in os.environ:
        return f"{VISIBLE_GPUS} is {os.environ[VISIBLE_GPUS]}"
    if os.environ.get("NVIDIA_VISIBLE_DEVICES", "") not in ("", "none", "void"):
        return f"NVIDIA_VISIBLE_DEVICES is {os.environ['NVIDIA_VISIBLE_DEVICES']}"
    # Whoever installed torch's CPU build chose the CPU, whatever else the machine has.
    if cause == _NO_CUDA_IN_TORCH:
        return None
    if device_files := _device_files():
        return f"This machine has {device_files[0]}"
    # Baton's images set the first variable, and NVIDIA's own images set the second.
    if os.environ.get("IMAGE_DEVICE") == "cuda" or "NVIDIA_DRIVER_CAPABILITIES" in os.environ:
        return "This is a CUDA image, whose container needs a GPU (docker run --gpus, or a limit of nvidia.com/gpu)"
    return None


def _check_gpus(settings: EngineSettings, gpus: list[Gpu]) -> None:
    if settings.kernels not in ("auto", "triton"):
        raise StartupError(f"--kernels {settings.kernels} is for a CPU. Drop it or --device cuda.")
    for gpu in gpus:
        if gpu.capability < _MIN_CAPABILITY:
            major, minor = gpu.capability
            raise StartupError(
                f"GPU {gpu.id} ({gpu.name}) has compute capability {major}.{minor}, and Baton needs 8.0 or later, "
                f"as in an A10, L4 or A100. Choose another with {VISIBLE_GPUS}, or add --device cpu."
            )
    num_workers = settings.local_world_size
    if num_workers > len(gpus):
        raise StartupError(
            f"The parallel sizes put {num_workers} workers on this host, and each needs a GPU of its own. "
            f"This process sees {len(gpus)}. Lower them, spread them with --nnodes, or add --device cpu."
        )
    needed = SHARED_MEMORY_PER_WORKER * num_workers
    if num_workers == 1:
        return
    size = shutil.disk_usage("/dev/shm").total
    if size < needed:
        raise StartupError(
            f"/dev/shm has {format_size(size)}, and {num_workers} GPUs need {format_size(needed)}. Enlarge it."
        )
