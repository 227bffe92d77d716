"""A mixture-of-experts layer in plain torch, one expert at a time."""

from collections.abc import Callable, Iterable, Sequence

import torch
from torch.nn import functional

from common_engine.kernels.interface import Activation, ExpertWeights, Kernels, MoERouting, RMSNormParams
from common_engine.support.errors import StartupError

# Takes the router's logits and the input ids, and returns what `MoEKernel.route` does.
Route = Callable[[torch.Tensor, torch.Tensor | None], tuple[torch.Tensor, torch.Tensor]]
TensorFunction = Callable[[torch.Tensor], torch.Tensor]

_SCORING_FUNCTIONS: dict[str, TensorFunction] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


class UnfusedMoE:
    """Implements `MoEKernel` with any backend's linear layers, so it takes any routing and any activation."""

    def __init__(
        self,
        kernels: Kernels,
        weights: Iterable[ExpertWeights],
        local_experts: range,
        route: Route,
        activation: Activation | TensorFunction,
        *,
        weights_input: bool = False,
    ) -> None:
        self._kernels = kernels
        self._local_experts = local_experts
        self._route = route
        self._weights_input = weights_input
        self._unfused_activation = None if isinstance(activation, Activation) else activation
        fused_activation = activation if isinstance(activation, Activation) else None
        self._gate_ups = []
        self._downs = []
        for expert in weights:
            gate_up = kernels.create_linear(expert.gate_up, expert.gate_up_bias, activation=fused_activation)
            self._gate_ups.append(gate_up)
            self._downs.append(kernels.create_linear(expert.down, expert.down_bias))

    def __call__(
        self,
        x: torch.Tensor,
        router_logits: torch.Tensor,
        *,
        norm: RMSNormParams | None,
        residual: torch.Tensor | None,
        input_ids: torch.Tensor | None = None,
    ) -> torch.Tensor:
        topk_weights, topk_ids = self.route(router_logits, input_ids)
        experts, order = (topk_ids.flatten() - self._local_experts.start).sort(stable=True)
        sorted_rows = order.argsort().view(topk_ids.shape)
        is_local = (experts >= 0) & (experts < len(self._local_experts))
        input_weights = topk_weights.flatten()[order][is_local] if self._weights_input else None
        inner = self.run_gate_up(self.permute(x, norm, sorted_rows)[is_local], experts[is_local], input_weights)
        outputs = x.new_zeros(len(order), x.shape[1])
        outputs[is_local] = self.run_down(inner, experts[is_local])
        return self.combine(outputs, sorted_rows, topk_weights, residual)

    def route(self, router_logits: torch.Tensor, input_ids: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        topk_weights, topk_ids = self._route(router_logits, input_ids)
        return topk_weights, topk_ids.int()

    def permute(self, x: torch.Tensor, norm: RMSNormParams | None, sorted_rows: torch.Tensor) -> torch.Tensor:
        return permute(self._kernels.normalize(x, norm) if norm and len(x) else x, sorted_rows)

    def run_gate_up(self, x: torch.Tensor, experts: torch.Tensor, input_weights: torch.Tensor | None) -> torch.Tensor:
        inner = _run_each(self._gate_ups, x if input_weights is None else x * input_weights[:, None], experts)
        return self._unfused_activation(inner) if self._unfused_activation else inner

    def run_down(self, x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        return _run_each(self._downs, x, experts)

    def combine(
        self,
        expert_outputs: torch.Tensor,
        sorted_rows: torch.Tensor,
        topk_weights: torch.Tensor,
        residual: torch.Tensor | None,
    ) -> torch.Tensor:
        out = expert_outputs.new_zeros(len(sorted_rows), expert_outputs.shape[1])
        for rows, weights in zip(sorted_rows.T, topk_weights.T, strict=True):
            out += expert_outputs[rows] if self._weights_input else expert_outputs[rows] * weights[:, None]
        return out if residual is None else residual.add_(out)

    def expert_tensors(self, index: int) -> list[torch.Tensor]:
        raise StartupError("--enable-eplb needs the fused experts of the C++ or the Triton kernels. Drop it.")


def _run_each(linears: Sequence[TensorFunction], x: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
    """The first expert runs even with no rows, so that the result always has its number of columns."""
    parts = x.split(experts.bincount(minlength=len(linears)).tolist())
    return torch.cat([linears[index](rows) for index, rows in enumerate(parts) if len(rows) or index == 0])


def permute(x: torch.Tensor, sorted_rows: torch.Tensor) -> torch.Tensor:
    """Copies each row of `x` to the rows that `sorted_rows` names for it."""
    return x[sorted_rows.flatten().argsort() // sorted_rows.shape[1]]


def route(
    routing: MoERouting, router_logits: torch.Tensor, input_ids: torch.Tensor | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the weights and the ids of each token's experts, both as [num_tokens, top_k]."""
    scores = _SCORING_FUNCTIONS[routing.scoring](router_logits)
    if routing.expert_table is not None:
        topk_ids = routing.expert_table[input_ids].long()
    elif routing.correction_bias is not None:
        topk_ids = _best_experts(routing, scores + routing.correction_bias)
    else:
        topk_ids = _best_experts(routing, router_logits)
    topk_weights = scores.gather(1, topk_ids)
    if routing.renormalize:
        topk_weights /= topk_weights.sum(dim=-1, keepdim=True) + 1e-20
    if routing.expert_scales is not None:
        topk_weights *= routing.expert_scales[topk_ids]
    return topk_weights, topk_ids


def _best_experts(routing: MoERouting, ranking: torch.Tensor) -> torch.Tensor:
    if routing.top_k_groups < routing.num_groups:
        groups = ranking.unflatten(1, (routing.num_groups, -1))
        group_scores = groups.topk(2).values.sum(dim=-1)
        is_left_out = torch.ones_like(group_scores, dtype=torch.bool)
        is_left_out.scatter_(1, group_scores.topk(routing.top_k_groups).indices, False)
        ranking = groups.masked_fill(is_left_out[..., None], -torch.inf).flatten(1)
    return ranking.topk(routing.top_k).indices
