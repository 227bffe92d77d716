"""Paged causal attention: a single-pass kernel for prefill, and split-KV kernels for decode.

The query heads that share a KV head are rows of the same tile, so that they load its keys and values once.
"""

import triton
import triton.language as tl

from common_engine.kernels.triton.common import LOG2_E, dot_accumulate, find_span, load_span
from common_engine.kernels.triton.kv_cache import load_kv, page_offset, row_offsets

# A context gets more splits than it takes to fill the GPU only if they are at least this long.
_LONG_SPLIT_LEN = tl.constexpr(1024)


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
def _attend_range(
    queries: tl.tensor,  # [BLOCK_M, BLOCK_D]
    query_positions: tl.tensor,  # [BLOCK_M], each at least `start`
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
    HAS_UNMASKED_LOOP: tl.constexpr,
    SLIDING_WINDOW: tl.constexpr,
    IS_CHUNKED: tl.constexpr,
    SOFT_CAP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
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
            if is_masked:
                scores = tl.where(positions[None, :] <= query_positions[:, None], scores, -float("inf"))
            if SLIDING_WINDOW:
                window_starts = _window_start(query_positions, SLIDING_WINDOW, IS_CHUNKED)
                scores = tl.where(positions[None, :] >= window_starts[:, None], scores, -float("inf"))
            new_max = tl.maximum(row_max, tl.max(scores, 1))
            # If a row's sliding window starts after this tile, subtracting its maximum of -inf would give NaN.
            safe_max = tl.where(new_max == -float("inf"), 0.0, new_max) if SLIDING_WINDOW else new_max
            probs = tl.exp2(scores - safe_max[:, None])
            rescale = tl.exp2(row_max - safe_max)
            values = load_kv(key_slots + BLOCK_SIZE * PADDED_HEAD_DIM, kv_mask, queries.dtype)
            acc = dot_accumulate(probs.to(values.dtype), values, acc * rescale[:, None])
            row_max = new_max
            row_sum = row_sum * rescale + tl.sum(probs, 1)
    return acc / row_sum[:, None], row_max + tl.log2(row_sum)


@triton.jit(do_not_specialize=["spans", "num_spans", "block_tables", "layer"])
def attend_prefill(
    qkv: tl.tensor,
    out: tl.tensor,
    kv_cache: tl.tensor,
    spans: tl.tensor,
    num_spans: tl.tensor,
    block_tables: tl.tensor,
    layer: tl.tensor,
    sinks: tl.tensor,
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
    BATCH_INVARIANT: tl.constexpr,
) -> None:
    """Each program attends for a tile of one span's tokens, on one KV head, over their whole context.

    With BATCH_INVARIANT it also takes one-token spans, and uses a single loop, because two could round differently.
    """
    TILE_TOKENS: tl.constexpr = BLOCK_M // QUERIES_PER_KV
    MIN_QUERY_LEN: tl.constexpr = 1 if BATCH_INVARIANT else 2
    HAS_UNMASKED_LOOP: tl.constexpr = not BATCH_INVARIANT and SLIDING_WINDOW == 0
    # The tiles with the longest contexts go first, so that none is left to run alone at the end.
    span_index, first_token = find_span(spans, num_spans, tl.num_programs(0) - 1 - tl.program_id(0), TILE_TOKENS)
    first_row, query_len, first_position, table_offset = load_span(spans, span_index)
    if (first_token >= query_len) | (query_len < MIN_QUERY_LEN):
        return
    kv_head = tl.program_id(1)
    end_token = tl.minimum(first_token + TILE_TOKENS, query_len)
    dims = tl.arange(0, BLOCK_D)[None, :]
    tokens = first_token + tl.arange(0, BLOCK_M) // QUERIES_PER_KV
    heads = (kv_head * QUERIES_PER_KV + tl.arange(0, BLOCK_M) % QUERIES_PER_KV)[:, None]
    rows = (first_row + tokens).to(tl.int64)[:, None]
    mask = (tokens < end_token)[:, None] & (dims < HEAD_DIM)
    queries = tl.load(qkv + rows * QKV_STRIDE + heads * HEAD_DIM + dims, mask, other=0.0)
    window_start = _window_start(first_position + first_token, SLIDING_WINDOW, IS_CHUNKED)
    output, lse = _attend_range(
        queries=queries.to(out.dtype.element_ty),
        query_positions=first_position + tl.minimum(tokens, end_token - 1),
        window_start=window_start,
        start=window_start // BLOCK_N * BLOCK_N,
        masked_start=(first_position + first_token if HAS_UNMASKED_LOOP else window_start) // BLOCK_N * BLOCK_N,
        end=first_position + end_token,
        page=kv_cache + page_offset(kv_head, layer, HEADS_PER_SLICE, SLICE_STRIDE, 2 * BLOCK_SIZE * PADDED_HEAD_DIM),
        block_table=block_tables + table_offset,
        BLOCK_STRIDE=NUM_KV_HEADS // HEADS_PER_SLICE * SLICE_STRIDE,
        BLOCK_SIZE=BLOCK_SIZE,
        PADDED_HEAD_DIM=PADDED_HEAD_DIM,
        HEAD_DIM=HEAD_DIM,
        BLOCK_N=BLOCK_N,
        HAS_UNMASKED_LOOP=HAS_UNMASKED_LOOP,
        SLIDING_WINDOW=SLIDING_WINDOW,
        IS_CHUNKED=IS_CHUNKED,
        SOFT_CAP=SOFT_CAP,
    )
    if HAS_SINKS:
        output /= 1 + tl.exp2(tl.load(sinks + heads) * LOG2_E - lse[:, None])
    tl.store(out + (rows * (QUERIES_PER_KV * NUM_KV_HEADS) + heads) * HEAD_DIM + dims, output, mask)


@triton.jit(do_not_specialize=["spans", "block_tables", "layer", "num_splits_to_fill"])
def attend_split_kv(
    qkv: tl.tensor,
    split_outputs: tl.tensor,  # [num_spans, num_heads, num_splits, BLOCK_D]
    split_lses: tl.tensor,  # [num_spans, num_heads, num_splits]
    kv_cache: tl.tensor,
    spans: tl.tensor,
    block_tables: tl.tensor,
    layer: tl.tensor,
    num_splits_to_fill: tl.tensor,  # how many splits of each context it takes to fill the GPU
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
    MODEL_DTYPE: tl.constexpr,
) -> None:
    """Each program attends over one split of a one-token span's context, so that a few long contexts fill the GPU."""
    span_index = tl.program_id(0)
    kv_head = tl.program_id(1)
    split = tl.program_id(2)
    row, query_len, position, table_offset = load_span(spans, span_index)
    if query_len != 1:
        return
    window_start = _window_start(position, SLIDING_WINDOW, IS_CHUNKED)
    kv_len = position + 1 - window_start
    min_split_len = tl.minimum(tl.cdiv(kv_len, num_splits_to_fill), _LONG_SPLIT_LEN)
    split_len = tl.cdiv(tl.maximum(tl.cdiv(kv_len, tl.num_programs(2)), min_split_len), BLOCK_N) * BLOCK_N
    start = window_start + split * split_len
    heads = kv_head * QUERIES_PER_KV + tl.arange(0, BLOCK_M)
    head_mask = tl.arange(0, BLOCK_M) < QUERIES_PER_KV
    dims = tl.arange(0, BLOCK_D)[None, :]
    split_offsets = (span_index * (QUERIES_PER_KV * NUM_KV_HEADS) + heads) * tl.num_programs(2) + split
    if start > position:
        tl.store(split_lses + split_offsets, -float("inf"), head_mask)
        return
    query_pointers = qkv + row.to(tl.int64) * QKV_STRIDE + heads[:, None] * HEAD_DIM + dims
    queries = tl.load(query_pointers, head_mask[:, None] & (dims < HEAD_DIM), other=0.0)
    output, lse = _attend_range(
        queries=queries.to(MODEL_DTYPE),
        query_positions=position + tl.zeros([BLOCK_M], tl.int32),
        window_start=start,
        start=start,
        masked_start=start,
        end=tl.minimum(start + split_len, position + 1),
        page=kv_cache + page_offset(kv_head, layer, HEADS_PER_SLICE, SLICE_STRIDE, 2 * BLOCK_SIZE * PADDED_HEAD_DIM),
        block_table=block_tables + table_offset,
        BLOCK_STRIDE=NUM_KV_HEADS // HEADS_PER_SLICE * SLICE_STRIDE,
        BLOCK_SIZE=BLOCK_SIZE,
        PADDED_HEAD_DIM=PADDED_HEAD_DIM,
        HEAD_DIM=HEAD_DIM,
        BLOCK_N=BLOCK_N,
        HAS_UNMASKED_LOOP=False,
        SLIDING_WINDOW=0,  # Every split already lies within the window.
        IS_CHUNKED=False,
        SOFT_CAP=SOFT_CAP,
    )
    tl.store(split_outputs + split_offsets[:, None] * BLOCK_D + dims, output, head_mask[:, None])
    tl.store(split_lses + split_offsets, lse, head_mask)


@triton.jit(do_not_specialize=["spans", "num_splits"])
def merge_kv_splits(
    split_outputs: tl.tensor,
    split_lses: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    num_splits: tl.tensor,
    sinks: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
    HAS_SINKS: tl.constexpr,
) -> None:
    """Each program combines the splits of one head of a one-token span, weighted by their log-sum-exps."""
    span_index = tl.program_id(0)
    head = tl.program_id(1)
    num_heads = tl.num_programs(1)
    row, query_len, _, _ = load_span(spans, span_index)
    if query_len != 1:
        return
    split_offsets = (span_index * num_heads + head) * num_splits + tl.arange(0, MAX_SPLITS)
    split_mask = tl.arange(0, MAX_SPLITS) < num_splits
    dims = tl.arange(0, BLOCK_D)
    lses = tl.load(split_lses + split_offsets, split_mask, other=-float("inf"))
    weights = tl.exp2(lses - tl.max(lses, 0))
    output_pointers = split_outputs + split_offsets[:, None] * BLOCK_D + dims[None, :]
    outputs = tl.load(output_pointers, lses[:, None] > -float("inf"), other=0.0)
    total = tl.sum(weights, 0)
    if HAS_SINKS:
        total += tl.exp2(tl.load(sinks + head) * LOG2_E - tl.max(lses, 0))
    merged = tl.sum(outputs * weights[:, None], 0) / total
    tl.store(out + (row.to(tl.int64) * num_heads + head) * HEAD_DIM + dims, merged, dims < HEAD_DIM)
