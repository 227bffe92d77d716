"""Mixtral: Mistral with experts in every layer."""

from common_engine.config.model_config import ExpertConfig, ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "MixtralForCausalLM"
MODEL_TYPE = "mixtral"


def describe(file: ConfigFile) -> ModelConfig:
    experts = ExpertConfig(
        count=file.size("num_local_experts"),
        active=file.size("num_experts_per_tok"),
        size=file.size("intermediate_size"),
        renormalize=True,
        layers=tuple(range(file.layers)),
        module="block_sparse_moe",
        projections=("w1", "w3", "w2"),
    )
    return file.decoder(experts=experts, windows=(file.window,) * file.layers)
