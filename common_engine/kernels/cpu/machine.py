"""What the C++ kernels' layers share."""

from typing import NamedTuple

import torch

from common_engine.kernels.cpu import _native
from common_engine.kernels.cpu.recording import Results
from common_engine.kernels.interface import RMSNormParams
from common_engine.kernels.memory import Arena


class Machine(NamedTuple):
    device: _native.Device
    arena: Arena
    results: Results
    dtype: torch.dtype
    aside: _native.Device  # for work beside the steps, which must neither wait for them nor be recorded


def address(x: torch.Tensor, width: int) -> int:
    assert x.dtype is torch.float32 and x.shape[1] == width and x.is_contiguous()  # noqa: PT018
    return x.data_ptr()


def norm_arguments(norm: RMSNormParams | None) -> tuple[int, float]:
    return (norm.weight.data_ptr(), norm.eps) if norm else (0, 0.0)


def native_dtype(dtype: torch.dtype) -> _native.Dtype:
    return _native.Dtype[str(dtype).removeprefix("torch.")]
