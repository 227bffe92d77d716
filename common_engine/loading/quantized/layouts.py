"""Reads a quantised linear layer from the tensors of each format. A word is an int32."""

import re
from collections.abc import Container
from typing import Protocol

import torch

from common_engine.config.quantization import FLOAT4_DTYPES, WeightFormat
from common_engine.kernels.quantization import pack_nibbles, unpack_nibbles
from common_engine.layers.quantization import QuantizedMatrix
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv

_INT4_PER_WORD = 8
_INT8_PER_WORD = 4
# This says where each of eight neighbouring outputs lies in an AWQ word.
_AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]
# The last part of the name of a layer's values in each layout, and those that its scales may have.
_SUFFIXES = {
    "gptq": ("qweight", ["scales"]),
    "gptq_v2": ("qweight", ["scales"]),
    "awq": ("qweight", ["scales"]),
    "bytes": ("weight", ["weight_scale"]),
    "words": ("weight_packed", ["weight_scale"]),
    "nibbles": ("weight_packed", ["weight_scale"]),
    "fp8": ("weight", ["weight_scale_inv", "scale", "weight_scale"]),
    "mxfp4": ("blocks", ["scales"]),
    "modelopt": ("weight", ["weight_scale"]),
}
# The scales of activations serve only to round those, which Baton does not do, so they may go unread.
_KNOWN_SUFFIXES = re.compile(
    r"bias|blocks|qweight|qzeros|scales?|g_idx|weight(_packed|_shape|_scale_inv|_scale_2)?|activation_scale"
    r"|(weight|input|output|k|v|kv)_(scale|global_scale|zero_point)"
)


class TensorReader(Protocol):
    @property
    def names(self) -> Container[str]: ...

    def read_unchecked(self, name: str) -> torch.Tensor: ...

    def read(self, name: str, *shape: int, dtype: torch.dtype | None = None) -> torch.Tensor: ...


def has_layout_of(names: Container[str], weight_format: WeightFormat, prefix: str) -> bool:
    """Says whether a layer has the values and the scales of a format, by their names alone."""
    values_name, scales_name = _tensor_names(names, weight_format, prefix)
    return values_name in names and scales_name in names


def is_known_suffix(suffix: str) -> bool:
    """Says whether a quantised layer may have a tensor whose name ends in this."""
    return bool(_KNOWN_SUFFIXES.fullmatch(suffix))


def read_quantized(
    tensors: TensorReader, weight_format: WeightFormat, prefix: str, output_size: int, input_size: int
) -> QuantizedMatrix:
    """Raises StartupError if the layer's tensors do not have this format's types and shapes."""
    group_indices = torch.arange(input_size) // (weight_format.group_size or input_size)
    if weight_format.layout == "awq":
        return _read_awq(tensors, prefix, output_size, group_indices)
    if weight_format.layout in ("gptq", "gptq_v2"):
        return _read_gptq(tensors, weight_format, prefix, output_size, group_indices)
    if weight_format.layout == "words":
        return _read_words(tensors, weight_format, prefix, output_size, group_indices)
    if weight_format.dtype in FLOAT4_DTYPES:
        return _read_float4(tensors, weight_format, prefix, output_size, group_indices)
    dtype = torch.int8 if weight_format.dtype == "int8" else torch.float8_e4m3fn
    values = tensors.read(f"{prefix}.weight", output_size, input_size, dtype=dtype).view(torch.uint8)
    scales = _read_float_scales(tensors, weight_format, prefix, output_size, group_indices)
    return QuantizedMatrix(weight_format.dtype, values, scales, group_indices)


def _tensor_names(names: Container[str], weight_format: WeightFormat, prefix: str) -> tuple[str, str]:
    """Returns the names of a layer's values and of its scales."""
    values_suffix, scale_suffixes = _SUFFIXES[weight_format.layout]
    scale_names = [f"{prefix}.{suffix}" for suffix in scale_suffixes]
    return f"{prefix}.{values_suffix}", next((name for name in scale_names if name in names), scale_names[0])


def _read_bytes(tensors: TensorReader, name: str, *shape: int, dtypes: tuple[torch.dtype, ...]) -> torch.Tensor:
    """Reads a tensor that tools store under any of these one-byte types."""
    stored_dtype = tensors.read_unchecked(name).dtype
    return tensors.read(name, *shape, dtype=stored_dtype if stored_dtype in dtypes else dtypes[0]).view(torch.uint8)


def _read_exponents(tensors: TensorReader, name: str, *shape: int) -> torch.Tensor:
    return _read_bytes(tensors, name, *shape, dtypes=(torch.uint8, torch.float8_e8m0fnu))


def _read_float_scales(
    tensors: TensorReader, weight_format: WeightFormat, prefix: str, output_size: int, group_indices: torch.Tensor
) -> torch.Tensor:
    """Returns [output_size, num_groups], in which the rows of a block repeat its scales."""
    _, name = _tensor_names(tensors.names, weight_format, prefix)
    block_size = weight_format.block_size or output_size
    shape = (cdiv(output_size, block_size), int(group_indices[-1]) + 1)
    if weight_format.layout == "fp8" and tensors.read_unchecked(name).element_size() == 1:
        scales = _read_exponents(tensors, name, *shape).view(torch.float8_e8m0fnu).float()
    else:
        scales = tensors.read(name, *shape)
    return scales if block_size == 1 else scales.repeat_interleave(block_size, 0)[:output_size]


