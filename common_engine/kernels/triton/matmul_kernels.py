"""Triton kernels for x @ weight.T that accumulate in float32: dense, per head, per LoRA slot, and grouped by expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from common_engine.kernels.triton.common import dot_accumulate, is_last_to_finish
from common_engine.kernels.triton.dequantize import decode, is_within, load_dequantized, load_values
from common_engine.kernels.triton.elementwise import store_or_add
from common_engine.kernels.triton.launch_context import NUM_COUNTERS, LaunchContext
from common_engine.kernels.triton.matmul_tiles import dense_tiles, grouped_tiles
from common_engine.kernels.triton.weights import StackedWeights
from common_engine.support.math import cdiv, next_power_of_2

# Programs that run together cover this many tiles of rows, so that both operands stay in the L2 cache.
_GROUP_M = tl.constexpr(8)


class ExpertRows(NamedTuple):
    """Describes `top_k` rows for each token, sorted by expert. The rows after the last expert's are unused."""

    starts: torch.Tensor  # int32 [num_local_experts + 1]
    top_k: int
    num_experts: int  # of all the workers


def dense_matmul(
    x: torch.Tensor,
    weights: StackedWeights,
    context: LaunchContext,
    *,
    out: torch.Tensor,
    bias: torch.Tensor | None = None,
    add_to_out: bool = False,
    lora_indices: torch.Tensor | None = None,
) -> torch.Tensor:
    """Multiplies a view by the matrices, whose inputs lie side by side in `x`, as their outputs do in `out`.

    With `lora_indices`, each row is multiplied only by the matrix of its slot instead, and rows in slot 0 are skipped.
    """
    num_rows = len(x)
    tiles = dense_tiles("dense_matmul" if lora_indices is None else "lora_matmul", num_rows, weights, context)
    num_tiles = cdiv(num_rows, tiles["BLOCK_M"]) * cdiv(weights.output_size, tiles["BLOCK_N"])
    num_splits = max(tiles["SPLIT_K"], 1) if num_tiles * weights.num_matrices <= NUM_COUNTERS else 1
    # Here `out` stands in for a tensor that is absent, since a kernel needs a pointer anyway.
    _dense_matmul[num_tiles, num_splits, weights.num_matrices](
        x,
        out,
        out if bias is None else bias,
        out if lora_indices is None else lora_indices,
        out.new_empty(num_splits, *out.shape, dtype=torch.float32) if num_splits > 1 else out,
        context.counters,
        num_rows,
        *weights.tensors,
        **weights.constants,
        **tiles | {"SPLIT_K": num_splits},
        INPUT_SIZE=weights.input_size,
        X_STRIDE=x.stride(0),
        OUT_STRIDE=out.shape[1],
        HAS_BIAS=bias is not None,
        ADD_TO_OUT=add_to_out,
        IS_LORA=lora_indices is not None,
        # The compiler might fuse a scale and a bias into one rounding for some tiles, and not for others.
        enable_fp_fusion=not context.deterministic,
    )
    return out


