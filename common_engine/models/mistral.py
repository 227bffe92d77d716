"""Mistral: Llama with no biases, and with the sliding windows that `Attention` takes from the config."""

from common_engine.layers.context import ModelContext
from common_engine.models.llama import LlamaAttention, LlamaForCausalLM, LlamaMLP, Sublayer


class MistralForCausalLM(LlamaForCausalLM):
    def build_attention(self, ctx: ModelContext, prefix: str, layer_index: int) -> LlamaAttention:
        return LlamaAttention(ctx, prefix, layer_index)

    def build_mlp(self, ctx: ModelContext, prefix: str, layer_index: int) -> Sublayer:
        return LlamaMLP(ctx, prefix)
