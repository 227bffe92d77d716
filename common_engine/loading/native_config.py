"""Reads the `ModelConfig` of a native model from transformers' config class. It needs no torch.

The rules are the same for every architecture, so that a new model needs nothing but its own file.
"""

import logging
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_config import ModelConfig, MoEConfig
from common_engine.models.hf_config import HFConfig
from common_engine.models.registry import native_architectures
from common_engine.support.digests import digest_of

log = logging.getLogger("baton.engine")

# The kinds of RoPE that layers/rotary_embedding.py has, with the parameters that each needs beside `rope_theta`.
_ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}


class _NeedsTransformersBackend(Exception):
    """The config asks for something that the native layers lack, but that transformers' module may have."""


def read_native_config(checkpoint: Checkpoint, stored: HFConfig, *, has_overrides: bool) -> ModelConfig | None:
    """Returns None if the model must run on the Transformers backend. `stored` is config.json with any overrides."""
    architectures = native_architectures()
    remote_classes = {"AutoConfig", "AutoModelForCausalLM"} & set(stored.get("auto_map") or {})
    if stored["model_type"] not in architectures or (remote_classes and checkpoint.source.trust_remote_code):
        return None
    # Weights that were saved from another class, such as a classifier, may not be those of a language model.
    architecture = (stored.get("architectures") or [architectures[stored["model_type"]]])[0]
    if architecture not in architectures.values():
        return None
    config_object = _load_with_transformers(checkpoint, stored, has_overrides=has_overrides)
    try:
        return _model_config(checkpoint, stored, config_object, architecture)
    except _NeedsTransformersBackend as reason:
        log.warning(f"{checkpoint.source.model} runs on the Transformers backend, as {reason}.")
        return None


def _load_with_transformers(checkpoint: Checkpoint, stored: HFConfig, *, has_overrides: bool) -> Any:
    from transformers import AutoConfig  # Importing it takes over a second.

    try:
        if has_overrides:
            config_object = AutoConfig.for_model(**stored)
        else:
            config_object = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        # A model does this again as it is built, and only then sees a top-level original_max_position_embeddings.
        config_object.standardize_rope_params()
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"transformers cannot read its config.json ({cause}). Fix it or fetch it again.") from None
    return config_object


def _model_config(checkpoint: Checkpoint, stored: HFConfig, config_object: Any, architecture: str) -> ModelConfig:
    config_class = type(config_object)
    aliases = {*config_object.attribute_map, *config_object.attribute_map.values()}
    hf_config = HFConfig(config_object.to_dict() | {name: getattr(config_object, name, None) for name in aliases})
    # transformers keeps any key of config.json, but a model acts only on the options that its config class declares.
    declared = HFConfig({key: value for key, value in hf_config.items() if hasattr(config_class, key)})
    if hf_config.get("per_layer_config"):
        raise _NeedsTransformersBackend("its layers have configs of their own")
    _check_activation(declared, config_class)
    max_positions = hf_config.get_size("max_position_embeddings")
    if hf_config.get("rope_parameters"):
        max_positions = _normalize_rope_parameters(hf_config, stored, max_positions)
        _warn_of_ignored_rope_theta(checkpoint, hf_config, stored)
    return ModelConfig(
        architecture=architecture,
        model_type=stored["model_type"],
        **hf_config.common_fields(),
        max_position_embeddings=max_positions,
        sliding_windows=declared.sliding_windows(hf_config.num_layers),
        config_digest=digest_of(stored),
        intermediate_size=hf_config.get_size("intermediate_size"),
        moe=_moe_config(declared, hf_config.num_layers),
        tie_word_embeddings=bool(hf_config.get("tie_word_embeddings")),
        hf_config=hf_config,
    )


def _check_activation(declared: HFConfig, config_class: type) -> None:
    """A model's file has its architecture's usual activation, which is the default of the config class."""
    for key in declared.keys() & {"hidden_act", "hidden_activation"}:
        activation = "silu" if declared[key] == "swish" else declared[key]
        if activation != getattr(config_class, key):
            raise _NeedsTransformersBackend(f"its activation is {activation}")


def _moe_config(declared: HFConfig, num_layers: int) -> MoEConfig | None:
    if "num_experts_per_tok" not in declared:
        return None
    num_experts = declared.get_size("num_experts" if "num_experts" in declared else "num_local_experts")
    top_k = declared.get_size("num_experts_per_tok")
    if top_k > num_experts:
        raise ValueError(f"a token takes more than its {num_experts} experts. Fix its config.json.")
    step = declared.get_size("decoder_sparse_step", 1)
    dense_layers = declared.get("mlp_only_layers") or ()
    return MoEConfig(
        num_experts=num_experts,
        top_k=top_k,
        intermediate_size=declared.get_size("moe_intermediate_size", declared.get("intermediate_size")),
        layers=tuple(layer for layer in range(step - 1, num_layers, step) if layer not in dense_layers),
    )


def _normalize_rope_parameters(hf_config: HFConfig, stored: HFConfig, max_positions: int) -> int:
    """Checks and tidies the config's `rope_parameters` in place. Returns the longest context that they allow."""
    given = hf_config["rope_parameters"]
    if "rope_type" in given:
        hf_config["rope_parameters"] = _checked_rope(given, stored, max_positions)
        return _scaled_context(hf_config["rope_parameters"], max_positions)
    # Some architectures have one set of parameters for each of their layer types.
    by_layer_type = {name: _checked_rope(rope, stored, max_positions) for name, rope in given.items()}
    hf_config["rope_parameters"] = by_layer_type
    return min(_scaled_context(rope, max_positions) for rope in by_layer_type.values())


def _checked_rope(given: dict[str, Any], stored: HFConfig, max_positions: int) -> dict[str, Any]:
    """Returns the parameters without those that have no effect, because every key goes into the fingerprint."""
    rope = {key: value for key, value in given.items() if key != "type" and (value is not None or key == "truncate")}
    stored_rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor") == 1 and "partial_rotary_factor" not in stored_rope:
        del rope["partial_rotary_factor"]
    rope_type = rope["rope_type"]
    if rope_type not in _ROPE_PARAMETERS:
        raise _NeedsTransformersBackend(f"its RoPE scaling is {rope_type}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise _NeedsTransformersBackend("its RoPE rotates only part of each head")
    if rope_type == "yarn" and "factor" not in rope:
        rope["factor"] = max_positions / rope["original_max_position_embeddings"]
    for key in ("rope_theta", *_ROPE_PARAMETERS[rope_type]):
        if not isinstance(rope.get(key), int | float) or not rope[key] > 0:
            raise ValueError(f"its {rope_type} RoPE needs a positive {key}. Fix its config.json.")
    return rope


def _scaled_context(rope: dict[str, Any], max_positions: int) -> int:
    if rope["rope_type"] not in ("linear", "yarn"):
        return max_positions
    trained_positions = rope.get("original_max_position_embeddings", max_positions)
    return max(max_positions, int(trained_positions * rope["factor"]))


def _warn_of_ignored_rope_theta(checkpoint: Checkpoint, hf_config: HFConfig, stored: HFConfig) -> None:
    stored_theta = (stored.get("rope_parameters") or {}).get("rope_theta")
    used_theta = hf_config["rope_parameters"].get("rope_theta")
    if stored_theta and stored_theta != used_theta:
        log.warning(
            f"{checkpoint.source.model} has both rope_scaling and rope_parameters. transformers reads only the first, "
            f"so rope_theta is {used_theta} and not {stored_theta}. Merge them in its config.json."
        )
