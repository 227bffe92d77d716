"""Qwen2 and Qwen2.5: biases on the queries, keys and values, and perhaps a window in the later layers."""

from common_engine.models.config import ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "Qwen2ForCausalLM"
DEFAULTS = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}


def describe(file: ConfigFile) -> ModelConfig:
    return file.decoder(qkv_bias=True, windows=later_windows(file))


def later_windows(file: ConfigFile) -> tuple[int, ...]:
    return file.windows(file["max_window_layers"]) if file.get("use_sliding_window") else (0,) * file.layers
