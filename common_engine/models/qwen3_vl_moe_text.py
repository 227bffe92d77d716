"""The language model of Qwen3-VL-MoE: that of Qwen3-VL with Qwen3-MoE's experts, whose weights always add up to 1."""

from common_engine.layers.context import ModelContext
from common_engine.models.llama import DecoderLayer
from common_engine.models.qwen3_moe import Qwen3MoeForCausalLM
from common_engine.models.qwen3_vl_text import with_deepstack


class Qwen3VLMoeForCausalLM(Qwen3MoeForCausalLM):
    def build_layer(self, ctx: ModelContext, prefix: str, layer_index: int) -> DecoderLayer:
        return with_deepstack(ctx, super().build_layer(ctx, prefix, layer_index), layer_index)

    def renormalizes(self, ctx: ModelContext) -> bool:
        return True
