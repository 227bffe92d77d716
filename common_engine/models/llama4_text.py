"""Llama 4: chunked attention, with a layer of full attention and no RoPE at intervals, and a shared expert."""

import torch

from common_engine.layers.activation import SiluAndMul
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.fused_moe import FusedMoE, TopKRouting
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.models.llama import LlamaAttention, LlamaForCausalLM, LlamaMLP, Sublayer
from common_engine.models.mixtral import SparseMoeBlock


class Llama4ForCausalLM(LlamaForCausalLM):
    def build_attention(self, ctx: ModelContext, prefix: str, layer_index: int) -> LlamaAttention:
        options = ctx.config.hf_config
        # Despite its name, this list has a 1 for each layer that has RoPE.
        build = _attention_with_rope if options["no_rope_layers"][layer_index] else _attention_without_rope
        bias = options["attention_bias"]
        attn = build(ctx, layer_index)
        return LlamaAttention(ctx, prefix, layer_index, qkv_bias=bias, o_bias=bias, interleaved_rope=True, attn=attn)

    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        moe = ctx.config.moe
        assert moe
        prefix = prefix.removesuffix("mlp") + "feed_forward"
        if layer_index not in moe.layers:
            return LlamaMLP(ctx, prefix)
        experts = FusedMoE(
            ctx,
            f"{prefix}.experts",
            routing=TopKRouting(moe.top_k, renormalize=False, scoring="sigmoid", weights_input=True),
            activation=SiluAndMul(),
        )
        shared_expert = LlamaMLP(ctx, f"{prefix}.shared_expert", intermediate_size=moe.shared_intermediate_size)
        return SparseMoeBlock(ctx, prefix, experts, shared_expert=shared_expert, router_name="router")


def _attention_with_rope(ctx: ModelContext, layer_index: int) -> Attention:
    config = ctx.config
    rope = config.hf_config["rope_parameters"]
    if not config.hf_config["use_qk_norm"]:
        return Attention(ctx, layer_index, rotary_emb=RotaryEmbedding(config.head_dim, rope))
    # The norm comes after RoPE in this model. It has no weight, and a rotation keeps a length, so it can come before.
    # Only YaRN's factor would then survive the norm, and so that is left out.
    rotary_emb = RotaryEmbedding(config.head_dim, rope | {"attention_factor": 1.0})
    norm = RMSNorm(ctx, None, config.head_dim)
    return Attention(ctx, layer_index, rotary_emb=rotary_emb, qk_norms=(norm, norm))


def _attention_without_rope(ctx: ModelContext, layer_index: int) -> Attention:
    options = ctx.config.hf_config

    def temperature(positions: torch.Tensor) -> torch.Tensor:
        """Sharpens attention in a long context."""
        scales: torch.Tensor = 1 + options["attn_scale"] * ((positions + 1) // options["floor_scale"]).log1p()
        return scales

    position_scale = temperature if options["attn_temperature_tuning"] else None
    return Attention(ctx, layer_index, rotary_emb=None, position_scale=position_scale)
