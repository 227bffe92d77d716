"""Divides a step's attention into work items of similar length, on the GPU, once for all the layers.

A work item is a tile of one span's tokens and a split of their context. Contexts are split only as far as it takes to
fill the GPU, so the host can bound the number of items without knowing the spans, as a CUDA graph requires.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import AttentionMetadata
from common_engine.kernels.triton.common import load_span

ANY_QUERY_LEN = 2**31 - 1
_ITEM_SIZE = tl.constexpr(8)  # int32 values, of which the last is padding
_SPANS_TILE = tl.constexpr(256)
_MAX_SPLITS = tl.constexpr(64)


class PlanConfig(NamedTuple):
    tile_tokens: int
    # Only the spans with a number of tokens within these bounds get items.
    min_query_len: int = 1
    max_query_len: int = ANY_QUERY_LEN
    sliding_window: int = 0
    target_num_items: int = 1  # the number that fills the GPU; with 1, no context is split
    min_split_len: int = 1

    @property
    def max_num_partials(self) -> int:
        """A bound on the items that have a partial result. Rounding up at most doubles the splits of such a tile."""
        return 2 * self.target_num_items


def plan_attention(metadata: AttentionMetadata, num_tokens: int, config: PlanConfig) -> torch.Tensor:
    """Returns the items for `load_item`. Those at the end may have no tokens."""
    if config in metadata.plans:
        return metadata.plans[config]
    num_spans = len(metadata.spans)
    max_num_spans = min(num_spans, num_tokens // config.min_query_len)
    if config.max_query_len <= config.tile_tokens:
        max_num_tiles = max_num_spans
    else:
        max_num_tiles = min(num_tokens // config.tile_tokens + max_num_spans, num_tokens)
    items = metadata.spans.new_empty(max_num_tiles + config.target_num_items - 1, _ITEM_SIZE.value)
    _plan_attention[len(items),](items, metadata.spans, num_spans, *config)
    metadata.plans[config] = items
    return items


@triton.jit
def load_item(items: tl.tensor, index: tl.tensor) -> tl.tuple:
    """Returns the four values of a span, which describe only this item's tokens."""
    return load_span(items + _ITEM_SIZE * index, 0)


@triton.jit
def load_split(items: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns an item's split, the number of splits of its tile, and the index of the tile's first partial result."""
    item = items + _ITEM_SIZE * index
    return tl.load(item + 4), tl.load(item + 5), tl.load(item + 6)


@triton.jit
def _measure_spans(
    spans: tl.tensor,
    indices: tl.tensor,
    num_spans: tl.tensor,
    tile_tokens: tl.tensor,
    min_query_len: tl.tensor,
    max_query_len: tl.tensor,
    sliding_window: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Returns each span's number of tiles, and the most positions that one of those attends to."""
    query_lens = tl.load(spans + 4 * indices + 1, indices < num_spans, other=0)
    kv_lens = tl.load(spans + 4 * indices + 2, indices < num_spans, other=0) + query_lens
    is_included = (query_lens >= min_query_len) & (query_lens <= max_query_len)
    num_tiles = tl.where(is_included, tl.cdiv(query_lens, tile_tokens), 0)
    return num_tiles, tl.where(sliding_window > 0, tl.minimum(kv_lens, sliding_window + tile_tokens), kv_lens)


@triton.jit(do_not_specialize=["spans", "num_spans", *PlanConfig._fields])
def _plan_attention(
    items: tl.tensor,
    spans: tl.tensor,
    num_spans: tl.tensor,
    tile_tokens: tl.tensor,
    min_query_len: tl.tensor,
    max_query_len: tl.tensor,
    sliding_window: tl.tensor,
    target_num_items: tl.tensor,
    min_split_len: tl.tensor,
) -> None:
    """Each program goes through all the spans, and writes the one item that has its own index."""
    total_len = tl.zeros([], tl.int64)
    for start in range(0, num_spans, _SPANS_TILE):
        indices = start + tl.arange(0, _SPANS_TILE)
        num_tiles, kv_lens = _measure_spans(
            spans, indices, num_spans, tile_tokens, min_query_len, max_query_len, sliding_window
        )
        total_len += tl.sum(num_tiles.to(tl.int64) * kv_lens, 0)
    split_len = tl.maximum(tl.cdiv(total_len, target_num_items), min_split_len)

    # The spans whose items all come before this one are counted, together with their items and partial results.
    span_index = 0
    first_item = 0
    first_partial = 0
    num_items_seen = 0
    for start in range(0, num_spans, _SPANS_TILE):
        indices = start + tl.arange(0, _SPANS_TILE)
        num_tiles, kv_lens = _measure_spans(
            spans, indices, num_spans, tile_tokens, min_query_len, max_query_len, sliding_window
        )
        num_items = num_tiles * _count_splits(kv_lens, split_len)
        is_before = num_items_seen + tl.cumsum(num_items, 0) <= tl.program_id(0)
        span_index += tl.sum(is_before.to(tl.int32), 0)
        first_item += tl.sum(tl.where(is_before, num_items, 0), 0)
        first_partial += tl.sum(tl.where(is_before & (num_items > num_tiles), num_items, 0), 0)
        num_items_seen += tl.sum(num_items, 0)

    item = items + _ITEM_SIZE * tl.program_id(0)
    if span_index >= num_spans:
        tl.store(item + tl.arange(0, _ITEM_SIZE), 0)
        return
    first_row, query_len, first_position, table_offset = load_span(spans, span_index)
    span_tiles, kv_len = _measure_spans(
        spans, span_index, num_spans, tile_tokens, min_query_len, max_query_len, sliding_window
    )
    num_splits = _count_splits(kv_len, split_len)
    tile = (tl.program_id(0) - first_item) // num_splits
    # The tiles with the longest contexts go first, so that none is left to run alone at the end.
    first_token = (span_tiles - 1 - tile) * tile_tokens
    tl.store(item, first_row + first_token)
    tl.store(item + 1, tl.minimum(query_len - first_token, tile_tokens))
    tl.store(item + 2, first_position + first_token)
    tl.store(item + 3, table_offset)
    tl.store(item + 4, (tl.program_id(0) - first_item) % num_splits)
    tl.store(item + 5, num_splits)
    tl.store(item + 6, first_partial + tile * num_splits)


@triton.jit
def _count_splits(kv_lens: tl.tensor, split_len: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.cdiv(kv_lens.to(tl.int64), split_len), _MAX_SPLITS).to(tl.int32)