def grouped_matmul(x: torch.Tensor, weights: StackedWeights, rows: ExpertRows, context: LaunchContext) -> torch.Tensor:
    """Multiplies each expert's rows by its matrix. The unused rows of the result are left uninitialised."""
    num_rows = len(x)
    out = x.new_empty(num_rows, weights.output_size)
    tiles = grouped_tiles(num_rows // rows.top_k, rows.top_k, rows.num_experts, weights, context)
    # Each expert's last tile may be partly empty, but no tile is wholly so.
    max_row_tiles = min(num_rows // tiles["BLOCK_M"] + weights.num_matrices, num_rows)
    _grouped_matmul[max_row_tiles * cdiv(weights.output_size, tiles["BLOCK_N"]),](
        x,
        out,
        rows.starts,
        *weights.tensors,
        **weights.constants,
        **tiles,
        INPUT_SIZE=weights.input_size,
        NUM_EXPERTS=weights.num_matrices,
        BLOCK_EXPERTS=next_power_of_2(weights.num_matrices),
    )
    return out


@triton.jit
def _find_tile(N: tl.constexpr, BLOCK_N: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Returns this program's tile of rows, and its columns of the output."""
    NUM_COLUMN_TILES: tl.constexpr = (N + BLOCK_N - 1) // BLOCK_N
    first_row_tile = tl.program_id(0) // (_GROUP_M * NUM_COLUMN_TILES) * _GROUP_M
    group_height = tl.minimum(tl.num_programs(0) // NUM_COLUMN_TILES - first_row_tile, _GROUP_M)
    index = tl.program_id(0) % (_GROUP_M * NUM_COLUMN_TILES)
    return first_row_tile + index % group_height, index // group_height * BLOCK_N + tl.arange(0, BLOCK_N)


@triton.jit
def _matmul_tile(
    x_rows: tl.tensor,  # [BLOCK_M, 1], pointers to the start of each row
    row_mask: tl.tensor,
    offs_n: tl.tensor,  # [BLOCK_N]
    n_mask: tl.tensor,  # [BLOCK_N, 1]
    matrix: tl.tensor,  # an index into the stack
    first_step: tl.tensor,  # A step is BLOCK_K columns of the weight.
    end_step: tl.tensor,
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
    """Returns one float32 tile of x @ weight.T, over a range of the weight's columns.

    Quantised values enter the dot product unscaled, which is exact in every dtype, and its result is scaled. FP4 times
    its group's scale is exact too, within the dtype's range, so that enters scaled. A row's scale is left to the end.
    """
    IS_FLOAT4: tl.constexpr = QUANT == "nvfp4" or QUANT == "mxfp4"
    dtype: tl.constexpr = x_rows.dtype.element_ty
    weight_rows = (matrix.to(tl.int64) * N + offs_n)[:, None]
    acc = tl.zeros([x_rows.shape[0], offs_n.shape[0]], tl.float32)
    for step in range(first_step, end_step):
        k_start = step * BLOCK_K
        offs_k = (k_start + tl.arange(0, BLOCK_K))[None, :]
        k_mask = is_within(offs_k, K, BLOCK_K)
        x_columns = tl.load(perm + matrix * K + offs_k, k_mask, other=0) if HAS_PERM else offs_k
        x = tl.load(x_rows + x_columns, row_mask & k_mask, other=0.0)
        if QUANT is None:
            tile = load_values(values, weight_rows, n_mask, k_start, K, BLOCK_K, QUANT)
            acc = dot_accumulate(x, tl.trans(tile), acc)
        elif IS_FLOAT4 or QUANT == "int4pack":
            tile = load_dequantized(values, scales, weight_rows, n_mask, k_start, N, K, BLOCK_K, QUANT, GROUP_SIZE)
            acc = dot_accumulate(x, tl.trans(tile.to(dtype)), acc)
        else:
            tl.static_assert(GROUP_SIZE >= K or GROUP_SIZE % BLOCK_K == 0, "A step must lie within one group.")
            tile = load_values(values, weight_rows, n_mask, k_start, K, BLOCK_K, QUANT)
            group = 0 if GROUP_SIZE >= K else k_start // GROUP_SIZE
            stored_scales = tl.load(scales + weight_rows * ((K + GROUP_SIZE - 1) // GROUP_SIZE) + group, n_mask, 0.0)
            unscaled, factors = decode(tile, stored_scales, QUANT, dtype)
            if GROUP_SIZE >= K and QUANT != "int4":
                acc = dot_accumulate(x, tl.trans(unscaled), acc)
            else:
                step_sums = dot_accumulate(x, tl.trans(unscaled), tl.zeros_like(acc))
                acc = tl.fma(step_sums, tl.broadcast_to(tl.trans(factors), acc.shape), acc)
    if IS_FLOAT4:
        acc *= tl.trans(tl.load(row_scales + weight_rows, n_mask, other=0.0))
    elif GROUP_SIZE >= K and (QUANT == "int8" or QUANT == "float8"):
        acc *= tl.trans(tl.load(scales + weight_rows, n_mask, other=0.0))
    return acc


@triton.jit(do_not_specialize=["lora_indices", "num_rows"])
def _dense_matmul(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    lora_indices: tl.tensor,
    partial_sums: tl.tensor,
    counters: tl.tensor,
    num_rows: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    perm: tl.tensor,
    row_scales: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    QUANT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HAS_PERM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    SPLIT_K: tl.constexpr,
    INPUT_SIZE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
    IS_LORA: tl.constexpr,
) -> None:
    """Each program handles one split of one output tile of one matrix. The last split to finish adds them all."""
    row_tile, offs_n = _find_tile(N, BLOCK_N)
    n_mask = is_within(offs_n, N, BLOCK_N)
    split = tl.program_id(1)
    matrix = tl.program_id(2)
    rows = (row_tile * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    row_mask = rows < num_rows
    x_rows = x + rows * X_STRIDE
    out_offsets = rows * OUT_STRIDE + offs_n[None, :]
    if IS_LORA:
        row_mask = tl.load(lora_indices + rows, row_mask, other=0) == matrix + 1
        if tl.max(row_mask.to(tl.int32)) == 0:
            return
    else:
        x_rows += matrix * INPUT_SIZE
        out_offsets += matrix * N
    NUM_STEPS: tl.constexpr = (K + BLOCK_K - 1) // BLOCK_K
    acc = _matmul_tile(
        x_rows,
        row_mask,
        offs_n,
        n_mask[:, None],
        matrix,
        split * NUM_STEPS // SPLIT_K if SPLIT_K > 1 else 0,
        (split + 1) * NUM_STEPS // SPLIT_K if SPLIT_K > 1 else NUM_STEPS,
        values,
        scales,
        perm,
        row_scales,
        N,
        K,
        BLOCK_K,
        QUANT,
        GROUP_SIZE,
        HAS_PERM,
    )
    out_mask = row_mask & n_mask[None, :]
    if SPLIT_K > 1:
        split_stride = num_rows.to(tl.int64) * OUT_STRIDE
        tl.store(partial_sums + split * split_stride + out_offsets, acc, out_mask)
        if not is_last_to_finish(counters + matrix * tl.num_programs(0) + tl.program_id(0), SPLIT_K):
            return
        acc = tl.zeros_like(acc)
        for other in tl.static_range(SPLIT_K):
            acc += tl.load(partial_sums + other * split_stride + out_offsets, out_mask, 0.0, cache_modifier=".cg")
    if HAS_BIAS:
        acc += tl.load(bias + offs_n, n_mask, other=0.0).to(tl.float32)[None, :]
    if ADD_TO_OUT and out.dtype.element_ty == tl.float32:
        # Loading a large tile would take too many registers. Each element gets one term, so no order is in question.
        tl.atomic_add(out + out_offsets, acc, out_mask, sem="relaxed")
    else:
        store_or_add(out + out_offsets, acc, out_mask, ADD_TO_OUT)


@triton.jit
def _grouped_matmul(
    x: tl.tensor,
    out: tl.tensor,
    expert_starts: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    perm: tl.tensor,
    row_scales: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    QUANT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HAS_PERM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    INPUT_SIZE: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """Each program handles one output tile of one expert. The experts' tiles of rows are numbered in order."""
    row_tile, offs_n = _find_tile(N, BLOCK_N)
    n_mask = is_within(offs_n, N, BLOCK_N)
    experts = tl.arange(0, BLOCK_EXPERTS)
    starts = tl.load(expert_starts + experts, experts < NUM_EXPERTS, other=0)
    ends = tl.load(expert_starts + experts + 1, experts < NUM_EXPERTS, other=0)
    tile_counts = tl.cdiv(ends - starts, BLOCK_M)
    is_earlier = tl.cumsum(tile_counts, 0) <= row_tile
    expert = tl.sum(is_earlier.to(tl.int32), 0)
    if expert >= NUM_EXPERTS:
        return
    tile_in_expert = row_tile - tl.sum(tl.where(is_earlier, tile_counts, 0), 0)
    rows = (tl.load(expert_starts + expert) + tile_in_expert * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    row_mask = rows < tl.load(expert_starts + expert + 1)
    acc = _matmul_tile(
        x + rows * INPUT_SIZE,
        row_mask,
        offs_n,
        n_mask[:, None],
        expert,
        0,
        (K + BLOCK_K - 1) // BLOCK_K,
        values,
        scales,
        perm,
        row_scales,
        N,
        K,
        BLOCK_K,
        QUANT,
        GROUP_SIZE,
        HAS_PERM,
    )
    tl.store(out + rows * N + offs_n[None, :], acc, row_mask & n_mask[None, :])
