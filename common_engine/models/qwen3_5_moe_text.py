"""Qwen3.5-MoE: Qwen3.5 with the experts of Qwen3-Next, whose weights always add up to 1."""

from common_engine.layers.context import ModelContext
from common_engine.models.qwen3_5_text import Qwen3_5ForCausalLM

OPTIONAL_FEATURES = ("partial_rope", "mtp")


class Qwen3_5MoeForCausalLM(Qwen3_5ForCausalLM):
    def renormalizes(self, ctx: ModelContext) -> bool:
        return True
