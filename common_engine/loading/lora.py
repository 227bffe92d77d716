"""Finds PEFT's LoRA adapters, and refuses the variants that Baton would misread. It needs no torch."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from safetensors import SafetensorError, safe_open

from common_engine.checkpoint.files import Checkpoint, parse_source
from common_engine.config import EngineSettings
from common_engine.support.digests import digest_of, file_digest
from common_engine.support.errors import StartupError, brief, first_line

_PREFIX = "base_model.model."
_TENSOR = re.compile(re.escape(_PREFIX) + r"(.+)\.lora_[AB]\.weight")
# PEFT names a variant's switch use_something or something_config. These change only how an adapter was trained.
_HARMLESS = ("use_rslora", "eva_config", "megatron_config", "runtime_config")
_VARIANTS = re.compile(
    r"use_.*|.*_config|lora_bias|modules_to_save|target_parameters|layer_replication|trainable_token_indices|alora_.*"
)
# Other beginnings also change the base model's weights.
_BEGINNINGS = (None, True, False, "gaussian", "eva", "orthogonal")


class Pair(NamedTuple):
    """The change to one layer: scale * B @ A."""

    outputs: int
    rank: int
    inputs: int
    scale: float


@dataclass(frozen=True)
class LoRAAdapter:
    name: str
    source: str  # a folder, or repository@commit
    path: Path
    file_digest: str
    pairs: dict[str, Pair]  # by layer

    @property
    def digest(self) -> str:
        """It stands for the adapter in requests and block keys, whatever its name."""
        return digest_of([self.file_digest, {layer: pair.scale for layer, pair in self.pairs.items()}])

    @property
    def weights(self) -> int:
        return sum(pair.rank * (pair.outputs + pair.inputs) for pair in self.pairs.values())


def tensor_name(layer: str, half: str) -> str:
    return f"{_PREFIX}{layer}.lora_{half}.weight"


def find_adapters(settings: EngineSettings) -> list[LoRAAdapter]:
    adapters = []
    for name, source in settings.adapter_sources.items():
        try:
            adapters.append(_read(name, Checkpoint.of_adapter(parse_source(source))))
        except (StartupError, ValueError) as error:
            raise StartupError(f"Cannot serve the adapter {name}: {error}") from None
        except (TypeError, AttributeError, re.error) as error:
            cause = f"its adapter_config.json is malformed ({first_line(error)}). Fix it or fetch it again."
            raise StartupError(f"Cannot serve the adapter {name}: {cause}") from None
    return adapters


def _read(name: str, files: Checkpoint) -> LoRAAdapter:
    config = files.json("adapter_config.json")
    path = files.safetensors("adapter_model.safetensors")
    _check_variant(config)
    shapes = _shapes(path)
    if others := [tensor for tensor in shapes if not _TENSOR.fullmatch(tensor)]:
        raise ValueError(f"it holds {others[0]}. Choose one with only LoRA pairs for linear layers.")
    if not shapes:
        raise ValueError(f"{path} holds no weights. Save it again.")
    pairs = {}
    for layer in (_TENSOR.sub(r"\1", tensor) for tensor in shapes):
        if not _is_target(config, layer):
            raise ValueError(f"it holds {layer}, which its config's target_modules leave out. Save it again.")
        down, up = (shapes.get(tensor_name(layer, half), []) for half in "AB")
        if not (len(down) == len(up) == 2 and down[0] == up[1] == _setting(config, "r", "rank_pattern", layer)):
            raise ValueError(f"its matrices for {layer} do not fit each other or its config's rank. Save it again.")
        divisor = down[0] ** 0.5 if config.get("use_rslora") else down[0]
        pairs[layer] = Pair(up[0], down[0], down[1], _setting(config, "lora_alpha", "alpha_pattern", layer) / divisor)
    return LoRAAdapter(name, files.pinned_name, path, file_digest(path), pairs)


def _check_variant(config: dict[str, Any]) -> None:
    faults = [key for key, value in config.items() if value and _VARIANTS.fullmatch(key) and key not in _HARMLESS]
    allowed = {"peft_type": ("LORA",), "bias": (None, "none"), "init_lora_weights": _BEGINNINGS}
    for key in [key for key, values in allowed.items() if config.get(key) not in values] + faults:
        raise ValueError(f"its {key} is {brief(config.get(key))}, which is not supported. Choose a plain LoRA adapter.")


def _is_target(config: dict[str, Any], layer: str) -> bool:
    """PEFT drops the weights of any other layer without a word."""

    def names(key: str) -> bool:
        if isinstance(chosen := config.get(key) or [], str):
            return bool(re.fullmatch(chosen, layer))
        return any(f".{layer}".endswith(f".{ending}") for ending in chosen)

    takes_all = config.get("target_modules") in (None, "all-linear")
    return (takes_all or names("target_modules")) and not names("exclude_modules")


def _setting(config: dict[str, Any], key: str, exceptions: str, layer: str) -> float:
    patterns = config.get(exceptions) or {}
    own = (value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", layer))
    value = next(own, config.get(key, 8))
    if type(value) not in (int, float) or not 0 <= value < 1e9:
        raise ValueError(f"its {key} is {brief(value)}. Set it to a positive number.")
    return float(value)


def _shapes(path: Path) -> dict[str, list[int]]:
    try:
        with safe_open(path, framework="numpy") as file:
            return {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, OSError) as error:
        raise ValueError(f"{path} cannot be read ({first_line(error)}). Delete it and fetch it again.") from None
