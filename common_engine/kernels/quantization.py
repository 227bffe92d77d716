"""Quantised weights as every back end takes them, whichever format they were stored in."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch.nn import functional

from common_engine.config import QUANT_GROUP_MULTIPLE

QuantizedDtype = Literal["int4", "int8", "float8"]
_ZERO_BITS = 15


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight is (value - zero point) * scale. An output has a scale and a zero point for each group of columns."""

    kind: QuantizedDtype
    values: torch.Tensor  # uint8 [outputs, columns]; for int4, two columns to a byte, the first in the low bits
    scales: torch.Tensor  # float32 [outputs, groups]; only int4 has zero points, in the four lowest bits of these
    group: int
    inputs: int
    order: torch.Tensor | None = None  # int32: the input that each column takes, if they are not in order

    @classmethod
    def of(
        cls,
        kind: QuantizedDtype,
        values: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        groups: torch.Tensor,
    ) -> "QuantizedWeight":
        """`values` has a byte for each weight, and `groups` says which group each input is in."""
        inputs, order = len(groups), None
        used, groups, counts = groups.unique(return_inverse=True, return_counts=True)
        scales, zeros, size = scales[:, used].float(), None if zeros is None else zeros[:, used], int(counts[0])
        if len(used) == 1:
            size += -size % QUANT_GROUP_MULTIPLE
        elif size % QUANT_GROUP_MULTIPLE or not torch.equal(groups, torch.arange(inputs) // size):
            order, is_real, owners = _gather_groups(groups, counts)
            size, scales, zeros = (
                len(order) // len(owners),
                scales[:, owners],
                None if zeros is None else zeros[:, owners],
            )
            blanks = torch.zeros_like(scales, dtype=torch.uint8) if zeros is None else zeros
            values = values[:, order].where(is_real, blanks.repeat_interleave(size, 1))
        if zeros is not None:
            # A scale that was stored in 16 bits loses nothing.
            scales = (scales.view(torch.int32) & ~_ZERO_BITS | zeros).view(torch.float32)
            values = functional.pad(values, (0, values.shape[1] % 2))
            values = values[:, ::2] | values[:, 1::2] << 4
        return cls(kind, values.contiguous(), scales.contiguous(), size, inputs, None if order is None else order.int())

    @property
    def columns(self) -> int:
        return self.inputs if self.order is None else len(self.order)

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.values), self.inputs

    def dequantize(self, rows: torch.Tensor | slice = slice(None)) -> torch.Tensor:
        """In float32."""

        def spread(by_group: torch.Tensor) -> torch.Tensor:
            return by_group.repeat_interleave(self.group, 1)[:, : self.columns]

        values, words = self.values[rows], self.scales[rows].view(torch.int32)
        if self.kind == "int4":
            weight = unpack_int4(values)[:, : self.columns] - spread(words & _ZERO_BITS)
            words = words & ~_ZERO_BITS
        else:
            weight = values.view(torch.int8 if self.kind == "int8" else torch.float8_e4m3fn)
        weight = weight.float() * spread(words.view(torch.float32))
        if self.order is None:
            return weight
        return weight.new_zeros(len(weight), self.inputs).index_add_(1, self.order, weight)


Weight = torch.Tensor | QuantizedWeight


def unpack_int4(packed: torch.Tensor) -> torch.Tensor:
    """uint8, from any integers, along their last axis and the lowest first."""
    data = packed.contiguous().view(torch.uint8)
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(-2)


def _gather_groups(groups: torch.Tensor, counts: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Puts each group's inputs side by side, padded, and cuts the groups into equal ones.

    Returns each column's input, whether it is more than padding, and the old group of each new one.
    """
    padded = counts + -counts % QUANT_GROUP_MULTIPLE
    size = next(size for size in range(int(padded.min()), 0, -QUANT_GROUP_MULTIPLE) if not (padded % size).any())
    ordered, inputs = groups.sort(stable=True)
    padding_before = (padded - counts).cumsum(0) - (padded - counts)
    order = torch.full((int(padded.sum()),), -1)
    order[torch.arange(len(groups)) + padding_before[ordered]] = inputs
    return order.clamp(min=0), order >= 0, torch.arange(len(counts)).repeat_interleave(padded // size)
