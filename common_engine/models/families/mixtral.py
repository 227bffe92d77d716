"""Mixtral: Mistral with experts in every layer."""

from common_engine.models.config import ExpertConfig, ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "MixtralForCausalLM"
DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}


def describe(file: ConfigFile) -> ModelConfig:
    experts = ExpertConfig(
        count=file.size("num_local_experts", 8),
        active=file.size("num_experts_per_tok", 2),
        size=file.size("intermediate_size"),
        renormalize=True,
        layers=tuple(range(file.layers)),
        module="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )
    return file.decoder(experts=experts, windows=file.windows())
