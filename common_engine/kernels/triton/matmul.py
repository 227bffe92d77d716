"""Kernels for x @ weight.T that accumulate in float32: dense, per-token LoRA, and grouped by expert."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from common_engine.kernels.triton.common import count_tiles, find_span
from common_engine.kernels.triton.elementwise import store_or_add
from common_engine.kernels.triton.weights import StackedWeights, matmul_tile

_BLOCK_M = 64
_SMALL_BLOCK_M = 16
# With fewer outputs than this, wide tiles would leave SMs idle in a small batch.
_LARGE_OUTPUT_SIZE = 16384


class Matmul(NamedTuple):
    """Launches the kernels. With `deterministic`, tile sizes depend only on the weight, so they are batch-invariant."""

    dtype: torch.dtype
    deterministic: bool

    def dense(
        self,
        x: torch.Tensor,
        weight: StackedWeights,
        bias: torch.Tensor | None,
        residual: torch.Tensor | None,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        if weight.kind is None and not self.deterministic:
            return _cublas_matmul(x, weight.values[0], bias, residual, out_dtype)
        num_tokens = len(x)
        out = x.new_empty(num_tokens, weight.output_size, dtype=out_dtype) if residual is None else residual
        tiles = self._choose_tiles(num_tokens, weight)
        grid = (triton.cdiv(num_tokens, tiles["BLOCK_M"]), triton.cdiv(weight.output_size, tiles["BLOCK_N"]))
        _dense_matmul[grid](
            x,
            out,
            out if bias is None else bias,
            num_tokens,
            *weight.tensors,
            **weight.constants,
            **tiles,
            HAS_BIAS=bias is not None,
            ADD_TO_OUT=residual is not None,
        )
        return out

    def add_lora(
        self, x: torch.Tensor, weights: StackedWeights, lora_indices: torch.Tensor, *, out: torch.Tensor
    ) -> None:
        """Multiplies each row by the matrix of its LoRA slot, and adds that to `out`. Rows in slot 0 are skipped."""
        num_tokens = len(x)
        num_slots = len(weights.values)
        tiles = self._choose_tiles(num_tokens, weights)
        grid = (
            triton.cdiv(num_tokens, tiles["BLOCK_M"]),
            triton.cdiv(weights.output_size, tiles["BLOCK_N"]),
            num_slots,
        )
        _lora_matmul[grid](x, out, num_tokens, lora_indices, *weights.tensors, **weights.constants, **tiles)

    def grouped(
        self,
        x: torch.Tensor,
        weights: StackedWeights,
        expert_starts: torch.Tensor,
        sorted_rows: torch.Tensor,
        out_dtype: torch.dtype,
    ) -> torch.Tensor:
        """Runs a grouped GEMM: expert e computes the output rows sorted_rows[expert_starts[e]:expert_starts[e + 1]].

        The other rows are 0. If `x` has fewer rows than the output, each is the input of several consecutive ones.
        """
        num_experts = len(weights.values)
        num_rows = len(sorted_rows)
        out = x.new_zeros(num_rows, weights.output_size, dtype=out_dtype)
        tiles = self._choose_tiles(num_rows // num_experts, weights)
        grid = (
            count_tiles(num_rows, num_experts, tiles["BLOCK_M"]),
            triton.cdiv(weights.output_size, tiles["BLOCK_N"]),
        )
        _grouped_matmul[grid](
            x,
            out,
            expert_starts,
            num_experts,
            sorted_rows,
            *weights.tensors,
            **weights.constants,
            **tiles,
            ROWS_PER_INPUT=num_rows // len(x),
        )
        return out

    def _choose_tiles(self, num_rows: int, weight: StackedWeights) -> dict[str, int]:
        block_m = _BLOCK_M if self.deterministic or num_rows > _SMALL_BLOCK_M else _SMALL_BLOCK_M
        if weight.output_size < _LARGE_OUTPUT_SIZE:
            block_n = 32
        elif weight.kind:
            # A quantised matmul needs registers for a second accumulator.
            block_n = 64
        else:
            block_n = 128
        return {"BLOCK_M": block_m, "BLOCK_N": block_n, "num_stages": 3}


def _cublas_matmul(
    x: torch.Tensor,
    weight: torch.Tensor,
    bias: torch.Tensor | None,
    residual: torch.Tensor | None,
    out_dtype: torch.dtype,
) -> torch.Tensor:
    """This is not batch-invariant, because the reduction order of cuBLAS depends on the number of rows."""
    if residual is not None:
        out_dtype = residual.dtype
    if x.is_cpu:
        # On the CPU, where the interpreter runs, torch has no `out_dtype`.
        x, weight = x.to(out_dtype), weight.to(out_dtype)
    widen: dict[str, Any] = {} if out_dtype == x.dtype else {"out_dtype": out_dtype}
    if residual is not None:
        if bias is not None:
            residual += bias
        return torch.addmm(residual, x, weight.T, out=residual, **widen)
    return torch.mm(x, weight.T, **widen) if bias is None else torch.addmm(bias, x, weight.T, **widen)


@triton.jit(do_not_specialize=["num_tokens"])
def _dense_matmul(
    x: tl.tensor,
    out: tl.tensor,
    bias: tl.tensor,
    num_tokens: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    perm: tl.tensor,
    row_scales: tl.tensor,
    INPUT_SIZE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    QUANT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HAS_PERM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    x_rows = x + rows * INPUT_SIZE
    row_mask = rows < num_tokens
    matrix = tl.zeros_like(num_tokens)
    acc = matmul_tile(
        x_rows, row_mask, offs_n, matrix, values, scales, perm, row_scales, N, K, BLOCK_K, QUANT, GROUP_SIZE, HAS_PERM
    )
    if HAS_BIAS:
        acc += tl.load(bias + offs_n, offs_n < N, other=0.0)[None, :]
    store_or_add(out + rows * N + offs_n[None, :], acc, row_mask & (offs_n < N)[None, :], ADD_TO_OUT)


@triton.jit(do_not_specialize=["num_tokens", "lora_indices"])
def _lora_matmul(
    x: tl.tensor,
    out: tl.tensor,
    num_tokens: tl.tensor,
    lora_indices: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    perm: tl.tensor,
    row_scales: tl.tensor,
    INPUT_SIZE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    QUANT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HAS_PERM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program handles those rows of one output tile that use one LoRA slot."""
    rows = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    matrix = tl.program_id(2)
    row_mask = tl.load(lora_indices + rows, rows < num_tokens, other=0) == matrix + 1
    if tl.max(row_mask.to(tl.int32)) == 0:
        return
    x_rows = x + rows * INPUT_SIZE
    acc = matmul_tile(
        x_rows, row_mask, offs_n, matrix, values, scales, perm, row_scales, N, K, BLOCK_K, QUANT, GROUP_SIZE, HAS_PERM
    )
    out_pointers = out + rows * N + offs_n[None, :]
    out_mask = row_mask & (offs_n < N)[None, :]
    acc += tl.load(out_pointers, out_mask, other=0.0).to(tl.float32)
    # Several threads may read the same element, and all must read it before any overwrites it.
    tl.debug_barrier()
    tl.store(out_pointers, acc, out_mask)


