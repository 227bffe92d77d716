"""The one form in which every kernel backend takes quantised weights, whatever the checkpoint's format was."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn import functional

from common_engine.config import QUANT_GROUP_MULTIPLE
from common_engine.support.math import cdiv

QuantizedDtype = Literal["int4", "int8", "float8"]
_ZERO_POINT_MASK = 15


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight is (value - zero point) * scale. Each row has a scale and a zero point for each group of columns.

    Only int4 has zero points. They are kept in the four lowest bits of the scales.
    """

    kind: QuantizedDtype
    values: torch.Tensor  # uint8 [output_size, num_columns]; int4 has two columns a byte, the first in the low bits
    scales: torch.Tensor  # float32 [output_size, num_groups]
    group_size: int
    input_size: int
    perm: torch.Tensor | None = None  # int32 [num_columns]: each column's input, if they are reordered (act-order)

    @classmethod
    def of(
        cls,
        kind: QuantizedDtype,
        values: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        groups: torch.Tensor,
    ) -> "QuantizedWeight":
        """Packs `values`, which has one byte for each weight. `groups` is each input's group, like GPTQ's g_idx."""
        input_size = len(groups)
        used_groups, groups, group_sizes = groups.unique(return_inverse=True, return_counts=True)
        scales = scales[:, used_groups].float()
        zeros = None if zeros is None else zeros[:, used_groups]
        group_size = int(group_sizes[0])
        perm = None
        if len(used_groups) == 1:
            group_size = cdiv(group_size, QUANT_GROUP_MULTIPLE) * QUANT_GROUP_MULTIPLE
        elif group_size % QUANT_GROUP_MULTIPLE or not torch.equal(groups, torch.arange(input_size) // group_size):
            perm, is_real, source_groups = _regroup(groups, group_sizes)
            group_size = len(perm) // len(source_groups)
            scales = scales[:, source_groups]
            zeros = None if zeros is None else zeros[:, source_groups]
            # A padding column holds the zero point, so that it dequantises to 0.
            padding = torch.zeros_like(scales, dtype=torch.uint8) if zeros is None else zeros
            values = values[:, perm].where(is_real, padding.repeat_interleave(group_size, 1))
            perm = perm.int()
        if zeros is not None:
            # A scale that the checkpoint stored in 16 bits has nothing in these bits, so it loses no precision.
            scales = (scales.view(torch.int32) & ~_ZERO_POINT_MASK | zeros).view(torch.float32)
            values = functional.pad(values, (0, values.shape[1] % 2))
            values = values[:, ::2] | values[:, 1::2] << 4
        return cls(kind, values.contiguous(), scales.contiguous(), group_size, input_size, perm)

    @property
    def num_columns(self) -> int:
        """The number of stored columns, which exceeds `input_size` if groups were padded."""
        return self.input_size if self.perm is None else len(self.perm)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.input_size

    def dequantize(self, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        """Returns these rows of the weight in float32."""

        def per_column(per_group: torch.Tensor) -> torch.Tensor:
            return per_group.repeat_interleave(self.group_size, 1)[:, : self.num_columns]

        values = self.values[rows]
        scale_bits = self.scales[rows].view(torch.int32)
        if self.kind == "int4":
            weight = unpack_int4(values)[:, : self.num_columns] - per_column(scale_bits & _ZERO_POINT_MASK)
            scale_bits = scale_bits & ~_ZERO_POINT_MASK
        else:
            weight = values.view(torch.int8 if self.kind == "int8" else torch.float8_e4m3fn)
        weight = weight.float() * per_column(scale_bits.view(torch.float32))
        if self.perm is None:
            return weight
        return weight.new_zeros(len(weight), self.input_size).index_add_(1, self.perm, weight)


Weight = torch.Tensor | QuantizedWeight


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """Unpacks the nibbles of any integer tensor into uint8 along its last axis, the lowest nibble first."""
    data = packed.contiguous().view(torch.uint8)
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(-2)


def _regroup(groups: torch.Tensor, group_sizes: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Makes each group's inputs contiguous, pads them, and divides the groups into new ones of equal size.

    Returns each column's input, a mask that is false for padding columns, and the old group of each new group.
    """
    padding = -group_sizes % QUANT_GROUP_MULTIPLE
    padded_sizes = group_sizes + padding
    candidates = range(int(padded_sizes.min()), 0, -QUANT_GROUP_MULTIPLE)
    new_size = next(size for size in candidates if not (padded_sizes % size).any())
    sorted_groups, inputs = groups.sort(stable=True)
    padding_before = padding.cumsum(0) - padding
    perm = torch.full((int(padded_sizes.sum()),), -1)
    perm[torch.arange(len(groups)) + padding_before[sorted_groups]] = inputs
    source_groups = torch.arange(len(group_sizes)).repeat_interleave(padded_sizes // new_size)
    return perm.clamp(min=0), perm >= 0, source_groups
