"""A mixture of experts. No shape depends on the routing, so a step can be a CUDA graph."""

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import MoERouting, RMSNormParams
from common_engine.kernels.triton.linear import gated, normalized
from common_engine.kernels.triton.matrices import Matrices
from common_engine.kernels.triton.products import Products

_SUM_TILE = 1024


class TritonExperts:
    def __init__(self, gate_ups: Matrices, downs: Matrices, routing: MoERouting, products: Products) -> None:
        self._gate_ups, self._downs, self._routing, self._products = gate_ups, downs, routing, products
        self._bounds = torch.arange(
            routing.local_experts.start, routing.local_experts.stop + 1, dtype=torch.int32, device=downs.values.device
        )

    def __call__(
        self, x: torch.Tensor, router_logits: torch.Tensor, *, norm: RMSNormParams | None, residual: torch.Tensor
    ) -> torch.Tensor:
        (rows, size), routing, products = x.shape, self._routing, self._products
        # An item is one of a token's choices.
        choices, weights = (x.new_empty(rows * routing.top_k, dtype=dtype) for dtype in (torch.int32, torch.float32))
        _route[rows,](
            *(router_logits, choices, weights),
            TOTAL=routing.num_experts,
            TILE=triton.next_power_of_2(routing.num_experts),
            ACTIVE=routing.top_k,
            RENORMALIZE=routing.renormalize,
            num_warps=1,
        )
        ordered, items = choices.sort()
        starts = torch.searchsorted(ordered, self._bounds, out_int32=True)
        x = normalized(x, norm, products.dtype) if norm else x.to(products.dtype)
        inner = products.grouped(x, self._gate_ups, starts, items, products.dtype)
        results = products.grouped(gated(inner), self._downs, starts, items, torch.float32)
        _combine[rows, triton.cdiv(size, _SUM_TILE)](
            results, weights, residual, SIZE=size, TILE=_SUM_TILE, ACTIVE=routing.top_k
        )
        return residual


@triton.jit
def _route(
    logits: tl.tensor,
    choices: tl.tensor,
    weights: tl.tensor,
    TOTAL: tl.constexpr,
    TILE: tl.constexpr,
    ACTIVE: tl.constexpr,
    RENORMALIZE: tl.constexpr,
) -> None:
    row, experts = tl.program_id(0).to(tl.int64), tl.arange(0, TILE)
    scores = tl.load(logits + row * TOTAL + experts, experts < TOTAL, other=-float("inf"))
    odds, ranks = tl.exp(scores - tl.max(scores, 0)), tl.full([TILE], ACTIVE, tl.int32)
    # Even among NaNs, each rank gets an expert of its own.
    scores = tl.where(scores > -3e38, scores, -3e38)
    for rank in range(ACTIVE):
        best = tl.argmax(tl.where(ranks < ACTIVE, -float("inf"), scores), 0)
        ranks = tl.where(experts == best, rank, ranks)
    total = tl.sum(tl.where(ranks < ACTIVE, odds, 0.0) if RENORMALIZE else odds, 0)
    tl.store(choices + row * ACTIVE + ranks, experts, ranks < ACTIVE)
    tl.store(weights + row * ACTIVE + ranks, odds / total, ranks < ACTIVE)


@triton.jit
def _combine(
    results: tl.tensor, weights: tl.tensor, out: tl.tensor, SIZE: tl.constexpr, TILE: tl.constexpr, ACTIVE: tl.constexpr
) -> None:
    row, k = tl.program_id(0).to(tl.int64), tl.program_id(1) * TILE + tl.arange(0, TILE)
    sums = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(ACTIVE):
        item = row * ACTIVE + rank
        sums += tl.load(results + item * SIZE + k, k < SIZE, other=0.0) * tl.load(weights + item)
    tl.store(out + row * SIZE + k, sums + tl.load(out + row * SIZE + k, k < SIZE, other=0.0), k < SIZE)
