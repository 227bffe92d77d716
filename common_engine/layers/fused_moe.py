"""Mixture-of-experts layers, and the routing that chooses each token's experts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch

from common_engine.kernels.interface import Activation, ExpertWeights, MoEKernel, MoERouting, RMSNormParams, Scoring
from common_engine.kernels.reference.linear import route
from common_engine.layers.activation import GatedActivation
from common_engine.layers.context import ModelContext
from common_engine.layers.expert_weights import ExpertFormat, read_experts

# Takes the router's logits, and returns the weights and the ids of each token's experts, both as [num_tokens, top_k].
RoutingFunction = Callable[[torch.Tensor], tuple[torch.Tensor, torch.Tensor]]


@dataclass(frozen=True)
class TopKRouting:
    """Chooses and weights each token's experts by the router's logits. `MoERouting` describes the options."""

    top_k: int
    renormalize: bool
    scoring: Scoring = "softmax"
    correction_bias: torch.Tensor | None = None
    num_groups: int = 1
    top_k_groups: int = 1
    scales: float | torch.Tensor = 1.0  # a further factor of every weight, or one for each expert
    weights_input: bool = False
    expert_table: torch.Tensor | None = None

    def for_kernel(self, ctx: ModelContext, num_experts: int, local_experts: range) -> MoERouting:
        expert_scales = torch.ones(num_experts, device=ctx.device) * self.scales
        is_scaled = isinstance(self.scales, torch.Tensor) or self.scales != 1
        return MoERouting(
            num_experts,
            local_experts,
            self.top_k,
            self.renormalize,
            scoring=self.scoring,
            correction_bias=self.correction_bias,
            num_groups=self.num_groups,
            top_k_groups=self.top_k_groups,
            expert_scales=expert_scales if is_scaled else None,
            weights_input=self.weights_input,
            expert_table=self.expert_table,
        )


class FusedMoE:
    """The experts of one layer, each an MLP. A worker holds a slice of every expert, or some of them whole.

    With a `TopKRouting` and an `Activation`, it runs as one fused kernel. Any other routing or activation
    runs in plain torch, one expert at a time.
    """

    def __init__(
        self,
        ctx: ModelContext,
        prefix: str,
        *,
        routing: TopKRouting | RoutingFunction,
        activation: Activation | GatedActivation,
        stored_as: ExpertFormat | None = None,
    ) -> None:
        moe = ctx.config.moe
        assert moe, "The config describes no experts."
        local_experts = range(moe.num_experts)
        if ctx.parallel.expert_parallel:
            local_experts = ctx.parallel.tp_range(moe.num_experts)
        weights = read_experts(ctx, prefix, stored_as or ExpertFormat(), local_experts)
        self._tp_group = ctx.process_group if ctx.parallel.tp_size > 1 else None
        self._kernel: MoEKernel
        if callable(routing):
            self._kernel = _UnfusedMoE(ctx, weights, local_experts, routing, activation)
            return
        kernel_routing = routing.for_kernel(ctx, moe.num_experts, local_experts)
        if isinstance(activation, Activation):
            self._kernel = ctx.kernels.create_moe(weights, kernel_routing, activation)
        else:
            assert not kernel_routing.weights_input, "Only the fused kernel can weight an expert's input."
            assert kernel_routing.expert_table is None, "Only the fused kernel can route by a table."
            self._kernel = _UnfusedMoE(ctx, weights, local_experts, partial(route, kernel_routing), activation)

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        """Returns the weighted sum of the experts' outputs for norm(x), added in place to any `residual`."""
        if self._tp_group is None:
            return self._kernel(x, router_logits, norm=norm, residual=residual, input_ids=input_ids)
        output = self._kernel(x, router_logits, norm=norm, residual=None, input_ids=input_ids)
        return self._tp_group.all_reduce(output, residual=residual)


class _UnfusedMoE:
    def __init__(
        self,
        ctx: ModelContext,
        weights: Iterable[ExpertWeights],
        local_experts: range,
        routing: RoutingFunction,
        activation: Activation | GatedActivation,
    ) -> None:
        ctx.requires_eager = True  # The host must know how many tokens chose each expert.
        self._kernels = ctx.kernels
        self._routing = routing
        self._unfused_activation = activation if isinstance(activation, GatedActivation) else None
        fused_activation = activation if isinstance(activation, Activation) else None
        self._experts = {}
        for expert_id, expert in zip(local_experts, weights, strict=True):
            gate_up_proj = ctx.kernels.create_linear(expert.gate_up, expert.gate_up_bias, activation=fused_activation)
            self._experts[expert_id] = (gate_up_proj, ctx.kernels.create_linear(expert.down, expert.down_bias))

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None,
        residual: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if norm:
            x = self._kernels.normalize(x, norm)
        topk_weights, topk_ids = self._routing(router_logits)
        output = torch.zeros_like(x)
        for expert_id, (gate_up_proj, down_proj) in self._experts.items():
            rows, choices = (topk_ids == expert_id).nonzero(as_tuple=True)
            if not len(rows):
                continue
            inner = gate_up_proj(x[rows])
            if self._unfused_activation:
                inner = self._unfused_activation(inner)
            output[rows] += down_proj(inner) * topk_weights[rows, choices, None]
        return output if residual is None else residual.add_(output)
