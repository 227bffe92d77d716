"""Qwen3-MoE: Qwen3's attention, and many small experts in some layers or all."""

from common_engine.config.model_config import ExpertConfig, ModelConfig
from common_engine.models.config_file import ConfigFile

ARCHITECTURE = "Qwen3MoeForCausalLM"
MODEL_TYPE = "qwen3_moe"


def describe(file: ConfigFile) -> ModelConfig:
    step = file.size("decoder_sparse_step")
    dense = file["mlp_only_layers"]
    experts = ExpertConfig(
        count=file.size("num_experts"),
        active=file.size("num_experts_per_tok"),
        size=file.size("moe_intermediate_size"),
        renormalize=file["norm_topk_prob"],
        layers=tuple(layer for layer in range(step - 1, file.layers, step) if layer not in dense),
    )
    has_bias = file["attention_bias"]
    windows = (file.window,) * file.layers
    return file.decoder(head_norm=True, qkv_bias=has_bias, out_bias=has_bias, experts=experts, windows=windows)
