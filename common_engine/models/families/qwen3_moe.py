"""Qwen3-MoE: Qwen3's attention, and many small experts in some layers or all."""

from common_engine.models.config import ExpertConfig, ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "Qwen3MoeForCausalLM"
DEFAULTS = {"max_position_embeddings": 32768, "num_key_value_heads": 4, "sliding_window": 4096}


def describe(file: ConfigFile) -> ModelConfig:
    step, dense = file.size("decoder_sparse_step", 1), file.get("mlp_only_layers") or ()
    experts = ExpertConfig(
        count=file.size("num_experts", file.get("num_local_experts", 128)),
        active=file.size("num_experts_per_tok", 8),
        size=file.size("moe_intermediate_size", 768),
        renormalize=bool(file.get("norm_topk_prob")),
        layers=tuple(layer for layer in range(step - 1, file.layers, step) if layer not in dense),
    )
    has_bias = bool(file.get("attention_bias"))
    windows = file.windows() if file.get("use_sliding_window") else (0,) * file.layers
    return file.decoder(head_norm=True, qkv_bias=has_bias, out_bias=has_bias, experts=experts, windows=windows)
