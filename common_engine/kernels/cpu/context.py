"""The state and the argument conversions that all the layers of the C++ backend share."""

from typing import NamedTuple

import torch

from common_engine.kernels.cpu import _native
from common_engine.kernels.cpu.recording import OutputAllocator
from common_engine.kernels.cpu.weight_cache import CachedWeights
from common_engine.kernels.interface import Activation, AttentionMetadata, RMSNormParams
from common_engine.kernels.memory import Arena


class CpuContext(NamedTuple):
    device: _native.Device
    cached_weights: CachedWeights | None
    weight_arena: Arena  # for the weights that are not cached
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


def optional_ptr(tensor: torch.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def native_view(x: torch.Tensor | None, num_columns: int | None = None) -> _native.View:
    """Describes a range of an activation's columns, after checking their number if that is given."""
    if x is None:
        return _native.View(0, 0, 0, 0)
    num_rows, actual_num_columns = x.shape
    row_stride, column_stride = x.stride()
    assert x.dtype is torch.float32
    assert column_stride == 1 or actual_num_columns == 1
    assert num_columns in (None, actual_num_columns)
    return _native.View(x.data_ptr(), num_rows, actual_num_columns, row_stride)


def native_batch(layer: int, metadata: AttentionMetadata) -> _native.Batch:
    spans = metadata.spans
    return _native.Batch(layer, spans.data_ptr(), spans.shape[0], metadata.block_tables.data_ptr())


def native_activation(activation: Activation | None) -> _native.Activation:
    if activation is None:
        return _native.Activation(_native.ActivationFunction.none, 0, 0)
    return _native.Activation(_native.ActivationFunction[activation.function], activation.alpha, activation.limit)


def norm_arguments(norm: RMSNormParams | None) -> tuple[int, float]:
    """Returns the address of the norm's weight and its epsilon. A null address means no norm."""
    return (norm.weight.data_ptr(), norm.eps) if norm else (0, 0.0)


def native_dtype(dtype: torch.dtype) -> _native.Dtype:
    return _native.Dtype[str(dtype).removeprefix("torch.")]
