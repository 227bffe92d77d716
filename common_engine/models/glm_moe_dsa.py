"""GLM-5: DeepSeek-V3.2, except that its indexer's RoPE rotates neighbouring values together."""

from common_engine.models.deepseek_v32 import DeepseekV32ForCausalLM

OPTIONAL_FEATURES = ("mtp",)


class GlmMoeDsaForCausalLM(DeepseekV32ForCausalLM):
    has_interleaved_indexer_rope = True
