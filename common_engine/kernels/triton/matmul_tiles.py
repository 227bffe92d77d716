"""Chooses the tiles of the Triton matmuls. The defaults are rules of thumb, which a measured table can replace."""

import math

import torch

from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.kernels.triton.tile_table import Tiles
from common_engine.kernels.triton.weights import StackedWeights
from common_engine.support.math import cdiv, next_power_of_2

_MAX_ROW_BUCKET = 2048
# From this height on, every GPU uses one tensor core instruction, and so one order of adding.
_MIN_DETERMINISTIC_BLOCK_M = 64
# These are BLOCK_M and BLOCK_N, from the most efficient tile to the one that gives the most programs.
_TILE_SIZES = ((128, 256), (128, 128), (128, 64), (64, 128), (64, 64), (64, 32))
_MAX_SPLIT_K = 8
_MIN_STEPS_PER_SPLIT = 4
# With no more shared memory than this, two programs fit on an SM.
_SMALL_TILE_SHARED_MEMORY = 96 << 10


def dense_tiles(kernel: str, num_rows: int, weights: StackedWeights, context: LaunchContext) -> Tiles:
    """The tiles include SPLIT_K, the number of programs that share the columns of the weight."""
    rows = _bucket(num_rows)
    tiles = _default_tiles(rows, weights.num_matrices, weights, context, can_split=not context.deterministic)
    if context.deterministic:
        return tiles | {"SPLIT_K": 1}
    num_programs = _count_programs(rows, weights.num_matrices, weights, tiles["BLOCK_M"], tiles["BLOCK_N"])
    num_steps = weights.num_columns // tiles["BLOCK_K"]
    num_splits = min(2 * context.device.num_sms // num_programs, num_steps // _MIN_STEPS_PER_SPLIT, _MAX_SPLIT_K)
    tiles["SPLIT_K"] = max(num_splits, 1) if tiles["BLOCK_M"] <= 64 else 1
    return context.tile_table.choose(kernel, _shape(rows, weights, context), tiles)


def grouped_tiles(
    num_tokens: int, top_k: int, num_experts: int, weights: StackedWeights, context: LaunchContext
) -> Tiles:
    """`num_experts` counts those of all the workers."""
    rows = _bucket(num_tokens)
    num_pairs = rows * top_k
    num_busy_experts = cdiv(min(num_pairs, num_experts) * weights.num_matrices, num_experts)
    tiles = _default_tiles(cdiv(num_pairs, num_experts), num_busy_experts, weights, context, can_split=False)
    if context.deterministic:
        return tiles
    shape = _shape(rows, weights, context) | {"top_k": top_k, "num_experts": num_experts}
    return context.tile_table.choose("grouped_matmul", shape, tiles)


def _bucket(num_rows: int) -> int:
    return min(next_power_of_2(num_rows), _MAX_ROW_BUCKET)


def _shape(rows: int, weights: StackedWeights, context: LaunchContext) -> dict[str, int | str | None]:
    return {
        "rows": rows,
        "N": weights.output_size,
        "K": weights.num_columns,
        "num_matrices": weights.num_matrices,
        "dtype": context.dtype_name,
        "quant": weights.kind,
        "group_size": weights.group_size,
        "has_perm": int(weights.perm is not None),
    }


def _count_programs(rows: int, num_matrices: int, weights: StackedWeights, block_m: int, block_n: int) -> int:
    return num_matrices * cdiv(rows, block_m) * cdiv(weights.output_size, block_n)


def _default_tiles(
    rows: int, num_matrices: int, weights: StackedWeights, context: LaunchContext, *, can_split: bool
) -> Tiles:
    """Takes the first tile size that keeps nearly all the SMs busy, when each matrix multiplies this many rows."""
    candidates = _tile_sizes(rows, weights, context)
    for block_m, block_n in candidates:
        fills_gpu = _count_programs(rows, num_matrices, weights, block_m, block_n) >= 0.9 * context.device.num_sms
        # Splitting K reads the input less often than a narrower tile would.
        if fills_gpu or (can_split and block_n <= 64):
            break
    block_k = _block_k(block_m, weights, context)
    return {
        "BLOCK_M": block_m,
        "BLOCK_N": block_n,
        "BLOCK_K": block_k,
        "num_warps": _num_warps(block_m * block_n, weights, context),
        "num_stages": _num_stages(block_m, block_n, block_k, weights, context),
    }


def _tile_sizes(rows: int, weights: StackedWeights, context: LaunchContext) -> list[tuple[int, int]]:
    """Returns those that the registers can hold, and that are not much larger than the output."""
    max_block_m = max(_bucket(rows), _MIN_DETERMINISTIC_BLOCK_M if context.deterministic else 16)
    max_block_n = max(_bucket(weights.output_size), 32)
    if context.dtype == torch.float32:
        # float32 uses no tensor cores.
        max_area = 64 * 64
    elif _scales_each_step(weights) or weights.perm is not None:
        # These need a second accumulator, or a pointer for each element of the input.
        max_area = 128 * 64
    elif weights.kind or context.device.capability != (9, 0):
        # The widest tile would spill registers with dequantising, and on other GPUs than Hopper.
        max_area = 128 * 128
    else:
        max_area = 128 * 256
    if max_block_m < 64:
        return [(max_block_m, block_n) for block_n in (64, 32) if block_n <= max_block_n]
    return [(m, n) for m, n in _TILE_SIZES if m <= max_block_m and n <= max_block_n and m * n <= max_area]


def _scales_each_step(weights: StackedWeights) -> bool:
    return weights.kind == "int4" or (weights.kind in ("int8", "float8") and not weights.has_one_group)


def _block_k(block_m: int, weights: StackedWeights, context: LaunchContext) -> int:
    """Batch-invariant tiles are never low, so for them this depends on the weight alone."""
    block_k = 128 if block_m < _MIN_DETERMINISTIC_BLOCK_M else 64
    if context.dtype == torch.float32:
        # Without tensor cores, a thread holds whole rows of both operands in its registers.
        block_k = 32
    if _scales_each_step(weights) and not weights.has_one_group:
        # All the columns of a step must share one scale.
        return math.gcd(weights.group_size, block_k)
    return block_k


def _num_warps(tile_area: int, weights: StackedWeights, context: LaunchContext) -> int:
    """With more warps, each needs fewer registers."""
    if context.dtype == torch.float32:
        return 8
    return 8 if tile_area >= (64 * 64 if weights.kind else 128 * 128) else 4


def _num_stages(block_m: int, block_n: int, block_k: int, weights: StackedWeights, context: LaunchContext) -> int:
    """A small tile loads further ahead, as it takes little time to multiply."""
    item_size = context.dtype.itemsize
    stage_bytes = block_k * (block_m * item_size + block_n * weights.values.element_size())
    is_large = block_m > 64
    available = context.device.shared_memory if is_large else _SMALL_TILE_SHARED_MEMORY
    if weights.kind:
        # The dequantised tile may pass through shared memory too.
        available -= 2 * block_n * block_k * item_size
    return max(2, min(available // stage_bytes, 4 if is_large else 6))
