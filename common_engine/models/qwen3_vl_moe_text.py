"""The language model of Qwen3-VL-MoE. On text it is Qwen3-MoE, whose experts' weights always add up to 1."""

from common_engine.layers.context import ModelContext
from common_engine.models.qwen3_moe import Qwen3MoeForCausalLM


class Qwen3VLMoeForCausalLM(Qwen3MoeForCausalLM):
    def renormalizes(self, ctx: ModelContext) -> bool:
        return True
