"""Causal attention, read straight from the pages. The heads of a group share a tile, so they read each page once."""

import triton
import triton.language as tl

from common_engine.kernels.triton.common import find_run, multiply_add, read_span
from common_engine.kernels.triton.pages import key_offsets, load_stored

_LOG2_E = tl.constexpr(1.4426950408889634)
# A context is cut more than it takes to fill the device only into parts of this length.
_LONG_PART = tl.constexpr(1024)


@triton.jit
def _first_seen(position: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    return tl.maximum(position + 1 - WINDOW, 0) if WINDOW else position * 0


@triton.jit
def _attend_between(
    queries: tl.tensor,  # [rows, D]
    last_visible: tl.tensor,  # [rows], at least `start`
    lowest: tl.tensor,  # the first position that any row sees
    start: tl.tensor,
    middle: tl.tensor,  # every row sees all the tiles before it
    end: tl.tensor,
    pool: tl.tensor,
    table: tl.tensor,
    page: tl.tensor,
    PAGES: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    SIZE: tl.constexpr,
    N: tl.constexpr,
    HAS_MIDDLE: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The weighted mean of the values, and log2 of the total weight.

    A tile that a row does not see changes no bit of it. Unused slots are never read, as they may hold NaNs.
    """
    d, scale = tl.arange(0, queries.shape[1])[None, :], _LOG2_E * SIZE**-0.5
    sums = tl.zeros(queries.shape, tl.float32)
    maxima, totals = tl.full([queries.shape[0]], -float("inf"), tl.float32), tl.zeros([queries.shape[0]], tl.float32)
    for is_masked in tl.static_range(1 - HAS_MIDDLE, 2):
        for first in range(middle if is_masked else start, end if is_masked else middle, N):
            positions = first + tl.arange(0, N)
            is_there = positions < end if is_masked else tl.full([N], True, tl.int1)
            if WINDOW:
                is_there &= positions >= lowest
            slots = pool + key_offsets(table, positions, is_there, page, PAGES, BLOCK_SIZE, WIDTH)[:, None] + d
            is_stored = is_there[:, None] & (d < SIZE)
            keys = load_stored(slots, is_stored, queries.dtype)
            scores = multiply_add(queries, tl.trans(keys), tl.zeros([queries.shape[0], N], tl.float32)) * scale
            if SOFTCAP > 0:
                scores = (2 * tl.sigmoid(scores * (2 / (SOFTCAP * _LOG2_E))) - 1) * (SOFTCAP * _LOG2_E)
            if is_masked:
                scores = tl.where(positions[None, :] <= last_visible[:, None], scores, -float("inf"))
            if WINDOW:
                scores = tl.where(positions[None, :] > last_visible[:, None] - WINDOW, scores, -float("inf"))
            new_maxima = tl.maximum(maxima, tl.max(scores, 1))
            # A row's window may not have begun yet.
            base = tl.where(new_maxima == -float("inf"), 0.0, new_maxima) if WINDOW else new_maxima
            weights, kept = tl.exp2(scores - base[:, None]), tl.exp2(maxima - base)
            values = load_stored(slots + BLOCK_SIZE * WIDTH, is_stored, queries.dtype)
            sums = multiply_add(weights.to(values.dtype), values, sums * kept[:, None])
            maxima, totals = new_maxima, totals * kept + tl.sum(weights, 1)
    return sums / totals[:, None], maxima + tl.log2(totals)


@triton.jit(do_not_specialize=["spans", "runs", "tables", "layer"])
def attend_whole(
    qkv: tl.tensor,
    out: tl.tensor,
    pool: tl.tensor,
    spans: tl.tensor,
    runs: tl.tensor,
    tables: tl.tensor,
    layer: tl.tensor,
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    EXACT: tl.constexpr,  # it takes lone tokens too, and has one loop, as two could round differently
) -> None:
    """A program takes M // GROUP tokens of a run, on one KV head, through all their context."""
    # The longest contexts go first, so that none is left to run alone at the end.
    run, first = find_run(spans, runs, tl.num_programs(0) - 1 - tl.program_id(0), M // GROUP)
    first_row, rows, first_position, table = read_span(spans, run)
    if (first >= rows) | (rows < 2 - EXACT):
        return
    kv_head, end, d = tl.program_id(1), tl.minimum(first + M // GROUP, rows), tl.arange(0, D)[None, :]
    tokens, heads = first + tl.arange(0, M) // GROUP, (kv_head * GROUP + tl.arange(0, M) % GROUP)[:, None]
    row, is_real = (first_row + tokens).to(tl.int64)[:, None], (tokens < end)[:, None] & (d < SIZE)
    queries = tl.load(qkv + (row * ((GROUP + 2) * KV_HEADS) + heads) * SIZE + d, is_real, other=0.0)
    lowest = _first_seen(first_position + first, WINDOW)
    HAS_MIDDLE: tl.constexpr = (1 - EXACT) * (WINDOW == 0)
    result, _ = _attend_between(
        queries.to(out.dtype.element_ty),
        first_position + tl.minimum(tokens, end - 1),
        lowest,
        lowest // N * N,
        (first_position + first if HAS_MIDDLE else lowest) // N * N,
        first_position + end,
        pool,
        tables + table,
        kv_head * LAYERS + layer,
        KV_HEADS * LAYERS,
        BLOCK_SIZE,
        WIDTH,
        SIZE,
        N,
        HAS_MIDDLE,
        WINDOW,
        SOFTCAP,
    )
    tl.store(out + (row * (GROUP * KV_HEADS) + heads) * SIZE + d, result, is_real)


@triton.jit(do_not_specialize=["spans", "tables", "layer", "parts_to_fill"])
def attend_in_parts(
    qkv: tl.tensor,
    parts: tl.tensor,  # [runs, heads, parts, D]
    log_weights: tl.tensor,  # [runs, heads, parts]
    pool: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    layer: tl.tensor,
    parts_to_fill: tl.tensor,  # the parts that it takes to fill the device
    GROUP: tl.constexpr,
    KV_HEADS: tl.constexpr,
    LAYERS: tl.constexpr,
    SIZE: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
    M: tl.constexpr,
    N: tl.constexpr,
    D: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
    DTYPE: tl.constexpr,  # the model's
) -> None:
    """For runs of one token. A program takes a part of the context, so that a few long ones fill the device."""
    run, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    row, rows, position, table = read_span(spans, run)
    if rows != 1:
        return
    lowest = _first_seen(position, WINDOW)
    seen = position + 1 - lowest
    least = tl.minimum(tl.cdiv(seen, parts_to_fill), _LONG_PART)
    length = tl.cdiv(tl.maximum(tl.cdiv(seen, tl.num_programs(2)), least), N) * N
    start = lowest + part * length
    heads, is_real, d = kv_head * GROUP + tl.arange(0, M), tl.arange(0, M) < GROUP, tl.arange(0, D)[None, :]
    index = (run * (GROUP * KV_HEADS) + heads) * tl.num_programs(2) + part
    if start > position:
        tl.store(log_weights + index, -float("inf"), is_real)
        return
    first_head = row.to(tl.int64) * ((GROUP + 2) * KV_HEADS)
    queries = tl.load(qkv + (first_head + heads[:, None]) * SIZE + d, is_real[:, None] & (d < SIZE), other=0.0)
    result, log_weight = _attend_between(
        queries.to(DTYPE),
        position + tl.zeros([M], tl.int32),
        start,
        start,
        start,
        tl.minimum(start + length, position + 1),
        pool,
        tables + table,
        kv_head * LAYERS + layer,
        KV_HEADS * LAYERS,
        BLOCK_SIZE,
        WIDTH,
        SIZE,
        N,
        0,
        0,  # its parts lie within the window
        SOFTCAP,
    )
    tl.store(parts + index[:, None] * D + d, result, is_real[:, None])
    tl.store(log_weights + index, log_weight, is_real)


@triton.jit(do_not_specialize=["spans", "count"])
def merge_parts(
    parts: tl.tensor,
    log_weights: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    count: tl.tensor,
    SIZE: tl.constexpr,
    D: tl.constexpr,
    MOST: tl.constexpr,
) -> None:
    """A program takes one head of one run."""
    run, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    row, rows, _, _ = read_span(spans, run)
    if rows != 1:
        return
    index, is_real, d = (run * heads + head) * count + tl.arange(0, MOST), tl.arange(0, MOST) < count, tl.arange(0, D)
    logs = tl.load(log_weights + index, is_real, other=-float("inf"))
    weights = tl.exp2(logs - tl.max(logs, 0))
    values = tl.load(parts + index[:, None] * D + d[None, :], logs[:, None] > -float("inf"), other=0.0)
    result = tl.sum(values * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + (row.to(tl.int64) * heads + head) * SIZE + d, result, d < SIZE)
