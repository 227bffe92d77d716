"""The layout of the KV cache on a GPU, and the kernel that applies RoPE and writes keys and values to it.

A block is [KV head][layer][keys, values][position][padded head dim], which tensor cores can load as it is.
The CPU kernels use another layout, so CPU and GPU nodes cannot exchange blocks.
"""

import triton
import triton.language as tl

from common_engine.kernels.triton.common import find_span, from_float8, load_span, to_float8
from common_engine.kv_cache.page_layout import PageLayout

# This is part of the model's fingerprint. Change it whenever the bytes of a block change their meaning.
LAYOUT_VERSION = "rows-1"


def shape_constants(layout: PageLayout, num_heads: int) -> dict[str, int]:
    """Returns the compile-time constants that every kernel on the KV cache takes."""
    return {
        "QUERIES_PER_KV": num_heads // layout.num_kv_heads,
        "NUM_KV_HEADS": layout.num_kv_heads,
        "HEADS_PER_SLICE": layout.heads_per_slice,
        "SLICE_STRIDE": layout.slice_stride,
        "HEAD_DIM": layout.head_dim,
        "PADDED_HEAD_DIM": layout.padded_head_dim,
        "BLOCK_SIZE": layout.block_size,
    }


@triton.jit
def page_offset(
    kv_head: tl.tensor,
    layer: tl.tensor,
    HEADS_PER_SLICE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    PAGE_SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns where the page of a KV head in a layer starts within a block."""
    page = layer * HEADS_PER_SLICE + kv_head % HEADS_PER_SLICE
    return kv_head // HEADS_PER_SLICE * SLICE_STRIDE + page * PAGE_SIZE


@triton.jit
def row_offsets(
    block_table: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROW_SIZE: tl.constexpr,
) -> tl.tensor:
    """Returns where the rows of these positions start, from a page in block 0. A page's values follow all its keys.

    The offsets are int64, because a KV cache can have more than 2^31 elements.
    """
    block_ids = tl.load(block_table + positions // BLOCK_SIZE, mask, other=0).to(tl.int64)
    return block_ids * BLOCK_STRIDE + positions % BLOCK_SIZE * ROW_SIZE


@triton.jit
def load_kv(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    stored = tl.load(pointers, mask, other=0)
    if stored.dtype == tl.uint8:
        stored = from_float8(stored).to(dtype)
    return stored


@triton.jit
def store_kv(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.uint8:
        values = to_float8(values)
    tl.store(pointers, values, mask)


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


@triton.jit(do_not_specialize=["spans", "num_spans", "block_tables", "layer"])
def rotate_and_store(
    qkv: tl.tensor,
    kv_cache: tl.tensor,
    cos_sin_cache: tl.tensor,
    spans: tl.tensor,
    num_spans: tl.tensor,
    block_tables: tl.tensor,
    layer: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    query_scale: tl.tensor,
    position_scales: tl.tensor,
    key_factor: tl.tensor,
    value_factor: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEADS_PER_SLICE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    ROTARY_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_D: tl.constexpr,
    HAS_QK_NORM: tl.constexpr,
    HAS_POSITION_SCALES: tl.constexpr,
) -> None:
    """Each program handles one KV head of one token, and the query heads that share it."""
    BLOCK_STRIDE: tl.constexpr = NUM_KV_HEADS // HEADS_PER_SLICE * SLICE_STRIDE
    span_index, token = find_span(spans, num_spans, tl.program_id(0), 1)
    first_row, query_len, first_position, table_offset = load_span(spans, span_index)
    if token >= query_len:
        return
    kv_head = tl.program_id(1)
    position = first_position + token
    dims = tl.arange(0, BLOCK_D)[None, :]
    dim_mask = dims < HEAD_DIM
    cos_sin = cos_sin_cache + position.to(tl.int64) * ROTARY_DIM
    row = qkv + (first_row + token).to(tl.int64) * ((QUERIES_PER_KV + 2) * NUM_KV_HEADS * HEAD_DIM)

    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    queries = row + (kv_head * QUERIES_PER_KV + heads) * HEAD_DIM
    head_mask = heads < QUERIES_PER_KV
    rotated = _norm_and_rope(queries, head_mask, cos_sin, norm_weight, eps, HEAD_DIM, ROTARY_DIM, BLOCK_D, HAS_QK_NORM)
    rotated *= query_scale
    if HAS_POSITION_SCALES:
        rotated *= tl.load(position_scales + position)
    # Every thread must have read the queries before any overwrites them.
    tl.debug_barrier()
    tl.store(queries + dims, rotated, head_mask & dim_mask)

    key = row + (QUERIES_PER_KV * NUM_KV_HEADS + kv_head) * HEAD_DIM
    page = kv_cache + page_offset(kv_head, layer, HEADS_PER_SLICE, SLICE_STRIDE, 2 * BLOCK_SIZE * PADDED_HEAD_DIM)
    block_table = block_tables + table_offset
    key_slot = page + row_offsets(block_table, position, token < query_len, BLOCK_STRIDE, BLOCK_SIZE, PADDED_HEAD_DIM)
    key_weight = norm_weight + HEAD_DIM
    rotated_key = _norm_and_rope(key, dim_mask, cos_sin, key_weight, eps, HEAD_DIM, ROTARY_DIM, BLOCK_D, HAS_QK_NORM)
    store_kv(key_slot + dims, rotated_key * key_factor, dim_mask)
    value = tl.load(key + NUM_KV_HEADS * HEAD_DIM + dims, dim_mask, other=0.0).to(tl.float32)
    store_kv(key_slot + BLOCK_SIZE * PADDED_HEAD_DIM + dims, value * value_factor, dim_mask)
