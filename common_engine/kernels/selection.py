"""Chooses a kernel backend."""

import logging
import os
import shutil
import sysconfig
from pathlib import Path

from common_engine.config import AttentionBackend
from common_engine.distributed.device import Device
from common_engine.kernels.cpu.variants import native_variants
from common_engine.kernels.cpu.weight_cache import CachedWeights
from common_engine.kernels.interface import Kernels
from common_engine.kernels.reference.backend import ReferenceKernels
from common_engine.support.errors import StartupError

log = logging.getLogger("baton.kernels")


def select_kernels(
    name: str,
    dtype: str,
    threads: int,
    *,
    device: Device | None = None,
    deterministic: bool = False,
    attention_backend: AttentionBackend = "triton_attn",
    shared_cores: str | None = None,
    cached_weights: CachedWeights | None = None,
) -> Kernels:
    device = device or Device()
    if name == "triton" or device.torch_device.type != "cpu":
        return _triton_kernels(dtype, device, deterministic, attention_backend)
    available = [*native_variants(), "reference"]
    if name == "auto":
        name = available[0]
        if name == "reference":
            log.warning(
                "The C++ kernels are not built, so Baton runs on the torch reference. It is several times slower, "
                "and outputs may vary with the batch. Install a C++ compiler, then install Baton again "
                "(in a clone: make clean up)."
            )
    if name not in available:
        cause = "on this machine" if native_variants() else "as the C++ kernels are not built"
        raise StartupError(f"--kernels {name} cannot run {cause}. Choose one of: {', '.join(available)}.")
    if name == "reference":
        if deterministic:
            raise StartupError(
                "The torch reference cannot be --deterministic. Build the C++ kernels, or drop the flag."
            )
        return ReferenceKernels(dtype)
    from common_engine.kernels.cpu.backend import CpuKernels

    return CpuKernels(dtype, name, threads, shared_cores=shared_cores, cached_weights=cached_weights)


def _triton_kernels(dtype: str, device: Device, deterministic: bool, attention_backend: AttentionBackend) -> Kernels:
    try:
        import triton
    except ImportError:
        raise StartupError("The GPU kernels need the triton package. Install it: pip install triton.") from None
    if device.torch_device.type == "cpu" and not triton.knobs.runtime.interpret:
        raise StartupError("--kernels triton needs a GPU. For tests it can be interpreted: set TRITON_INTERPRET=1.")
    if device.torch_device.type == "cuda":
        if triton.knobs.runtime.interpret:
            raise StartupError("Triton's interpreter cannot run on a GPU. Unset TRITON_INTERPRET, or add --device cpu.")
        if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
            raise StartupError("Triton needs a C compiler to launch its kernels. Install gcc, or name one in CC.")
        if not Path(sysconfig.get_path("include"), "Python.h").is_file():
            raise StartupError(
                "Triton needs Python's headers to launch its kernels. Install them, as with python3-dev."
            )
    from common_engine.kernels.triton.backend import TritonKernels

    return TritonKernels(dtype, device, deterministic=deterministic, attention_backend=attention_backend)
