"""Mistral: Llama with a window. transformers reads one with `layer_types` as Ministral, which honours them."""

from common_engine.config.model_config import ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "MistralForCausalLM"
MODEL_TYPE = "mistral"


def describe(file: ConfigFile) -> ModelConfig:
    return file.decoder(windows=file.windows())
