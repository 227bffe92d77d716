"""Norms, activations and RoPE, as kernels of their own. Their inputs may be ranges of a tensor's columns."""

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import Activation, AttentionMetadata, RMSNormParams
from common_engine.kernels.triton.common import count_tiles, find_span, load_span
from common_engine.support.math import cdiv, next_power_of_2

_ACTIVATION_TILE = 1024


def normalize(
    x: torch.Tensor,
    norm: RMSNormParams,
    *,
    group_size: int = 0,
    bias: torch.Tensor | None = None,
    out: torch.Tensor | None = None,
    add_to_out: bool = False,
) -> torch.Tensor:
    num_tokens, num_columns = x.shape
    group_size = group_size or num_columns
    if out is None:
        out = x.new_empty(x.shape, dtype=torch.float32)
    tile = next_power_of_2(group_size)
    _normalize[num_tokens, num_columns // group_size](
        x,
        norm.weight,
        norm.weight if bias is None else bias,  # The kernel needs a pointer even if it does not read it.
        out,
        norm.eps,
        X_STRIDE=x.stride(0),
        OUT_STRIDE=out.stride(0),
        GROUP_SIZE=group_size,
        TILE=tile,
        IS_LAYER_NORM=bias is not None,
        ADD_TO_OUT=add_to_out,
        num_warps=warps_for_row(tile),
    )
    return out


