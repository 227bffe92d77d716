"""Computes a model's fingerprint, which keys its stored KV blocks and decides which nodes may exchange them.

Every key below is part of a stored format. Never rename one, and never change how a value is written. A new key must
be left out whenever a model behaves as it did before the key existed, or that model's stored blocks are orphaned.
"""

import dataclasses
from typing import Any

from common_engine.config import EngineSettings
from common_engine.config.model_config import ModelConfig, MoEConfig, TransformersBackendConfig
from common_engine.config.model_size import ModelSize
from common_engine.config.quantization import WeightFormat
from common_engine.protocol.fingerprint import Fingerprint, random_weights_digest, weights_digest
from common_engine.support.digests import digest_of

# Release 0.1.0 listed the options of these models one by one. Never add to them: any other native model is
# identified by the digest of its whole config.json, which covers whatever options its file reads.
_MODELS_WITH_LISTED_OPTIONS = ("llama", "mistral", "mixtral", "qwen2", "qwen3", "qwen3_moe")


def model_fingerprint(
    settings: EngineSettings, config: ModelConfig, file_digests: list[str], block_size: int, page_layout: str
) -> Fingerprint:
    """`file_digests` has the SHA-256 of each weights file, and is empty for random weights."""
    if config.architecture == "Gemma3ForCausalLM" and not config.transformers_backend:
        config = _gemma3_as_first_released(config)
    return {
        "weights": weights_digest(file_digests) if file_digests else random_weights_digest(settings.device),
        "dtype": config.precision,
        "rope": digest_of(config.hf_config.get("rope_parameters")),
        "shape": digest_of(_shape_record(config)),
        "block_size": str(block_size),
        "layout": page_layout,
    }


def _gemma3_as_first_released(config: ModelConfig) -> ModelConfig:
    """Release 0.1.0 ran Gemma 3 on the Transformers backend, and stored the same keys and values under that record."""
    # A layer has four norms of the hidden states and two of a head, and the model has one more at its end.
    other_params_per_layer = 4 * config.hidden_size + 2 * config.head_dim
    if config.hf_config["attention_bias"]:
        other_params_per_layer += (config.num_heads + 2 * config.num_kv_heads) * config.head_dim + config.hidden_size
    backend = TransformersBackendConfig(
        num_linear_params=round(ModelSize(config).num_layer_params()),
        num_other_params=config.num_layers * other_params_per_layer + config.hidden_size,
    )
    return dataclasses.replace(
        config,
        transformers_backend=backend,
        intermediate_size=0,
        tie_word_embeddings=False,
        embedding_name="model.embed_tokens",
        hf_config={},
    )


def _shape_record(config: ModelConfig) -> dict[str, Any]:
    record = {
        "architecture": config.architecture,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "layers": config.num_layers,
        "heads": config.num_heads,
        "kv_heads": config.num_kv_heads,
        "head_size": config.head_dim,
        "windows": config.sliding_windows,
    }
    record |= _without_defaults(
        intermediate_size=(config.intermediate_size, 0),
        tied_head=(config.tie_word_embeddings, False),
        embedding_name=(config.embedding_name, "model.embed_tokens"),
    )
    if config.quantization:
        first, *others = map(_format_record, config.quantization.formats)
        record["scheme"] = first
        record |= _without_defaults(other_schemes=(others, []))
    if backend := config.transformers_backend:
        record["hosted"] = {
            "digest": config.config_digest,
            "linear_weights": backend.num_linear_params,
            "other_weights": backend.num_other_params,
        }
    elif config.model_type in _MODELS_WITH_LISTED_OPTIONS:
        record |= _listed_options(config)
    else:
        record["config"] = config.config_digest
    return record


def _listed_options(config: ModelConfig) -> dict[str, Any]:
    model_type = config.model_type
    hf_config = config.hf_config
    is_qwen3 = model_type in ("qwen3", "qwen3_moe")
    attention_bias = hf_config["attention_bias"] if is_qwen3 or model_type == "llama" else False
    return _without_defaults(
        norm_epsilon=(float(hf_config["rms_norm_eps"]), 0),
        qkv_bias=(True if model_type == "qwen2" else attention_bias, False),
        out_bias=(attention_bias, False),
        mlp_bias=(hf_config["mlp_bias"] if model_type == "llama" else False, False),
        head_norm=(is_qwen3, False),
        experts=(_experts_record(config, config.moe) if config.moe else None, None),
    )


def _experts_record(config: ModelConfig, moe: MoEConfig) -> dict[str, Any]:
    is_mixtral = config.model_type == "mixtral"
    record = {
        "count": moe.num_experts,
        "active": moe.top_k,
        "size": moe.intermediate_size,
        "renormalize": True if is_mixtral else config.hf_config["norm_topk_prob"],
        "layers": moe.layers,
    }
    if is_mixtral:
        record["projections"] = ("w1", "w3", "w2")
    if moe.is_stacked:
        record["fused"] = True
    elif is_mixtral:
        record["module"] = "block_sparse_moe"
    return record


def _format_record(stored: WeightFormat) -> dict[str, Any]:
    required = {"layout": stored.layout, "kind": stored.dtype, "group": stored.group_size}
    return required | _without_defaults(block=(stored.block_size, 1), symmetric=(stored.symmetric, False))


def _without_defaults(**entries: tuple[object, object]) -> dict[str, Any]:
    """Each entry is a value and its default."""
    return {key: value for key, (value, default) in entries.items() if value != default}
