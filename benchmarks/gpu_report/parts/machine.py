"""Describes the hardware and the libraries, by nothing that would identify the machine."""

import contextlib
import importlib.metadata
import platform
import re
import subprocess
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.gpu_report.item import Failed, Row
from common_engine.config import EngineSettings
from common_engine.distributed.cuda import open_device
from common_engine.distributed.device_selection import with_device
from common_engine.support.errors import StartupError
from common_engine.support.resources import usable_cores, usable_memory

_LIBRARIES = ("triton", "transformers", "tokenizers", "numpy", "grpcio", "protobuf", "fastapi", "pytest")
_FORK_ADVICE = "If other programs can use it, add --cold-starts."


def describe(device: str) -> Iterator[Row]:
    gpu = _describe_gpu() if device == "cuda" else {"gpu": None}
    cpu_info = Path("/proc/cpuinfo")
    cpu_model = re.search(r"model name\s*: (.*)", cpu_info.read_text()) if cpu_info.exists() else None
    host = {
        "cpu": cpu_model[1] if cpu_model else platform.machine(),
        "cores": usable_cores(),
        "host_memory_gib": round(usable_memory() / 2**30, 1),
        "python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    yield gpu | host | {name: importlib.metadata.version(name) for name in _LIBRARIES}


def _describe_gpu() -> Row:
    try:
        with_device(EngineSettings(device="cuda"))
    except StartupError as error:
        advice = _FORK_ADVICE if "CUDA cannot start" in str(error) else "To rehearse, run make gpu-report DEVICE=cpu."
        raise Failed(f"{error} {advice}") from None
    try:
        device = open_device("cuda")
        torch.ones(1, device=device.torch_device).item()
    except (StartupError, RuntimeError) as error:
        raise Failed(f"The GPU does not work. {_FORK_ADVICE} {error}") from None
    return {
        "gpu": device.name,
        "num_gpus": torch.cuda.device_count(),
        "compute_capability": ".".join(map(str, device.capability)),
        "num_sms": device.num_sms,
        "gpu_memory_gib": round(torch.cuda.mem_get_info()[1] / 2**30, 1),
        "driver": _ask_nvidia_smi("driver_version"),
        "power_limit": _ask_nvidia_smi("power.limit"),
        "cuda": torch.version.cuda,
    }


def _ask_nvidia_smi(field: str) -> str:
    command = ["nvidia-smi", f"--query-gpu={field}", "--format=csv,noheader"]
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(command, capture_output=True, text=True, check=True, timeout=30).stdout.partition("\n")[0]
    return "unknown"
