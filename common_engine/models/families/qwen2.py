"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and perhaps a window in the later layers."""

from common_engine.config.model_config import ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "Qwen2ForCausalLM"
MODEL_TYPE = "qwen2"


def describe(file: ConfigFile) -> ModelConfig:
    return file.decoder(qkv_bias=True, windows=file.windows())
