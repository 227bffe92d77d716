"""Quantised weights while they load, in a form that layers can shard and merge as they do plain ones."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
from torch.nn import functional

from common_engine.config import INT8_GROUP_SIZE
from common_engine.kernels.quantization import QuantizedDtype, QuantizedWeight, Weight
from common_engine.support.errors import StartupError
from common_engine.support.math import cdiv

# A weight is quantised this many rows at a time, so that no float32 copy of a whole embedding is made.
_ROWS_PER_CHUNK = 4096


@dataclass(frozen=True)
class UnpackedWeight:
    """A quantised weight with one byte for each value."""

    dtype: QuantizedDtype
    values: torch.Tensor  # uint8 [output_size, input_size]
    scales: torch.Tensor  # [output_size, num_groups]
    zeros: torch.Tensor | None  # uint8 [output_size, num_groups], the zero points of int4
    group_indices: torch.Tensor  # [input_size], the group that each input belongs to

    def __getitem__(self, index: tuple[slice | list[int] | torch.Tensor, slice | list[int]]) -> "UnpackedWeight":
        rows, columns = index
        zeros = None if self.zeros is None else self.zeros[rows]
        values = self.values[rows, columns]
        return UnpackedWeight(self.dtype, values, self.scales[rows], zeros, self.group_indices[columns])


Matrix = torch.Tensor | UnpackedWeight


def quantized_dtype(matrix: Matrix) -> QuantizedDtype | None:
    return matrix.dtype if isinstance(matrix, UnpackedWeight) else None


def stack_weights(parts: Mapping[str, Matrix], *, to_int8: bool) -> Weight:
    """Stacks the named weights by rows into one that the kernels take. `to_int8` applies only to plain weights."""
    plain = [part for part in parts.values() if isinstance(part, torch.Tensor)]
    quantized = [part for part in parts.values() if isinstance(part, UnpackedWeight)]
    if not quantized:
        weight = torch.cat(plain) if len(plain) > 1 else plain[0]
        return quantize_to_int8(weight) if to_int8 else weight
    first = quantized[0]
    if plain or not all(torch.equal(part.group_indices, first.group_indices) for part in quantized):
        raise mixed_quantization_error(*parts)
    values = torch.cat([part.values for part in quantized])
    scales = torch.cat([part.scales.float() for part in quantized])
    zeros = [part.zeros for part in quantized if part.zeros is not None]
    return QuantizedWeight.of(first.dtype, values, scales, torch.cat(zeros) if zeros else None, first.group_indices)


def dequantized(matrix: Matrix) -> torch.Tensor:
    weight = stack_weights({"": matrix}, to_int8=False)
    return weight.dequantize() if isinstance(weight, QuantizedWeight) else weight


def mixed_quantization_error(*names: str) -> StartupError:
    return StartupError(
        f"{' and '.join(names)} run as one matrix multiplication, but are not quantised alike. "
        "Choose a model in which they are."
    )


def quantize_to_int8(weight: torch.Tensor) -> QuantizedWeight:
    """Every operation here is exactly rounded, so every machine gets the same bytes."""
    output_size, input_size = weight.shape
    num_groups = cdiv(input_size, INT8_GROUP_SIZE)
    padding = num_groups * INT8_GROUP_SIZE - input_size
    values = torch.empty_like(weight, dtype=torch.int8, memory_format=torch.contiguous_format)
    scales = weight.new_empty(output_size, num_groups, dtype=torch.float32)
    for first_row in range(0, output_size, _ROWS_PER_CHUNK):
        rows = slice(first_row, first_row + _ROWS_PER_CHUNK)
        grouped = functional.pad(weight[rows].float(), (0, padding)).unflatten(1, (num_groups, -1))
        scales[rows] = grouped.abs().amax(2) / 127
        values[rows] = (grouped / scales[rows, :, None].clamp(min=1e-37)).round().flatten(1)[:, :input_size]
    return QuantizedWeight("int8", values.view(torch.uint8), scales, INT8_GROUP_SIZE, input_size)
