"""Jamba: Mamba layers with a few attention layers among them, each followed by an MLP or a mixture of experts."""

from common_engine.layers.activation import SiluAndMul
from common_engine.layers.context import ModelContext
from common_engine.layers.fused_moe import FusedMoE, TopKRouting
from common_engine.layers.layernorm import RMSNorm
from common_engine.models.llama import (
    DecoderLayer,
    LlamaForCausalLM,
    LlamaMLP,
    NoPEAttention,
    PreNormDecoderLayer,
    Sublayer,
)
from common_engine.models.mamba import MambaMixer
from common_engine.models.mixtral import SparseMoeBlock


class JambaForCausalLM(LlamaForCausalLM):
    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        mixer: Sublayer
        if ctx.config.attention[layer_index]:
            mixer = NoPEAttention(ctx, f"{prefix}.self_attn", layer_index)
        else:
            mixer = self.build_mamba(ctx, f"{prefix}.mamba", layer_index)
        mlp = self.build_mlp(ctx, f"{prefix}.feed_forward", layer_index)
        return PreNormDecoderLayer(
            (self.build_norm(ctx, f"{prefix}.input_layernorm"), mixer),
            (self.build_norm(ctx, f"{prefix}.pre_ff_layernorm"), mlp),
        )

    def build_mamba(self, ctx: ModelContext, prefix: str, layer_index: int) -> MambaMixer:
        options = ctx.config.hf_config
        sizes = {"dt": options["mamba_dt_rank"], "b": options["mamba_d_state"], "c": options["mamba_d_state"]}
        return MambaMixer(
            ctx,
            prefix,
            layer_index,
            bias=options["mamba_proj_bias"],
            conv_bias=options["mamba_conv_bias"],
            dt_b_c_norms=tuple(RMSNorm(ctx, f"{prefix}.{name}_layernorm", size) for name, size in sizes.items()),
        )

    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        moe = ctx.config.moe
        if moe is None or layer_index not in moe.layers:
            return LlamaMLP(ctx, prefix)
        routing = TopKRouting(moe.top_k, renormalize=False)
        experts = FusedMoE(ctx, f"{prefix}.experts", routing=routing, activation=SiluAndMul())
        return SparseMoeBlock(ctx, prefix, experts, router_name="router")
