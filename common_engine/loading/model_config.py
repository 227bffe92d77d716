"""Recognises a checkpoint, and refuses one that Baton cannot serve before its weights are downloaded."""

import contextlib
import dataclasses
import functools
import importlib
import logging
import pkgutil
from collections.abc import Iterator
from types import ModuleType
from typing import Any

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import PrecisionSettings
from common_engine.config.model_config import DTYPE_BYTES, ModelConfig
from common_engine.loading.quantized.scheme import read_scheme
from common_engine.models import families
from common_engine.models.config_file import ConfigFile, NotNative
from common_engine.support.errors import StartupError, first_line
from common_engine.support.no_torch import call_with_torch

log = logging.getLogger("baton.engine")


def read_config(checkpoint: Checkpoint, precision: PrecisionSettings | None = None, **overrides: Any) -> ModelConfig:
    """All that is known without the weights. `match_stored_weights` adds what they decide.

    `overrides` replace keys of config.json, for a native family.
    """
    precision = precision or PrecisionSettings()
    with _refusing(checkpoint):
        file = ConfigFile(checkpoint.json("config.json") | overrides)
        file.check()
        scheme = read_scheme(checkpoint)
        config = _describe_native(checkpoint, file, overrides)
        config = config or call_with_torch(_describe_for_transformers_backend, checkpoint)
        if config.experts and config.experts.active > config.experts.count:
            raise ValueError(f"a token takes more than its {config.experts.count} experts. Fix its config.json.")
        dtype = config.dtype if precision.dtype == "auto" else precision.dtype
        if dtype not in DTYPE_BYTES:
            raise ValueError(f"its precision is {dtype}. Set --dtype to one of {', '.join(DTYPE_BYTES)}.")
    return dataclasses.replace(config, scheme=scheme).with_precision(dtype, precision)


@functools.cache
def native_families() -> dict[str, ModuleType]:
    """By `model_type`, which is also what transformers chooses a model's class by."""
    names = (f"{families.__name__}.{module.name}" for module in pkgutil.iter_modules(families.__path__))
    return {family.MODEL_TYPE: family for family in map(importlib.import_module, names)}


@contextlib.contextmanager
def _refusing(checkpoint: Checkpoint) -> Iterator[None]:
    """Turns an error in reading the config into a `StartupError` that names the model."""
    try:
        yield
    except ValueError as error:
        raise StartupError(f"Cannot serve {checkpoint.source.model}: {error}") from None
    except (TypeError, AttributeError, LookupError) as error:
        cause = f"its config.json is malformed ({first_line(error)}). Fix it or fetch it again."
        raise StartupError(f"Cannot serve {checkpoint.source.model}: {cause}") from None


def _describe_native(checkpoint: Checkpoint, file: ConfigFile, overrides: dict[str, Any]) -> ModelConfig | None:
    """None if the model is left to transformers' own module."""
    family = native_families().get(file["model_type"])
    own_classes = file.get("auto_map") or {}
    runs_own_code = checkpoint.source.trust_remote_code and {"AutoConfig", "AutoModelForCausalLM"} & set(own_classes)
    if family is None or runs_own_code:
        return None
    # Weights that were saved from another class, such as a classifier, may not be those of a language model.
    architecture = (file.get("architectures") or [family.ARCHITECTURE])[0]
    if architecture not in {each.ARCHITECTURE for each in native_families().values()}:
        return None
    completed = ConfigFile.of(_transformers_config(checkpoint, file, overrides))
    completed["architectures"] = [architecture]
    completed["rope_parameters"] = _rope_parameters(checkpoint, completed, file)
    try:
        config: ModelConfig = family.describe(completed)
    except NotNative as cause:
        log.warning(f"{checkpoint.source.model} is left to transformers' own module, as {cause}.")
        return None
    return config


def _transformers_config(checkpoint: Checkpoint, file: ConfigFile, overrides: dict[str, Any]) -> Any:
    from transformers import AutoConfig  # importing it takes over a second

    try:
        if overrides:
            config = AutoConfig.for_model(**file)
        else:
            config = AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        # A model does this again as it is built, and only then sees a top-level original_max_position_embeddings.
        config.standardize_rope_params()
    except Exception as error:
        cause = " ".join(str(error).split())[:300]
        raise ValueError(f"transformers cannot read its config.json ({cause}). Fix it or fetch it again.") from None
    return config


def _rope_parameters(checkpoint: Checkpoint, completed: ConfigFile, file: ConfigFile) -> dict[str, Any]:
    """transformers' parameters, less those with no effect, since every key goes into the fingerprint."""
    given = completed["rope_parameters"]
    rope = {key: value for key, value in given.items() if key != "type" and (value is not None or key == "truncate")}
    section = file.get("rope_scaling") or file.get("rope_parameters") or {}
    if rope.get("partial_rotary_factor") == 1 and "partial_rotary_factor" not in section:
        del rope["partial_rotary_factor"]
    saved_theta = (file.get("rope_parameters") or {}).get("rope_theta")
    if saved_theta and saved_theta != rope.get("rope_theta"):
        log.warning(
            f"{checkpoint.source.model} has both rope_scaling and rope_parameters. transformers reads only the first, "
            f"so rope_theta is {rope.get('rope_theta')} and not {saved_theta}. Merge them in its config.json."
        )
    return rope


def _describe_for_transformers_backend(checkpoint: Checkpoint) -> ModelConfig:
    from common_engine.models.transformers_backend.inspection import describe

    with _refusing(checkpoint):
        return describe(checkpoint, ConfigFile(checkpoint.json("config.json")))
