"""The forms in which every kernel backend takes weights, whatever the checkpoint's format was."""

from dataclasses import dataclass

import torch
from torch.nn import functional

from common_engine.config import QUANT_GROUP_MULTIPLE
from common_engine.config.quantization import FLOAT4_DTYPES, FOUR_BIT_DTYPES, QuantizedDtype
from common_engine.support.math import cdiv

# The values of E2M1, which both FP4 formats use. The highest of its four bits is the sign.
_FLOAT4_VALUES = (0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6)
_ZERO_POINT_MASK = 15


@dataclass(frozen=True)
class QuantizedWeight:
    """A weight is (value - zero point) * scale. Each row has a scale and a zero point for each group of columns.

    Only int4 has zero points. They are kept in the four lowest bits of the scales. FP4 has so many groups that its
    scales stay bytes: E4M3 in nvfp4, and a power of two with a bias of 127 in mxfp4.
    """

    kind: QuantizedDtype
    # uint8 [output_size, num_columns]; with four bits, two columns a byte, the first in the low bits
    values: torch.Tensor
    scales: torch.Tensor  # [output_size, num_groups], in float32 or as the bytes of FP4
    group_size: int
    input_size: int
    perm: torch.Tensor | None = None  # int32 [num_columns]: each column's input, if they are reordered (act-order)
    row_scales: torch.Tensor | None = None  # float32 [output_size]: a further factor, which only FP4 has
    # `--quantization int4` sets this. Its scales fit csrc/w4a8.h, and the C++ kernels round its activations to int8.
    is_w4a8: bool = False

    @classmethod
    def of(
        cls,
        kind: QuantizedDtype,
        values: torch.Tensor,
        scales: torch.Tensor,
        zeros: torch.Tensor | None,
        groups: torch.Tensor,
        row_scales: torch.Tensor | None = None,
    ) -> "QuantizedWeight":
        """Makes the groups regular. `groups` is each input's group, like GPTQ's g_idx."""
        input_size = len(groups)
        used_groups, groups, group_sizes = groups.unique(return_inverse=True, return_counts=True)
        scales = scales[:, used_groups]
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
            values = unpack_nibbles(values) if kind in FOUR_BIT_DTYPES else values
            values = values[:, perm].where(is_real, padding.repeat_interleave(group_size, 1))
            values = pack_nibbles(values) if kind in FOUR_BIT_DTYPES else values
            perm = perm.int()
        if zeros is not None:
            # A scale that the checkpoint stored in 16 bits has nothing in these bits, so it loses no precision.
            scales = (scales.view(torch.int32) & ~_ZERO_POINT_MASK | zeros).view(torch.float32)
        return cls(kind, values.contiguous(), scales.contiguous(), group_size, input_size, perm, row_scales)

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
        scales = self.scales[rows]
        if self.kind == "int4":
            scale_bits = scales.view(torch.int32)
            weight = unpack_nibbles(values)[:, : self.num_columns] - per_column(scale_bits & _ZERO_POINT_MASK)
            scales = (scale_bits & ~_ZERO_POINT_MASK).view(torch.float32)
        elif self.kind in FLOAT4_DTYPES:
            assert self.row_scales is not None
            weight = torch.tensor(_FLOAT4_VALUES)[unpack_nibbles(values)[:, : self.num_columns].int()]
            scales = scales.view(torch.float8_e4m3fn if self.kind == "nvfp4" else torch.float8_e8m0fnu).float()
            scales *= self.row_scales[rows, None]
        else:
            weight = values.view(torch.int8 if self.kind == "int8" else torch.float8_e4m3fn)
        weight = weight.float() * per_column(scales)
        if self.perm is None:
            return weight
        return weight.new_zeros(len(weight), self.input_size).index_add_(1, self.perm, weight)


@dataclass(frozen=True)
class MergedWeight:
    """The unquantised projections of one matrix multiplication, such as Q, K and V, in the order of their rows.

    They are not concatenated here, because each backend copies them into its own memory anyway.
    """

    parts: tuple[torch.Tensor, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return sum(map(len, self.parts)), self.parts[0].shape[1]


PlainWeight = torch.Tensor | MergedWeight
Weight = PlainWeight | QuantizedWeight


def parts_of(weight: PlainWeight) -> tuple[torch.Tensor, ...]:
    return weight.parts if isinstance(weight, MergedWeight) else (weight,)


def copy_weight(weight: PlainWeight, dtype: torch.dtype, device: torch.device | None = None) -> torch.Tensor:
    """Returns one contiguous tensor, by default on the device that the weight is on."""
    parts = parts_of(weight)
    copy = parts[0].new_empty(weight.shape, dtype=dtype, device=device)
    for rows, part in zip(copy.split([len(part) for part in parts]), parts, strict=True):
        rows.copy_(part)
    return copy


def unpack_nibbles(packed: torch.Tensor) -> torch.Tensor:
    """Unpacks the nibbles of any integer tensor into uint8 along its last axis, the lowest nibble first."""
    data = packed.contiguous().view(torch.uint8)
    return torch.stack((data & 15, data >> 4), dim=-1).flatten(-2)


def pack_nibbles(values: torch.Tensor) -> torch.Tensor:
    """Packs each two columns of a uint8 matrix into one."""
    values = functional.pad(values, (0, values.shape[1] % 2))
    return values[:, ::2] | values[:, 1::2] << 4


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
