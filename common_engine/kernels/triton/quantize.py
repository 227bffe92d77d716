"""Quantises a matmul's input to FP8, after an optional RMS norm. No scale spans tokens."""

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import RMSNormParams
from common_engine.kernels.triton.common import to_float8
from common_engine.kernels.triton.elementwise import load_row, warps_for_row
from common_engine.support.math import next_power_of_2

# The interpreter's own conversion does not round to the nearest value.
_IS_INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


def quantize_float8(
    x: torch.Tensor, norm: RMSNormParams | None, *, group_size: int = 0, num_rows: int = 0
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns norm(x) in E4M3, and float32 scales as [num_groups, num_rows]. By default, a row is one group.

    A `group_size` is a power of two that divides the row. Rows of zeros pad `x` up to `num_rows`.
    """
    num_tokens, size = x.shape
    num_rows = num_rows or num_tokens
    tile = next_power_of_2(size)
    out = x.new_empty(num_rows, size, dtype=torch.uint8)
    scales = x.new_empty(size // (group_size or size), num_rows, dtype=torch.float32)
    _quantize_float8[num_rows,](
        x,
        norm.weight if norm else x,  # The kernel needs a pointer even if it does not read it.
        out,
        scales,
        norm.eps if norm else 0.0,
        num_tokens,
        SIZE=size,
        TILE=tile,
        GROUP_TILE=group_size or tile,
        HAS_NORM=norm is not None,
        num_warps=warps_for_row(tile),
    )
    return out.view(torch.float8_e4m3fn), scales


@triton.jit(do_not_specialize=["num_tokens"])
def _quantize_float8(
    x: tl.tensor,
    norm_weight: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    eps: tl.tensor,
    num_tokens: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    HAS_NORM: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    groups = tl.arange(0, TILE // GROUP_TILE)
    columns = groups[:, None] * GROUP_TILE + tl.arange(0, GROUP_TILE)[None, :]
    values = load_row(x + row * SIZE, columns, (columns < SIZE) & (row < num_tokens), norm_weight, eps, SIZE, HAS_NORM)
    # The floor keeps a group of zeros from being divided by zero.
    group_scales = tl.maximum(tl.max(tl.abs(values), 1), 1e-12) / 448
    values *= (1 / group_scales)[:, None]
    encoded = to_float8(values) if _IS_INTERPRETED else values.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    tl.store(out + row * SIZE + columns, encoded, columns < SIZE)
    tl.store(scales + groups * tl.num_programs(0) + row, group_scales, groups * GROUP_TILE < SIZE)
