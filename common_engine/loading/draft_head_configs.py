"""Reads the configs of the draft heads that have a KV cache, and refuses one that does not suit. It needs no torch."""

from dataclasses import replace
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import PrecisionSettings
from common_engine.config.model_config import ModelConfig
from common_engine.loading.model_config import read_config
from common_engine.models.registry import native_architectures
from common_engine.support.errors import StartupError

_UNSUPPORTED_EAGLE3_OPTIONS = ("fc_norm", "norm_output", "parallel_drafting", "kv_lora_rank")


def mtp_config(target: Checkpoint, config: ModelConfig) -> ModelConfig:
    """Returns the config of a model whose only layer is the target model's first for multi-token prediction."""
    is_known = not config.transformers_backend and "mtp" in native_architectures()[config.model_type].optional_features
    counts = (config.hf_config.get(key) for key in ("num_nextn_predict_layers", "mtp_num_hidden_layers"))
    if not is_known or 0 in counts:
        raise StartupError(
            f"{target.source.model} has no layer for multi-token prediction that Baton reads. "
            "Use another --speculative method."
        )
    # That layer has attention even in a hybrid model, and experts if the model has any.
    mla = config.mla
    if mla and mla.indexer:
        mla = replace(mla, indexer=replace(mla.indexer, layers=(0,)))
    compressed = config.compressed_attention
    if compressed:
        compressed = replace(compressed, compress_ratios=(0,), indexer=replace(compressed.indexer, layers=()))
    return replace(
        config,
        num_layers=1,
        attention=(next(filter(None, reversed(config.attention))),),
        mla=mla,
        compressed_attention=compressed,
        recurrent=None,
        moe=replace(config.moe, layers=(0,)) if config.moe else None,
        dense_layers=() if config.moe else (0,),
        hf_config={**config.hf_config, "mlp_layer_types": ["moe"]},
        has_kv_scales=False,
    )


def read_eagle_config(checkpoint: Checkpoint, target_config: ModelConfig, precision: PrecisionSettings) -> ModelConfig:
    stored = checkpoint.json("config.json")
    if "draft_vocab_size" in stored or "eagle3" in str(stored.get("architectures")).lower():
        raise StartupError(f"{checkpoint.source.model} is an EAGLE-3 head. Use --speculative eagle3.")
    return _read_llama_layers(checkpoint, target_config, precision)


def read_eagle3_config(checkpoint: Checkpoint, target_config: ModelConfig, precision: PrecisionSettings) -> ModelConfig:
    name = checkpoint.source.model
    options = _eagle3_options(checkpoint)
    unsupported = [key for key in _UNSUPPORTED_EAGLE3_OPTIONS if options.get(key)]
    if options.get("use_aux_hidden_state") is False:
        unsupported.append("use_aux_hidden_state: false")
    if (options.get("target_hidden_size") or target_config.hidden_size) != target_config.hidden_size:
        unsupported.append(f"a target_hidden_size other than the model's {target_config.hidden_size}")
    if unsupported:
        raise StartupError(f"{name} is an EAGLE-3 head with {unsupported[0]}, which is not supported. Choose another.")
    if target_config.num_residual_streams > 1:
        raise StartupError("A model with hyper-connections takes no EAGLE-3 head. Use --speculative mtp.")
    return _read_llama_layers(checkpoint, target_config, precision)


def read_eagle3_aux_layers(checkpoint: Checkpoint, target_config: ModelConfig) -> tuple[int, ...]:
    """Returns the target model's layers whose outputs the head takes."""
    stored = checkpoint.json("config.json")
    num_layers = target_config.num_layers
    key = "eagle_aux_hidden_state_layer_ids"
    ids = _eagle3_options(checkpoint).get(key) or [2, num_layers // 2, num_layers - 3]
    are_numbers = isinstance(ids, list) and all(type(each) is int for each in ids)
    # An id usually names the layer whose input is taken. In `eagle_config` it may name the layer before, and SGLang
    # tells the two apart in the same way, by the first id.
    offset = 0 if are_numbers and not stored.get(key) and ids[0] < 2 else 1
    if not are_numbers or len(set(ids)) != len(ids) or not all(0 <= each - offset < num_layers for each in ids):
        raise StartupError(
            f"{checkpoint.source.model} takes hidden states from the layers {ids}, and the model has {num_layers}. "
            "Choose the head that was trained for it."
        )
    return tuple(sorted(each - offset for each in ids))


def _eagle3_options(checkpoint: Checkpoint) -> dict[str, Any]:
    stored = checkpoint.json("config.json")
    return stored | (stored.get("transformer_layer_config") or {}) | (stored.get("eagle_config") or {})


def _read_llama_layers(checkpoint: Checkpoint, target_config: ModelConfig, precision: PrecisionSettings) -> ModelConfig:
    name = checkpoint.source.model
    stored = checkpoint.json("config.json")
    # The speculators library keeps the layers' options in a section of their own.
    options = stored | (stored.get("transformer_layer_config") or {})
    is_whole_model = options.get("num_hidden_layers") == target_config.num_layers > 1
    if "num_attention_heads" not in options or is_whole_model:
        raise StartupError(f"{name} is no EAGLE head. For other kinds, use --speculative medusa or draft.")
    options |= {"model_type": "llama", "architectures": ["LlamaForCausalLM"], "auto_map": None}
    options["max_position_embeddings"] = target_config.max_position_embeddings
    config = read_config(checkpoint, precision, **options)
    if config.transformers_backend:
        raise StartupError(f"{name} has layers that are not Llama's. Choose another EAGLE head.")
    if config.hidden_size != target_config.hidden_size or config.vocab_size != target_config.vocab_size:
        raise StartupError(
            f"{name} is for a hidden size of {config.hidden_size} and {config.vocab_size} tokens, and the model has "
            f"{target_config.hidden_size} and {target_config.vocab_size}. Choose the head that was trained for it."
        )
    return config
