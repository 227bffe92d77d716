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
        "NUM_LAYERS": layout.num_layers,
        "HEAD_DIM": layout.head_dim,
        "PADDED_HEAD_DIM": layout.padded_head_dim,
        "BLOCK_SIZE": layout.block_size,
    }


@triton.jit
def key_offsets(
    block_table: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    page: tl.tensor,  # kv_head * NUM_LAYERS + layer
    NUM_PAGES: tl.constexpr,  # in a block
    BLOCK_SIZE: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Returns where the keys of these positions start in the KV cache. A page's values follow all its keys.

    The offsets are int64, because a KV cache can have more than 2^31 elements.
    """
    block_ids = tl.load(block_table + positions // BLOCK_SIZE, mask, other=0).to(tl.int64)
    return ((block_ids * NUM_PAGES + page) * (2 * BLOCK_SIZE) + positions % BLOCK_SIZE) * PADDED_HEAD_DIM


@triton.jit
def load_kv(pointers: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    stored = tl.load(pointers, mask, other=0)
    if stored.dtype == tl.uint8:
        stored = from_float8(stored).to(dtype)
    return stored


@triton.jit
def _store_kv(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty == tl.uint8:
        values = to_float8(values)
    tl.store(pointers, values, mask)


@triton.jit
def _norm_and_rope(
    heads: tl.tensor,  # [num_heads, BLOCK_HALF], pointers to the first half of each head
    mask: tl.tensor,
    cos_sin: tl.tensor,
    norm_weight: tl.tensor,
    eps: tl.tensor,
    HALF_DIM: tl.constexpr,
    HAS_QK_NORM: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Returns the two halves of each head, after the optional RMS norm and the rotation."""
    dims = tl.arange(0, heads.shape[1])[None, :]
    x1 = tl.load(heads, mask, other=0.0)
    x2 = tl.load(heads + HALF_DIM, mask, other=0.0)
    if HAS_QK_NORM:
        scale = tl.rsqrt(tl.sum(x1 * x1 + x2 * x2, 1) / (2 * HALF_DIM) + eps)[:, None]
        x1 = x1 * scale * tl.load(norm_weight + dims, dims < HALF_DIM)
        x2 = x2 * scale * tl.load(norm_weight + HALF_DIM + dims, dims < HALF_DIM)
    cos = tl.load(cos_sin + dims, dims < HALF_DIM)
    sin = tl.load(cos_sin + HALF_DIM + dims, dims < HALF_DIM)
    return x1 * cos - x2 * sin, x2 * cos + x1 * sin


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
    QUERIES_PER_KV: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    NUM_LAYERS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_HALF: tl.constexpr,
    HAS_QK_NORM: tl.constexpr,
) -> None:
    """Each program handles one KV head of one token, and the query heads that share it."""
    HALF_DIM: tl.constexpr = HEAD_DIM // 2
    NUM_PAGES: tl.constexpr = NUM_KV_HEADS * NUM_LAYERS
    span_index, token = find_span(spans, num_spans, tl.program_id(0), 1)
    first_row, query_len, first_position, table_offset = load_span(spans, span_index)
    if token >= query_len:
        return
    kv_head = tl.program_id(1)
    position = first_position + token
    dims = tl.arange(0, BLOCK_HALF)[None, :]
    dim_mask = dims < HALF_DIM
    cos_sin = cos_sin_cache + position * HEAD_DIM
    row = qkv + (first_row + token).to(tl.int64) * ((QUERIES_PER_KV + 2) * NUM_KV_HEADS * HEAD_DIM)

    heads = tl.arange(0, BLOCK_HEADS)[:, None]
    queries = row + (kv_head * QUERIES_PER_KV + heads) * HEAD_DIM + dims
    query_mask = (heads < QUERIES_PER_KV) & dim_mask
    q1, q2 = _norm_and_rope(queries, query_mask, cos_sin, norm_weight, eps, HALF_DIM, HAS_QK_NORM)
    # Several threads hold the same element of a small tile, and all must read it before any overwrites it.
    tl.debug_barrier()
    tl.store(queries, q1, query_mask)
    tl.store(queries + HALF_DIM, q2, query_mask)

    key = row + (QUERIES_PER_KV * NUM_KV_HEADS + kv_head) * HEAD_DIM + dims
    page = kv_head * NUM_LAYERS + layer
    block_table = block_tables + table_offset
    offset = key_offsets(block_table, position, token < query_len, page, NUM_PAGES, BLOCK_SIZE, PADDED_HEAD_DIM)
    key_slot = kv_cache + offset + dims
    k1, k2 = _norm_and_rope(key, dim_mask, cos_sin, norm_weight + HEAD_DIM, eps, HALF_DIM, HAS_QK_NORM)
    _store_kv(key_slot, k1, dim_mask)
    _store_kv(key_slot + HALF_DIM, k2, dim_mask)
    for half in tl.static_range(2):
        value = tl.load(key + NUM_KV_HEADS * HEAD_DIM + half * HALF_DIM, dim_mask, other=0.0)
        _store_kv(key_slot + BLOCK_SIZE * PADDED_HEAD_DIM + half * HALF_DIM, value, dim_mask)
