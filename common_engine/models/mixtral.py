"""Mixtral: Mistral with a mixture of experts in place of every MLP."""

import torch

from common_engine.layers.activation import SiluAndMul
from common_engine.layers.context import ModelContext
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.fused_moe import FusedMoE, SoftmaxTopKRouting
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import ReplicatedLinear
from common_engine.models.llama import FeedForward
from common_engine.models.mistral import MistralForCausalLM


class SparseMoeBlock:
    """A router named `gate`, and the `experts` that it chooses among."""

    def __init__(self, ctx: ModelContext, prefix: str, experts: FusedMoE) -> None:
        assert ctx.config.moe
        # The router keeps its precision, because a small error in it changes a token's experts.
        self.gate = ReplicatedLinear(
            ctx, f"{prefix}.gate", ctx.config.hidden_size, ctx.config.moe.num_experts, allow_int8=False
        )
        self.experts = experts

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        router_logits = self.gate(x, norm=norm)  # [num_tokens, num_experts]
        return self.experts(x, router_logits, norm=norm, residual=residual)


class MixtralForCausalLM(MistralForCausalLM):
    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> FeedForward:
        moe = ctx.config.moe
        assert moe
        if not moe.is_stacked:
            # Only a checkpoint in transformers' newer, stacked form calls this block "mlp".
            prefix = prefix.removesuffix("mlp") + "block_sparse_moe"
        experts = FusedMoE(
            ctx,
            f"{prefix}.experts",
            routing=SoftmaxTopKRouting(moe.top_k, renormalize=True),
            activation=SiluAndMul(),
            projection_names=("w1", "w3", "w2"),
        )
        return SparseMoeBlock(ctx, prefix, experts)
