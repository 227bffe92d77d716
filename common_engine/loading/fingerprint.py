"""Computes a model's fingerprint, which keys its stored KV blocks and decides which nodes may exchange them.

Every key below is part of a stored format. Never rename one, and never change how a value is written. A new key must
be left out whenever a model behaves as it did before the key existed, or that model's stored blocks are orphaned.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from common_engine.config import EngineSettings
from common_engine.config.model_config import ExpertConfig, HostedConfig, ModelConfig
from common_engine.loading.quantized.scheme import Scheme
from common_engine.protocol.fingerprint import Fingerprint, random_weights_digest, weights_digest
from common_engine.support.digests import digest_of, file_digest


def model_fingerprint(
    settings: EngineSettings, config: ModelConfig, weight_files: Sequence[Path], page_layout: str
) -> Fingerprint:
    """`weight_files` is empty for random weights."""
    file_digests = [file_digest(path) for path in weight_files]
    return {
        "weights": weights_digest(file_digests) if file_digests else random_weights_digest(settings.device),
        "dtype": config.precision,
        "rope": digest_of(config.rope),
        "shape": digest_of(_shape_record(config)),
        "block_size": str(settings.block_size),
        "layout": page_layout,
    }


def _shape_record(config: ModelConfig) -> dict[str, Any]:
    required = {
        "architecture": config.architecture,
        "vocab_size": config.vocab_size,
        "hidden_size": config.hidden_size,
        "layers": config.layers,
        "heads": config.heads,
        "kv_heads": config.kv_heads,
        "head_size": config.head_size,
        "windows": config.windows,
    }
    return required | _without_defaults(
        hosted=(config.hosted and _transformers_record(config.hosted), None),
        intermediate_size=(config.intermediate_size, 0),
        norm_epsilon=(config.norm_epsilon, 0),
        tied_head=(config.tied_head, False),
        embedding_name=(config.embedding_name, "model.embed_tokens"),
        qkv_bias=(config.qkv_bias, False),
        out_bias=(config.out_bias, False),
        mlp_bias=(config.mlp_bias, False),
        head_norm=(config.head_norm, False),
        experts=(config.experts and _experts_record(config.experts), None),
        scheme=(config.scheme and _quantization_record(config.scheme), None),
    )


def _transformers_record(config: HostedConfig) -> dict[str, Any]:
    return {"digest": config.digest, "linear_weights": config.linear_weights, "other_weights": config.other_weights}


def _experts_record(experts: ExpertConfig) -> dict[str, Any]:
    required = {
        "count": experts.count,
        "active": experts.active,
        "size": experts.size,
        "renormalize": experts.renormalize,
        "layers": experts.layers,
    }
    return required | _without_defaults(
        module=(experts.module, "mlp"),
        projections=(experts.projections, ("gate_proj", "up_proj", "down_proj")),
        fused=(experts.fused, False),
    )


def _quantization_record(scheme: Scheme) -> dict[str, Any]:
    required = {"layout": scheme.layout, "kind": scheme.kind, "group": scheme.group}
    return required | _without_defaults(block=(scheme.block, 1), symmetric=(scheme.symmetric, False))


def _without_defaults(**entries: tuple[object, object]) -> dict[str, Any]:
    """Each entry is a value and its default."""
    return {key: value for key, (value, default) in entries.items() if value != default}
