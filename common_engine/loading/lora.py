"""Finds PEFT's LoRA adapters, and refuses the variants that Baton would misread. It needs no torch."""

import fnmatch
import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from common_engine.checkpoint.files import Checkpoint, parse_source
from common_engine.config import EngineSettings
from common_engine.support.digests import digest_of, file_digest
from common_engine.support.errors import StartupError, brief, first_line

_HUB_NAME = re.compile(r"\w[\w.-]{0,95}/\w[\w.-]{0,95}(@\w[\w./-]{0,95})?", re.ASCII)
_PREFIX = "base_model.model."
_TENSOR_NAME = re.compile(re.escape(_PREFIX) + r"(.+)\.lora_[AB]\.weight")
# PEFT names the switch of each variant of LoRA use_something or something_config, apart from the others listed here.
_VARIANT_KEYS = re.compile(
    r"use_.*|.*_config|lora_bias|modules_to_save|target_parameters|layer_replication|trainable_token_indices|alora_.*"
)
# These keys look like such switches, but Baton either supports them or they affect only training.
_HARMLESS_KEYS = ("use_rslora", "eva_config", "megatron_config", "runtime_config")
_ALLOWED_VALUES = {
    "peft_type": ("LORA",),
    "bias": (None, "none"),
    # The other initialisations also change the base model's weights.
    "init_lora_weights": (None, True, False, "gaussian", "eva", "orthogonal"),
}
_PEFT_DEFAULT = 8  # of both `r` and `lora_alpha`


class LoRAModuleConfig(NamedTuple):
    """An adapter's change to one linear layer, which is scale * B @ A."""

    output_size: int
    rank: int
    input_size: int
    scale: float


@dataclass(frozen=True)
class LoRAAdapter:
    name: str
    source: str  # a folder, or repository@commit
    path: Path
    file_digest: str
    modules: dict[str, LoRAModuleConfig]  # by the name of the linear layer

    @property
    def digest(self) -> str:
        """Identifies the adapter's content in requests and block keys, whatever its name."""
        return digest_of([self.file_digest, {name: module.scale for name, module in self.modules.items()}])

    @property
    def num_params(self) -> int:
        return sum(module.rank * (module.output_size + module.input_size) for module in self.modules.values())


def tensor_name(module: str, matrix: str) -> str:
    """Returns PEFT's name for the matrix "A" or "B" of a linear layer."""
    return f"{_PREFIX}{module}.lora_{matrix}.weight"


def find_adapters(settings: EngineSettings) -> list[LoRAAdapter]:
    return [find_adapter(name, source, settings) for name, source in settings.lora_sources.items()]


def find_adapter(name: str, source: str, settings: EngineSettings) -> LoRAAdapter:
    try:
        return _read_adapter(name, Checkpoint.of_adapter(parse_source(source, beside=settings)))
    except (StartupError, ValueError) as error:
        raise StartupError(f"Cannot serve the adapter {name}: {error}") from None
    except (TypeError, AttributeError, re.error) as error:
        cause = f"its adapter_config.json is malformed ({first_line(error)}). Fix it or fetch it again."
        raise StartupError(f"Cannot serve the adapter {name}: {cause}") from None


def find_allowed_adapter(name: str, source: str, settings: EngineSettings) -> LoRAAdapter:
    """Finds an adapter that was asked for while the node runs. Nothing outside --allowed-lora-sources is touched."""
    allowed = settings.allowed_lora_sources or []
    folders = [Path(entry).expanduser().resolve() for entry in allowed if entry.startswith((".", "/", "~"))]
    if source.startswith("/") and source.isprintable():
        # Resolving the path keeps a link or a `..` from leading out of the folder.
        source = os.path.realpath(source)
        is_allowed = any(Path(source).is_relative_to(folder) for folder in folders)
    else:
        # A name that is also a relative path would be read as that path.
        is_on_hub = bool(_HUB_NAME.fullmatch(source)) and not Path(source).exists()
        is_allowed = is_on_hub and any(fnmatch.fnmatchcase(source.partition("@")[0], entry) for entry in allowed)
    if not is_allowed:
        raise StartupError(
            f"Cannot serve the adapter {name}: give an absolute path or a Hugging Face name that is within "
            f"--allowed-lora-sources ({', '.join(allowed)})."
        )
    return find_adapter(name, source, settings)


def _read_adapter(name: str, files: Checkpoint) -> LoRAAdapter:
    config = files.json("adapter_config.json")
    path = files.safetensors("adapter_model.safetensors")
    _check_is_plain_lora(config)
    shapes = _read_shapes(path)
    if others := [tensor for tensor in shapes if not _TENSOR_NAME.fullmatch(tensor)]:
        raise ValueError(f"it holds {others[0]}. Choose one with only LoRA pairs for linear layers.")
    if not shapes:
        raise ValueError(f"{path} holds no weights. Save it again.")
    module_names = dict.fromkeys(_TENSOR_NAME.sub(r"\1", tensor) for tensor in shapes)
    modules = {module: _module_config(config, shapes, module) for module in module_names}
    return LoRAAdapter(name, files.pinned_name, path, file_digest(path), modules)


def _module_config(config: dict[str, Any], shapes: dict[str, list[int]], module: str) -> LoRAModuleConfig:
    if not _is_target(config, module):
        raise ValueError(f"it holds {module}, which its config's target_modules leave out. Save it again.")
    shape_a = shapes.get(tensor_name(module, "A"), [])
    shape_b = shapes.get(tensor_name(module, "B"), [])
    are_matrices = len(shape_a) == len(shape_b) == 2
    if not (are_matrices and shape_a[0] == shape_b[1] == _module_option(config, "r", "rank_pattern", module)):
        raise ValueError(f"its matrices for {module} do not fit each other or its config's rank. Save it again.")
    rank, input_size = shape_a
    alpha = _module_option(config, "lora_alpha", "alpha_pattern", module)
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    return LoRAModuleConfig(output_size=shape_b[0], rank=rank, input_size=input_size, scale=scale)


def _check_is_plain_lora(config: dict[str, Any]) -> None:
    unsupported = [key for key, allowed in _ALLOWED_VALUES.items() if config.get(key) not in allowed]
    unsupported += [
        key for key, value in config.items() if value and _VARIANT_KEYS.fullmatch(key) and key not in _HARMLESS_KEYS
    ]
    if unsupported:
        key = unsupported[0]
        raise ValueError(f"its {key} is {brief(config.get(key))}, which is not supported. Choose a plain LoRA adapter.")


def _is_target(config: dict[str, Any], module: str) -> bool:
    """Says whether PEFT would apply this module's weights. It drops those of any other module without a warning."""

    def is_listed_in(key: str) -> bool:
        listed = config.get(key) or []
        if isinstance(listed, str):
            return bool(re.fullmatch(listed, module))
        return any(f".{module}".endswith(f".{suffix}") for suffix in listed)

    targets_all = config.get("target_modules") in (None, "all-linear")
    return (targets_all or is_listed_in("target_modules")) and not is_listed_in("exclude_modules")


def _module_option(config: dict[str, Any], key: str, patterns_key: str, module: str) -> float:
    """Returns the value of `key`, unless a pattern under `patterns_key` gives this module another."""
    patterns = config.get(patterns_key) or {}
    overrides = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
    value = next(overrides, config.get(key, _PEFT_DEFAULT))
    if type(value) not in (int, float) or not 0 <= value < 1e9:
        raise ValueError(f"its {key} is {brief(value)}. Set it to a positive number.")
    return float(value)


def _read_shapes(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, framework="numpy") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} cannot be read ({first_line(error)}). Delete it and fetch it again.") from None
