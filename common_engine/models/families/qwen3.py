"""Qwen3: a norm on each query and key."""

from common_engine.models.config import ModelConfig
from common_engine.models.config_file import ConfigFile
from common_engine.models.families import qwen2

ARCHITECTURE = "Qwen3ForCausalLM"
DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def describe(file: ConfigFile) -> ModelConfig:
    has_bias = bool(file.get("attention_bias"))
    return file.decoder(head_norm=True, qkv_bias=has_bias, out_bias=has_bias, windows=qwen2.later_windows(file))
