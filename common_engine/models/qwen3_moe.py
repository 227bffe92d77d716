"""Qwen3-MoE: Qwen3 with many small experts in some or all of its layers."""

from common_engine.layers.activation import SiluAndMul
from common_engine.layers.context import ModelContext
from common_engine.layers.fused_moe import FusedMoE, TopKRouting
from common_engine.models.llama import Sublayer
from common_engine.models.mixtral import SparseMoeBlock
from common_engine.models.qwen3 import Qwen3ForCausalLM


class Qwen3MoeForCausalLM(Qwen3ForCausalLM):
    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        moe = ctx.config.moe
        assert moe
        if layer_index not in moe.layers:
            return super().build_mlp(ctx, prefix, layer_index)
        routing = TopKRouting(moe.top_k, renormalize=self.renormalizes(ctx))
        experts = FusedMoE(ctx, f"{prefix}.experts", routing=routing, activation=SiluAndMul())
        return SparseMoeBlock(ctx, prefix, experts)

    def renormalizes(self, ctx: ModelContext) -> bool:
        return bool(ctx.config.hf_config["norm_topk_prob"])
