"""Applies `RopeParams` and writes keys and values to the KV cache. Decode attention inlines the same functions."""

from typing import Any

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import RopeParams
from common_engine.kernels.triton.attention_plan import load_item
from common_engine.kernels.triton.kv_cache import page_offset, row_offsets, store_kv


def rope_arguments(rope: RopeParams, absent: torch.Tensor) -> tuple[Any, ...]:
    """Returns what a kernel takes from `cos_sin_cache` to `mrope_axes`. `absent` stands in for None."""
    return (
        rope.cos_sin_cache if rope.cos_sin_cache.numel() else absent,
        rope.qk_norm.weight if rope.qk_norm else absent,
        rope.qk_norm.eps if rope.qk_norm else 0.0,
        rope.query_scale,
        absent if rope.position_scales is None else rope.position_scales,
        *rope.kv_factors,
        *(rope.mrope or (absent, absent)),
    )


def rope_constants(rope: RopeParams) -> dict[str, int]:
    return {
        "ROTARY_DIM": rope.cos_sin_cache.shape[1],
        "HAS_QK_NORM": rope.qk_norm is not None,
        "HAS_POSITION_SCALES": rope.position_scales is not None,
        "HAS_MROPE": rope.mrope is not None,
    }


@triton.jit
def locate_cos_sin(
    cos_sin_cache: tl.tensor,
    row: tl.tensor,
    position: tl.tensor,
    mrope_positions: tl.tensor,
    mrope_axes: tl.tensor,
    ROTARY_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HAS_MROPE: tl.constexpr,
) -> tl.tensor:
    """Returns a pointer to a token's row of the table. Under multi-axis RoPE, each value of a head has its own."""
    if HAS_MROPE:
        dims = tl.arange(0, BLOCK_D)[None, :]
        axes = tl.load(mrope_axes + dims % (ROTARY_DIM // 2))
        table_rows = tl.load(mrope_positions + 3 * row + axes)
    else:
        table_rows = position
    return cos_sin_cache + table_rows.to(tl.int64) * ROTARY_DIM


@triton.jit
def _norm_and_rope(
    heads: tl.tensor,  # [num_heads, 1], pointers to the start of each head
    head_mask: tl.tensor,
    cos_sin: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HAS_QK_NORM: tl.constexpr,
) -> tl.tensor:
    """Returns the heads after the optional RMS norm and the rotation."""
    HALF_DIM: tl.constexpr = ROTARY_DIM // 2
    dims = tl.arange(0, BLOCK_D)[None, :]
    is_rotated = dims < ROTARY_DIM
    # RoPE turns each value together with the one that is half the rotated range away.
    partner_dims = tl.where(dims < HALF_DIM, dims + HALF_DIM, dims - HALF_DIM)
    x = tl.load(heads + dims, head_mask & (dims < HEAD_DIM), other=0.0).to(tl.float32)
    partners = tl.load(heads + partner_dims, head_mask & is_rotated, other=0.0).to(tl.float32)
    if HAS_QK_NORM:
        scale = tl.rsqrt(tl.sum(x * x, 1) / HEAD_DIM + eps)[:, None]
        x = x * scale * tl.load(norm_weight + dims, dims < HEAD_DIM, other=0.0)
        partners = partners * scale * tl.load(norm_weight + partner_dims, is_rotated, other=0.0)
    angles = tl.minimum(dims, partner_dims)
    cos = tl.load(cos_sin + angles, is_rotated, other=1.0)
    sin = tl.load(cos_sin + HALF_DIM + angles, is_rotated, other=0.0)
    return x * cos + partners * tl.where(dims < HALF_DIM, -sin, sin)


@triton.jit
def rotate_queries(
    queries: tl.tensor,  # [num_heads, 1], pointers to the start of each head of one token
    head_mask: tl.tensor,
    position: tl.tensor,
    cos_sin: tl.tensor,  # from `locate_cos_sin`
    norm_weight: tl.tensor,
    eps: tl.tensor,
    query_scale: tl.tensor,
    position_scales: tl.tensor,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HAS_QK_NORM: tl.constexpr,
    HAS_POSITION_SCALES: tl.constexpr,
) -> tl.tensor:
    rotated = _norm_and_rope(queries, head_mask, cos_sin, norm_weight, eps, HEAD_DIM, ROTARY_DIM, BLOCK_D, HAS_QK_NORM)
    rotated *= query_scale
    if HAS_POSITION_SCALES:
        rotated *= tl.load(position_scales + position)
    return rotated


@triton.jit
def store_key_and_value(
    key: tl.tensor,  # a pointer to one KV head of one token in `qkv`
    position: tl.tensor,
    page: tl.tensor,  # a pointer to the page of this KV head and layer in block 0
    block_table: tl.tensor,
    cos_sin: tl.tensor,  # from `locate_cos_sin`
    norm_weight: tl.tensor,
    eps: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    NUM_KV_HEADS: tl.constexpr,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HAS_QK_NORM: tl.constexpr,
) -> None:
    dims = tl.arange(0, BLOCK_D)[None, :]
    mask = dims < HEAD_DIM
    key_slot = page + row_offsets(block_table, position, position >= 0, BLOCK_STRIDE, BLOCK_SIZE, PADDED_HEAD_DIM)
    rotated = _norm_and_rope(
        key, mask, cos_sin, norm_weight + HEAD_DIM, eps, HEAD_DIM, ROTARY_DIM, BLOCK_D, HAS_QK_NORM
    )
    store_kv(key_slot + dims, rotated * key_factor, mask)
    value = tl.load(key + NUM_KV_HEADS * HEAD_DIM + dims, mask, other=0.0).to(tl.float32)
    store_kv(key_slot + BLOCK_SIZE * PADDED_HEAD_DIM + dims, value * value_factor, mask)


@triton.jit(do_not_specialize=["block_tables", "layer", "mrope_positions"])
def rotate_and_store(
    qkv: tl.tensor,
    kv_cache: tl.tensor,
    items: tl.tensor,  # one for each token
    block_tables: tl.tensor,
    layer: tl.tensor,
    cos_sin_cache: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    query_scale: tl.tensor,
    position_scales: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    mrope_positions: tl.tensor,
    mrope_axes: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEADS_PER_SLICE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    HAS_QK_NORM: tl.constexpr,
    HAS_POSITION_SCALES: tl.constexpr,
    HAS_MROPE: tl.constexpr,
) -> None:
    """Each program handles one KV head of one token, and the query heads that share it."""
    row_index, num_tokens, position, table_offset = load_item(items, tl.program_id(0))
    if num_tokens == 0:
        return
    kv_head = tl.program_id(1)
    row = qkv + row_index.to(tl.int64) * ((QUERIES_PER_KV + 2) * NUM_KV_HEADS * HEAD_DIM)
    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    queries = row + (kv_head * QUERIES_PER_KV + heads) * HEAD_DIM
    cos_sin = locate_cos_sin(
        cos_sin_cache, row_index, position, mrope_positions, mrope_axes, ROTARY_DIM, BLOCK_D, HAS_MROPE
    )
    rotated = rotate_queries(
        queries, heads < QUERIES_PER_KV, position, cos_sin, norm_weight, eps, query_scale, position_scales,
        HEAD_DIM, ROTARY_DIM, BLOCK_D, HAS_QK_NORM, HAS_POSITION_SCALES,
    )  # fmt: skip
    # Every thread must have read the queries before any overwrites them.
    tl.debug_barrier()
    tl.store(queries + dims, rotated, (heads < QUERIES_PER_KV) & (dims < HEAD_DIM))
    key = row + (QUERIES_PER_KV * NUM_KV_HEADS + kv_head) * HEAD_DIM
    page = kv_cache + page_offset(kv_head, layer, HEADS_PER_SLICE, SLICE_STRIDE, 2 * BLOCK_SIZE * PADDED_HEAD_DIM)
    BLOCK_STRIDE: tl.constexpr = NUM_KV_HEADS // HEADS_PER_SLICE * SLICE_STRIDE
    store_key_and_value(
        key, position, page, block_tables + table_offset, cos_sin, norm_weight, eps, key_factor, value_factor,
        NUM_KV_HEADS, BLOCK_STRIDE, BLOCK_SIZE, PADDED_HEAD_DIM, HEAD_DIM, ROTARY_DIM, BLOCK_D, HAS_QK_NORM,
    )  # fmt: skip
