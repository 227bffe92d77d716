"""Llama, and the many models of its shape."""

from common_engine.models.config import ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "LlamaForCausalLM"
DEFAULTS = {"max_position_embeddings": 2048}


def describe(file: ConfigFile) -> ModelConfig:
    has_bias = bool(file.get("attention_bias"))
    return file.decoder(qkv_bias=has_bias, out_bias=has_bias, mlp_bias=bool(file.get("mlp_bias")))
