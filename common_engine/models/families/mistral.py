"""Mistral: Llama with a window."""

from common_engine.models.config import ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "MistralForCausalLM"
DEFAULTS = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}


def describe(file: ConfigFile) -> ModelConfig:
    return file.decoder(windows=file.windows())
