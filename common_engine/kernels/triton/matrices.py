"""Weights as the product kernels take them: several of one shape, end to end, and still quantised."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from common_engine.kernels.quantization import QuantizedDtype, QuantizedWeight, Weight
from common_engine.kernels.triton.common import from_float8, multiply_add
from common_engine.support.errors import StartupError

_DEPTH = 64


@dataclass(frozen=True)
class Matrices:
    """The fields are those of `QuantizedWeight`, with a further first axis."""

    kind: QuantizedDtype | None
    values: torch.Tensor
    scales: torch.Tensor | None = None
    order: torch.Tensor | None = None
    group: int = 0
    inputs: int = 0

    @classmethod
    def of(cls, weight: Weight, place: torch.device, dtype: torch.dtype) -> "Matrices":
        if not isinstance(weight, QuantizedWeight):
            values = weight.to(place, dtype, copy=True, memory_format=torch.contiguous_format)
            return cls(None, values[None], inputs=weight.shape[1])
        values, scales = (each.to(place, copy=True)[None] for each in (weight.values, weight.scales))
        order = None if weight.order is None else weight.order.to(place)[None]
        return cls(weight.kind, values, scales, order, weight.group, weight.inputs)

    @classmethod
    def stack(cls, parts: Iterable["Matrices"]) -> "Matrices":
        first, *rest = parts = list(parts)
        if any((each.constants, each.values.shape) != (first.constants, first.values.shape) for each in rest):
            raise StartupError(
                "A layer's experts are quantised in unlike groups, or are cut so. Add --enable-expert-parallel."
            )
        values, scales, order = map(torch.cat, zip(*(each.tensors for each in parts), strict=True))
        return cls(
            first.kind,
            values,
            scales if first.kind else None,
            None if first.order is None else order,
            first.group,
            first.inputs,
        )

    @property
    def outputs(self) -> int:
        return self.values.shape[1]

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """A kernel needs some pointer even for what it will not read."""
        unused = self.values[:0]
        return self.values, *(unused if each is None else each for each in (self.scales, self.order))

    @property
    def constants(self) -> dict[str, Any]:
        columns = self.inputs if self.order is None else self.order.shape[1]
        # A tile's columns share one scale.
        depth = math.gcd(self.group, _DEPTH) if self.group < columns else _DEPTH
        shape = {"INPUTS": self.inputs, "OUTPUTS": self.outputs, "COLUMNS": columns, "K": depth}
        return shape | {"KIND": self.kind, "GROUP": self.group, "ORDERED": self.order is not None}

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        """Of the first."""
        if self.kind is None or self.scales is None:
            return self.values[0].index_select(0, indices).float()
        return QuantizedWeight(self.kind, self.values[0], self.scales[0], self.group, self.inputs).dequantize(indices)


@triton.jit
def multiply_tile(
    rows: tl.tensor,  # [M, 1], pointers to them
    is_row: tl.tensor,
    outputs: tl.tensor,  # [N]
    matrix: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ORDERED: tl.constexpr,
) -> tl.tensor:
    """Quantised values meet the rows as they are, which is exact in any dtype, and their sums are scaled."""
    lines, is_output = matrix.to(tl.int64) * OUTPUTS + outputs, outputs < OUTPUTS
    sums = tl.zeros([rows.shape[0], outputs.shape[0]], tl.float32)
    for first in range(0, COLUMNS, K):
        k = (first + tl.arange(0, K))[None, :]
        inputs = tl.load(order + matrix * COLUMNS + k, k < COLUMNS, other=0) if ORDERED else k
        left = tl.load(rows + inputs, is_row & (k < COLUMNS), other=0.0)
        if KIND == "int4":
            byte = (first // 2 + tl.arange(0, K // 2))[None, :]
            pairs = tl.load(
                values + lines[:, None] * ((COLUMNS + 1) // 2) + byte,
                is_output[:, None] & (byte < (COLUMNS + 1) // 2),
                other=0,
            )
            right = tl.interleave(pairs & 15, pairs >> 4)
        else:
            right = tl.load(values + lines[:, None] * COLUMNS + k, is_output[:, None] & (k < COLUMNS), other=0)
        if KIND is None:
            sums = multiply_add(left, tl.trans(right), sums)
        else:
            scale = tl.load(scales + lines * ((COLUMNS + GROUP - 1) // GROUP) + first // GROUP, is_output, other=0.0)
            if KIND == "int4":
                words = scale.to(tl.int32, bitcast=True)
                wide = (right.to(tl.int32) - (words & 15)[:, None]).to(tl.float32)
                scale = (words & -16).to(tl.float32, bitcast=True)
            elif KIND == "int8":
                wide = right.to(tl.int8, bitcast=True).to(tl.float32)
            else:
                wide = from_float8(right)
            sums += multiply_add(left, tl.trans(wide.to(left.dtype)), tl.zeros_like(sums)) * scale[None, :]
    return sums
