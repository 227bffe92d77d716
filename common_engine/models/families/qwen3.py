"""Qwen3: a norm on each query and key."""

from common_engine.config.model_config import ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "Qwen3ForCausalLM"
MODEL_TYPE = "qwen3"


def describe(file: ConfigFile) -> ModelConfig:
    has_bias = file["attention_bias"]
    return file.decoder(head_norm=True, qkv_bias=has_bias, out_bias=has_bias, windows=file.windows())
