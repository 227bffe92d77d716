"""Latent attention and the indexer of sparse attention.

A program takes one token and goes through its context in order, so these kernels are always batch-invariant.
"""

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import AttentionMetadata, PartialAttention
from common_engine.kernels.triton.common import LOG2_E, count_tiles, dot_accumulate, find_span, load_span
from common_engine.kernels.triton.elementwise import store_or_add
from common_engine.kernels.triton.kv_cache import load_kv, row_offsets, store_kv
from common_engine.kernels.triton.launch_context import LaunchContext
from common_engine.kv_cache.page_layout import LatentLayout
from common_engine.support.math import cdiv, next_power_of_2

_BLOCK_HEADS = 16
_BLOCK_N = 32
_INDEX_BLOCK_N = 64
_SELECT_TILE = 1024
# The indexer keeps at most this many scores at once, so it takes a long prompt's tokens in several launches.
_MAX_SCORES = 1 << 27


class TritonLatentAttention:
    def __init__(
        self, layout: LatentLayout, num_heads: int, kv_cache: torch.Tensor, max_model_len: int, context: LaunchContext
    ) -> None:
        self._layout = layout
        self._num_heads = num_heads
        self._max_positions = cdiv(max_model_len, layout.compress_ratio)
        self._triton_dtype = getattr(tl, context.dtype_name)
        values = context.view_float8(kv_cache) if layout.dtype == "float8" else kv_cache.view(context.dtype)
        self._pages = values.unflatten(1, (layout.num_layers, -1))
        self._shape_constants = {
            "BLOCK_STRIDE": self._pages.stride(0),
            "BLOCK_SIZE": layout.positions_per_block,
            "WIDTH": layout.width,
            "COMPRESS_RATIO": layout.compress_ratio,
        }

    def store(self, entries: torch.Tensor, layer: int, metadata: AttentionMetadata, first_column: int = 0) -> None:
        num_spans = len(metadata.spans)
        _store_latent[count_tiles(len(entries), num_spans, tile_tokens=1),](
            entries,
            self._pages[:, layer, first_column:],
            metadata.spans,
            num_spans,
            metadata.block_tables,
            **self._shape_constants,
            NUM_COLUMNS=entries.shape[1],
            TILE=next_power_of_2(entries.shape[1]),
        )

    def select_positions(
        self, queries: torch.Tensor, weights: torch.Tensor, layer: int, metadata: AttentionMetadata, top_k: int
    ) -> torch.Tensor:
        layout = self._layout
        num_spans = len(metadata.spans)
        num_tiles = count_tiles(len(queries), num_spans, tile_tokens=1)
        tiles_per_launch = min(max(_MAX_SCORES // self._max_positions, 1), num_tiles)
        ranks = queries.new_empty(tiles_per_launch, self._max_positions, dtype=torch.int32)
        out = queries.new_empty(len(queries), top_k, dtype=torch.int32)
        for first_tile in range(0, num_tiles, tiles_per_launch):
            _select_positions[min(tiles_per_launch, num_tiles - first_tile),](
                queries,
                weights,
                self._pages[:, layer, layout.latent_dim + layout.rope_dim :],
                ranks,
                out,
                metadata.spans,
                num_spans,
                metadata.block_tables,
                first_tile,
                self._max_positions,
                **self._shape_constants,
                NUM_HEADS=weights.shape[1],
                HEAD_DIM=layout.index_dim,
                TOP_K=top_k,
                BLOCK_H=max(next_power_of_2(weights.shape[1]), _BLOCK_HEADS),
                BLOCK_D=next_power_of_2(layout.index_dim),
                BLOCK_N=_INDEX_BLOCK_N,
                TILE=_SELECT_TILE,
                MODEL_DTYPE=self._triton_dtype,
            )
        return out

    def attend(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        scale: float,
        positions: torch.Tensor | None = None,
    ) -> torch.Tensor:
        return self._attend(q_latent, q_rope, layer, metadata, scale, positions)

    def attend_and_merge(
        self,
        q: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        scale: float,
        earlier: PartialAttention,
        *,
        positions: torch.Tensor | None = None,
        sliding_window: int = 0,
    ) -> PartialAttention:
        # The kernel reads the earlier log-sum-exp from this copy, and then overwrites it.
        lse = earlier.lse.clone(memory_format=torch.contiguous_format)
        output = self._attend(q, q, layer, metadata, scale, positions, sliding_window, earlier.output, lse)
        return PartialAttention(output, lse)

    def _attend(
        self,
        q_latent: torch.Tensor,
        q_rope: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
        scale: float,
        positions: torch.Tensor | None,
        sliding_window: int = 0,
        earlier_output: torch.Tensor | None = None,
        lse: torch.Tensor | None = None,
    ) -> torch.Tensor:
        layout = self._layout
        num_spans = len(metadata.spans)
        out = torch.empty_like(q_latent)
        grid = (count_tiles(len(out), num_spans, tile_tokens=1), cdiv(self._num_heads, _BLOCK_HEADS))
        attend_latent[grid](
            q_latent,
            q_rope,
            out,
            self._pages[:, layer],
            metadata.spans,
            num_spans,
            metadata.block_tables,
            # The kernel needs each of these three pointers even if it does not read it.
            metadata.spans if positions is None else positions,
            out if earlier_output is None else earlier_output,
            out if lse is None else lse,
            scale,
            **self._shape_constants,
            NUM_HEADS=self._num_heads,
            LATENT_DIM=layout.latent_dim,
            ROPE_DIM=layout.rope_dim,
            Q_ROPE_STRIDE=q_rope.stride(0),
            TOP_K=0 if positions is None else positions.shape[1],
            SLIDING_WINDOW=sliding_window,
            HAS_EARLIER_OUTPUT=earlier_output is not None,
            HAS_LSE=lse is not None,
            BLOCK_H=_BLOCK_HEADS,
            BLOCK_N=_BLOCK_N,
            BLOCK_LATENT=next_power_of_2(layout.latent_dim),
            BLOCK_ROPE=next_power_of_2(layout.rope_dim),
            MODEL_DTYPE=self._triton_dtype,
            num_warps=8,
            num_stages=2,
            # Left to itself, the compiler spills registers so that two programs fit on an SM.
            maxnreg=255,
        )
        return out


@triton.jit(do_not_specialize=["spans", "num_spans", "block_tables"])
def _store_latent(
    entries: tl.tensor,
    page: tl.tensor,
    spans: tl.tensor,
    num_spans: tl.tensor,
    block_tables: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    span_index, token = find_span(spans, num_spans, tl.program_id(0), 1)
    first_row, query_len, first_position, table_offset = load_span(spans, span_index)
    if token >= query_len or (first_position + token + 1) % COMPRESS_RATIO != 0:
        return
    columns = tl.arange(0, TILE)
    mask = columns < NUM_COLUMNS
    block_table = block_tables + table_offset
    position = (first_position + token) // COMPRESS_RATIO
    offset = row_offsets(block_table, position, token < query_len, BLOCK_STRIDE, BLOCK_SIZE, WIDTH)
    values = tl.load(entries + (first_row + token).to(tl.int64) * NUM_COLUMNS + columns, mask, other=0.0)
    store_kv(page + offset + columns, values, mask)


@triton.jit
def _count_above(ranks: tl.tensor, count: tl.tensor, threshold: tl.tensor, TILE: tl.constexpr) -> tl.tensor:
    totals = tl.zeros([TILE], tl.int32)
    for start in range(0, count, TILE):
        indices = start + tl.arange(0, TILE)
        totals += ((indices < count) & (tl.load(ranks + indices, indices < count, other=0) > threshold)).to(tl.int32)
    return tl.sum(totals, 0)


@triton.jit
def _take_highest(ranks: tl.tensor, count: tl.tensor, out: tl.tensor, TOP_K: tl.constexpr, TILE: tl.constexpr) -> None:
    """Writes the indices of the TOP_K highest ranks in rising order. A tie goes to the earlier index."""
    # This bisection finds the lowest rank that is taken.
    low = tl.full([], -(2**31), tl.int64)
    high = tl.full([], 2**31 - 1, tl.int64)
    while low < high:
        middle = (low + high) >> 1
        is_too_high = _count_above(ranks, count, middle, TILE) < TOP_K
        low = tl.where(is_too_high, low, middle + 1)
        high = tl.where(is_too_high, middle, high)
    num_ties_left = TOP_K - _count_above(ranks, count, low, TILE)
    num_taken = tl.zeros_like(num_ties_left)
    for start in range(0, count, TILE):
        indices = start + tl.arange(0, TILE)
        values = tl.load(ranks + indices, indices < count, other=0)
        is_tie = (indices < count) & (values == low)
        is_taken = ((indices < count) & (values > low)) | (
            is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= num_ties_left)
        )
        tl.store(out + num_taken + tl.cumsum(is_taken.to(tl.int32), 0) - 1, indices, is_taken)
        num_taken += tl.sum(is_taken.to(tl.int32), 0)
        num_ties_left -= tl.sum(is_tie.to(tl.int32), 0)


@triton.jit(do_not_specialize=["spans", "num_spans", "block_tables", "first_tile", "max_positions"])
def _select_positions(
    queries: tl.tensor,
    weights: tl.tensor,
    page: tl.tensor,
    all_ranks: tl.tensor,  # [programs, max_positions], for each position's score as an integer that sorts like it
    out: tl.tensor,
    spans: tl.tensor,
    num_spans: tl.tensor,
    block_tables: tl.tensor,
    first_tile: tl.tensor,
    max_positions: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_N: tl.constexpr,
    TILE: tl.constexpr,
    MODEL_DTYPE: tl.constexpr,
) -> None:
    """Each program scores one token's context, and takes the best positions."""
    span_index, token = find_span(spans, num_spans, first_tile + tl.program_id(0), 1)
    first_row, query_len, first_position, table_offset = load_span(spans, span_index)
    if token >= query_len:
        return
    row = (first_row + token).to(tl.int64)
    seq_len = (first_position + token + 1) // COMPRESS_RATIO
    if seq_len <= TOP_K:
        for first in range(0, seq_len, TILE):
            indices = first + tl.arange(0, TILE)
            tl.store(out + row * TOP_K + indices, indices, indices < seq_len)
        return
    heads = tl.arange(0, BLOCK_H)[:, None]
    dims = tl.arange(0, BLOCK_D)[None, :]
    query_pointers = queries + (row * NUM_HEADS + heads) * HEAD_DIM + dims
    query = tl.load(query_pointers, (heads < NUM_HEADS) & (dims < HEAD_DIM), other=0.0).to(MODEL_DTYPE)
    weight = tl.load(weights + row * NUM_HEADS + heads, heads < NUM_HEADS, other=0.0)
    ranks = all_ranks + tl.program_id(0).to(tl.int64) * max_positions
    for start in range(0, seq_len, BLOCK_N):
        positions = start + tl.arange(0, BLOCK_N)
        in_range = positions < seq_len
        offsets = row_offsets(block_tables + table_offset, positions, in_range, BLOCK_STRIDE, BLOCK_SIZE, WIDTH)
        keys = load_kv(page + offsets[:, None] + dims, in_range[:, None] & (dims < HEAD_DIM), MODEL_DTYPE)
        head_scores = dot_accumulate(query, tl.trans(keys), tl.zeros([BLOCK_H, BLOCK_N], tl.float32))
        scores = tl.sum(tl.maximum(head_scores, 0.0) * weight, 0)
        # The two zeros are equal as floats, so they must be as integers.
        bits = tl.where(scores == 0, 0, scores.to(tl.int32, bitcast=True))
        tl.store(ranks + positions, bits ^ (bits >> 31 & 0x7FFFFFFF), in_range)
    # Each thread goes on to read what the others have written.
    tl.debug_barrier()
    _take_highest(ranks, seq_len, out + row * TOP_K, TOP_K, TILE)


@triton.jit(do_not_specialize=["spans", "num_spans", "block_tables", "selected"])
def attend_latent(
    q_latent: tl.tensor,
    q_rope: tl.tensor,
    out: tl.tensor,
    page: tl.tensor,
    spans: tl.tensor,
    num_spans: tl.tensor,
    block_tables: tl.tensor,
    selected: tl.tensor,  # [num_tokens, TOP_K], unless TOP_K is 0
    earlier_output: tl.tensor,
    lse: tl.tensor,
    scale: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
    NUM_HEADS: tl.constexpr,
    LATENT_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    Q_ROPE_STRIDE: tl.constexpr,
    TOP_K: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    HAS_EARLIER_OUTPUT: tl.constexpr,
    HAS_LSE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_LATENT: tl.constexpr,
    BLOCK_ROPE: tl.constexpr,
    MODEL_DTYPE: tl.constexpr,
) -> None:
    """Each program attends for a tile of one token's heads, with an online softmax."""
    span_index, token = find_span(spans, num_spans, tl.program_id(0), 1)
    first_row, query_len, first_position, table_offset = load_span(spans, span_index)
    if token >= query_len:
        return
    row = (first_row + token).to(tl.int64)
    num_positions = (first_position + token + 1) // COMPRESS_RATIO
    context_len = num_positions
    if TOP_K:
        context_len = tl.minimum(num_positions, TOP_K)
    if SLIDING_WINDOW:
        context_len = tl.minimum(num_positions, SLIDING_WINDOW)
    head_indices = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    heads = head_indices[:, None]
    latent_dims = tl.arange(0, BLOCK_LATENT)[None, :]
    head_offsets = (row * NUM_HEADS + heads) * LATENT_DIM + latent_dims
    head_mask = (heads < NUM_HEADS) & (latent_dims < LATENT_DIM)
    latent_queries = tl.load(q_latent + head_offsets, head_mask, other=0.0).to(MODEL_DTYPE)
    if ROPE_DIM:
        rope_dims = tl.arange(0, BLOCK_ROPE)[None, :]
        rope_pointers = q_rope + row * Q_ROPE_STRIDE + heads * ROPE_DIM + rope_dims
        rope_queries = tl.load(rope_pointers, (heads < NUM_HEADS) & (rope_dims < ROPE_DIM), other=0.0).to(MODEL_DTYPE)
    acc = tl.zeros([BLOCK_H, BLOCK_LATENT], tl.float32)
    row_max = tl.full([BLOCK_H], -float("inf"), tl.float32)
    row_sum = tl.zeros([BLOCK_H], tl.float32)
    if HAS_LSE:
        # The earlier part of the context counts as one position, whose score is its log-sum-exp.
        row_max = tl.load(lse + row * NUM_HEADS + head_indices, head_indices < NUM_HEADS, other=0.0) * LOG2_E
        row_sum += 1
    if HAS_EARLIER_OUTPUT:
        acc = tl.load(earlier_output + head_offsets, head_mask, other=0.0)
    for start in range(0, context_len, BLOCK_N):
        indices = start + tl.arange(0, BLOCK_N)
        in_range = indices < context_len
        if TOP_K:
            positions = tl.load(selected + row * TOP_K + indices, in_range, other=0)
        else:
            positions = num_positions - context_len + indices
        offsets = row_offsets(block_tables + table_offset, positions, in_range, BLOCK_STRIDE, BLOCK_SIZE, WIDTH)
        rows = page + offsets[:, None]
        latents = load_kv(rows + latent_dims, in_range[:, None] & (latent_dims < LATENT_DIM), MODEL_DTYPE)
        scores = dot_accumulate(latent_queries, tl.trans(latents), tl.zeros([BLOCK_H, BLOCK_N], tl.float32))
        if ROPE_DIM:
            rope_keys = load_kv(rows + LATENT_DIM + rope_dims, in_range[:, None] & (rope_dims < ROPE_DIM), MODEL_DTYPE)
            scores = dot_accumulate(rope_queries, tl.trans(rope_keys), scores)
        scores = tl.where(in_range[None, :], scores * (scale * LOG2_E), -float("inf"))
        new_max = tl.maximum(row_max, tl.max(scores, 1))
        probs = tl.exp2(scores - new_max[:, None])
        rescale = tl.exp2(row_max - new_max)
        acc = dot_accumulate(probs.to(MODEL_DTYPE), latents, acc * rescale[:, None])
        row_max = new_max
        row_sum = row_sum * rescale + tl.sum(probs, 1)
    tl.store(out + head_offsets, acc / row_sum[:, None], head_mask)
    if HAS_LSE:
        new_lse = (row_max + tl.log2(row_sum)) / LOG2_E
        store_or_add(lse + row * NUM_HEADS + head_indices, new_lse, head_indices < NUM_HEADS, False)
