"""Paged attention, as one kernel for prefill and decode that runs the items of `attention_plan.py`.

The query heads that share a KV head are rows of the same tile, so that they load its keys and values once.
"""

import triton
import triton.language as tl

from common_engine.kernels.triton.attention_plan import load_item, load_split
from common_engine.kernels.triton.common import LOG2_E, dot_accumulate, is_last_to_finish
from common_engine.kernels.triton.kv_cache import load_kv, page_offset, row_offsets
from common_engine.kernels.triton.rope import locate_cos_sin, rotate_queries, store_key_and_value


@triton.jit
def _window_start(position: tl.tensor, SLIDING_WINDOW: tl.constexpr, IS_CHUNKED: tl.constexpr) -> tl.tensor:
    if IS_CHUNKED:
        start = position // SLIDING_WINDOW * SLIDING_WINDOW
    elif SLIDING_WINDOW:
        start = tl.maximum(position + 1 - SLIDING_WINDOW, 0)
    else:
        start = position * 0
    return start


@triton.jit
def _finite_or_zero(row_max: tl.tensor) -> tl.tensor:
    """A row that has seen no position yet has a maximum of minus infinity, and subtracting that would give NaN."""
    return tl.where(row_max == -float("inf"), 0.0, row_max)


@triton.jit
def _normalize_rows(acc: tl.tensor, row_max: tl.tensor, row_sum: tl.tensor) -> tuple[tl.tensor, ...]:
    """Returns the output and the base-2 log-sum-exp. A row that saw no position gets zeros and minus infinity."""
    row_sum = tl.where(row_sum == 0, 1.0, row_sum)
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit
def _attend_range(
    queries: tl.tensor,  # [BLOCK_M, BLOCK_D]
    query_positions: tl.tensor,  # [BLOCK_M]
    last_positions: tl.tensor,  # [BLOCK_M]: the last that each row attends to
    relative_bias: tl.tensor,  # [BLOCK_M]: pointers to each row's bias for a distance of 0
    window_start: tl.tensor,  # the first position that any row attends to
    start: tl.tensor,
    masked_start: tl.tensor,  # The tiles before this position need no causal mask.
    end: tl.tensor,
    page: tl.tensor,  # a pointer to the page of this KV head and layer in block 0
    block_table: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    PADDED_HEAD_DIM: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
    HAS_UNMASKED_LOOP: tl.constexpr,  # This needs a SLIDING_WINDOW of 0.
    SLIDING_WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,  # This is 0 if there is no relative bias.
) -> tl.tuple:
    """Runs an online softmax over the positions [start, end), and returns the output and the base-2 log-sum-exp.

    A tile that is fully masked for a row leaves that row bit-identical.
    Unused slots of the KV cache are never loaded, because they may hold NaNs.
    """
    dims = tl.arange(0, queries.shape[1])[None, :]
    scale = LOG2_E * HEAD_DIM**-0.5
    acc = tl.zeros(queries.shape, tl.float32)
    row_max = tl.full([queries.shape[0]], -float("inf"), tl.float32)
    row_sum = tl.zeros([queries.shape[0]], tl.float32)
    for is_masked in tl.static_range(0 if HAS_UNMASKED_LOOP else 1, 2):
        for tile_start in range(masked_start if is_masked else start, end if is_masked else masked_start, BLOCK_N):
            positions = tile_start + tl.arange(0, BLOCK_N)
            in_range = positions < end if is_masked else tl.full([BLOCK_N], True, tl.int1)
            if SLIDING_WINDOW:
                in_range &= positions >= window_start
            offsets = row_offsets(block_table, positions, in_range, BLOCK_STRIDE, BLOCK_SIZE, PADDED_HEAD_DIM)
            key_slots = page + offsets[:, None] + dims
            kv_mask = in_range[:, None] & (dims < HEAD_DIM)
            keys = load_kv(key_slots, kv_mask, queries.dtype)
            scores = dot_accumulate(queries, tl.trans(keys), tl.zeros([queries.shape[0], BLOCK_N], tl.float32)) * scale
            if SOFT_CAP > 0:
                # This is cap * tanh(score / cap), as tanh(x) = 2 * sigmoid(2x) - 1.
                scores = (2 * tl.sigmoid(scores * (2 / (SOFT_CAP * LOG2_E))) - 1) * (SOFT_CAP * LOG2_E)
            if MAX_DISTANCE:
                distances = positions[None, :] - query_positions[:, None]
                distances = tl.minimum(tl.maximum(distances, -MAX_DISTANCE), MAX_DISTANCE)
                scores += tl.load(relative_bias[:, None] + distances) * LOG2_E
            if is_masked:
                scores = tl.where(positions[None, :] <= last_positions[:, None], scores, -float("inf"))
            if SLIDING_WINDOW:
                window_starts = _window_start(query_positions, SLIDING_WINDOW, IS_CHUNKED)
                scores = tl.where(positions[None, :] >= window_starts[:, None], scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            safe_max = _finite_or_zero(new_max) if is_masked else new_max
            probs = tl.exp2(scores - safe_max[:, None])
            rescale = tl.exp2(row_max - safe_max)
            values = load_kv(key_slots + BLOCK_SIZE * PADDED_HEAD_DIM, kv_mask, queries.dtype)
            acc = dot_accumulate(probs.to(values.dtype), values, acc * rescale[:, None])
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(probs, 1)
    return _normalize_rows(acc, row_max, row_sum)


@triton.jit
def _store_output(
    output: tl.tensor,  # [number of tile rows, BLOCK_D]
    lse: tl.tensor,
    tile_rows: tl.tensor,
    out: tl.tensor,  # a pointer to the tile's first token and first head
    sinks: tl.tensor,  # a pointer to the sink of that head
    num_tokens: tl.tensor,
    QUERIES_PER_KV: tl.constexpr,
    NUM_KV_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    HAS_SINKS: tl.constexpr,
) -> None:
    dims = tl.arange(0, output.shape[1])[None, :]
    tokens = tile_rows[:, None] // QUERIES_PER_KV
    heads = tile_rows[:, None] % QUERIES_PER_KV
    if HAS_SINKS:
        output /= 1 + tl.exp2(tl.load(sinks + heads) * LOG2_E - lse[:, None])
    pointers = out + (tokens * (QUERIES_PER_KV * NUM_KV_HEADS) + heads) * HEAD_DIM + dims
    tl.store(pointers, output, (tokens < num_tokens) & (dims < HEAD_DIM))


@triton.jit
def _merge_splits(
    partial_outputs: tl.tensor,  # a pointer to [num_splits, BLOCK_M, BLOCK_D]
    partial_lses: tl.tensor,  # a pointer to [num_splits, BLOCK_M]
    num_splits: tl.tensor,
    tile_rows: tl.tensor,
    row_mask: tl.tensor,
    BLOCK_M: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,
) -> tl.tuple:
    """Returns the output and the log-sum-exp of these rows. It loads MERGE_SPLITS at once, to wait for memory less."""
    dims = tl.arange(0, BLOCK_D)[None, None, :]
    acc = tl.zeros([tile_rows.shape[0], BLOCK_D], tl.float32)
    row_max = tl.full(tile_rows.shape, -float("inf"), tl.float32)
    row_sum = tl.zeros(tile_rows.shape, tl.float32)
    for first_split in range(0, num_splits, MERGE_SPLITS):
        splits = first_split + tl.arange(0, MERGE_SPLITS)[:, None]
        offsets = splits * BLOCK_M + tile_rows[None, :]
        mask = (splits < num_splits) & row_mask[None, :]
        lses = tl.load(partial_lses + offsets, mask, other=-float("inf"), cache_modifier=".cg")
        output_pointers = partial_outputs + offsets[:, :, None] * BLOCK_D + dims
        outputs = tl.load(output_pointers, mask[:, :, None], other=0.0, cache_modifier=".cg")
        new_max = tl.maximum(row_max, tl.max(lses, 0))
        safe_max = _finite_or_zero(new_max)
        weights = tl.exp2(lses - safe_max[None, :])
        rescale = tl.exp2(row_max - safe_max)
        acc = acc * rescale[:, None] + tl.sum(outputs * weights[:, :, None], 0)
        row_sum = row_sum * rescale + tl.sum(weights, 0)
        row_max = new_max
    return _normalize_rows(acc, row_max, row_sum)


@triton.jit(do_not_specialize=["block_tables", "layer", "max_num_partials", "mrope_positions"])
def attend(
    qkv: tl.tensor,
    out: tl.tensor,
    kv_cache: tl.tensor,
    items: tl.tensor,
    block_tables: tl.tensor,
    layer: tl.tensor,
    sinks: tl.tensor,
    context_lens: tl.tensor,
    relative_bias: tl.tensor,
    partial_outputs: tl.tensor,  # [NUM_KV_HEADS, max_num_partials, BLOCK_M, BLOCK_D]
    partial_lses: tl.tensor,  # [NUM_KV_HEADS, max_num_partials, BLOCK_M]
    counters: tl.tensor,  # [NUM_KV_HEADS, max_num_partials]
    max_num_partials: tl.tensor,
    cos_sin_cache: tl.tensor,  # This and the next eight are read only with STORES_KV.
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
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_D: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    SOFT_CAP: tl.constexpr,
    HAS_SINKS: tl.constexpr,
    HAS_CONTEXT_LENS: tl.constexpr,
    MAX_DISTANCE: tl.constexpr,
    HAS_UNMASKED_LOOP: tl.constexpr,
    MERGE_ROWS: tl.constexpr,
    MERGE_SPLITS: tl.constexpr,  # This is 0 if no item is split.
    STORES_KV: tl.constexpr,  # Every span has one token, whose RoPE and KV write are done here.
    ROTARY_DIM: tl.constexpr,
    HAS_QK_NORM: tl.constexpr,
    HAS_POSITION_SCALES: tl.constexpr,
    HAS_MROPE: tl.constexpr,
) -> None:
    """Each program runs one item on one KV head. The last split of a tile to finish merges them all."""
    BLOCK_STRIDE: tl.constexpr = NUM_KV_HEADS // HEADS_PER_SLICE * SLICE_STRIDE
    item = tl.program_id(0) // NUM_KV_HEADS
    kv_head = tl.program_id(0) % NUM_KV_HEADS
    first_row, num_tokens, first_position, table_offset = load_item(items, item)
    split, num_splits, first_partial = load_split(items, item)
    if num_tokens == 0:
        return
    page = kv_cache + page_offset(kv_head, layer, HEADS_PER_SLICE, SLICE_STRIDE, 2 * BLOCK_SIZE * PADDED_HEAD_DIM)
    block_table = block_tables + table_offset

    window_start = _window_start(first_position, SLIDING_WINDOW, IS_CHUNKED)
    context_start = window_start // BLOCK_N * BLOCK_N
    context_end = (
        tl.load(context_lens + first_row + num_tokens - 1) if HAS_CONTEXT_LENS else first_position + num_tokens
    )
    split_len = tl.cdiv(context_end - context_start, num_splits * BLOCK_N) * BLOCK_N
    start = context_start + split * split_len
    end = tl.minimum(start + split_len, context_end)
    masked_start = start
    if HAS_UNMASKED_LOOP:
        masked_start += tl.minimum(tl.maximum(first_position - start, 0), split_len) // BLOCK_N * BLOCK_N

    dims = tl.arange(0, BLOCK_D)[None, :]
    tile_rows = tl.arange(0, BLOCK_M)
    tokens = tile_rows // QUERIES_PER_KV
    row_mask = (tokens < num_tokens)[:, None]
    first_head = kv_head * QUERIES_PER_KV
    first_qkv = qkv + first_row.to(tl.int64) * QKV_STRIDE
    heads = first_qkv + (tokens * QKV_STRIDE + (first_head + tile_rows % QUERIES_PER_KV) * HEAD_DIM)[:, None]
    if STORES_KV:
        cos_sin = locate_cos_sin(
            cos_sin_cache, first_row, first_position, mrope_positions, mrope_axes, ROTARY_DIM, BLOCK_D, HAS_MROPE
        )
        # Only the split that holds the new position reads it, so no other program has to wait for this write.
        if (start <= first_position) & (first_position < end):
            key = first_qkv + (QUERIES_PER_KV * NUM_KV_HEADS + kv_head) * HEAD_DIM
            store_key_and_value(
                key, first_position, page, block_table, cos_sin, norm_weight, eps, key_factor, value_factor,
                NUM_KV_HEADS, BLOCK_STRIDE, BLOCK_SIZE, PADDED_HEAD_DIM, HEAD_DIM, ROTARY_DIM, BLOCK_D, HAS_QK_NORM,
            )  # fmt: skip
        queries = rotate_queries(
            heads, row_mask, first_position, cos_sin, norm_weight, eps, query_scale, position_scales,
            HEAD_DIM, ROTARY_DIM, BLOCK_D, HAS_QK_NORM, HAS_POSITION_SCALES,
        )  # fmt: skip
        tl.debug_barrier()
    else:
        queries = tl.load(heads + dims, row_mask & (dims < HEAD_DIM), other=0.0)
    # The rows past the item's end repeat its last token.
    query_tokens = tl.minimum(tokens, num_tokens - 1)
    query_positions = first_position + query_tokens
    last_positions = tl.load(context_lens + first_row + query_tokens) - 1 if HAS_CONTEXT_LENS else query_positions
    output, lse = _attend_range(
        queries=queries.to(out.dtype.element_ty),
        query_positions=query_positions,
        last_positions=last_positions,
        relative_bias=relative_bias + (first_head + tile_rows % QUERIES_PER_KV) * (2 * MAX_DISTANCE + 1) + MAX_DISTANCE,
        window_start=window_start,
        start=start,
        masked_start=masked_start,
        end=end,
        page=page,
        block_table=block_table,
        BLOCK_STRIDE=BLOCK_STRIDE,
        BLOCK_SIZE=BLOCK_SIZE,
        PADDED_HEAD_DIM=PADDED_HEAD_DIM,
        HEAD_DIM=HEAD_DIM,
        BLOCK_N=BLOCK_N,
        HAS_UNMASKED_LOOP=HAS_UNMASKED_LOOP,
        SLIDING_WINDOW=SLIDING_WINDOW,
        IS_CHUNKED=IS_CHUNKED,
        SOFT_CAP=SOFT_CAP,
        MAX_DISTANCE=MAX_DISTANCE,
    )

    out += (first_row.to(tl.int64) * (QUERIES_PER_KV * NUM_KV_HEADS) + first_head) * HEAD_DIM
    sinks += first_head
    if num_splits == 1:
        _store_output(output, lse, tile_rows, out, sinks, num_tokens, QUERIES_PER_KV, NUM_KV_HEADS, HEAD_DIM, HAS_SINKS)
    elif MERGE_SPLITS:
        first_partial += kv_head * max_num_partials
        partial_outputs += first_partial * (BLOCK_M * BLOCK_D)
        partial_lses += first_partial * BLOCK_M
        partial_rows = split * BLOCK_M + tile_rows
        tl.store(partial_outputs + partial_rows[:, None] * BLOCK_D + dims, output, row_mask)
        tl.store(partial_lses + partial_rows, lse, tokens < num_tokens)
        if is_last_to_finish(counters + first_partial, num_splits):
            num_rows = num_tokens * QUERIES_PER_KV
            for first_merged_row in range(0, num_rows, MERGE_ROWS):
                rows = first_merged_row + tl.arange(0, MERGE_ROWS)
                merged, merged_lse = _merge_splits(
                    partial_outputs, partial_lses, num_splits, rows, rows < num_rows, BLOCK_M, BLOCK_D, MERGE_SPLITS
                )
                _store_output(
                    merged, merged_lse, rows, out, sinks, num_tokens, QUERIES_PER_KV, NUM_KV_HEADS, HEAD_DIM, HAS_SINKS
                )
