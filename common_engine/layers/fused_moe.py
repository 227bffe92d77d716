"""Mixture-of-experts layers, and the routing that chooses each token's experts."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.nn import functional

from common_engine.config.model_config import MoEConfig
from common_engine.distributed.parallel_layout import ShardSlice
from common_engine.kernels.interface import MoEKernel, MoERouting, RMSNormParams
from common_engine.kernels.quantization import Weight
from common_engine.layers.activation import GatedActivation, is_fused
from common_engine.layers.context import ModelContext
from common_engine.layers.quantization import mixed_quantization_error, quantized_dtype, stack_weights
from common_engine.layers.weights import LinearShard

# Takes the router's logits, and returns the weights and the ids of each token's experts, both as [num_tokens, top_k].
RoutingFunction = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]
# Each local expert's merged gate and up projections, and its down projection.
_ExpertWeights = Iterable[tuple[Weight, Weight]]


@dataclass(frozen=True)
class SoftmaxTopKRouting:
    """Weights a token's likeliest experts by the softmax of the router's logits. The fused kernel has this routing."""

    top_k: int
    renormalize: bool  # whether the weights of the chosen experts add up to 1

    def __call__(self, router_logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        topk_weights, topk_ids = router_logits.softmax(dim=-1).topk(self.top_k)
        if self.renormalize:
            topk_weights /= topk_weights.sum(dim=-1, keepdim=True)
        return topk_weights, topk_ids


class FusedMoE:
    """The experts of one layer, each a gated MLP. A worker holds a slice of every expert, or some of them whole.

    With `SoftmaxTopKRouting` and `SiluAndMul`, it runs as one fused kernel. Any other routing or activation runs in
    plain torch, one expert at a time.
    """

    def __init__(
        self,
        ctx: ModelContext,
        prefix: str,
        *,
        routing: RoutingFunction,
        activation: GatedActivation,
        projection_names: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj"),
    ) -> None:
        """`projection_names` are the checkpoint's names for an expert's gate, up and down projections."""
        moe = ctx.config.moe
        assert moe, "The config describes no experts."
        if ctx.parallel.expert_parallel:
            local_experts = ctx.parallel.tp_range(moe.num_experts)
            intermediate = ShardSlice.whole(moe.intermediate_size)
        else:
            local_experts = range(moe.num_experts)
            intermediate = ctx.parallel.tp_slice(moe.intermediate_size)
        if moe.is_stacked:
            weights = _read_stacked_experts(ctx, prefix, moe, local_experts, intermediate)
        else:
            weights = _read_separate_experts(ctx, prefix, projection_names, local_experts, intermediate)

        self._kernel: MoEKernel
        if type(routing) is SoftmaxTopKRouting and is_fused(activation):
            fused_routing = MoERouting(moe.num_experts, local_experts, routing.top_k, routing.renormalize)
            self._kernel = ctx.kernels.create_moe(weights, fused_routing)
        else:
            self._kernel = _UnfusedMoE(ctx, weights, local_experts, routing, activation)
        self._tp_group = ctx.process_group if ctx.parallel.tp_size > 1 else None

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the weighted sum of the experts' outputs for norm(x), added in place to any `residual`."""
        if self._tp_group is None and residual is not None:
            return self._kernel(x, router_logits, norm=norm, residual=residual)
        output = self._kernel(x, router_logits, norm=norm, residual=torch.zeros_like(x))
        return self._tp_group.all_reduce(output, residual=residual) if self._tp_group else output


class _UnfusedMoE:
    def __init__(
        self,
        ctx: ModelContext,
        weights: _ExpertWeights,
        local_experts: range,
        routing: RoutingFunction,
        activation: GatedActivation,
    ) -> None:
        ctx.requires_eager = True  # The host must know how many tokens chose each expert.
        self._routing = routing
        self._activation = activation
        self._experts = {
            expert_id: (ctx.kernels.create_linear(gate_up, None), ctx.kernels.create_linear(down, None))
            for expert_id, (gate_up, down) in zip(local_experts, weights, strict=True)
        }

    def __call__(
        self, x: torch.Tensor, router_logits: torch.Tensor, *, norm: RMSNormParams | None, residual: torch.Tensor
    ) -> torch.Tensor:
        if norm:
            x = functional.rms_norm(x, norm.weight.shape, norm.weight, norm.eps)
        topk_weights, topk_ids = self._routing(router_logits)
        output = torch.zeros_like(x)
        for expert_id, (gate_up_proj, down_proj) in self._experts.items():
            rows, choices = (topk_ids == expert_id).nonzero(as_tuple=True)
            if len(rows):
                expert_output = down_proj(self._activation(gate_up_proj(x[rows])))
                output[rows] += expert_output * topk_weights[rows, choices, None]
        return residual.add_(output)


def _read_separate_experts(
    ctx: ModelContext,
    prefix: str,
    projection_names: tuple[str, str, str],
    local_experts: range,
    intermediate: ShardSlice,
) -> Iterator[tuple[Weight, Weight]]:
    hidden = ShardSlice.whole(ctx.config.hidden_size)
    to_int8 = ctx.config.quantize_to_int8
    seen_dtypes = set()
    for expert_id in local_experts:
        gate_name, up_name, down_name = (f"{prefix}.{expert_id}.{name}" for name in projection_names)
        gate_up = LinearShard({gate_name: intermediate, up_name: intermediate}, hidden).read_weights(ctx.weights)
        down = LinearShard({down_name: hidden}, intermediate).read_weights(ctx.weights)
        seen_dtypes.add(tuple(quantized_dtype(matrix) for matrix in (gate_up | down).values()))
        if len(seen_dtypes) > 1:
            raise mixed_quantization_error(f"{prefix}.{local_experts[0]}", f"{prefix}.{expert_id}")
        yield stack_weights(gate_up, to_int8=to_int8), stack_weights(down, to_int8=to_int8)


def _read_stacked_experts(
    ctx: ModelContext, prefix: str, moe: MoEConfig, local_experts: range, intermediate: ShardSlice
) -> Iterator[tuple[Weight, Weight]]:
    hidden_size = ctx.config.hidden_size
    to_int8 = ctx.config.quantize_to_int8
    gate_ups = ctx.weights.read(f"{prefix}.gate_up_proj", moe.num_experts, 2 * moe.intermediate_size, hidden_size)
    downs = ctx.weights.read(f"{prefix}.down_proj", moe.num_experts, hidden_size, moe.intermediate_size)
    for expert_id in local_experts:
        gate, up = gate_ups[expert_id].chunk(2)
        gate_up = stack_weights({"gate": gate[intermediate.local], "up": up[intermediate.local]}, to_int8=to_int8)
        down = stack_weights({"down": downs[expert_id][:, intermediate.local]}, to_int8=to_int8)
        yield gate_up, down
