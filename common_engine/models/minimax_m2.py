"""MiniMax-M2: Mixtral with sigmoid routing, partial RoPE, and norms across all query heads and all key heads."""

import torch

from common_engine.config.model_config import MoEConfig
from common_engine.layers.attention import Attention
from common_engine.layers.context import ModelContext
from common_engine.layers.fused_moe import TopKRouting
from common_engine.layers.layernorm import RMSNormAcrossHeads
from common_engine.layers.rotary_embedding import partial_rotary_embedding
from common_engine.models.llama import LlamaAttention
from common_engine.models.mixtral import MixtralForCausalLM

OPTIONAL_FEATURES = ("partial_rope",)


class MiniMaxM2Attention(Attention):
    def __init__(self, ctx: ModelContext, prefix: str, layer_index: int) -> None:
        config = ctx.config
        rotary_emb = partial_rotary_embedding(config.head_dim, config.hf_config["rope_parameters"])
        super().__init__(ctx, layer_index, rotary_emb=rotary_emb)
        self.q_norm = RMSNormAcrossHeads(ctx, f"{prefix}.q_norm", config.num_heads, config.head_dim)
        self.k_norm = RMSNormAcrossHeads(ctx, f"{prefix}.k_norm", config.num_kv_heads, config.head_dim)
        self.q_size = ctx.parallel.tp_slice(config.num_heads, config.head_dim).local_size
        self.kv_size = ctx.parallel.tp_slice(config.num_kv_heads, config.head_dim).local_size

    def before_rope(self, qkv: torch.Tensor) -> None:
        queries, keys, _ = qkv.split((self.q_size, self.kv_size, self.kv_size), dim=1)
        self.q_norm.in_place(queries)
        self.k_norm.in_place(keys)


class MiniMaxM2ForCausalLM(MixtralForCausalLM):
    def build_attention(self, ctx: ModelContext, prefix: str, layer_index: int) -> LlamaAttention:
        return LlamaAttention(ctx, prefix, layer_index, attn=MiniMaxM2Attention(ctx, prefix, layer_index))

    def build_routing(self, ctx: ModelContext, prefix: str, moe: MoEConfig) -> TopKRouting:
        bias = ctx.read_parameter(f"{prefix}.e_score_correction_bias", moe.num_experts)
        return TopKRouting(moe.top_k, renormalize=True, scoring="sigmoid", correction_bias=bias)