@triton.jit(do_not_specialize=["num_experts"])
def _grouped_matmul(
    x: tl.tensor,
    out: tl.tensor,
    expert_starts: tl.tensor,
    num_experts: tl.tensor,
    sorted_rows: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    perm: tl.tensor,
    row_scales: tl.tensor,
    INPUT_SIZE: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    BLOCK_K: tl.constexpr,
    QUANT: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    HAS_PERM: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    ROWS_PER_INPUT: tl.constexpr,
) -> None:
    """Each program handles one tile of the rows that were routed to one expert."""
    expert, tile_offset = find_span(expert_starts, num_experts, tl.program_id(0), BLOCK_M, STRIDE=1)
    start = tl.load(expert_starts + expert) + tile_offset
    end = tl.load(expert_starts + expert + 1)
    if (tile_offset < 0) | (start >= end):
        return
    offs_m = (start + tl.arange(0, BLOCK_M))[:, None]
    offs_n = tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N)
    rows = tl.load(sorted_rows + offs_m, offs_m < end, other=0)
    x_rows = x + rows // ROWS_PER_INPUT * INPUT_SIZE
    row_mask = offs_m < end
    acc = matmul_tile(
        x_rows, row_mask, offs_n, expert, values, scales, perm, row_scales, N, K, BLOCK_K, QUANT, GROUP_SIZE, HAS_PERM
    )
    tl.store(out + rows * N + offs_n[None, :], acc, row_mask & (offs_n < N)[None, :])
