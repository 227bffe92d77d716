"""Reads how a checkpoint is quantised from its config files, and refuses by name whatever is not known here."""

from collections.abc import Mapping
from typing import Any, NoReturn

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import QUANT_GROUP_MULTIPLE
from common_engine.config.model_config import QuantizationConfig
from common_engine.support.errors import brief

_SUPPORTED = "docs/models.md lists the formats that Baton reads."
# Older tools describe their format only in a file of their own, which transformers does not read.
_TOOL_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ", "quantization_config.json": "quantised"}
_COMPRESSED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")


def read_quantization_config(checkpoint: Checkpoint) -> QuantizationConfig | None:
    stored = checkpoint.text_config()
    config = stored.get("quantization_config") or stored.get("compression_config")
    if not config:
        _refuse_formats_named_elsewhere(checkpoint)
        return None
    readers = {"gptq": _read_gptq, "awq": _read_awq, "compressed-tensors": _read_compressed_tensors}
    method = config.get("quant_method")
    if method not in readers:
        _refuse("quant_method", method)
    return readers[method](config)


def _refuse_formats_named_elsewhere(checkpoint: Checkpoint) -> None:
    modelopt = checkpoint.json("hf_quant_config.json")
    # With no algorithm, ModelOpt has only calibrated the KV cache, and the weights are plain.
    if algorithm := (modelopt.get("quantization") or modelopt).get("quant_algo"):
        _refuse("ModelOpt's (hf_quant_config.json) quant_algo", algorithm)
    if mlx := checkpoint.json("config.json").get("quantization"):
        _refuse("MLX's quantization", mlx)
    for name, usual_method in _TOOL_FILES.items():
        if described := checkpoint.json(name):
            method = brief(described["quant_method"]) if "quant_method" in described else usual_method
            raise ValueError(
                f"its {name} describes {method} weights, but its config.json has no quantization_config. "
                f"Describe them there, or delete {name} if the weights are plain. {_SUPPORTED}"
            )


def _read_gptq(config: Mapping[str, Any]) -> QuantizationConfig:
    format_key = "checkpoint_format" if "checkpoint_format" in config else "format"
    layout = _require(config, format_key, (None, "gptq", "gptq_v2"))
    _require(config, "bits", (4,))
    _require(config, "pack_dtype", (None, "int32"))
    _refuse_if_set(config, "is_marlin_format", "adapter", "rotation")
    # A pattern that starts with "-:" only leaves layers plain. Any other gives some layers their own settings.
    if overrides := [pattern for pattern in config.get("dynamic") or () if not pattern.startswith("-:")]:
        _refuse("dynamic", overrides[0])
    return QuantizationConfig(layout or "gptq", "int4", _group_size(config.get("group_size", 128)))


def _read_awq(config: Mapping[str, Any]) -> QuantizationConfig:
    _require(config, "bits", (4,))
    for key in ("version", "format", "checkpoint_format"):
        _require(config, key, (None, "gemm", "GEMM"))
    _require(config, "zero_point", (None, True))
    _require(config, "pack_dtype", (None, "int32"))
    if "llm" in str(config.get("backend")):
        _refuse("backend", config["backend"])
    _refuse_if_set(config, "adapter", "rotation")
    return QuantizationConfig("awq", "int4", _group_size(config.get("group_size", 128)))


def _read_compressed_tensors(config: Mapping[str, Any]) -> QuantizationConfig:
    _refuse_if_set(config, "transform_config", "moe_sparsity_config")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        _refuse("sparsity_config", sparsity)
    groups = (config.get("config_groups") or {}).values()
    configs = {_read_config_group(group, config.get("format")) for group in groups if group.get("weights")}
    if len(configs) != 1:
        _refuse("config_groups", "of mixed precision" if configs else "with no weights")
    return configs.pop()


def _read_config_group(group: Mapping[str, Any], default_format: str | None) -> QuantizationConfig:
    weights = group["weights"]
    group_format = group.get("format") or default_format
    if group_format not in _COMPRESSED_FORMATS:
        _refuse("format", group_format)
    if "Embedding" in group.get("targets", ()):
        _refuse("targets", "Embedding")
    is_packed = group_format == "pack-quantized"
    number_type = _require(weights, "type", (None, "int") if is_packed else (None, "int", "float"))
    num_bits = _require(weights, "num_bits", (8, 4) if is_packed else (8,))
    symmetric = _require(weights, "symmetric", (None, True, False) if num_bits == 4 else (None, True)) is not False
    _require(weights, "actorder", (None, False, "weight", "static"))
    strategies = ("channel", "group", "tensor", "block") if symmetric else ("channel", "group")
    block_size, group_size = _scale_shape(weights, _require(weights, "strategy", strategies))
    dtype: Any = "float8" if number_type == "float" else f"int{num_bits}"
    return QuantizationConfig("words" if is_packed else "bytes", dtype, group_size, block_size, symmetric)


def _scale_shape(weights: Mapping[str, Any], strategy: str) -> tuple[int, int]:
    """Returns the numbers of outputs and of inputs that share a scale, where 0 stands for all."""
    if strategy == "tensor":
        return 0, 0
    if strategy == "channel":
        return 1, 0
    if strategy == "group":
        return 1, _group_size(weights.get("group_size", 128))
    num_outputs, num_inputs = weights["block_structure"]
    return num_outputs, _group_size(num_inputs or -1)


def _group_size(stored: object) -> int:
    """Checkpoints write -1 for a single group, which is 0 here."""
    if type(stored) is not int or (stored != -1 and (stored < 1 or stored % QUANT_GROUP_MULTIPLE)):
        _refuse("group_size", stored)
    return max(stored, 0)


def _require(config: Mapping[str, Any], key: str, allowed: tuple[object, ...]) -> Any:
    """Returns the value of `key`, which must be one of `allowed`. A missing key counts as None."""
    if config.get(key) not in allowed:
        _refuse(key, config.get(key))
    return config.get(key)


def _refuse_if_set(config: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if config.get(key):
            _refuse(key, config[key])


def _refuse(key: str, value: object) -> NoReturn:
    raise ValueError(f"its weights are quantised with {key} {brief(value)}, which is not supported. {_SUPPORTED}")
