"""Mixture-of-experts layers, and the routing that chooses each token's experts."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import torch

from common_engine.distributed.process_group import ProcessGroup
from common_engine.kernels.interface import Activation, ExpertWeights, MoEKernel, MoERouting, RMSNormParams, Scoring
from common_engine.kernels.reference.moe import UnfusedMoE, route
from common_engine.layers.activation import GatedActivation
from common_engine.layers.context import ModelContext
from common_engine.layers.expert_parallel import AllToAllExperts, sort_pairs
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
        parallel = ctx.parallel
        group = ctx.process_group
        # Partial sums are quickest where they are allowed, if all the workers have the same tokens and fixed experts.
        is_reduced = group.splits_sums and parallel.dp_size == 1 and not parallel.enable_eplb
        expert_ids = parallel.local_experts(moe.num_experts)
        first_expert = expert_ids[0] if is_reduced else 0
        weights = read_experts(ctx, prefix, stored_as or ExpertFormat(), expert_ids)
        kernel = _create_kernel(ctx, weights, range(first_expert, first_expert + len(expert_ids)), routing, activation)
        weights_input = isinstance(routing, TopKRouting) and routing.weights_input
        self._run: Callable[..., torch.Tensor] = kernel
        if is_reduced:
            self._run = _ReducedExperts(group, kernel)
        elif parallel.ep_size > 1:
            self._run = AllToAllExperts(ctx, kernel, weights_input=weights_input)
        elif parallel.tp_size > 1:
            self._run = _GatheredExperts(group, kernel, weights_input=weights_input)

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
        return self._run(x, router_logits, norm=norm, residual=residual, input_ids=input_ids)


def _create_kernel(
    ctx: ModelContext,
    weights: Iterable[ExpertWeights],
    local_experts: range,
    routing: TopKRouting | RoutingFunction,
    activation: Activation | GatedActivation,
) -> MoEKernel:
    assert ctx.config.moe
    if not isinstance(routing, TopKRouting):
        ctx.requires_eager = True  # The host must know how many tokens chose each expert.
        return UnfusedMoE(ctx.kernels, weights, local_experts, lambda logits, _: routing(logits), activation)
    kernel_routing = routing.for_kernel(ctx, ctx.config.moe.num_experts, local_experts)
    if isinstance(activation, Activation):
        return ctx.kernels.create_moe(weights, kernel_routing, activation)
    ctx.requires_eager = True
    choose = partial(route, kernel_routing)
    return UnfusedMoE(ctx.kernels, weights, local_experts, choose, activation, weights_input=routing.weights_input)


@dataclass
class _ReducedExperts:
    """Each worker runs its slices or its whole experts on all the tokens, and an all-reduce adds up the results."""

    group: ProcessGroup
    kernel: MoEKernel

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None,
        residual: torch.Tensor | None,
        input_ids: torch.Tensor | None,
    ) -> torch.Tensor:
        output = self.kernel(x, router_logits, norm=norm, residual=None, input_ids=input_ids)
        return self.group.all_reduce(output, residual=residual)


@dataclass
class _GatheredExperts:
    """Each worker computes some outputs of both projections of every expert, and an all-gather follows each."""

    group: ProcessGroup
    kernel: MoEKernel
    weights_input: bool

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None,
        residual: torch.Tensor | None,
        input_ids: torch.Tensor | None,
    ) -> torch.Tensor:
        topk_weights, topk_ids = self.kernel.route(router_logits, input_ids)
        order, sorted_rows = sort_pairs(topk_ids)
        experts = topk_ids.flatten()[order]
        input_weights = topk_weights.flatten()[order] if self.weights_input else None
        inner = self.kernel.run_gate_up(self.kernel.permute(x, norm, sorted_rows), experts, input_weights)
        outputs = self.kernel.run_down(self.group.gather_columns(inner), experts)
        own_columns = self.kernel.combine(outputs, sorted_rows, topk_weights, self.group.select_columns(residual))
        return self.group.gather_columns(own_columns, x.shape[1], out=residual)
