"""The state and the argument conversions that all the layers of the C++ backend share."""

from typing import NamedTuple

import torch

from common_engine.kernels.cpu import _native
from common_engine.kernels.cpu.recording import OutputAllocator
from common_engine.kernels.interface import RMSNormParams
from common_engine.kernels.memory import Arena


class CpuContext(NamedTuple):
    device: _native.Device
    weight_arena: Arena
    outputs: OutputAllocator
    dtype: torch.dtype
    # LoRA weights are packed on this device, because that must neither wait for a step nor be recorded with one.
    background_device: _native.Device


def checked_ptr(x: torch.Tensor, num_columns: int) -> int:
    """Returns the address of an activation, after checking the layout that the C++ kernels assume."""
    assert x.dtype is torch.float32
    assert x.shape[1] == num_columns
    assert x.is_contiguous()
    return x.data_ptr()


def norm_arguments(norm: RMSNormParams | None) -> tuple[int, float]:
    """Returns the address of the norm's weight and its epsilon. A null address means no norm."""
    return (norm.weight.data_ptr(), norm.eps) if norm else (0, 0.0)


def native_dtype(dtype: torch.dtype) -> _native.Dtype:
    return _native.Dtype[str(dtype).removeprefix("torch.")]
