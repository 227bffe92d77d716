"""Applies `--hf-overrides` to config.json, so that an option is replaced under whichever name the file has for it."""

from typing import Any

from common_engine.support.errors import StartupError

_DTYPE_NAMES = ("dtype", "torch_dtype")
_ROPE_NAMES = ("rope_scaling", "rope_parameters")
# An older config has these at its top level, and a newer one among its RoPE's parameters.
_UNSCALED_ROPE_OPTIONS = ("rope_theta", "partial_rotary_factor")

_Config = dict[str, Any]


def apply_overrides(config: _Config, overrides: _Config) -> _Config:
    """As in vLLM, the override of a nested config, such as `text_config`, changes only the keys that it names."""
    result = dict(config)
    if overrides.keys() & _DTYPE_NAMES:
        result = {key: value for key, value in config.items() if key not in _DTYPE_NAMES}
    if isinstance(text_config := config.get("text_config"), dict):
        # transformers would ignore an option of the language model at the top level.
        text_keys = overrides.keys() & {*text_config, *_ROPE_NAMES, *_UNSCALED_ROPE_OPTIONS}
        text_overrides = {key: overrides[key] for key in text_keys - {"model_type"}}
        result["text_config"] = apply_overrides(text_config, text_overrides)
        overrides = {key: value for key, value in overrides.items() if key in config or key not in text_keys}
    elif overrides.keys() & {*_ROPE_NAMES, *_UNSCALED_ROPE_OPTIONS}:
        result = _without_overridden_rope(result, overrides)
    for key, value in overrides.items():
        is_nested = key.endswith("_config") and isinstance(value, dict) and isinstance(config.get(key), dict)
        result[key] = apply_overrides(result[key], value) if is_nested and key != "quantization_config" else value
    return result


def _without_overridden_rope(config: _Config, overrides: _Config) -> _Config:
    """Moves the unscaled options to the top level, where they outlast a new scaling and can be overridden."""
    stored_ropes = {name: config[name] for name in _ROPE_NAMES if isinstance(config.get(name), dict)}
    layer_types = {key for rope in stored_ropes.values() for key, value in rope.items() if isinstance(value, dict)}
    new_rope = overrides.get("rope_scaling") or overrides.get("rope_parameters") or {}
    if layer_types - set(new_rope):
        raise StartupError(
            f"This model has a RoPE for each of {', '.join(sorted(layer_types))}. "
            "Give --hf-overrides all of them, in rope_parameters."
        )
    keeps_scaling = not overrides.keys() & _ROPE_NAMES
    result = {key: value for key, value in config.items() if key not in _ROPE_NAMES}
    for name, rope in stored_ropes.items():
        result |= {key: value for key, value in rope.items() if key in _UNSCALED_ROPE_OPTIONS}
        if keeps_scaling:
            result[name] = {key: value for key, value in rope.items() if key not in _UNSCALED_ROPE_OPTIONS}
    return result
