"""Two ways to compute x @ weight.T, with float32 sums and a result of the wanted type."""

from collections.abc import Callable

import torch
import triton
import triton.language as tl

from common_engine.kernels.triton.common import multiply_add

Product = Callable[[torch.Tensor, torch.Tensor, torch.dtype], torch.Tensor]
_ROWS, _DEPTH = 64, 64
# Below this many outputs, wide tiles would leave processors idle in a small step.
_MANY_OUTPUTS = 16384


def library_product(x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """cuBLAS, whose order of summing depends on the number of rows."""
    if dtype == x.dtype or x.device.type == "cpu":  # torch has no wider result there
        return torch.mm(x, weight.T).to(dtype)
    return torch.mm(x, weight.T, out_dtype=dtype)


def invariant_product(x: torch.Tensor, weight: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """The tiles depend on the weight alone, so a row's result does not depend on the batch."""
    (outputs, inputs), out = weight.shape, x.new_empty(len(x), len(weight), dtype=dtype)
    columns = 128 if outputs >= _MANY_OUTPUTS else 32
    _product[triton.cdiv(len(x), _ROWS), triton.cdiv(outputs, columns)](
        x, weight, out, len(x), INPUTS=inputs, OUTPUTS=outputs, M=_ROWS, N=columns, K=_DEPTH, num_stages=3
    )
    return out


@triton.jit(do_not_specialize=["count"])
def _product(
    x: tl.tensor,
    weight: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    INPUTS: tl.constexpr,
    OUTPUTS: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
) -> None:
    rows = (tl.program_id(0) * M + tl.arange(0, M)).to(tl.int64)[:, None]
    columns = (tl.program_id(1) * N + tl.arange(0, N)).to(tl.int64)[None, :]
    sums = tl.zeros([M, N], tl.float32)
    for first in range(0, INPUTS, K):
        k = first + tl.arange(0, K)
        left = tl.load(x + rows * INPUTS + k[None, :], (rows < count) & (k[None, :] < INPUTS), other=0.0)
        right = tl.load(weight + columns * INPUTS + k[:, None], (columns < OUTPUTS) & (k[:, None] < INPUTS), other=0.0)
        sums = multiply_add(left, right, sums)
    tl.store(out + rows * OUTPUTS + columns, sums, (rows < count) & (columns < OUTPUTS))
