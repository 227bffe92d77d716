"""Pools the KV of each group of tokens into one entry. It goes token by token, so it is batch-invariant."""

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import AttentionMetadata
from common_engine.kernels.triton.common import load_span
from common_engine.support.math import cdiv

_TILE = 128


def compress(
    kv_gate: torch.Tensor, position_bias: torch.Tensor, head_dim: int, states: torch.Tensor, metadata: AttentionMetadata
) -> torch.Tensor:
    compress_ratio, width = position_bias.shape
    out = kv_gate.new_empty(len(kv_gate), head_dim)
    _compress[len(metadata.spans), cdiv(head_dim, _TILE)](
        kv_gate,
        position_bias,
        states,
        out,
        metadata.spans,
        metadata.block_tables,
        BLOCK_STRIDE=states.stride(0),
        COMPRESS_RATIO=compress_ratio,
        HEAD_DIM=head_dim,
        NUM_SERIES=width // head_dim,
        TILE=_TILE,
    )
    return out


@triton.jit
def _start_group(part: tl.tensor, empty: tl.constexpr) -> tl.tensor:
    """Empties the first series of one part of the state. A second series carries on from the first."""
    is_first = tl.arange(0, part.shape[0])[:, None] == 0
    return tl.where(is_first, empty, tl.sum(tl.where(is_first, part, 0.0), 0)[None, :])


@triton.jit(do_not_specialize=["spans", "tables"])
def _compress(
    kv_gate: tl.tensor,
    position_bias: tl.tensor,
    states: tl.tensor,
    out: tl.tensor,
    spans: tl.tensor,
    tables: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    NUM_SERIES: tl.constexpr,  # The last series is the current group's. Any before it is the next group's.
    TILE: tl.constexpr,
) -> None:
    """Each program takes a tile of the output's columns through all the tokens of one span."""
    first_row, query_len, first_position, table_offset = load_span(spans, tl.program_id(0))
    if query_len == 0:
        return
    WIDTH: tl.constexpr = NUM_SERIES * HEAD_DIM
    series = tl.arange(0, NUM_SERIES)[:, None]
    dims = tl.program_id(1) * TILE + tl.arange(0, TILE)[None, :]
    mask = dims < HEAD_DIM
    columns = series * HEAD_DIM + dims
    state = states + tl.load(tables + table_offset).to(tl.int64) * BLOCK_STRIDE + columns
    has_state = mask & (first_position > 0)
    maximum = tl.load(state, has_state, other=-float("inf"))
    total = tl.load(state + WIDTH, has_state, other=0.0)
    weighted_sum = tl.load(state + 2 * WIDTH, has_state, other=0.0)
    for token in range(query_len):
        row = (first_row + token).to(tl.int64)
        index_in_group = (first_position + token) % COMPRESS_RATIO
        if index_in_group == 0:
            maximum = _start_group(maximum, -float("inf"))
            total = _start_group(total, 0.0)
            weighted_sum = _start_group(weighted_sum, 0.0)
        inputs = kv_gate + row * (2 * WIDTH) + columns
        gates = tl.load(inputs + WIDTH, mask, other=0.0)
        gates += tl.load(position_bias + index_in_group * WIDTH + columns, mask, other=0.0)
        new_maximum = tl.maximum(maximum, gates)
        rescale = tl.exp(maximum - new_maximum)
        weights = tl.exp(gates - new_maximum)
        maximum = new_maximum
        total = total * rescale + weights
        weighted_sum = weighted_sum * rescale + weights * tl.load(inputs, mask, other=0.0)
        current = out + row * HEAD_DIM + columns - (WIDTH - HEAD_DIM)
        tl.store(current, weighted_sum / total, mask & (series == NUM_SERIES - 1))
        write_block = tl.load(tables + table_offset + 1 + token).to(tl.int64)
        if write_block >= 0:
            kept = states + write_block * BLOCK_STRIDE + columns
            tl.store(kept, maximum, mask)
            tl.store(kept + WIDTH, total, mask)
            tl.store(kept + 2 * WIDTH, weighted_sum, mask)