def _read_float4(
    tensors: TensorReader, weight_format: WeightFormat, prefix: str, output_size: int, group_indices: torch.Tensor
) -> QuantizedMatrix:
    """Every layout packs two neighbouring inputs into a byte, the first in its low bits."""
    num_groups = int(group_indices[-1]) + 1
    values_name, scales_name = _tensor_names(tensors.names, weight_format, prefix)
    row_shape = (
        (num_groups, weight_format.group_size // 2) if weight_format.layout == "mxfp4" else (len(group_indices) // 2,)
    )
    values = _read_bytes(tensors, values_name, output_size, *row_shape, dtypes=(torch.uint8, torch.int8)).flatten(1)
    if weight_format.dtype == "mxfp4":
        scales = _read_exponents(tensors, scales_name, output_size, num_groups)
        global_scale = torch.ones(1)
    else:
        scales = _read_bytes(tensors, scales_name, output_size, num_groups, dtypes=(torch.float8_e4m3fn,))
        if weight_format.layout == "modelopt":
            global_scale = tensors.read(f"{prefix}.weight_scale_2", 1).float()
        else:
            global_scale = 1 / tensors.read(f"{prefix}.weight_global_scale", 1).float()
    return QuantizedMatrix(
        weight_format.dtype, values, scales, group_indices, row_scales=global_scale.expand(output_size)
    )


def _read_gptq(
    tensors: TensorReader, weight_format: WeightFormat, prefix: str, output_size: int, group_indices: torch.Tensor
) -> QuantizedMatrix:
    """GPTQ packs the weights along the inputs, and the zero points along the outputs."""
    input_size = len(group_indices)
    num_groups = int(group_indices[-1]) + 1
    qweight = tensors.read(f"{prefix}.qweight", cdiv(input_size, _INT4_PER_WORD), output_size, dtype=torch.int32)
    qzeros = tensors.read(f"{prefix}.qzeros", num_groups, cdiv(output_size, _INT4_PER_WORD), dtype=torch.int32)
    if weight_format.layout == "gptq":
        # The first version stores each zero point less 1. A 0 borrows from its neighbour, so whole words are added.
        qzeros = qzeros + 0x11111111
    if f"{prefix}.g_idx" in tensors.names:
        group_indices = tensors.read(f"{prefix}.g_idx", input_size, dtype=torch.int32).long()
    if group_indices.min() < 0 or group_indices.max() >= num_groups:
        raise StartupError(f"{prefix}.g_idx names groups that the layer lacks. Fetch the model again.")
    return QuantizedMatrix(
        "int4",
        values=qweight.T.flatten().view(torch.uint8).view(output_size, -1)[:, : cdiv(input_size, 2)],
        scales=tensors.read(f"{prefix}.scales", num_groups, output_size).T,
        zeros=unpack_nibbles(qzeros)[:, :output_size].T,
        group_indices=group_indices,
    )


def _read_awq(tensors: TensorReader, prefix: str, output_size: int, group_indices: torch.Tensor) -> QuantizedMatrix:
    """AWQ packs both the weights and the zero points along the outputs."""

    def unpack(suffix: str, num_rows: int) -> torch.Tensor:
        words = tensors.read(f"{prefix}.{suffix}", num_rows, cdiv(output_size, _INT4_PER_WORD), dtype=torch.int32)
        by_word = torch.unflatten(unpack_nibbles(words), 1, (-1, _INT4_PER_WORD))
        return by_word[..., _AWQ_ORDER].flatten(1)[:, :output_size].T

    num_groups = int(group_indices[-1]) + 1
    scales = tensors.read(f"{prefix}.scales", num_groups, output_size).T
    values = pack_nibbles(unpack("qweight", len(group_indices)))
    return QuantizedMatrix("int4", values, scales, group_indices, unpack("qzeros", num_groups))


def _read_words(
    tensors: TensorReader, weight_format: WeightFormat, prefix: str, output_size: int, group_indices: torch.Tensor
) -> QuantizedMatrix:
    """compressed-tensors packs words along the inputs, and adds half the range to signed values."""
    input_size = len(group_indices)
    scales = _read_float_scales(tensors, weight_format, prefix, output_size, group_indices)
    values_per_word = _INT8_PER_WORD if weight_format.dtype == "int8" else _INT4_PER_WORD
    words = tensors.read(f"{prefix}.weight_packed", output_size, cdiv(input_size, values_per_word), dtype=torch.int32)
    if weight_format.dtype == "int8":
        return QuantizedMatrix("int8", words.view(torch.uint8)[:, :input_size] ^ 128, scales, group_indices)
    zeros = torch.tensor(8, dtype=torch.uint8).expand(scales.shape)
    if not weight_format.symmetric:
        num_words = cdiv(output_size, _INT4_PER_WORD)
        zero_words = tensors.read(f"{prefix}.weight_zero_point", num_words, scales.shape[1], dtype=torch.int32)
        zeros = unpack_nibbles(zero_words.T)[:, :output_size].T
    return QuantizedMatrix("int4", words.view(torch.uint8)[:, : cdiv(input_size, 2)], scales, group_indices, zeros)
