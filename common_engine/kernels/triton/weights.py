"""Weights in the form that the matmul kernels take, and the inner loop that multiplies by them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton
import triton.language as tl

from common_engine.config.quantization import FLOAT4_DTYPES, QuantizedDtype
from common_engine.kernels.quantization import QuantizedWeight, Weight, copy_weight
from common_engine.kernels.triton.common import dot_accumulate, from_float8
from common_engine.support.errors import StartupError

_MAX_BLOCK_K = 64


@dataclass(frozen=True)
class StackedWeights:
    """Matrices of one shape, such as a layer's experts or its LoRA slots. A plain linear layer is a stack of one.

    The fields are those of `QuantizedWeight`, with a further leading axis. `kind` is None if they are not quantised.
    """

    kind: QuantizedDtype | None
    values: torch.Tensor
    scales: torch.Tensor | None = None
    perm: torch.Tensor | None = None
    row_scales: torch.Tensor | None = None
    group_size: int = 0
    input_size: int = 0

    @classmethod
    def of(cls, weight: Weight, device: torch.device, dtype: torch.dtype) -> "StackedWeights":
        """Copies one weight to the device."""
        if not isinstance(weight, QuantizedWeight):
            return cls(None, copy_weight(weight, dtype, device)[None], input_size=weight.shape[1])
        values = weight.values.to(device, copy=True)[None]
        scales = weight.scales.to(device, copy=True)[None]
        perm = None if weight.perm is None else weight.perm.to(device)[None]
        row_scales = None if weight.row_scales is None else weight.row_scales.to(device, copy=True)[None]
        return cls(weight.kind, values, scales, perm, row_scales, weight.group_size, weight.input_size)

    @classmethod
    def concat(cls, stacks: Sequence["StackedWeights"]) -> "StackedWeights":
        first = stacks[0]
        if any(stack.constants != first.constants or stack.values.shape != first.values.shape for stack in stacks):
            raise StartupError(
                "A layer's experts have different quantisation groups, in the checkpoint or once they are sharded. "
                "Add --enable-expert-parallel."
            )
        values, scales, perms, row_scales = zip(*(stack.tensors for stack in stacks), strict=True)
        return cls(
            first.kind,
            torch.cat(values),
            scales=torch.cat(scales) if first.kind else None,
            perm=None if first.perm is None else torch.cat(perms),
            row_scales=None if first.row_scales is None else torch.cat(row_scales),
            group_size=first.group_size,
            input_size=first.input_size,
        )

    @property
    def output_size(self) -> int:
        return self.values.shape[1]

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        """The tensors as the kernels take them. An absent one is empty, as a kernel needs a pointer anyway."""
        optional = (self.scales, self.perm, self.row_scales)
        return self.values, *(self.values[:0] if tensor is None else tensor for tensor in optional)

    @property
    def constants(self) -> dict[str, Any]:
        """The compile-time constants that describe these weights to a matmul kernel."""
        num_columns = self.input_size if self.perm is None else self.perm.shape[1]
        # Where a tile's product is scaled, all its columns must share one scale.
        scales_tiles = self.group_size < num_columns and self.kind not in FLOAT4_DTYPES
        block_k = math.gcd(self.group_size, _MAX_BLOCK_K) if scales_tiles else _MAX_BLOCK_K
        return {
            "INPUT_SIZE": self.input_size,
            "N": self.output_size,
            "K": num_columns,
            "BLOCK_K": block_k,
            "QUANT": self.kind,
            "GROUP_SIZE": self.group_size,
            "HAS_PERM": self.perm is not None,
        }

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        """Looks up rows of the first matrix."""
        if self.kind is None or self.scales is None:
            return self.values[0].index_select(0, indices).float()
        weight = QuantizedWeight(self.kind, self.values[0], self.scales[0], self.group_size, self.input_size)
        return weight.dequantize(indices)


@triton.jit
def _from_float4(codes: tl.tensor) -> tl.tensor:
    """Converts E2M1 to float32. The bits are moved into a float16, and the factor makes up for its exponent bias."""
    bits = codes.to(tl.uint16)
    half_bits = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.uint16)
    return half_bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384


@triton.jit
def matmul_tile(
    x_rows: tl.tensor,  # [BLOCK_M, 1], pointers to the start of each row
    row_mask: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]
    matrix: tl.tensor,  # an index into the stack
    values: tl.tensor,
    scales: tl.tensor,
    perm: tl.tensor,
    row_scales: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    QUANT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HAS_PERM: tl.constexpr,
) -> tl.tensor:
    """Returns one float32 tile of x @ weight.T.

    Quantised values enter the dot product unscaled, which is exact in every dtype, and its result is scaled. FP4 times
    its group's scale is exact too, within the dtype's range, so that enters scaled. The row's scale is left to the end.
    """
    PACKED_K: tl.constexpr = (K + 1) // 2
    IS_FLOAT4: tl.constexpr = QUANT == "nvfp4" or QUANT == "mxfp4"
    weight_rows = matrix.to(tl.int64) * N + offs_n
    n_mask = offs_n < N
    acc = tl.zeros([x_rows.shape[0], offs_n.shape[0]], tl.float32)
    for k_start in range(0, K, BLOCK_K):
        offs_k = (k_start + tl.arange(0, BLOCK_K))[None, :]
        x_columns = tl.load(perm + matrix * K + offs_k, offs_k < K, other=0) if HAS_PERM else offs_k
        x = tl.load(x_rows + x_columns, row_mask & (offs_k < K), other=0.0)
        if QUANT == "int4" or IS_FLOAT4:
            offs_byte = (k_start // 2 + tl.arange(0, BLOCK_K // 2))[None, :]
            byte_pointers = values + weight_rows[:, None] * PACKED_K + offs_byte
            packed = tl.load(byte_pointers, n_mask[:, None] & (offs_byte < PACKED_K), other=0)
            weight = tl.interleave(packed & 15, packed >> 4)
        else:
            weight = tl.load(values + weight_rows[:, None] * K + offs_k, n_mask[:, None] & (offs_k < K), other=0)
        if QUANT is None:
            acc = dot_accumulate(x, tl.trans(weight), acc)
        elif IS_FLOAT4:
            scale_pointers = scales + weight_rows[:, None] * ((K + GROUP_SIZE - 1) // GROUP_SIZE) + offs_k // GROUP_SIZE
            scale_bytes = tl.load(scale_pointers, n_mask[:, None] & (offs_k < K), other=0)
            if QUANT == "nvfp4":
                group_scales = from_float8(scale_bytes)
            else:
                group_scales = (scale_bytes.to(tl.int32) << 23).to(tl.float32, bitcast=True)
            acc = dot_accumulate(x, tl.trans((_from_float4(weight) * group_scales).to(x.dtype)), acc)
        else:
            first_scales = scales + weight_rows * ((K + GROUP_SIZE - 1) // GROUP_SIZE)
            scale = tl.load(first_scales + k_start // GROUP_SIZE, n_mask, other=0.0)
            if QUANT == "int4":
                # The zero point is kept in the four lowest bits of the scale.
                scale_bits = scale.to(tl.int32, bitcast=True)
                unscaled = (weight.to(tl.int32) - (scale_bits & 15)[:, None]).to(tl.float32)
                scale = (scale_bits & -16).to(tl.float32, bitcast=True)
            elif QUANT == "int8":
                unscaled = weight.to(tl.int8, bitcast=True).to(tl.float32)
            else:
                unscaled = from_float8(weight)
            acc += dot_accumulate(x, tl.trans(unscaled.to(x.dtype)), tl.zeros_like(acc)) * scale[None, :]
    if IS_FLOAT4:
        acc *= tl.load(row_scales + weight_rows, n_mask, other=0.0)[None, :]
    return acc
