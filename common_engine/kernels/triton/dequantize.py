"""Decodes tiles of quantised weights, for the matmul kernels and for a plain copy that a library can multiply by.

In each function, `rows` is [BLOCK_N, 1] and counts the rows of all the matrices in a stack.
"""

import torch
import triton
import triton.language as tl

from common_engine.kernels.triton.common import from_float8
from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.kernels.triton.weights import StackedWeights
from common_engine.support.math import cdiv

_DEFAULT_TILES = {"BLOCK_N": 16, "BLOCK_K": 256, "num_warps": 4}


def dequantize(weights: StackedWeights, context: LaunchContext) -> torch.Tensor:
    """Returns [num_matrices, output_size, num_columns] in the model's dtype. The columns keep their stored order."""
    num_rows = weights.num_matrices * weights.output_size
    num_columns = weights.num_columns
    out = weights.values.new_empty(weights.num_matrices, weights.output_size, num_columns, dtype=context.dtype)
    shape = {"N": num_rows, "K": num_columns, "quant": weights.kind, "group_size": weights.group_size}
    tiles = context.tile_table.choose("dequantize", shape, _DEFAULT_TILES)
    values, scales, _, row_scales = weights.tensors
    _dequantize[cdiv(num_rows, tiles["BLOCK_N"]) * cdiv(num_columns, tiles["BLOCK_K"]),](
        values,
        scales,
        row_scales,
        out,
        N=num_rows,
        K=num_columns,
        QUANT=weights.kind,
        GROUP_SIZE=weights.group_size,
        **tiles,
    )
    return out


