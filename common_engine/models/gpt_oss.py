"""gpt-oss: attention sinks, alternating sliding windows, and experts with biases and a clamped SwiGLU."""

from common_engine.layers.activation import SwigluOAIAndMul
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.expert_weights import ExpertFormat
from common_engine.layers.fused_moe import FusedMoE, TopKRouting
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.models.llama import LlamaAttention, LlamaForCausalLM, Sublayer
from common_engine.models.mixtral import SparseMoeBlock


class GptOssForCausalLM(LlamaForCausalLM):
    def build_attention(self, ctx: ModelContext, prefix: str, layer_index: int) -> LlamaAttention:
        config = ctx.config
        attn = Attention(
            ctx,
            layer_index,
            rotary_emb=RotaryEmbedding(config.head_dim, config.hf_config["rope_parameters"]),
            sinks=ctx.read_parameter(f"{prefix}.sinks", config.num_heads),
        )
        bias = config.hf_config["attention_bias"]
        return LlamaAttention(ctx, prefix, layer_index, qkv_bias=bias, o_bias=bias, attn=attn)

    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        options = ctx.config.hf_config
        assert ctx.config.moe
        experts = FusedMoE(
            ctx,
            f"{prefix}.experts",
            routing=TopKRouting(ctx.config.moe.top_k, renormalize=True),
            # Older versions of transformers have no options for these values.
            activation=SwigluOAIAndMul(options.get("swiglu_alpha", 1.702), options.get("swiglu_limit", 7.0)),
            stored_as=ExpertFormat(has_bias=True, is_interleaved=True),
        )
        return SparseMoeBlock(ctx, prefix, experts, router_name="router", router_bias=True)
