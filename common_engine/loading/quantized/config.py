"""Reads how a checkpoint is quantised from its config files, and refuses by name whatever is not known here."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import QUANT_GROUP_MULTIPLE
from common_engine.config.quantization import QuantizationConfig, WeightFormat
from common_engine.loading.weight_names import native_module_name
from common_engine.support.errors import brief

_SUPPORTED = "docs/models.md lists the formats that Baton reads."
# Older tools describe their format only in a file of their own, which transformers does not read.
_TOOL_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ", "quantization_config.json": "quantised"}
_COMPRESSED_FORMATS = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")
_COMPRESSED_FLOAT4_FORMATS = {
    "nvfp4-pack-quantized": WeightFormat("nibbles", "nvfp4", 16, symmetric=True),
    "mxfp4-pack-quantized": WeightFormat("nibbles", "mxfp4", 32, symmetric=True),
}
# Algorithms that differ only in how they round activations store the same weights.
_MODELOPT_FORMATS = {
    "FP8": WeightFormat("modelopt", "float8", 0, 0, symmetric=True),
    "FP8_PER_CHANNEL_PER_TOKEN": WeightFormat("modelopt", "float8", 0, symmetric=True),
    "FP8_PB_WO": WeightFormat("modelopt", "float8", 128, 128, symmetric=True),
    "NVFP4": WeightFormat("modelopt", "nvfp4", 16, symmetric=True),
    "W4A16_NVFP4": WeightFormat("modelopt", "nvfp4", 16, symmetric=True),
}
_EXPERTS = re.compile(r".*\.experts\.")

_Rule = tuple[re.Pattern[str], WeightFormat | None]


def read_quantization_config(checkpoint: Checkpoint) -> QuantizationConfig | None:
    stored = checkpoint.text_config()
    config = stored.get("quantization_config") or stored.get("compression_config") or {}
    method = config.get("quant_method")
    if not config or str(method).startswith("modelopt") or (method is None and "quant_algo" in config):
        own_file = checkpoint.json("hf_quant_config.json")
        modelopt = (own_file.get("quantization") or own_file) | (config.get("quantization") or config)
        # With no algorithm, ModelOpt has only calibrated the KV cache, and the weights are plain.
        if modelopt.get("quant_algo"):
            return _read_modelopt(modelopt)
        _refuse_formats_named_elsewhere(checkpoint)
        return None
    readers = {
        "gptq": _read_gptq,
        "awq": _read_awq,
        "compressed-tensors": _read_compressed_tensors,
        "fp8": _read_fp8,
        "mxfp4": _read_mxfp4,
    }
    if method not in readers:
        _refuse("quant_method", method)
    # DeepSeek-V4 keeps `expert_dtype` at the top level of config.json.
    return readers[method]({"expert_dtype": stored.get("expert_dtype")} | config)


def _refuse_formats_named_elsewhere(checkpoint: Checkpoint) -> None:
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
    plain_layers = [pattern.replace("-:", "re:", 1) for pattern in config.get("dynamic") or ()]
    weight_format = WeightFormat(layout or "gptq", "int4", _group_size(config.get("group_size", 128)))
    return QuantizationConfig(weight_format, _rules(plain_layers, None))


def _read_awq(config: Mapping[str, Any]) -> QuantizationConfig:
    _require(config, "bits", (4,))
    for key in ("version", "format", "checkpoint_format"):
        _require(config, key, (None, "gemm", "GEMM"))
    _require(config, "zero_point", (None, True))
    _require(config, "pack_dtype", (None, "int32"))
    if "llm" in str(config.get("backend")):
        _refuse("backend", config["backend"])
    _refuse_if_set(config, "adapter", "rotation")
    weight_format = WeightFormat("awq", "int4", _group_size(config.get("group_size", 128)))
    return QuantizationConfig(weight_format, _rules(config.get("modules_to_not_convert"), None))


def _read_fp8(config: Mapping[str, Any]) -> QuantizationConfig:
    _require(config, "fmt", (None, "e4m3", "float8_e4m3fn"))
    _require(config, "scale_fmt", (None, "float", "ue8m0"))
    _require(config, "activation_scheme", (None, "dynamic", "static"))
    block_size, group_size = _block_shape(config["weight_block_size"]) if config.get("weight_block_size") else (0, 0)
    rules = _rules(config.get("modules_to_not_convert") or config.get("ignored_layers"), None)
    if _require(config, "expert_dtype", (None, "fp8", "fp4")) == "fp4":
        rules += ((_EXPERTS, WeightFormat("fp8", "mxfp4", 32, symmetric=True)),)
    return QuantizationConfig(WeightFormat("fp8", "float8", group_size, block_size, symmetric=True), rules)


def _read_mxfp4(config: Mapping[str, Any]) -> QuantizationConfig:
    """This format is only for experts."""
    experts_rule = (_EXPERTS, WeightFormat("mxfp4", "mxfp4", 32, symmetric=True))
    return QuantizationConfig(None, (*_rules(config.get("modules_to_not_convert"), None), experts_rule))


def _read_modelopt(config: Mapping[str, Any]) -> QuantizationConfig:
    rules = _rules(config.get("exclude_modules") or config.get("ignore"), None)
    if config["quant_algo"] != "MIXED_PRECISION":
        return QuantizationConfig(_modelopt_format(config), rules)
    layers_by_format: dict[WeightFormat, list[str]] = {}
    for name, layer in (config.get("quantized_layers") or {}).items():
        layers_by_format.setdefault(_modelopt_format(layer), []).append(name)
    if not layers_by_format:
        _refuse("quant_algo", "MIXED_PRECISION with no quantized_layers")
    for weight_format, names in layers_by_format.items():
        rules += _rules(names, weight_format)
    return QuantizationConfig(None, rules)


def _modelopt_format(config: Mapping[str, Any]) -> WeightFormat:
    weight_format = _MODELOPT_FORMATS[_require(config, "quant_algo", tuple(_MODELOPT_FORMATS))]
    if weight_format.dtype == "nvfp4":
        _require(config, "group_size", (None, weight_format.group_size))
    return weight_format


def _read_compressed_tensors(config: Mapping[str, Any]) -> QuantizationConfig:
    _refuse_if_set(config, "transform_config", "moe_sparsity_config")
    sparsity = (config.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        _refuse("sparsity_config", sparsity)
    groups = [group for group in (config.get("config_groups") or {}).values() if group.get("weights")]
    if not groups:
        _refuse("config_groups", "with no weights")
    default = None
    rules = _rules(config.get("ignore"), None)
    for group in groups:
        weight_format = _read_config_group(group, config.get("format"))
        targets = group.get("targets") or ["Linear"]
        if "Linear" in targets and default is None:
            default = weight_format
        else:
            rules += _rules(targets, weight_format)
    return QuantizationConfig(default, rules)


def _read_config_group(group: Mapping[str, Any], default_format: str | None) -> WeightFormat:
    weights = group["weights"]
    group_format = group.get("format") or default_format
    if "Embedding" in group.get("targets", ()):
        _refuse("targets", "Embedding")
    _require(weights, "actorder", (None, False, "weight", "static"))
    if float4_format := _COMPRESSED_FLOAT4_FORMATS.get(str(group_format)):
        _require(weights, "group_size", (float4_format.group_size,))
        _require(weights, "symmetric", (None, True))
        return float4_format
    if group_format not in _COMPRESSED_FORMATS:
        _refuse("format", group_format)
    is_packed = group_format == "pack-quantized"
    number_type = _require(weights, "type", (None, "int") if is_packed else (None, "int", "float"))
    num_bits = _require(weights, "num_bits", (8, 4) if is_packed else (8,))
    _require(weights, "symmetric", (None, True, False) if num_bits == 4 else (None, True))
    symmetric = weights.get("symmetric") is not False
    strategies = ("channel", "group", "tensor", "block") if symmetric else ("channel", "group")
    block_size, group_size = _scale_shape(weights, _require(weights, "strategy", strategies))
    dtype: Any = "float8" if number_type == "float" else f"int{num_bits}"
    return WeightFormat("words" if is_packed else "bytes", dtype, group_size, block_size, symmetric)


def _rules(names: Iterable[str] | None, weight_format: WeightFormat | None) -> tuple[_Rule, ...]:
    """Returns a rule for the layers that a config lists, or none if it lists none."""
    patterns = dict.fromkeys(map(_pattern_of, names or ()))
    if not patterns:
        return ()
    try:
        return ((re.compile("|".join(patterns)), weight_format),)
    except re.error as error:
        raise ValueError(
            f"its quantisation lists a layer by a faulty pattern ({error.msg}). Fix its config.json."
        ) from None


def _pattern_of(name: str) -> str:
    """A name stands for whole parts of a layer's name, and may have wildcards. After "re:", it is a pattern already."""
    if name.startswith("re:"):
        return f"(?:{name.removeprefix('re:')})"
    # A layer's experts must be alike, so the first stands for them all. Some configs list tens of thousands.
    name = re.sub(r"\.experts\.\d+\.", ".experts.0.", native_module_name(name))
    start = "" if name.startswith("model.") else r"(?:.*\.)?"
    return start + re.escape(name).replace(r"\*", ".*") + r"(?:\.|$)"


def _scale_shape(weights: Mapping[str, Any], strategy: str) -> tuple[int, int]:
    """Returns the numbers of outputs and of inputs that share a scale, where 0 stands for all."""
    if strategy == "tensor":
        return 0, 0
    if strategy == "channel":
        return 1, 0
    if strategy == "group":
        return 1, _group_size(weights.get("group_size", 128))
    return _block_shape(weights["block_structure"])


def _block_shape(stored: Any) -> tuple[int, int]:
    is_pair = isinstance(stored, list | tuple) and len(stored) == 2
    if not is_pair or type(stored[0]) is not int or stored[0] < 0:
        _refuse("blocks of", stored)
    num_outputs, num_inputs = stored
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