@triton.jit
def is_within(offsets: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """Returns a mask, which the compiler removes if all the blocks are full."""
    return (offsets < SIZE) | (SIZE % BLOCK == 0)


@triton.jit
def load_values(
    values: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    k_start: tl.tensor,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    QUANT: tl.constexpr,
) -> tl.tensor:
    """Returns [BLOCK_N, BLOCK_K] values as they are stored, but with a byte for each four-bit value."""
    if QUANT == "int4" or QUANT == "nvfp4" or QUANT == "mxfp4":
        PACKED_K: tl.constexpr = (K + 1) // 2
        offs_byte = (k_start // 2 + tl.arange(0, BLOCK_K // 2))[None, :]
        mask = row_mask & is_within(offs_byte, PACKED_K, BLOCK_K // 2)
        packed = tl.load(values + rows * PACKED_K + offs_byte, mask, other=0)
        tile = tl.interleave(packed & 15, packed >> 4)
    else:
        offs_k = (k_start + tl.arange(0, BLOCK_K))[None, :]
        tile = tl.load(values + rows * K + offs_k, row_mask & is_within(offs_k, K, BLOCK_K), other=0.0)
    return tile


@triton.jit
def decode(tile: tl.tensor, scales: tl.tensor, QUANT: tl.constexpr, dtype: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Takes stored values and their stored scales, and returns two factors of the weights. The first is exact."""
    if QUANT == "int4":
        # The zero point is kept in the four lowest bits of the scale.
        scale_bits = scales.to(tl.int32, bitcast=True)
        unscaled = (tile.to(tl.int32) - (scale_bits & 15)).to(tl.float32).to(dtype)
        factors = (scale_bits & -16).to(tl.float32, bitcast=True)
    elif QUANT == "int8":
        unscaled = tile.to(tl.int8, bitcast=True).to(tl.float32).to(dtype)
        factors = scales
    elif QUANT == "float8":
        unscaled = from_float8(tile, dtype)
        factors = scales
    else:
        # The bits of E2M1 are moved into a float16, and the factor makes up for its larger exponent bias.
        bits = tile.to(tl.uint16)
        half_bits = ((bits & 8) << 12 | (bits & 7) << 9).to(tl.uint16)
        unscaled = (half_bits.to(tl.float16, bitcast=True).to(tl.float32) * 16384).to(dtype)
        factors = from_float8(scales) if QUANT == "nvfp4" else (scales.to(tl.int32) << 23).to(tl.float32, bitcast=True)
    return unscaled, factors


@triton.jit
def load_dequantized(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    k_start: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    QUANT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns [BLOCK_N, BLOCK_K] weights in float32, without the row scales of FP4."""
    if QUANT == "int4pack":
        weights = _load_int4pack(values, scales, rows, row_mask, k_start, N, K, BLOCK_K, GROUP_SIZE)
    else:
        # Every group is a multiple of 16 columns, so one scale is loaded for each 16.
        first_columns = (k_start + 16 * tl.arange(0, BLOCK_K // 16))[None, :]
        scale_pointers = scales + rows * ((K + GROUP_SIZE - 1) // GROUP_SIZE) + first_columns // GROUP_SIZE
        stored_scales = tl.load(scale_pointers, row_mask & is_within(first_columns, K, BLOCK_K), other=0)
        tile = load_values(values, rows, row_mask, k_start, K, BLOCK_K, QUANT)
        tile = tl.reshape(tile, [rows.shape[0], BLOCK_K // 16, 16])
        unscaled, factors = decode(tile, stored_scales[:, :, None], QUANT, tl.float32)
        weights = unscaled * factors
    return tl.reshape(weights, [rows.shape[0], BLOCK_K])


@triton.jit
def _load_int4pack(
    values: tl.tensor,
    scales: tl.tensor,
    rows: tl.tensor,
    row_mask: tl.tensor,
    k_start: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
) -> tl.tensor:
    """Reads the layout of `Int4PackMatmul`, and returns [BLOCK_N, BLOCK_K // 32, 32]."""
    chunks = (k_start // 32 + tl.arange(0, BLOCK_K // 32))[None, :]
    mask = row_mask & is_within(chunks, K // 32, BLOCK_K // 32)
    first_words = rows // 8 * K + chunks // 4 * 128 + rows % 8 * 16 + chunks % 4
    word_pointers = values.to(tl.pointer_type(tl.int32)) + first_words[:, :, None] + 4 * tl.arange(0, 4)[None, None, :]
    words = tl.load(word_pointers, mask[:, :, None], other=0)
    shifted = words[:, :, None, :] >> 4 * tl.arange(0, 4)[None, None, :, None]
    codes = tl.reshape(tl.join(shifted & 15, shifted >> 16 & 15), [rows.shape[0], BLOCK_K // 32, 32])
    # A bfloat16 is the upper half of a float32, and each word holds a scale below its offset.
    pairs = tl.load(scales.to(tl.pointer_type(tl.int32)) + chunks // (GROUP_SIZE // 32) * N + rows, mask, other=0)
    factors = (pairs << 16).to(tl.float32, bitcast=True)
    offsets = (pairs & -65536).to(tl.float32, bitcast=True)
    return (codes - 8).to(tl.float32) * factors[:, :, None] + offsets[:, :, None]


@triton.jit
def _dequantize(
    values: tl.tensor,
    scales: tl.tensor,
    row_scales: tl.tensor,
    out: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    QUANT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    TILES_PER_ROW: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    rows = (tl.program_id(0) // TILES_PER_ROW * BLOCK_N + tl.arange(0, BLOCK_N)).to(tl.int64)[:, None]
    row_mask = is_within(rows, N, BLOCK_N)
    k_start = tl.program_id(0) % TILES_PER_ROW * BLOCK_K
    weights = load_dequantized(values, scales, rows, row_mask, k_start, N, K, BLOCK_K, QUANT, GROUP_SIZE)
    if QUANT == "nvfp4" or QUANT == "mxfp4":
        weights *= tl.load(row_scales + rows, row_mask, other=0.0)
    offs_k = (k_start + tl.arange(0, BLOCK_K))[None, :]
    tl.store(out + rows * K + offs_k, weights, row_mask & is_within(offs_k, K, BLOCK_K))
