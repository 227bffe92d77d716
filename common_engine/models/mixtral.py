"""Mixtral: Mistral with a mixture of experts in place of every MLP."""

import torch

from common_engine.config.model_config import MoEConfig
from common_engine.layers.activation import SiluAndMul
from common_engine.layers.context import ModelContext
from common_engine.layers.expert_weights import ExpertFormat
from common_engine.layers.forward_batch import ForwardBatch
from common_engine.layers.fused_moe import FusedMoE, TopKRouting
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.linear import GateLinear
from common_engine.models.llama import Sublayer
from common_engine.models.mistral import MistralForCausalLM


class SparseMoeBlock:
    """A router, the `experts` that it chooses among, and any shared expert, which every token uses."""

    def __init__(
        self,
        ctx: ModelContext,
        prefix: str,
        experts: FusedMoE,
        *,
        shared_expert: Sublayer | None = None,
        router_name: str = "gate",
        router_bias: bool = False,
    ) -> None:
        assert ctx.config.moe
        self.gate = GateLinear(ctx, f"{prefix}.{router_name}", ctx.config.moe.num_experts, bias=router_bias)
        self.experts = experts
        self.shared_expert = shared_expert

    def forward(
        self, x: torch.Tensor, batch: ForwardBatch, *, norm: RMSNorm | None, residual: torch.Tensor | None
    ) -> torch.Tensor:
        router_logits = self.gate(x, norm=norm)  # [num_tokens, num_experts]
        if self.shared_expert is None:
            return self.experts(x, router_logits, norm=norm, residual=residual, input_ids=batch.input_ids)
        # `x` is usually the residual itself, so the second kind of expert needs a copy that the first has not added to.
        assert norm
        x = norm(x)
        output = self.experts(x, router_logits, residual=residual, input_ids=batch.input_ids)
        return self.shared_expert.forward(x, batch, norm=None, residual=output)


class MixtralForCausalLM(MistralForCausalLM):
    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        moe = ctx.config.moe
        assert moe
        if not moe.is_stacked:
            # Only a checkpoint in transformers' newer, stacked form calls this block "mlp".
            prefix = prefix.removesuffix("mlp") + "block_sparse_moe"
        experts = FusedMoE(
            ctx,
            f"{prefix}.experts",
            routing=self.build_routing(ctx, prefix, moe),
            activation=SiluAndMul(),
            stored_as=ExpertFormat(projection_names=("w1", "w3", "w2")),
        )
        return SparseMoeBlock(ctx, prefix, experts)

    def build_routing(self, ctx: ModelContext, prefix: str, moe: MoEConfig) -> TopKRouting:
        return TopKRouting(moe.top_k, renormalize=True)
