"""Reads the `ModelConfig` of a native model from transformers' config class. It needs no torch.

The rules are the same for every architecture, so that a new model needs nothing but its own file.
"""

import logging
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.config.model_config import AttentionConfig, ModelConfig
from common_engine.loading.layer_configs import layer_fields
from common_engine.loading.vision_config import with_vision_tower
from common_engine.models.hf_config import HFConfig
from common_engine.models.registry import NativeModel, native_architectures
from common_engine.support.digests import digest_of

log = logging.getLogger("baton.engine")

# The kinds of RoPE that layers/rotary_embedding.py has, with the parameters that each needs beside `rope_theta`.
_ROPE_PARAMETERS = {
    "default": (),
    "linear": ("factor",),
    "proportional": (),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
    "yarn": ("factor", "original_max_position_embeddings"),
}
_HEAD_OPTIONS = {"head_dim", "num_key_value_heads"}
# A model without attention has no limit of its own on the length of a sequence.
_MAX_STATE_LEN = 1 << 20


class _NeedsTransformersBackend(Exception):
    """The config asks for something that the native layers lack, but that transformers' module may have."""


def read_native_config(
    checkpoint: Checkpoint, stored: HFConfig, *, has_overrides: bool, is_pooling: bool
) -> ModelConfig | None:
    """Returns None if the model must run on the Transformers backend. `stored` is config.json with any overrides."""
    remote_classes = {"AutoConfig", "AutoModelForCausalLM"} & set(stored.get("auto_map") or {})
    # A checkpoint's own code is used if it is trusted, unless the Transformers backend could not run it anyway.
    if remote_classes and checkpoint.source.trust_remote_code and not stored.features_beyond_the_transformers_backend():
        return None
    # A pooling model uses no LM head, so it does not matter which class saved its weights.
    model_type = _model_type_to_load(HFConfig(stored | {"architectures": None}) if is_pooling else stored)
    if model_type is None:
        return None
    is_changed = has_overrides or model_type != stored["model_type"]
    config_object = load_with_transformers(checkpoint, stored | {"model_type": model_type} if is_changed else None)
    text_config = getattr(config_object, "text_config", config_object)
    if text_config is not config_object:
        model_type = text_config.model_type
    if model_type not in native_architectures():
        return None
    try:
        config = _model_config(checkpoint, stored, config_object, model_type)
    except _NeedsTransformersBackend as reason:
        log.warning(f"{checkpoint.source.model} runs on the Transformers backend, as {reason}.")
        return None
    vision_config = getattr(config_object, "vision_config", None)
    return with_vision_tower(config, checkpoint, vision_config.to_dict()) if vision_config else config


def _model_type_to_load(stored: HFConfig) -> str | None:
    """Returns the `model_type` whose config class reads this checkpoint, or None if it cannot be a native model."""
    from transformers import CONFIG_MAPPING  # Importing it takes over a second.

    model_type: str = stored["model_type"]
    saved_class = (stored.get("architectures") or [None])[0]
    types_by_class = {model.class_name: name for name, model in native_architectures().items()}
    if model_type not in CONFIG_MAPPING:
        # Kimi K2 has a type of its own, but names DeepSeek's class.
        return types_by_class.get(saved_class) if stored.features_beyond_the_transformers_backend() else None
    # Weights that were saved from another class, such as a classifier, may not be those of a language model.
    if isinstance(stored.get("text_config"), dict):
        writes_text = saved_class is None or saved_class.endswith("ForConditionalGeneration")
        return model_type if writes_text and not stored.get("is_encoder_decoder") else None
    return model_type if model_type in native_architectures() and saved_class in (None, *types_by_class) else None


def load_with_transformers(checkpoint: Checkpoint, values: dict[str, Any] | None) -> Any:
    """Loads the checkpoint's config, or else these values in its place."""
    from transformers import AutoConfig

    try:
        if values:
            config_object = AutoConfig.for_model(**values)
        else:
            config_object = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        text_config = getattr(config_object, "text_config", config_object)
        if hasattr(type(text_config), "rope_parameters"):
            # A model does this again as it is built, and only then sees a top-level original_max_position_embeddings.
            text_config.standardize_rope_params()
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"transformers cannot read its config.json ({cause}). Fix it or fetch it again.") from None
    return config_object