def warps_for_row(tile: int) -> int:
    """Returns the warps for a program that holds this many values in its registers."""
    return min(max(tile // 512, 4), 16)


def matmul_input(x: torch.Tensor, norm: RMSNormParams | None, dtype: torch.dtype) -> torch.Tensor:
    """Returns norm(x) in the dtype that a matmul takes."""
    return normalize(x, norm, out=x.new_empty(x.shape, dtype=dtype)) if norm else x.to(dtype)


def activate(
    x: torch.Tensor, activation: Activation, *, up: torch.Tensor | None = None, residual: torch.Tensor | None = None
) -> torch.Tensor:
    shape = x.shape if up is None else up.shape
    out = x.new_empty(shape, dtype=torch.float32) if residual is None else residual
    _launch_activate(x, activation, up, out, add_to_out=residual is not None)
    return out


def activate_matmul_output(x: torch.Tensor, activation: Activation, residual: torch.Tensor | None) -> torch.Tensor:
    """Keeps the dtype, or adds to a `residual`. With a gated activation, `x` has the gate in its first half."""
    gate, up = x.chunk(2, dim=1) if activation.is_gated else (x, None)
    out = x.new_empty(gate.shape) if residual is None else residual
    _launch_activate(gate, activation, up, out, add_to_out=residual is not None)
    return out


def _launch_activate(
    x: torch.Tensor, activation: Activation, up: torch.Tensor | None, out: torch.Tensor, *, add_to_out: bool
) -> None:
    num_tokens, num_columns = out.shape
    _activate[num_tokens, cdiv(num_columns, _ACTIVATION_TILE)](
        x,
        x if up is None else up,
        out,
        activation.alpha,
        activation.limit,
        X_STRIDE=x.stride(0),
        X_STEP=0 if x.shape[1] == 1 else 1,
        UP_STRIDE=0 if up is None else up.stride(0),
        NUM_COLUMNS=num_columns,
        FUNCTION=activation.function,
        HAS_UP=up is not None,
        ADD_TO_OUT=add_to_out,
        TILE=_ACTIVATION_TILE,
    )


def rotate(
    x: torch.Tensor,
    head_dim: int,
    metadata: AttentionMetadata,
    cos_sin_cache: torch.Tensor,
    *,
    position_step: int = 1,
    inverse: bool = False,
) -> None:
    num_spans = len(metadata.spans)
    half_dim = cos_sin_cache.shape[1] // 2
    _rotate[count_tiles(len(x), num_spans, tile_tokens=1), x.shape[1] // head_dim](
        x,
        cos_sin_cache,
        metadata.spans,
        num_spans,
        X_STRIDE=x.stride(0),
        HEAD_DIM=head_dim,
        HALF_DIM=half_dim,
        BLOCK_HALF=next_power_of_2(half_dim),
        POSITION_STEP=position_step,
        INVERSE=inverse,
        num_warps=1,
    )


@triton.jit
def _normalize(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    X_STRIDE: tl.constexpr,
    OUT_STRIDE: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    IS_LAYER_NORM: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
) -> None:
    """Each program normalises one group of one row."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * GROUP_SIZE + tl.arange(0, TILE)
    mask = tl.arange(0, TILE) < GROUP_SIZE
    values = tl.load(x + row * X_STRIDE + columns, mask, other=0.0).to(tl.float32)
    if IS_LAYER_NORM:
        values = tl.where(mask, values - tl.sum(values, 0) / GROUP_SIZE, 0.0)
    values = values * tl.rsqrt(tl.sum(values * values, 0) / GROUP_SIZE + eps) * tl.load(weight + columns, mask)
    if IS_LAYER_NORM:
        values += tl.load(bias + columns, mask)
    store_or_add(out + row * OUT_STRIDE + columns, values, mask, ADD_TO_OUT)


@triton.jit
def _activate(
    x: tl.tensor,
    up: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    X_STRIDE: tl.constexpr,
    X_STEP: tl.constexpr,  # This is 0 if one value of x serves a whole row.
    UP_STRIDE: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    FUNCTION: tl.constexpr,
    HAS_UP: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < NUM_COLUMNS
    values = tl.load(x + row * X_STRIDE + columns * X_STEP, mask, other=0.0).to(tl.float32)
    factors = tl.load(up + row * UP_STRIDE + columns, mask, other=0.0).to(tl.float32) if HAS_UP else values
    values = apply_activation(values, factors, alpha, limit, FUNCTION, HAS_UP)
    store_or_add(out + row * NUM_COLUMNS + columns, values, mask, ADD_TO_OUT)


@triton.jit
def apply_activation(
    values: tl.tensor,
    factors: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    FUNCTION: tl.constexpr,
    HAS_UP: tl.constexpr,
) -> tl.tensor:
    """Computes an `Activation` in float32. `factors` are the up values of a gated one."""
    if FUNCTION == "silu":
        values *= tl.sigmoid(values)
    elif FUNCTION == "gelu":
        values *= 0.5 + 0.5 * tl.erf(values * 0.7071067812)
    elif FUNCTION == "gelu_tanh":
        # This and the soft cap use tanh(y) = 2 * sigmoid(2y) - 1.
        values *= tl.sigmoid(1.5957691216 * (values + 0.044715 * values * values * values))
    elif FUNCTION == "sigmoid":
        values = tl.sigmoid(values)
    elif FUNCTION == "relu":
        values = tl.where(values < 0, 0.0, values)
    elif FUNCTION == "relu2":
        values = tl.where(values < 0, 0.0, values * values)
    elif FUNCTION == "swiglu_oai":
        values = tl.where(values > limit, limit, values)
        values *= tl.sigmoid(alpha * values)
    elif FUNCTION == "clamped_silu":
        values = tl.where(values > limit, limit, values)
        values *= tl.sigmoid(values)
    elif FUNCTION == "soft_cap":
        values = (2 * tl.sigmoid(values * (2 / limit)) - 1) * limit
    else:
        values *= alpha
    if HAS_UP:
        if FUNCTION == "swiglu_oai" or FUNCTION == "clamped_silu":
            factors = tl.minimum(tl.maximum(factors, -limit), limit)
        if FUNCTION == "swiglu_oai":
            factors += 1
        values *= factors
    return values


@triton.jit
def load_row(
    row: tl.tensor,
    columns: tl.tensor,
    mask: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    SIZE: tl.constexpr,
    HAS_NORM: tl.constexpr,
) -> tl.tensor:
    """Returns a whole row in float32, after an optional RMS norm."""
    values = tl.load(row + columns, mask, other=0.0).to(tl.float32)
    if HAS_NORM:
        values *= tl.rsqrt(tl.sum(values * values) / SIZE + eps) * tl.load(norm_weight + columns, mask, other=0.0)
    return values


@triton.jit
def store_or_add(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor, ADD: tl.constexpr) -> None:
    if ADD:
        values += tl.load(pointers, mask, other=0.0).to(tl.float32)
    # Several threads hold the same element of a small tile, and all must read it before any overwrites it.
    tl.debug_barrier()
    tl.store(pointers, values, mask)


@triton.jit(do_not_specialize=["spans", "num_spans"])
def _rotate(
    x: tl.tensor,
    cos_sin_cache: tl.tensor,
    spans: tl.tensor,
    num_spans: tl.tensor,
    X_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HALF_DIM: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    POSITION_STEP: tl.constexpr,
    INVERSE: tl.constexpr,
) -> None:
    """Each program rotates one head of one token."""
    span_index, token = find_span(spans, num_spans, tl.program_id(0), 1)
    first_row, query_len, first_position, _ = load_span(spans, span_index)
    if token >= query_len:
        return
    dims = tl.arange(0, BLOCK_HALF)
    mask = dims < HALF_DIM
    head = x + (first_row + token).to(tl.int64) * X_STRIDE + tl.program_id(1) * HEAD_DIM + dims
    position = (first_position + token) // POSITION_STEP * POSITION_STEP
    cos_sin = cos_sin_cache + position.to(tl.int64) * (2 * HALF_DIM) + dims
    x1 = tl.load(head, mask)
    x2 = tl.load(head + HALF_DIM, mask)
    cos = tl.load(cos_sin, mask)
    sin = tl.load(cos_sin + HALF_DIM, mask)
    if INVERSE:
        sin = -sin
    store_or_add(head, x1 * cos - x2 * sin, mask, False)
    tl.store(head + HALF_DIM, x2 * cos + x1 * sin, mask)
