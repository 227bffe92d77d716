"""The convolution and the state update of recurrent layers. They go token by token, so they are batch-invariant."""

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import AttentionMetadata, ScanParams
from common_engine.kernels.triton.common import count_tiles, find_span, load_span, softplus
from common_engine.kv_cache.page_layout import StateLayout
from common_engine.support.math import cdiv, next_power_of_2

_CONV_TILE = 1024
# A program keeps a tile of the state with this many values in its registers.
_STATE_TILE = 4096
_L2_NORM_EPS = tl.constexpr(1e-6)


class TritonRecurrent:
    def __init__(self, layout: StateLayout, kv_cache: torch.Tensor) -> None:
        self._layout = layout
        self._pages = kv_cache.view(torch.float32).view(len(kv_cache), layout.num_slices, layout.num_layers, -1)
        self._strides = {"BLOCK_STRIDE": self._pages.stride(0), "SLICE_STRIDE": self._pages.stride(1)}

    def conv(
        self, x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, layer: int, metadata: AttentionMetadata
    ) -> torch.Tensor:
        layout = self._layout
        num_spans = len(metadata.spans)
        out = x.new_empty(x.shape)
        _conv[count_tiles(len(x), num_spans, tile_tokens=1), cdiv(x.shape[1], _CONV_TILE)](
            x,
            weight,
            bias,
            out,
            self._pages[:, :, layer, layout.conv_offset :],
            metadata.spans,
            num_spans,
            metadata.block_tables,
            **self._strides,
            X_STRIDE=x.stride(0),
            NUM_COLUMNS=x.shape[1],
            CHANNELS_PER_SLICE=layout.num_channels,
            KERNEL_SIZE=layout.conv_kernel_size,
            TILE=_CONV_TILE,
        )
        return out

    def scan(
        self,
        qkv: torch.Tensor,
        dt: torch.Tensor,
        beta: torch.Tensor | None,
        params: ScanParams,
        layer: int,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        layout = self._layout
        num_heads = layout.num_slices * layout.num_heads
        out = qkv.new_empty(len(qkv), num_heads * layout.head_dim)
        block_k = next_power_of_2(layout.state_size)
        block_v = min(_STATE_TILE // block_k, next_power_of_2(layout.head_dim))
        betas = dt if beta is None else beta  # The kernel needs a pointer even if it does not read it.
        _scan[len(metadata.spans), num_heads, cdiv(layout.head_dim, block_v)](
            qkv,
            dt,
            betas,
            params.A,
            params.dt_bias,
            params.D,
            *params.dt_limit,
            out,
            self._pages[:, :, layer],
            metadata.spans,
            metadata.block_tables,
            **self._strides,
            QKV_STRIDE=qkv.stride(0),
            DT_STRIDE=dt.stride(0),
            BETA_STRIDE=betas.stride(0),
            HEADS_PER_SLICE=layout.num_heads,
            HEADS_PER_GROUP=layout.num_heads // layout.num_groups,
            STATE_SIZE=layout.state_size,
            HEAD_DIM=layout.head_dim,
            BLOCK_K=block_k,
            BLOCK_V=block_v,
            IS_DELTA_RULE=beta is not None,
        )
        return out

    def selective_scan(
        self,
        x: torch.Tensor,
        dt: torch.Tensor,
        bc: torch.Tensor,
        A: torch.Tensor,
        D: torch.Tensor,
        layer: int,
        metadata: AttentionMetadata,
    ) -> torch.Tensor:
        layout = self._layout
        out = x.new_empty(x.shape)
        _selective_scan[len(metadata.spans), len(A)](
            x,
            dt,
            bc,
            A,
            D,
            out,
            self._pages[:, :, layer],
            metadata.spans,
            metadata.block_tables,
            **self._strides,
            X_STRIDE=x.stride(0),
            DT_STRIDE=dt.stride(0),
            BC_STRIDE=bc.stride(0),
            HEADS_PER_SLICE=layout.num_heads,
            STATE_SIZE=layout.state_size,
            HEAD_DIM=layout.head_dim,
            BLOCK_K=next_power_of_2(layout.state_size),
            num_warps=1,
        )
        return out


@triton.jit(do_not_specialize=["spans", "num_spans", "tables"])
def _conv(
    x: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    out: tl.tensor,
    stored: tl.tensor,  # a pointer to this layer's stored inputs in the first slice of block 0
    spans: tl.tensor,
    num_spans: tl.tensor,
    tables: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    NUM_COLUMNS: tl.constexpr,
    CHANNELS_PER_SLICE: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program handles a tile of the channels of one token."""
    span_index, token = find_span(spans, num_spans, tl.program_id(0), 1)
    first_row, query_len, first_position, table_offset = load_span(spans, span_index)
    if token >= query_len:
        return
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < NUM_COLUMNS
    channels = stored + columns // CHANNELS_PER_SLICE * SLICE_STRIDE + columns % CHANNELS_PER_SLICE
    read_block = tl.load(tables + table_offset).to(tl.int64)
    write_block = tl.load(tables + table_offset + 1 + token).to(tl.int64)
    acc = tl.load(bias + columns, mask, other=0.0)
    for tap in tl.static_range(KERNEL_SIZE):
        # This is negative for a token before the span, whose input is in the state.
        source = token + tap - (KERNEL_SIZE - 1)
        earlier = channels + read_block * BLOCK_STRIDE + (token + tap) * CHANNELS_PER_SLICE
        inputs = tl.load(earlier, mask & (source < 0) & (first_position > 0), other=0.0)
        inputs += tl.load(x + (first_row + source).to(tl.int64) * X_STRIDE + columns, mask & (source >= 0), other=0.0)
        acc += inputs * tl.load(weight + tap * NUM_COLUMNS + columns, mask, other=0.0)
        if tap > 0:
            kept = channels + write_block * BLOCK_STRIDE + (tap - 1) * CHANNELS_PER_SLICE
            tl.store(kept, inputs, mask & (write_block >= 0))
    tl.store(out + (first_row + token).to(tl.int64) * NUM_COLUMNS + columns, acc * tl.sigmoid(acc), mask)


@triton.jit(do_not_specialize=["spans", "tables"])
def _scan(
    qkv: tl.tensor,
    dts: tl.tensor,
    betas: tl.tensor,
    A: tl.tensor,
    dt_bias: tl.tensor,
    D: tl.tensor,
    dt_min: tl.tensor,
    dt_max: tl.tensor,
    out: tl.tensor,
    page: tl.tensor,  # a pointer to this layer's page in the first slice of block 0
    spans: tl.tensor,
    tables: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    QKV_STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    BETA_STRIDE: tl.constexpr,
    HEADS_PER_SLICE: tl.constexpr,
    HEADS_PER_GROUP: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_K: tl.constexpr,
    BLOCK_V: tl.constexpr,
    IS_DELTA_RULE: tl.constexpr,
) -> None:
    """Each program takes some columns of one head's state through all the tokens of one span."""
    first_row, query_len, first_position, table_offset = load_span(spans, tl.program_id(0))
    if query_len == 0:
        return
    head = tl.program_id(1)
    key_dims = tl.arange(0, BLOCK_K)
    value_dims = tl.program_id(2) * BLOCK_V + tl.arange(0, BLOCK_V)
    key_mask = key_dims < STATE_SIZE
    value_mask = value_dims < HEAD_DIM
    state_mask = key_mask[:, None] & value_mask[None, :]
    head_state = page + head // HEADS_PER_SLICE * SLICE_STRIDE + head % HEADS_PER_SLICE * (STATE_SIZE * HEAD_DIM)
    state_offsets = key_dims[:, None] * HEAD_DIM + value_dims[None, :]
    read_block = tl.load(tables + table_offset).to(tl.int64)
    state = tl.load(
        head_state + read_block * BLOCK_STRIDE + state_offsets, state_mask & (first_position > 0), other=0.0
    )
    group = qkv + head // HEADS_PER_GROUP * (2 * STATE_SIZE + HEADS_PER_GROUP * HEAD_DIM)
    decay_rate = tl.load(A + head)
    head_dt_bias = tl.load(dt_bias + head)
    skip = tl.load(D + head)
    for token in range(query_len):
        row = (first_row + token).to(tl.int64)
        inputs = group + row * QKV_STRIDE
        query = tl.load(inputs + key_dims, key_mask, other=0.0)
        key = tl.load(inputs + STATE_SIZE + key_dims, key_mask, other=0.0)
        value = tl.load(inputs + 2 * STATE_SIZE + head % HEADS_PER_GROUP * HEAD_DIM + value_dims, value_mask, other=0.0)
        time_step = softplus(tl.load(dts + row * DT_STRIDE + head) + head_dt_bias)
        time_step = tl.minimum(tl.maximum(time_step, dt_min), dt_max)
        state *= tl.exp(time_step * decay_rate)
        if IS_DELTA_RULE:
            query *= tl.rsqrt((tl.sum(query * query, 0) + _L2_NORM_EPS) * STATE_SIZE)
            key *= tl.rsqrt(tl.sum(key * key, 0) + _L2_NORM_EPS)
            beta = tl.sigmoid(tl.load(betas + row * BETA_STRIDE + head))
            update = (value - tl.sum(state * key[:, None], 0)) * beta
        else:
            update = value * time_step
        state += key[:, None] * update[None, :]
        result = tl.sum(state * query[:, None], 0) + skip * value
        tl.store(out + (row * tl.num_programs(1) + head) * HEAD_DIM + value_dims, result, value_mask)
        write_block = tl.load(tables + table_offset + 1 + token).to(tl.int64)
        if write_block >= 0:
            tl.store(head_state + write_block * BLOCK_STRIDE + state_offsets, state, state_mask)


@triton.jit(do_not_specialize=["spans", "tables"])
def _selective_scan(
    x: tl.tensor,
    dts: tl.tensor,
    bc: tl.tensor,
    A: tl.tensor,
    D: tl.tensor,
    out: tl.tensor,
    page: tl.tensor,  # a pointer to this layer's page in the first slice of block 0
    spans: tl.tensor,
    tables: tl.tensor,
    BLOCK_STRIDE: tl.constexpr,
    SLICE_STRIDE: tl.constexpr,
    X_STRIDE: tl.constexpr,
    DT_STRIDE: tl.constexpr,
    BC_STRIDE: tl.constexpr,
    HEADS_PER_SLICE: tl.constexpr,
    STATE_SIZE: tl.constexpr,
    HEAD_DIM: tl.constexpr,  # a power of two
    BLOCK_K: tl.constexpr,
) -> None:
    """Each program takes one head's channels through all the tokens of one span."""
    first_row, query_len, first_position, table_offset = load_span(spans, tl.program_id(0))
    if query_len == 0:
        return
    head = tl.program_id(1)
    state_dims = tl.arange(0, BLOCK_K)[:, None]
    mask = state_dims < STATE_SIZE
    channels = head * HEAD_DIM + tl.arange(0, HEAD_DIM)
    head_state = page + head // HEADS_PER_SLICE * SLICE_STRIDE + head % HEADS_PER_SLICE * (STATE_SIZE * HEAD_DIM)
    state_offsets = state_dims * HEAD_DIM + tl.arange(0, HEAD_DIM)[None, :]
    read_block = tl.load(tables + table_offset).to(tl.int64)
    state = tl.load(head_state + read_block * BLOCK_STRIDE + state_offsets, mask & (first_position > 0), other=0.0)
    decay_rates = tl.load(A + head * (STATE_SIZE * HEAD_DIM) + state_offsets, mask, other=0.0)
    skips = tl.load(D + channels)
    for token in range(query_len):
        row = (first_row + token).to(tl.int64)
        value = tl.load(x + row * X_STRIDE + channels)
        time_step = softplus(tl.load(dts + row * DT_STRIDE + channels))
        b = tl.load(bc + row * BC_STRIDE + state_dims, mask, other=0.0)
        c = tl.load(bc + row * BC_STRIDE + STATE_SIZE + state_dims, mask, other=0.0)
        state = tl.exp(time_step[None, :] * decay_rates) * state + (time_step * value)[None, :] * b
        tl.store(out + row * (tl.num_programs(1) * HEAD_DIM) + channels, tl.sum(state * c, 0) + skips * value)
        write_block = tl.load(tables + table_offset + 1 + token).to(tl.int64)
        tl.store(head_state + write_block * BLOCK_STRIDE + state_offsets, state, mask & (write_block >= 0))
