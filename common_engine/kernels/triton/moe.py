"""A fused mixture-of-experts layer. No shape depends on the routing, so a step can be captured in a CUDA graph."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import Activation, MoERouting, RMSNormParams
from common_engine.kernels.triton.common import softplus
from common_engine.kernels.triton.elementwise import activate_matmul_output, matmul_input
from common_engine.kernels.triton.matmul import Matmul
from common_engine.kernels.triton.weights import StackedWeights

_SUM_TILE = 1024


class StackedProjection(NamedTuple):
    weights: StackedWeights
    biases: torch.Tensor | None  # float32 [num_experts, output_size], with zeros for the experts of other workers


class TritonMoE:
    def __init__(
        self,
        gate_up: StackedProjection,
        down: StackedProjection,
        routing: MoERouting,
        activation: Activation,
        matmul: Matmul,
    ) -> None:
        self._gate_up = gate_up
        self._down = down
        self._routing = routing
        self._activation = activation
        self._matmul = matmul
        # The extra id at the end finds where the last local expert's rows stop.
        local = routing.local_experts
        device = down.weights.values.device
        self._expert_ids = torch.arange(local.start, local.stop + 1, dtype=torch.int32, device=device)

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None,
        residual: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        num_tokens, hidden_size = x.shape
        matmul = self._matmul
        # These and the experts' activations have a row for each pair of a token and one of its experts.
        topk_ids, topk_weights = self._route(router_logits, input_ids)
        sorted_ids, sorted_rows = topk_ids.sort()
        expert_starts = torch.searchsorted(sorted_ids, self._expert_ids, out_int32=True)
        x = matmul_input(x, norm, matmul.dtype)
        gate_up = matmul.grouped(x, self._gate_up.weights, expert_starts, sorted_rows, matmul.dtype)
        if self._routing.weights_input:
            gate_up *= topk_weights[:, None]
            topk_weights = torch.ones_like(topk_weights)
        if self._gate_up.biases is not None:
            gate_up += self._gate_up.biases.index_select(0, topk_ids)
        inner = activate_matmul_output(gate_up, self._activation)
        expert_outputs = matmul.grouped(inner, self._down.weights, expert_starts, sorted_rows, torch.float32)
        if self._down.biases is not None:
            expert_outputs += self._down.biases.index_select(0, topk_ids)
        if residual is None:
            residual = expert_outputs.new_zeros(num_tokens, hidden_size)
        _moe_sum[num_tokens, triton.cdiv(hidden_size, _SUM_TILE)](
            expert_outputs, topk_weights, residual, HIDDEN_SIZE=hidden_size, TILE=_SUM_TILE, TOP_K=self._routing.top_k
        )
        return residual

    def _route(self, router_logits: torch.Tensor, input_ids: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        routing = self._routing
        num_tokens = len(router_logits)
        topk_ids = router_logits.new_empty(num_tokens * routing.top_k, dtype=torch.int32)
        topk_weights = router_logits.new_empty(num_tokens * routing.top_k)
        if routing.expert_table is not None:
            assert input_ids is not None
            topk_ids = routing.expert_table.index_select(0, input_ids).flatten()
        _route[num_tokens,](
            router_logits,
            # The kernel needs a pointer even if it does not read it.
            router_logits if routing.correction_bias is None else routing.correction_bias,
            topk_ids,
            topk_weights,
            NUM_EXPERTS=routing.num_experts,
            TILE=triton.next_power_of_2(routing.num_experts),
            TOP_K=routing.top_k,
            RENORMALIZE=routing.renormalize,
            SCORING=routing.scoring,
            HAS_IDS=routing.expert_table is not None,
            HAS_BIAS=routing.correction_bias is not None,
            NUM_GROUPS=routing.num_groups,
            TOP_K_GROUPS=routing.top_k_groups,
            num_warps=1,
        )
        if routing.expert_scales is not None:
            topk_weights *= routing.expert_scales.index_select(0, topk_ids)
        return topk_ids, topk_weights


@triton.jit
def _rank_best(values: tl.tensor, COUNT: tl.constexpr) -> tl.tensor:
    """Numbers the COUNT highest values from 0, and gives the others COUNT. Values of minus infinity are padding."""
    ranks = tl.full(values.shape, COUNT, tl.int32)
    for rank in range(COUNT):
        best = tl.argmax(tl.where(ranks < COUNT, -float("inf"), values), 0)
        ranks = tl.where(tl.arange(0, values.shape[0]) == best, rank, ranks)
    return ranks


@triton.jit
def _is_in_best_groups(
    ranking: tl.tensor, GROUP_SIZE: tl.constexpr, NUM_GROUPS: tl.constexpr, TOP_K_GROUPS: tl.constexpr
) -> tl.tensor:
    experts = tl.arange(0, ranking.shape[0])
    groups = experts // GROUP_SIZE
    # Each group's score stands at the index of the group.
    group_scores = tl.full(ranking.shape, -float("inf"), tl.float32)
    for group in range(NUM_GROUPS):
        members = tl.where(groups == group, ranking, -float("inf"))
        second = tl.max(tl.where(experts == tl.argmax(members, 0), -float("inf"), members), 0)
        group_scores = tl.where(experts == group, tl.max(members, 0) + second, group_scores)
    return tl.gather(_rank_best(group_scores, TOP_K_GROUPS), groups, 0) < TOP_K_GROUPS


@triton.jit
def _route(
    router_logits: tl.tensor,
    correction_bias: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    HAS_IDS: tl.constexpr,  # The experts are chosen already, and only their weights are needed.
    HAS_BIAS: tl.constexpr,
    NUM_GROUPS: tl.constexpr,
    TOP_K_GROUPS: tl.constexpr,
) -> None:
    """Each program picks one token's top-k experts, and computes their weights."""
    token = tl.program_id(0).to(tl.int64)
    experts = tl.arange(0, TILE)
    mask = experts < NUM_EXPERTS
    logits = tl.load(router_logits + token * NUM_EXPERTS + experts, mask, other=-float("inf"))
    if SCORING == "softmax":
        scores = tl.exp(logits - tl.max(logits, 0))
    elif SCORING == "sigmoid":
        scores = tl.sigmoid(logits)
    else:
        scores = tl.sqrt(softplus(logits))
    if HAS_IDS:
        ranks = experts
        scores = tl.gather(scores, tl.load(topk_ids + token * TOP_K + ranks, ranks < TOP_K, other=0), 0)
    else:
        ranking = scores + tl.load(correction_bias + experts, mask, other=0.0) if HAS_BIAS else logits
        # Making the values finite gives each rank a different expert, even in a row of NaNs.
        ranking = tl.where(ranking > -1e38, ranking, -1e38)
        if TOP_K_GROUPS < NUM_GROUPS:
            mask &= _is_in_best_groups(ranking, NUM_EXPERTS // NUM_GROUPS, NUM_GROUPS, TOP_K_GROUPS)
        ranks = _rank_best(tl.where(mask, ranking, -float("inf")), TOP_K)
        tl.store(topk_ids + token * TOP_K + ranks, experts, ranks < TOP_K)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(ranks < TOP_K, scores, 0.0), 0) + 1e-20
    elif SCORING == "softmax":
        scores /= tl.sum(scores, 0)
    tl.store(topk_weights + token * TOP_K + ranks, scores, ranks < TOP_K)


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
