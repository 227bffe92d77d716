"""A fused mixture-of-experts layer. No shape depends on the routing, so a step can be captured in a CUDA graph.

It takes seven launches: routing, sorting, the norm with a copy of each token for each of its experts, the gate and up
projections, the activation, the down projection, and the weighted sum. Between those, rows are sorted by expert.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from common_engine.kernels.interface import Activation, MoERouting, RMSNormParams
from common_engine.kernels.triton.elementwise import apply_activation, load_row, store_or_add, warps_for_row
from common_engine.kernels.triton.grouped_matmuls import GroupedMatmul
from common_engine.kernels.triton.matmul_kernels import ExpertRows
from common_engine.kernels.triton.moe_routing import choose_experts, sort_by_expert
from common_engine.support.math import cdiv, next_power_of_2

_TILE = 1024


class ExpertProjection(NamedTuple):
    matmul: GroupedMatmul
    biases: torch.Tensor | None  # float32 [num_local_experts, output_size]


class TritonMoE:
    """In its launches, some other tensor stands in for one that is absent, since a kernel needs a pointer anyway."""

    def __init__(
        self,
        gate_up: ExpertProjection,
        down: ExpertProjection,
        routing: MoERouting,
        activation: Activation,
        dtype: torch.dtype,
    ) -> None:
        self.gate_up = gate_up
        self.down = down
        self._routing = routing
        self._activation = activation
        self._dtype = dtype

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None,
        residual: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if not len(x):
            return x.new_empty(x.shape, dtype=torch.float32) if residual is None else residual
        routing = self._routing
        topk_weights, topk_ids = choose_experts(routing, router_logits, input_ids)
        sorted_rows, starts = sort_by_expert(topk_ids, len(routing.local_experts))
        rows = ExpertRows(starts, routing.top_k, routing.num_experts)
        gate_up = self.gate_up.matmul(self.permute(x, norm, sorted_rows), rows)
        inner = self._activate(gate_up, topk_ids, topk_weights if routing.weights_input else None, sorted_rows)
        expert_outputs = self.down.matmul(inner, rows)
        return self._sum(expert_outputs, sorted_rows, topk_weights, residual, self.down.biases, topk_ids)

    def route(self, router_logits: torch.Tensor, input_ids: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        assert self._routing.local_experts.start == 0
        return choose_experts(self._routing, router_logits, input_ids)

    def permute(self, x: torch.Tensor, norm: RMSNormParams | None, sorted_rows: torch.Tensor) -> torch.Tensor:
        num_tokens, hidden_size = x.shape
        out = x.new_empty(sorted_rows.numel(), hidden_size, dtype=self._dtype)
        tile = next_power_of_2(hidden_size)
        _moe_permute[num_tokens,](
            x,
            norm.weight if norm else x,
            sorted_rows,
            out,
            norm.eps if norm else 0.0,
            HIDDEN_SIZE=hidden_size,
            TILE=tile,
            TOP_K=self._routing.top_k,
            HAS_NORM=norm is not None,
            num_warps=warps_for_row(tile),
        )
        return out

    def run_gate_up(self, x: torch.Tensor, experts: torch.Tensor, input_weights: torch.Tensor | None) -> torch.Tensor:
        gate_up = _multiply_sorted(self.gate_up.matmul, x, experts)
        return self._activate(gate_up, experts, input_weights, torch.arange(len(x), device=x.device, dtype=torch.int32))

    def run_down(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        outputs = _multiply_sorted(self.down.matmul, x, experts)
        # The fused layer adds the bias in float32 too.
        return outputs if self.down.biases is None else outputs + self.down.biases[experts]

    def combine(
        self,
        expert_outputs: torch.Tensor,
        sorted_rows: torch.Tensor,
        topk_weights: torch.Tensor,
        residual: torch.Tensor | None,
    ) -> torch.Tensor:
        return self._sum(expert_outputs, sorted_rows, topk_weights, residual, biases=None, topk_ids=sorted_rows)

    def expert_tensors(self, index: int) -> list[torch.Tensor]:
        stacks = []
        for matmul, biases in (self.gate_up, self.down):
            weights = matmul.weights
            stacks += [weights.values, weights.scales, weights.perm, weights.row_scales, biases]
        # NCCL does not take every dtype.
        return [stack[index].view(torch.uint8) for stack in stacks if stack is not None]

    def _activate(
        self,
        gate_up: torch.Tensor,
        experts: torch.Tensor,
        input_weights: torch.Tensor | None,
        sorted_rows: torch.Tensor,
    ) -> torch.Tensor:
        """The last three have an entry for each pair of a token and an expert."""
        activation = self._activation
        biases = self.gate_up.biases
        size = gate_up.shape[1] // 2 if activation.is_gated else gate_up.shape[1]
        out = gate_up.new_empty(len(gate_up), size)
        _moe_activate[len(gate_up), cdiv(size, _TILE)](
            gate_up,
            gate_up if biases is None else biases,
            experts,
            gate_up if input_weights is None else input_weights,
            sorted_rows,
            out,
            activation.alpha,
            activation.limit,
            SIZE=size,
            TILE=_TILE,
            FUNCTION=activation.function,
            IS_GATED=activation.is_gated,
            HAS_BIAS=biases is not None,
            IS_WEIGHTED=input_weights is not None,
        )
        return out

    def _sum(
        self,
        expert_outputs: torch.Tensor,
        sorted_rows: torch.Tensor,
        topk_weights: torch.Tensor,
        residual: torch.Tensor | None,
        biases: torch.Tensor | None,
        topk_ids: torch.Tensor,
    ) -> torch.Tensor:
        """`topk_ids` is read only with `biases`."""
        num_tokens = len(sorted_rows)
        hidden_size = expert_outputs.shape[1]
        out = topk_weights.new_empty(num_tokens, hidden_size) if residual is None else residual
        _moe_sum[num_tokens, cdiv(hidden_size, _TILE)](
            expert_outputs,
            out if biases is None else biases,
            topk_ids,
            topk_weights,
            sorted_rows,
            out,
            HIDDEN_SIZE=hidden_size,
            TILE=_TILE,
            TOP_K=self._routing.top_k,
            HAS_BIAS=biases is not None,
            IS_WEIGHTED=not self._routing.weights_input,
            ADD_TO_OUT=residual is not None,
            # The compiler might fuse a multiplication and an addition for some sizes, and not for others.
            enable_fp_fusion=False,
        )
        return out


def _multiply_sorted(matmul: GroupedMatmul, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    if not len(x):
        # Some library kernels fail on an empty input.
        return x.new_empty(0, matmul.weights.output_size)
    num_experts = matmul.weights.num_matrices
    boundaries = torch.arange(num_experts + 1, device=x.device, dtype=torch.int32)
    starts = torch.searchsorted(experts, boundaries, out_int32=True)
    return matmul(x, ExpertRows(starts, top_k=1, num_experts=num_experts))


@triton.jit
def _moe_permute(
    x: tl.tensor,
    norm_weight: tl.tensor,
    sorted_rows: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    HAS_NORM: tl.constexpr,
) -> None:
    """Each program normalises one token, and writes it to a row of each of its local experts."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, TILE)
    mask = columns < HIDDEN_SIZE
    values = load_row(x + token * HIDDEN_SIZE, columns, mask, norm_weight, eps, HIDDEN_SIZE, HAS_NORM)
    values = values.to(out.dtype.element_ty)
    for rank in tl.static_range(TOP_K):
        row = tl.load(sorted_rows + token * TOP_K + rank).to(tl.int64)
        tl.store(out + row * HIDDEN_SIZE + columns, values, mask & (row >= 0))


