"""KV pages on a GPU: where a position lies, and the kernel that writes it.

A block is [KV head][layer][keys, values][position][width], which tensor cores can load as it is.
The CPU's strips differ, so the two kinds of node do not exchange blocks.
"""

import triton
import triton.language as tl

from common_engine.kernels.triton.common import find_run, from_float8, read_span, to_float8
from common_engine.kv_cache.page_layout import PageLayout

# Part of the fingerprint. Change it whenever the bytes of a block change their meaning.
LAYOUT_VERSION = "rows-1"


def shape_constants(layout: PageLayout, heads: int) -> dict[str, int]:
    return {
        "GROUP": heads // layout.num_kv_heads,
        "KV_HEADS": layout.num_kv_heads,
        "LAYERS": layout.num_layers,
        "SIZE": layout.head_dim,
        "WIDTH": layout.padded_head_dim,
        "BLOCK_SIZE": layout.block_size,
    }


@triton.jit
def key_offsets(
    table: tl.tensor,
    positions: tl.tensor,
    mask: tl.tensor,
    page: tl.tensor,
    PAGES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    """In 64 bits, as a pool has over 2^31 values. `page` counts KV heads and layers. Its values follow its keys."""
    blocks = tl.load(table + positions // BLOCK_SIZE, mask, other=0).to(tl.int64)
    return ((blocks * PAGES + page) * (2 * BLOCK_SIZE) + positions % BLOCK_SIZE) * WIDTH


@triton.jit
def load_stored(slots: tl.tensor, mask: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    stored = tl.load(slots, mask, other=0)
    if stored.dtype == tl.uint8:
        stored = from_float8(stored).to(dtype)
    return stored


@triton.jit
def _store(slots: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if slots.dtype.element_ty == tl.uint8:
        values = to_float8(values)
    tl.store(slots, values, mask)


@triton.jit
def _rotate(
    heads: tl.tensor,  # [heads, HALF_TILE], their first halves
    mask: tl.tensor,
    angles: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    HALF: tl.constexpr,
    NORMED: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    d = tl.arange(0, heads.shape[1])[None, :]
    low, high = tl.load(heads, mask, other=0.0), tl.load(heads + HALF, mask, other=0.0)
    if NORMED:
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + epsilon)[:, None]
        low, high = low * scale * tl.load(norm + d, d < HALF), high * scale * tl.load(norm + HALF + d, d < HALF)
    cos, sin = tl.load(angles + d, d < HALF), tl.load(angles + HALF + d, d < HALF)
    return low * cos - high * sin, high * cos + low * sin


@triton.jit(do_not_specialize=["spans", "runs", "tables", "layer"])
def rotate_and_store(
    qkv: tl.tensor,
    pool: tl.tensor,
    rotary: tl.tensor,
    spans: tl.tensor,
    runs: tl.tensor,
    tables: tl.tensor,
    layer: tl.tensor,
    norm: tl.tensor,
    epsilon: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    GROUP_TILE: tl.constexpr,
    HALF_TILE: tl.constexpr,
    NORMED: tl.constexpr,
) -> None:
    """A program takes one token's KV head, with its group of queries."""
    run, token = find_run(spans, runs, tl.program_id(0), 1)
    first_row, rows, first_position, table = read_span(spans, run)
    if token >= rows:
        return
    kv_head, position, d = tl.program_id(1), first_position + token, tl.arange(0, HALF_TILE)[None, :]
    is_real, angles = d < SIZE // 2, rotary + position * SIZE
    row = qkv + (first_row + token).to(tl.int64) * ((GROUP + 2) * KV_HEADS * SIZE)

    heads = tl.arange(0, GROUP_TILE)[:, None]
    queries, is_query = row + (kv_head * GROUP + heads) * SIZE + d, (heads < GROUP) & is_real
    low_queries, high_queries = _rotate(queries, is_query, angles, norm, epsilon, SIZE // 2, NORMED)
    # A small tile is held by several threads at once, and each must read before any writes.
    tl.debug_barrier()
    tl.store(queries, low_queries, is_query)
    tl.store(queries + SIZE // 2, high_queries, is_query)

    key = row + (GROUP * KV_HEADS + kv_head) * SIZE + d
    page = kv_head * LAYERS + layer
    slot = pool + key_offsets(tables + table, position, token < rows, page, KV_HEADS * LAYERS, BLOCK_SIZE, WIDTH) + d
    low, high = _rotate(key, is_real, angles, norm + SIZE, epsilon, SIZE // 2, NORMED)
    _store(slot, low, is_real)
    _store(slot + SIZE // 2, high, is_real)
    for half in tl.static_range(2):
        value = tl.load(key + KV_HEADS * SIZE + half * (SIZE // 2), is_real, other=0.0)
        _store(slot + BLOCK_SIZE * WIDTH + half * (SIZE // 2), value, is_real)
