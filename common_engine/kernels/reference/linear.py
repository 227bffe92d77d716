"""Linear and mixture-of-experts layers in plain torch."""

from collections.abc import Callable

import torch
from torch.nn import functional

from common_engine.kernels.interface import Activation, LoRAShape, LoRAWeights, MoERouting, RMSNormParams
from common_engine.kernels.quantization import QuantizedWeight
from common_engine.kernels.reference.elementwise import activate, normalize

_SCORING_FUNCTIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "softmax": lambda logits: logits.softmax(dim=-1),
    "sigmoid": torch.sigmoid,
    "sqrtsoftplus": lambda logits: functional.softplus(logits).sqrt(),
}


class ReferenceLinear:
    def __init__(
        self,
        weight: torch.Tensor | QuantizedWeight,
        bias: torch.Tensor | None,
        activation: Activation | None,
        lora: LoRAShape | None,
    ) -> None:
        self._weight = weight
        self._bias = bias
        self._activation = activation
        self._output_sizes = lora.output_sizes if lora else ()
        self._adapters: list[LoRAWeights | None] = [None] * (lora.num_slots + 1 if lora else 0)

    def __call__(
        self,
        x: torch.Tensor,
        *,
        norm: RMSNormParams | None = None,
        residual: torch.Tensor | None = None,
        lora_indices: torch.Tensor | None = None,
    ) -> torch.Tensor:
        if norm:
            x = functional.rms_norm(x, x.shape[-1:], norm.weight, norm.eps)
        weight = self._weight.dequantize() if isinstance(self._weight, QuantizedWeight) else self._weight
        out = functional.linear(x.to(weight.dtype), weight).float()
        for slot, adapter in enumerate(self._adapters):
            if adapter and lora_indices is not None:
                rows = lora_indices == slot
                shrunk = functional.linear(x[rows], adapter.lora_a.float()).chunk(len(self._output_sizes), dim=1)
                lora_bs = adapter.lora_b.float().split(self._output_sizes)
                deltas = [functional.linear(part, lora_b) for part, lora_b in zip(shrunk, lora_bs, strict=True)]
                out[rows] += torch.cat(deltas, dim=1)
        if self._bias is not None:
            out += self._bias
        if self._activation and self._activation.is_gated:
            gate, up = out.chunk(2, dim=-1)
            out = activate(gate, self._activation, up=up)
        elif self._activation:
            out = activate(out, self._activation)
        return out if residual is None else residual.add_(out)

    def set_lora(self, slot: int, adapter: LoRAWeights | None) -> None:
        self._adapters[slot] = adapter

    def embed(self, indices: torch.Tensor) -> torch.Tensor:
        if isinstance(self._weight, QuantizedWeight):
            return self._weight.dequantize(indices)
        return self._weight.index_select(0, indices).float()


class ReferenceBatchedLinear:
    def __init__(self, weights: torch.Tensor) -> None:
        self._weights = weights  # [num_heads, output_size, input_size]

    def __call__(self, x: torch.Tensor) -> torch.Tensor:
        heads = x.unflatten(1, (len(self._weights), -1)).to(self._weights.dtype)
        return torch.einsum("thi,hoi->tho", heads, self._weights).flatten(1).float()


class ReferenceMoE:
    def __init__(self, experts: list[tuple[ReferenceLinear, ReferenceLinear]], routing: MoERouting) -> None:
        self._experts = experts
        self._routing = routing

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
            x = normalize(x, norm)
        topk_weights, topk_ids = route(self._routing, router_logits, input_ids)
        out = torch.zeros_like(x)
        for expert_id, (gate_up, down) in zip(self._routing.local_experts, self._experts, strict=True):
            rows, ranks = (topk_ids == expert_id).nonzero(as_tuple=True)
            if not len(rows):
                continue
            weights = topk_weights[rows, ranks, None]
            if self._routing.weights_input:
                out.index_add_(0, rows, down(gate_up(x[rows] * weights)))
            else:
                out.index_add_(0, rows, down(gate_up(x[rows])) * weights)
        return out if residual is None else residual.add_(out)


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