def _model_config(checkpoint: Checkpoint, stored: HFConfig, config_object: Any, model_type: str) -> ModelConfig:
    text_config = getattr(config_object, "text_config", config_object)
    config_class = type(text_config)
    native = native_architectures()[model_type]
    # They are sorted so that every process gets the same config, which the weight cache's key covers.
    aliases = sorted({"num_hidden_layers", *text_config.attribute_map, *text_config.attribute_map.values()})
    hf_config = HFConfig(text_config.to_dict() | {name: getattr(text_config, name, None) for name in aliases})
    hf_config.check_is_decoder()
    if isinstance(getattr(config_class, "layer_types", None), property):
        hf_config["layer_types"] = text_config.layer_types
    hf_config["dtype"] = config_object.to_dict().get("dtype") or hf_config.get("dtype")
    # transformers keeps any key of config.json, but a model acts only on the options that its config class declares.
    declared_keys = {key for key in hf_config if hasattr(config_class, key)}
    declared_keys |= {alias for alias, key in text_config.attribute_map.items() if key in declared_keys}
    if not hf_config.has_attention:
        # Mamba's class derives this from other options, but a stored value takes its place, as in Falcon Mamba 7B.
        declared_keys |= hf_config.keys() & {"intermediate_size"}
    declared = HFConfig({key: hf_config[key] for key in declared_keys})
    _check_activation(declared, config_class)
    max_positions = hf_config.get_size("max_position_embeddings", None if hf_config.has_attention else _MAX_STATE_LEN)
    if declared.get("rope_parameters"):
        stored_text = HFConfig(stored.get("text_config") or stored)
        max_positions = _normalize_rope_parameters(hf_config, stored_text, max_positions, native)
        _warn_of_ignored_rope_theta(checkpoint, hf_config, stored_text)
    return ModelConfig(
        architecture=(stored.get("architectures") or [native.class_name])[0],
        model_type=model_type,
        **hf_config.common_fields(),
        **layer_fields(declared, _layer_heads(hf_config, native)),
        max_position_embeddings=max_positions,
        config_digest=digest_of([stored]),
        is_multimodal=text_config is not config_object,
        # A multimodal config may have this in either place. If the weights have a head of their own, that is used.
        tie_word_embeddings=any(getattr(each, "tie_word_embeddings", False) for each in (config_object, text_config)),
        hf_config=hf_config,
    )


def _layer_heads(hf_config: HFConfig, native: NativeModel) -> list[AttentionConfig]:
    overrides = {int(index): options for index, options in (hf_config.get("per_layer_config") or {}).items()}
    changed_options = {option for options in overrides.values() for option in options}
    if overrides and ("per_layer_heads" not in native.optional_features or changed_options - _HEAD_OPTIONS):
        raise _NeedsTransformersBackend("its layers have configs of their own")
    return [HFConfig(hf_config | overrides.get(index, {})).heads() for index in range(hf_config.num_layers)]


def _check_activation(declared: HFConfig, config_class: type) -> None:
    """A model's file has its architecture's usual activation, which is the default of the config class."""
    for key in declared.keys() & {"hidden_act", "hidden_activation", "mlp_hidden_act", "mamba_hidden_act"}:
        activation = "silu" if declared[key] == "swish" else declared[key]
        if activation != getattr(config_class, key):
            raise _NeedsTransformersBackend(f"its activation is {activation}")


def _normalize_rope_parameters(hf_config: HFConfig, stored: HFConfig, max_positions: int, native: NativeModel) -> int:
    """Checks and tidies the config's `rope_parameters` in place. Returns the longest context that they allow."""
    given = hf_config["rope_parameters"]
    if "rope_type" in given:
        hf_config["rope_parameters"] = _checked_rope(given, stored, max_positions, native)
        return _scaled_context(hf_config["rope_parameters"], max_positions)
    # Some architectures have one set of parameters for each of their layer types.
    by_layer_type = {name: _checked_rope(rope, stored, max_positions, native) for name, rope in given.items()}
    hf_config["rope_parameters"] = by_layer_type
    return min(_scaled_context(rope, max_positions) for rope in by_layer_type.values())


def _checked_rope(given: dict[str, Any], stored: HFConfig, max_positions: int, native: NativeModel) -> dict[str, Any]:
    """Returns the parameters without those that have no effect, because every key goes into the fingerprint."""
    rope = {key: value for key, value in given.items() if key != "type" and (value is not None or key == "truncate")}
    stored_rope = stored.get("rope_scaling") or stored.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor") == 1 and "partial_rotary_factor" not in stored_rope:
        del rope["partial_rotary_factor"]
    rope_type = rope["rope_type"]
    if rope_type not in _ROPE_PARAMETERS:
        raise _NeedsTransformersBackend(f"its RoPE scaling is {rope_type}")
    is_partial = rope.get("partial_rotary_factor", 1) != 1 and rope_type != "proportional"
    if is_partial and "partial_rope" not in native.optional_features:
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
