"""Qwen3: Llama with an RMS norm on each head of the queries and keys."""

from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.layernorm import RMSNorm
from common_engine.layers.rotary_embedding import RotaryEmbedding
from common_engine.models.llama import LlamaAttention, LlamaForCausalLM, LlamaMLP, Sublayer


class Qwen3ForCausalLM(LlamaForCausalLM):
    def build_attention(self, ctx: ModelContext, prefix: str, layer_index: int) -> LlamaAttention:
        config = ctx.config
        q_norm = RMSNorm(ctx, f"{prefix}.q_norm", config.head_dim)
        k_norm = RMSNorm(ctx, f"{prefix}.k_norm", config.head_dim)
        rotary_emb = RotaryEmbedding(config.head_dim, config.hf_config["rope_parameters"])
        attn = Attention(ctx, layer_index, rotary_emb=rotary_emb, qk_norms=(q_norm, k_norm))
        bias = config.hf_config["attention_bias"]
        return LlamaAttention(ctx, prefix, layer_index, qkv_bias=bias, o_bias=bias, attn=attn)

    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        return LlamaMLP(ctx, prefix)
