"""A fused mixture-of-experts layer. No shape depends on the routing, so a step can be captured in a CUDA graph."""

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import MoERouting, RMSNormParams
from common_engine.kernels.triton.linear import rms_norm, silu_and_mul
from common_engine.kernels.triton.matmul import Matmul
from common_engine.kernels.triton.weights import StackedWeights

_SUM_TILE = 1024


class TritonMoE:
    def __init__(self, gate_up: StackedWeights, down: StackedWeights, routing: MoERouting, matmul: Matmul) -> None:
        self._gate_up = gate_up
        self._down = down
        self._routing = routing
        self._matmul = matmul
        # The extra id at the end finds where the last local expert's rows stop.
        local = routing.local_experts
        self._expert_ids = torch.arange(local.start, local.stop + 1, dtype=torch.int32, device=down.values.device)

    def __call__(
        self, x: torch.Tensor, router_logits: torch.Tensor, *, norm: RMSNormParams | None, residual: torch.Tensor
    ) -> torch.Tensor:
        num_tokens, hidden_size = x.shape
        routing = self._routing
        matmul = self._matmul
        # These and the experts' activations have a row for each pair of a token and one of its experts.
        topk_ids = x.new_empty(num_tokens * routing.top_k, dtype=torch.int32)
        topk_weights = x.new_empty(num_tokens * routing.top_k, dtype=torch.float32)
        _topk_softmax[num_tokens,](
            router_logits,
            topk_ids,
            topk_weights,
            NUM_EXPERTS=routing.num_experts,
            TILE=triton.next_power_of_2(routing.num_experts),
            TOP_K=routing.top_k,
            RENORMALIZE=routing.renormalize,
            num_warps=1,
        )
        sorted_ids, sorted_rows = topk_ids.sort()
        expert_starts = torch.searchsorted(sorted_ids, self._expert_ids, out_int32=True)
        x = rms_norm(x, norm, matmul.dtype) if norm else x.to(matmul.dtype)
        gate_up = matmul.grouped(x, self._gate_up, expert_starts, sorted_rows, matmul.dtype)
        expert_outputs = matmul.grouped(silu_and_mul(gate_up), self._down, expert_starts, sorted_rows, torch.float32)
        _moe_sum[num_tokens, triton.cdiv(hidden_size, _SUM_TILE)](
            expert_outputs, topk_weights, residual, HIDDEN_SIZE=hidden_size, TILE=_SUM_TILE, TOP_K=routing.top_k
        )
        return residual


@triton.jit
def _topk_softmax(
    router_logits: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    """Each program picks one token's top-k experts, and computes their softmax weights."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, TILE)
    logits = tl.load(router_logits + token * NUM_EXPERTS + experts, experts < NUM_EXPERTS, other=-float("inf"))
    exps = tl.exp(logits - tl.max(logits, 0))
    # An expert that has not been picked has the rank TOP_K.
    ranks = tl.full([TILE], TOP_K, tl.int32)
    # Making the logits finite gives each rank a different expert, even in a row of NaNs.
    logits = tl.where(logits > -3e38, logits, -3e38)
    for rank in range(TOP_K):
        best = tl.argmax(tl.where(ranks < TOP_K, -float("inf"), logits), 0)
        ranks = tl.where(experts == best, rank, ranks)
    total = tl.sum(tl.where(ranks < TOP_K, exps, 0.0) if RENORMALIZE else exps, 0)
    tl.store(topk_ids + token * TOP_K + ranks, experts, ranks < TOP_K)
    tl.store(topk_weights + token * TOP_K + ranks, exps / total, ranks < TOP_K)


@triton.jit
def _moe_sum(
    expert_outputs: tl.tensor,
    topk_weights: tl.tensor,
    out: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    TOP_K: tl.constexpr,
) -> None:
    """Adds the weighted sum of each token's expert outputs to `out`."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    acc = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(TOP_K):
        row = token * TOP_K + rank
        expert_output = tl.load(expert_outputs + row * HIDDEN_SIZE + columns, columns < HIDDEN_SIZE, other=0.0)
        acc += expert_output * tl.load(topk_weights + row)
    out_pointers = out + token * HIDDEN_SIZE + columns
    mask = columns < HIDDEN_SIZE
    tl.store(out_pointers, acc + tl.load(out_pointers, mask, other=0.0), mask)
