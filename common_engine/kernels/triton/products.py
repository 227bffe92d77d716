"""Ways to compute x @ weight.T, with float32 sums and a result of the wanted type."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from common_engine.kernels.triton.common import count_tiles, find_run
from common_engine.kernels.triton.matrices import Matrices, multiply_tile

_ROWS, _FEW_ROWS = 64, 16
# Below this many outputs, wide tiles would leave processors idle in a small step.
_MANY_OUTPUTS = 16384


class Products(NamedTuple):
    """With `deterministic` the tiles depend on the weight alone, so a row's result does not depend on the batch."""

    dtype: torch.dtype
    deterministic: bool

    def plain(self, x: torch.Tensor, weight: Matrices, dtype: torch.dtype) -> torch.Tensor:
        if weight.kind is None and not self.deterministic:
            return _library_product(x, weight.values[0], dtype)
        out, tiles = x.new_empty(len(x), weight.outputs, dtype=dtype), self._tiles(len(x), weight)
        grid = triton.cdiv(len(x), tiles["M"]), triton.cdiv(weight.outputs, tiles["N"])
        _product[grid](x, out, len(x), *weight.tensors, **weight.constants, **tiles)
        return out

    def by_slot(
        self, x: torch.Tensor, weights: Matrices, slots: torch.Tensor, *, residual: torch.Tensor
    ) -> torch.Tensor:
        """Each row takes the matrix of its slot, and one in slot 0 takes none."""
        tiles = self._tiles(len(x), weights)
        grid = triton.cdiv(len(x), tiles["M"]), triton.cdiv(weights.outputs, tiles["N"]), len(weights.values)
        _product_by_slot[grid](x, residual, len(x), slots, *weights.tensors, **weights.constants, **tiles)
        return residual

    def grouped(
        self, x: torch.Tensor, weights: Matrices, starts: torch.Tensor, members: torch.Tensor, dtype: torch.dtype
    ) -> torch.Tensor:
        """Matrix m yields the rows members[starts[m]:starts[m + 1]], and other rows are 0.

        If x has fewer rows than the result, each serves several neighbours.
        """
        count, out = len(weights.values), x.new_zeros(len(members), weights.outputs, dtype=dtype)
        tiles = self._tiles(len(members) // count, weights)
        grid = count_tiles(len(members), count, tiles["M"]), triton.cdiv(weights.outputs, tiles["N"])
        _grouped_product[grid](
            *(x, out, starts, count, members, *weights.tensors),
            **weights.constants,
            **tiles,
            SHARE=len(members) // len(x),
        )
        return out

    def _tiles(self, rows: int, weight: Matrices) -> dict[str, int]:
        is_wide = weight.outputs >= _MANY_OUTPUTS
        # A quantised product keeps a second tile of sums.
        columns = (64 if weight.kind else 128) if is_wide else 32
        return {"M": _ROWS if self.deterministic or rows > _FEW_ROWS else _FEW_ROWS, "N": columns, "num_stages": 3}


def _library_product(x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """cuBLAS, whose order of summing depends on the number of rows."""
    if dtype == x.dtype or x.device.type == "cpu":  # torch has no wider result there
        return torch.mm(x, weight.T).to(dtype)
    return torch.mm(x, weight.T, out_dtype=dtype)


@triton.jit(do_not_specialize=["count"])
def _product(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ORDERED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    rows, outputs = (
        (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)[:, None],
        tl.program_id(1) * N + tl.arange(0, N),
    )
    sums = multiply_tile(
        x + rows * INPUTS,
        rows < count,
        outputs,
        tl.zeros_like(count),
        values,
        scales,
        order,
        OUTPUTS,
        COLUMNS,
        K,
        KIND,
        GROUP,
        ORDERED,
    )
    tl.store(out + rows * OUTPUTS + outputs[None, :], sums, (rows < count) & (outputs < OUTPUTS)[None, :])


@triton.jit(do_not_specialize=["count", "slots"])
def _product_by_slot(
    x: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    slots: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ORDERED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
) -> None:
    rows, outputs = (
        (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)[:, None],
        tl.program_id(1) * N + tl.arange(0, N),
    )
    matrix = tl.program_id(2)
    is_own = tl.load(slots + rows, rows < count, other=0) == matrix + 1
    if tl.max(is_own.to(tl.int32)) == 0:
        return
    sums = multiply_tile(
        x + rows * INPUTS, is_own, outputs, matrix, values, scales, order, OUTPUTS, COLUMNS, K, KIND, GROUP, ORDERED
    )
    places, mask = out + rows * OUTPUTS + outputs[None, :], is_own & (outputs < OUTPUTS)[None, :]
    sums += tl.load(places, mask, other=0.0).to(tl.float32)
    tl.debug_barrier()  # a value may be read by several threads, and each must read before any writes
    tl.store(places, sums, mask)


@triton.jit(do_not_specialize=["count"])
def _grouped_product(
    x: tl.tensor,
    out: tl.tensor,
    starts: tl.tensor,
    count: tl.tensor,
    members: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor,
    order: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    COLUMNS: tl.constexpr,
    K: tl.constexpr,
    KIND: tl.constexpr,
    GROUP: tl.constexpr,
    ORDERED: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    SHARE: tl.constexpr,
) -> None:
    matrix, first = find_run(starts, count, tl.program_id(0), M, 1)
    start, end = tl.load(starts + matrix) + first, tl.load(starts + matrix + 1)
    if (first < 0) | (start >= end):
        return
    places, outputs = (start + tl.arange(0, M))[:, None], tl.program_id(1) * N + tl.arange(0, N)
    rows = tl.load(members + places, places < end, other=0)
    sums = multiply_tile(
        x + rows // SHARE * INPUTS,
        places < end,
        outputs,
        matrix,
        values,
        scales,
        order,
        OUTPUTS,
        COLUMNS,
        K,
        KIND,
        GROUP,
        ORDERED,
    )
    tl.store(out + rows * OUTPUTS + outputs[None, :], sums, (places < end) & (outputs < OUTPUTS)[None, :])
