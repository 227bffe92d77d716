"""The weights of hyper-connections, and the mixing of their residual streams."""

import torch
import triton
import triton.language as tl

from common_engine.kernels.triton.elementwise import store_or_add
from common_engine.support.math import cdiv, next_power_of_2

_MIX_TILE = 1024


def hyper_connection_weights(logits: torch.Tensor, num_streams: int, num_iterations: int, eps: float) -> torch.Tensor:
    out = torch.empty_like(logits)
    _hyper_connection_weights[len(logits),](
        logits,
        out,
        eps,
        NUM_STREAMS=num_streams,
        NUM_ITERATIONS=num_iterations,
        TILE=next_power_of_2(num_streams),
        num_warps=1,
    )
    return out


def mix_streams(
    x: torch.Tensor, weights: torch.Tensor, hidden_size: int, *, residual: torch.Tensor | None = None
) -> torch.Tensor:
    num_inputs = x.shape[1] // hidden_size
    num_outputs = weights.shape[1] // num_inputs
    out = x.new_empty(len(x), num_outputs * hidden_size) if residual is None else residual
    _mix_streams[len(x), num_outputs, cdiv(hidden_size, _MIX_TILE)](
        x,
        weights,
        out,
        WEIGHTS_STRIDE=weights.stride(0),
        HIDDEN_SIZE=hidden_size,
        NUM_INPUTS=num_inputs,
        NUM_OUTPUTS=num_outputs,
        ADD_TO_OUT=residual is not None,
        TILE=_MIX_TILE,
    )
    return out


@triton.jit
def _hyper_connection_weights(
    logits: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    NUM_STREAMS: tl.constexpr,
    NUM_ITERATIONS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program computes the weights of one token."""
    start = tl.program_id(0).to(tl.int64) * ((2 + NUM_STREAMS) * NUM_STREAMS)
    streams = tl.arange(0, TILE)
    is_stream = streams < NUM_STREAMS
    pre = start + streams
    post = pre + NUM_STREAMS
    tl.store(out + pre, tl.sigmoid(tl.load(logits + pre, is_stream, other=0.0)) + eps, is_stream)
    tl.store(out + post, 2 * tl.sigmoid(tl.load(logits + post, is_stream, other=0.0)), is_stream)
    offsets = start + (2 + streams[:, None]) * NUM_STREAMS + streams[None, :]
    mask = is_stream[:, None] & is_stream[None, :]
    matrix = tl.load(logits + offsets, mask, other=-1e38)
    matrix = tl.exp(matrix - tl.max(matrix, 1)[:, None])
    matrix = tl.where(mask, matrix / tl.sum(matrix, 1)[:, None] + eps, 0.0)
    for iteration in range(NUM_ITERATIONS):
        # In the first iteration, the softmax has normalised the rows already.
        if iteration > 0:
            matrix /= tl.sum(matrix, 1)[:, None] + eps
        matrix /= tl.sum(matrix, 0)[None, :] + eps
    tl.store(out + offsets, matrix, mask)


@triton.jit
def _mix_streams(
    x: tl.tensor,
    weights: tl.tensor,
    out: tl.tensor,
    WEIGHTS_STRIDE: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    NUM_INPUTS: tl.constexpr,
    NUM_OUTPUTS: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Each program computes a tile of one output stream of one token."""
    row = tl.program_id(0).to(tl.int64)
    output = tl.program_id(1)
    columns = tl.program_id(2) * TILE + tl.arange(0, TILE)
    mask = columns < HIDDEN_SIZE
    acc = tl.zeros([TILE], tl.float32)
    for stream in tl.static_range(NUM_INPUTS):
        values = tl.load(x + (row * NUM_INPUTS + stream) * HIDDEN_SIZE + columns, mask, other=0.0)
        acc += values * tl.load(weights + row * WEIGHTS_STRIDE + stream * NUM_OUTPUTS + output)
    store_or_add(out + (row * NUM_OUTPUTS + output) * HIDDEN_SIZE + columns, acc, mask, ADD_TO_OUT)
