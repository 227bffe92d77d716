"""How a checkpoint is quantised, from its config files. What is not known here is refused by name."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import GROUP_UNIT
from common_engine.support.errors import brief

_SUPPORTED = "docs/models.md lists the formats that Baton reads."
# Older tools describe their format only in a file of their own, which transformers does not read.
_TOOL_FILES = {"quantize_config.json": "GPTQ", "quant_config.json": "AWQ", "quantization_config.json": "quantised"}


@dataclass(frozen=True)
class Scheme:
    layout: Literal["gptq", "gptq_v2", "awq", "bytes", "words"]  # the last two are compressed-tensors'
    kind: Literal["int4", "int8", "float8"]
    group: int  # the inputs that share a scale, or 0 for all
    block: int = 1  # the outputs that do, or 0 for all
    symmetric: bool = False  # no zero points are stored

    @property
    def name(self) -> str:
        method = self.layout.removesuffix("_v2") if self.layout not in ("bytes", "words") else "ct"
        return f"{method}-{self.kind.replace('float', 'fp')}"

    @property
    def bytes_per_weight(self) -> float:
        """In memory, where a scale and its zero point take four bytes."""
        return (0.5 if self.kind == "int4" else 1) + (4 / self.group if self.group else 0)


def read_scheme(checkpoint: Checkpoint) -> Scheme | None:
    file = checkpoint.json("config.json")
    if not (config := file.get("quantization_config") or file.get("compression_config")):
        _refuse_formats_named_elsewhere(checkpoint)
        return None
    readers = {"gptq": _gptq, "awq": _awq, "compressed-tensors": _compressed_tensors}
    if (method := config.get("quant_method")) not in readers:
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


def _gptq(config: Mapping[str, Any]) -> Scheme:
    layout = _one_of(
        config, "checkpoint_format" if "checkpoint_format" in config else "format", None, "gptq", "gptq_v2"
    )
    _one_of(config, "bits", 4)
    _one_of(config, "pack_dtype", None, "int32")
    _refuse_any(config, "is_marlin_format", "adapter", "rotation")
    if overrides := [pattern for pattern in config.get("dynamic") or () if not pattern.startswith("-:")]:
        _refuse("dynamic", overrides[0])
    return Scheme(layout or "gptq", "int4", _group(config))


def _awq(config: Mapping[str, Any]) -> Scheme:
    _one_of(config, "bits", 4)
    for key in ("version", "format", "checkpoint_format"):
        _one_of(config, key, None, "gemm", "GEMM")
    _one_of(config, "zero_point", None, True)
    _one_of(config, "pack_dtype", None, "int32")
    if "llm" in str(config.get("backend")):
        _refuse("backend", config["backend"])
    _refuse_any(config, "adapter", "rotation")
    return Scheme("awq", "int4", _group(config))


def _compressed_tensors(config: Mapping[str, Any]) -> Scheme:
    _refuse_any(config, "transform_config", "moe_sparsity_config")
    if (sparsity := (config.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        _refuse("sparsity_config", sparsity)
    groups = (config.get("config_groups") or {}).values()
    schemes = {_compressed_group(group, config.get("format")) for group in groups if group.get("weights")}
    if len(schemes) != 1:
        _refuse("config_groups", "of mixed precision" if schemes else "with no weights")
    return schemes.pop()


def _compressed_group(group: Mapping[str, Any], usual_format: str | None) -> Scheme:
    weights = group["weights"]
    formats = ("int-quantized", "float-quantized", "naive-quantized", "pack-quantized")
    in_words = _one_of({"format": group.get("format") or usual_format}, "format", *formats) == "pack-quantized"
    if "Embedding" in group.get("targets", ()):
        _refuse("targets", "Embedding")
    is_float = _one_of(weights, "type", None, "int", *("float",) * (not in_words)) == "float"
    bits = _one_of(weights, "num_bits", 8, *(4,) * in_words)
    symmetric = _one_of(weights, "symmetric", None, True, *(False,) * (bits == 4)) is not False
    _one_of(weights, "actorder", None, False, "weight", "static")
    strategy = _one_of(weights, "strategy", "channel", "group", *("tensor", "block") * symmetric)
    block, size = {"tensor": (0, 0), "block": weights.get("block_structure")}.get(strategy, (1, 0))
    size = _group(weights if strategy == "group" else {"group_size": size or -1})
    kind: Any = "float8" if is_float else f"int{bits}"
    return Scheme("words" if in_words else "bytes", kind, size, block, symmetric)


def _group(config: Mapping[str, Any]) -> int:
    size = config.get("group_size", 128)
    if type(size) is not int or (size != -1 and (size < 1 or size % GROUP_UNIT)):
        _refuse("group_size", size)
    return max(size, 0)


def _one_of(config: Mapping[str, Any], key: str, *allowed: object) -> Any:
    if config.get(key) not in allowed:
        _refuse(key, config.get(key))
    return config.get(key)


def _refuse_any(config: Mapping[str, Any], *keys: str) -> None:
    for key in keys:
        if config.get(key):
            _refuse(key, config[key])


def _refuse(key: str, value: object) -> NoReturn:
    raise ValueError(f"its weights are quantised with {key} {brief(value)}, which is not supported. {_SUPPORTED}")
