"""Chooses each token's experts, and sorts the pairs of a token and an expert by expert."""

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import MoERouting
from common_engine.kernels.triton.common import softplus
from common_engine.support.math import next_power_of_2

_SORT_TILE = 2048


def choose_experts(
    routing: MoERouting, router_logits: torch.Tensor, input_ids: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns what `MoEKernel.route` does, with the ids counted from this worker's first expert."""
    assert routing.expert_table is None or input_ids is not None
    num_tokens = len(router_logits)
    topk_weights = router_logits.new_empty(num_tokens, routing.top_k)
    topk_ids = router_logits.new_empty(num_tokens, routing.top_k, dtype=torch.int32)
    optional = (routing.correction_bias, routing.expert_scales, routing.expert_table, input_ids)
    _route[num_tokens,](
        router_logits,
        # The kernel needs a pointer even if it does not read it.
        *(router_logits if tensor is None else tensor for tensor in optional),
        topk_ids,
        topk_weights,
        NUM_EXPERTS=routing.num_experts,
        FIRST_LOCAL_EXPERT=routing.local_experts.start,
        TILE=next_power_of_2(routing.num_experts),
        TOP_K=routing.top_k,
        RENORMALIZE=routing.renormalize,
        SCORING=routing.scoring,
        HAS_TABLE=routing.expert_table is not None,
        HAS_BIAS=routing.correction_bias is not None,
        HAS_SCALES=routing.expert_scales is not None,
        NUM_GROUPS=routing.num_groups,
        TOP_K_GROUPS=routing.top_k_groups,
        num_warps=1,
    )
    return topk_weights, topk_ids


def sort_by_expert(experts: torch.Tensor, num_local_experts: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns each pair's row, or -1 if another worker has its expert, and the `starts` of `ExpertRows`."""
    sorted_rows = torch.empty_like(experts)
    starts = experts.new_empty(num_local_experts + 1)
    _sort_by_expert[num_local_experts,](experts, sorted_rows, starts, experts.numel(), TILE=_SORT_TILE, num_warps=8)
    return sorted_rows, starts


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


@triton.jit(do_not_specialize=["input_ids"])
def _route(
    router_logits: tl.tensor,
    correction_bias: tl.tensor,
    expert_scales: tl.tensor,
    expert_table: tl.tensor,
    input_ids: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    FIRST_LOCAL_EXPERT: tl.constexpr,
    TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    SCORING: tl.constexpr,
    HAS_TABLE: tl.constexpr,  # The token's id decides its experts, and the scores only weight them.
    HAS_BIAS: tl.constexpr,
    HAS_SCALES: tl.constexpr,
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
    if SCORING == "softmax" and not RENORMALIZE:
        scores /= tl.sum(scores, 0)
    if HAS_TABLE:
        ranks = tl.arange(0, TILE)
        experts = tl.load(expert_table + tl.load(input_ids + token) * TOP_K + ranks, ranks < TOP_K, other=0)
        scores = tl.gather(scores, experts, 0)
    else:
        ranking = scores + tl.load(correction_bias + experts, mask, other=0.0) if HAS_BIAS else logits
        # Making the values finite gives each rank a different expert, even in a row of NaNs.
        ranking = tl.where(ranking > -1e38, ranking, -1e38)
        if TOP_K_GROUPS < NUM_GROUPS:
            mask &= _is_in_best_groups(ranking, NUM_EXPERTS // NUM_GROUPS, NUM_GROUPS, TOP_K_GROUPS)
        ranks = _rank_best(tl.where(mask, ranking, -float("inf")), TOP_K)
    if RENORMALIZE:
        scores /= tl.sum(tl.where(ranks < TOP_K, scores, 0.0), 0) + 1e-20
    if HAS_SCALES:
        scores *= tl.load(expert_scales + experts, ranks < TOP_K, other=0.0)
    tl.store(topk_ids + token * TOP_K + ranks, experts - FIRST_LOCAL_EXPERT, ranks < TOP_K)
    tl.store(topk_weights + token * TOP_K + ranks, scores, ranks < TOP_K)


@triton.jit(do_not_specialize=["num_pairs"])
def _sort_by_expert(
    topk_ids: tl.tensor, sorted_rows: tl.tensor, expert_starts: tl.tensor, num_pairs: tl.tensor, TILE: tl.constexpr
) -> None:
    """A stable counting sort. Each program counts the pairs of the experts before its own, and then places its own."""
    expert = tl.program_id(0)
    counts = tl.zeros([TILE], tl.int32)
    for first_pair in range(0, num_pairs, TILE):
        pairs = first_pair + tl.arange(0, TILE)
        ids = tl.load(topk_ids + pairs, pairs < num_pairs, other=-1)
        counts += ((ids >= 0) & (ids < expert)).to(tl.int32)
        is_remote = (ids < 0) | (ids >= tl.num_programs(0))
        tl.store(sorted_rows + pairs, -1, (expert == 0) & is_remote & (pairs < num_pairs))
    next_row = tl.sum(counts, 0)
    tl.store(expert_starts + expert, next_row)
    for first_pair in range(0, num_pairs, TILE):
        pairs = first_pair + tl.arange(0, TILE)
        is_own = tl.load(topk_ids + pairs, pairs < num_pairs, other=-1) == expert
        tl.store(sorted_rows + pairs, next_row + tl.cumsum(is_own.to(tl.int32), 0) - 1, is_own)
        next_row += tl.sum(is_own.to(tl.int32), 0)
    tl.store(expert_starts + expert + 1, next_row, expert == tl.num_programs(0) - 1)
