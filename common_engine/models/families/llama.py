"""Llama, and the many models of its shape."""

from common_engine.config.model_config import ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "LlamaForCausalLM"
MODEL_TYPE = "llama"


def describe(file: ConfigFile) -> ModelConfig:
    has_bias = file["attention_bias"]
    return file.decoder(qkv_bias=has_bias, out_bias=has_bias, mlp_bias=file["mlp_bias"])
