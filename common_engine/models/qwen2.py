"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values."""

from common_engine.layers.context import ModelContext
from common_engine.models.llama import LlamaAttention, LlamaForCausalLM, LlamaMLP, Sublayer


class Qwen2ForCausalLM(LlamaForCausalLM):
    def build_attention(self, ctx: ModelContext, prefix: str, layer_index: int) -> LlamaAttention:
        return LlamaAttention(ctx, prefix, layer_index, qkv_bias=True)

    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        return LlamaMLP(ctx, prefix)
