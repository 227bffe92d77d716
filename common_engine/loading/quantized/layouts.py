"""Reads a quantised linear layer from the layouts of GPTQ, AWQ and compressed-tensors. A word is an int32."""

import re
from collections.abc import Container
from typing import Protocol

import torch

from common_engine.config.model_config import QuantizationConfig
from common_engine.kernels.quantization import unpack_int4
from common_engine.layers.quantization import UnpackedWeight
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv

_INT4_PER_WORD = 8
_INT8_PER_WORD = 4
# This says where each of eight neighbouring outputs lies in an AWQ word.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
# The scales of activations and of KV serve only to round those, which Baton does not do, so they may go unread.
_KNOWN_SUFFIXES = re.compile(
    r"bias|qweight|qzeros|scales|g_idx|weight(_packed|_shape)?|(weight|input|output|k|v|kv)_(scale|zero_point)"
)


class TensorReader(Protocol):
    @property
    def names(self) -> Container[str]: ...

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor: ...


def marker_suffix(quantization: QuantizationConfig) -> str:
    """A layer is quantised if it has a tensor whose name ends in this."""
    return "weight_scale" if quantization.is_compressed_tensors else "qweight"


def is_known_suffix(suffix: str) -> bool:
    """Says whether a quantised layer may have a tensor whose name ends in this."""
    return bool(_KNOWN_SUFFIXES.fullmatch(suffix))


def read_quantized(
    tensors: TensorReader, quantization: QuantizationConfig, prefix: str, output_size: int, input_size: int
) -> UnpackedWeight:
    group_indices = torch.arange(input_size) // (quantization.group_size or input_size)
    if quantization.is_compressed_tensors:
        return _read_compressed_tensors(tensors, quantization, prefix, output_size, group_indices)
    if quantization.layout == "awq":
        return _read_awq(tensors, prefix, output_size, group_indices)
    return _read_gptq(tensors, quantization, prefix, output_size, group_indices)


def _read_gptq(
    tensors: TensorReader, quantization: QuantizationConfig, prefix: str, output_size: int, group_indices: torch.Tensor
) -> UnpackedWeight:
    """GPTQ packs the weights along the inputs, and the zero points along the outputs."""
    input_size = len(group_indices)
    num_groups = int(group_indices[-1]) + 1
    qweight = tensors.read(f"{prefix}.qweight", cdiv(input_size, _INT4_PER_WORD), output_size, dtype=torch.int32)
    qzeros = tensors.read(f"{prefix}.qzeros", num_groups, cdiv(output_size, _INT4_PER_WORD), dtype=torch.int32)
    if quantization.layout == "gptq":
        # The first version stores each zero point less 1. A 0 borrows from its neighbour, so whole words are added.
        qzeros = qzeros + 0x11111111
    if f"{prefix}.g_idx" in tensors.names:
        group_indices = tensors.read(f"{prefix}.g_idx", input_size, dtype=torch.int32).long()
    if group_indices.min() < 0 or group_indices.max() >= num_groups:
        raise StartupError(f"{prefix}.g_idx names groups that the layer lacks. Fetch the model again.")
    return UnpackedWeight(
        "int4",
        values=unpack_int4(qweight.T)[:, :input_size],
        scales=tensors.read(f"{prefix}.scales", num_groups, output_size).T,
        zeros=unpack_int4(qzeros)[:, :output_size].T,
        group_indices=group_indices,
    )


def _read_awq(tensors: TensorReader, prefix: str, output_size: int, group_indices: torch.Tensor) -> UnpackedWeight:
    """AWQ packs both the weights and the zero points along the outputs."""

    def unpack(suffix: str, num_rows: int) -> torch.Tensor:
        words = tensors.read(f"{prefix}.{suffix}", num_rows, cdiv(output_size, _INT4_PER_WORD), dtype=torch.int32)
        by_word = torch.unflatten(unpack_int4(words), 1, (-1, _INT4_PER_WORD))
        return by_word[..., _AWQ_ORDER].flatten(1)[:, :output_size].T

    num_groups = int(group_indices[-1]) + 1
    scales = tensors.read(f"{prefix}.scales", num_groups, output_size).T
    values = unpack("qweight", len(group_indices))
    return UnpackedWeight("int4", values, scales, unpack("qzeros", num_groups), group_indices)


def _read_compressed_tensors(
    tensors: TensorReader, quantization: QuantizationConfig, prefix: str, output_size: int, group_indices: torch.Tensor
) -> UnpackedWeight:
    """Where compressed-tensors packs words, it does so along the inputs, and adds half the range to signed values."""
    input_size = len(group_indices)
    num_groups = int(group_indices[-1]) + 1
    packed_name = f"{prefix}.weight_packed"
    zeros = None
    if quantization.layout == "bytes":
        dtype = torch.int8 if quantization.dtype == "int8" else torch.float8_e4m3fn
        values = tensors.read(f"{prefix}.weight", output_size, input_size, dtype=dtype).view(torch.uint8)
    elif quantization.dtype == "int8":
        words = tensors.read(packed_name, output_size, cdiv(input_size, _INT8_PER_WORD), dtype=torch.int32)
        values = words.view(torch.uint8)[:, :input_size] ^ 128
    else:
        words = tensors.read(packed_name, output_size, cdiv(input_size, _INT4_PER_WORD), dtype=torch.int32)
        values = unpack_int4(words)[:, :input_size]
        zeros = torch.full((output_size, num_groups), 8, dtype=torch.uint8)
    if not quantization.symmetric:
        num_words = cdiv(output_size, _INT4_PER_WORD)
        words = tensors.read(f"{prefix}.weight_zero_point", num_words, num_groups, dtype=torch.int32)
        zeros = unpack_int4(words.T)[:, :output_size].T
    if quantization.block_size:
        scales = tensors.read(f"{prefix}.weight_scale", cdiv(output_size, quantization.block_size), num_groups)
    else:
        scales = tensors.read(f"{prefix}.weight_scale", 1).view(1, 1)
    scales = scales.repeat_interleave(quantization.block_size or output_size, 0)[:output_size]
    return UnpackedWeight(quantization.dtype, values, scales, zeros, group_indices)