@triton.jit
def _moe_activate(
    gate_up: tl.tensor,
    biases: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    sorted_rows: tl.tensor,
    out: tl.tensor,
    alpha: tl.tensor,
    limit: tl.tensor,
    SIZE: tl.constexpr,
    TILE: tl.constexpr,
    FUNCTION: tl.constexpr,
    IS_GATED: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    IS_WEIGHTED: tl.constexpr,  # The routing weight belongs to the expert's input, and so to all but the bias here.
) -> None:
    """Each program handles one tile of the row of one pair of a token and an expert."""
    INPUT_SIZE: tl.constexpr = 2 * SIZE if IS_GATED else SIZE
    pair = tl.program_id(0)
    row = tl.load(sorted_rows + pair).to(tl.int64)
    if row < 0:
        return
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    mask = columns < SIZE
    gate = tl.load(gate_up + row * INPUT_SIZE + columns, mask, other=0.0).to(tl.float32)
    up = tl.load(gate_up + row * INPUT_SIZE + SIZE + columns, mask, other=0.0).to(tl.float32) if IS_GATED else gate
    if IS_WEIGHTED:
        weight = tl.load(topk_weights + pair)
        gate *= weight
        up *= weight
    if HAS_BIAS:
        expert_biases = biases + tl.load(topk_ids + pair) * INPUT_SIZE + columns
        gate += tl.load(expert_biases, mask, other=0.0)
        if IS_GATED:
            up += tl.load(expert_biases + SIZE, mask, other=0.0)
    tl.store(out + row * SIZE + columns, apply_activation(gate, up, alpha, limit, FUNCTION, IS_GATED), mask)


@triton.jit
def _moe_sum(
    expert_outputs: tl.tensor,
    biases: tl.tensor,
    topk_ids: tl.tensor,
    topk_weights: tl.tensor,
    sorted_rows: tl.tensor,
    out: tl.tensor,
    HIDDEN_SIZE: tl.constexpr,
    TILE: tl.constexpr,
    TOP_K: tl.constexpr,
    HAS_BIAS: tl.constexpr,
    IS_WEIGHTED: tl.constexpr,
    ADD_TO_OUT: tl.constexpr,
) -> None:
    """Each program sums one tile of the outputs of one token's local experts."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * TILE + tl.arange(0, TILE)
    acc = tl.zeros([TILE], tl.float32)
    for rank in tl.static_range(TOP_K):
        pair = token * TOP_K + rank
        row = tl.load(sorted_rows + pair).to(tl.int64)
        mask = (columns < HIDDEN_SIZE) & (row >= 0)
        values = tl.load(expert_outputs + row * HIDDEN_SIZE + columns, mask, other=0.0).to(tl.float32)
        if HAS_BIAS:
            values += tl.load(biases + tl.load(topk_ids + pair) * HIDDEN_SIZE + columns, mask, other=0.0)
        if IS_WEIGHTED:
            values *= tl.load(topk_weights + pair)
        acc += values
    store_or_add(out + token * HIDDEN_SIZE + columns, acc, columns < HIDDEN_SIZE, ADD_TO_OUT)
