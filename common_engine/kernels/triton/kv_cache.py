"""The layout of the KV cache on a GPU.

A block is [KV head][layer][keys, values][position][padded head dim], which tensor cores can load as it is.
The CPU kernels use another layout, so CPU and GPU nodes cannot exchange blocks.
"""

import triton
import triton.language as tl

from common_engine.kernels.triton.common import from_float8, to_float8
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
    if pointers.dtype.element_ty.primitive_bitwidth == 8:
        # Triton cannot make a zero of its FP8 type from an integer, nor one of uint8 from a float.
        zero = tl.zeros([], tl.uint8).to(pointers.dtype.element_ty, bitcast=True)
        stored = from_float8(tl.load(pointers, mask, other=zero), dtype)
    else:
        stored = tl.load(pointers, mask, other=0.0)
    return stored


@triton.jit
def store_kv(pointers: tl.tensor, values: tl.tensor, mask: tl.tensor) -> None:
    if pointers.dtype.element_ty.primitive_bitwidth == 8:
        values = to_float8(values).to(pointers.dtype.element_ty, bitcast=True)
    tl.store(pointers, values, mask)
