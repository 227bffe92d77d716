"""Quantised weights while they load, in a form that layers can shard and merge as they do plain ones."""

from collections.abc import Mapping
from dataclasses import dataclass

import torch

from common_engine.config import LoadQuantization
from common_engine.config.quantization import FOUR_BIT_DTYPES, QuantizedDtype
from common_engine.kernels.memory import host_bytes
from common_engine.kernels.quantization import MergedWeight, QuantizedWeight, Weight, pack_nibbles, unpack_nibbles
from common_engine.layers.online_quantization import OnlineQuantizedWeight
from common_engine.support.errors import StartupError

_MIN_HUGE_PAGE_BYTES = 4 << 20


@dataclass(frozen=True)
class QuantizedMatrix:
    """Its tensors may be views of the checkpoint's files, so that only the part that is selected gets read.

    They are those of `QuantizedWeight`, except that any float type will do for scales, and zero points stand apart.
    """

    dtype: QuantizedDtype
    values: torch.Tensor
    scales: torch.Tensor
    group_indices: torch.Tensor  # [input_size], the group that each input belongs to
    zeros: torch.Tensor | None = None  # uint8 [output_size, num_groups]
    row_scales: torch.Tensor | None = None

    def __getitem__(self, index: tuple[slice | list[int] | torch.Tensor, slice | list[int]]) -> "QuantizedMatrix":
        rows, columns = index
        return QuantizedMatrix(
            self.dtype,
            values=self._select_columns(self.values[rows], columns),
            scales=self.scales[rows],
            group_indices=self.group_indices[columns],
            zeros=None if self.zeros is None else self.zeros[rows],
            row_scales=None if self.row_scales is None else self.row_scales[rows],
        )

    def _select_columns(self, values: torch.Tensor, columns: slice | list[int]) -> torch.Tensor:
        if self.dtype not in FOUR_BIT_DTYPES:
            return values[:, columns]
        if isinstance(columns, slice):
            start, stop, _ = columns.indices(len(self.group_indices))
            if start % 2 == stop % 2 == 0:
                return values[:, start // 2 : stop // 2]
        return pack_nibbles(unpack_nibbles(values)[:, : len(self.group_indices)][:, columns])


Matrix = torch.Tensor | QuantizedMatrix


def quantized_dtype(matrix: Matrix) -> QuantizedDtype | None:
    return matrix.dtype if isinstance(matrix, QuantizedMatrix) else None


def stack_weights(parts: Mapping[str, Matrix], *, quantization: LoadQuantization | None) -> Weight:
    """Stacks the named weights by rows into one that the kernels take. `quantization` is only for plain weights."""
    if len(set(map(quantized_dtype, parts.values()))) > 1:
        raise mixed_quantization_error(*parts)
    if plain := [part for part in parts.values() if isinstance(part, torch.Tensor)]:
        merged = MergedWeight(tuple(plain))
        return OnlineQuantizedWeight(merged, quantization) if quantization else merged
    return _stack_quantized({name: part for name, part in parts.items() if isinstance(part, QuantizedMatrix)})


def _stack_quantized(parts: Mapping[str, QuantizedMatrix]) -> QuantizedWeight:
    quantized = list(parts.values())
    first = quantized[0]
    if not all(torch.equal(part.group_indices, first.group_indices) for part in quantized):
        raise mixed_quantization_error(*parts)
    zeros = [part.zeros for part in quantized if part.zeros is not None]
    row_scales = [part.row_scales for part in quantized if part.row_scales is not None]
    return QuantizedWeight.of(
        first.dtype,
        values=_stack([part.values for part in quantized]),
        scales=_stack([part.scales.float() if part.scales.is_floating_point() else part.scales for part in quantized]),
        zeros=_stack(zeros) if zeros else None,
        groups=first.group_indices,
        row_scales=torch.cat(row_scales) if row_scales else None,
    )


def _stack(tensors: list[torch.Tensor]) -> torch.Tensor:
    """A single tensor is not copied."""
    first = tensors[0]
    if len(tensors) == 1:
        return first
    size = sum(tensor.nbytes for tensor in tensors)
    if size < _MIN_HUGE_PAGE_BYTES or not first.is_cpu or any(tensor.dtype != first.dtype for tensor in tensors):
        return torch.cat(tensors)
    # On small pages, the page faults would take several times as long as the copy.
    return torch.cat(tensors, out=host_bytes(size).view(first.dtype).view(-1, *first.shape[1:]))


def dequantized(matrix: Matrix) -> torch.Tensor:
    if isinstance(matrix, torch.Tensor):
        return matrix
    return _stack_quantized({"": matrix}).dequantize()


def mixed_quantization_error(*names: str) -> StartupError:
    return StartupError(
        f"{' and '.join(names)} run as one matrix multiplication, but are not quantised alike. "
        "Choose a model in which they are."
    )
