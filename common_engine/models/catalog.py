"""Recognises a checkpoint, and refuses one that Baton cannot serve before its weights are downloaded."""

import dataclasses
import functools
import importlib
import logging
import pkgutil
from types import ModuleType
from typing import Any

from common_engine.checkpoint import Checkpoint
from common_engine.config import PrecisionSettings
from common_engine.errors import StartupError, first_line
from common_engine.models import families
from common_engine.models.config import DTYPE_BYTES, ModelConfig
from common_engine.models.config_file import ConfigFile, NotNative
from common_engine.models.quantized.scheme import read_scheme

log = logging.getLogger("baton.engine")


def read_config(checkpoint: Checkpoint, precision: PrecisionSettings | None = None, **overrides: Any) -> ModelConfig:
    """It loads torch only for a model of no native family."""
    file, precision = ConfigFile(checkpoint.json("config.json") | overrides), precision or PrecisionSettings()
    try:
        scheme, config = read_scheme(file), _describe(checkpoint, file)
        if config.experts and config.experts.active > config.experts.count:
            raise ValueError(f"a token takes more than its {config.experts.count} experts. Fix its config.json.")
        dtype = (
            precision.dtype if precision.dtype != "auto" else file.get("dtype") or file.get("torch_dtype") or "float32"
        )
        if dtype not in DTYPE_BYTES:
            raise ValueError(f"its precision is {dtype}. Set --dtype to one of {', '.join(DTYPE_BYTES)}.")
    except ValueError as error:
        raise StartupError(f"Cannot serve {checkpoint.source.model}: {error}") from None
    except (TypeError, AttributeError, LookupError) as error:
        cause = f"its config.json is malformed ({first_line(error)}). Fix it or fetch it again."
        raise StartupError(f"Cannot serve {checkpoint.source.model}: {cause}") from None
    kv_dtype, int8 = dtype if precision.kv_cache_dtype == "auto" else "float8", precision.quantization is not None
    return dataclasses.replace(config, dtype=dtype, kv_dtype=kv_dtype, scheme=scheme, rounds_to_int8=int8)


@functools.cache
def native_families() -> dict[str, ModuleType]:
    names = (f"{families.__name__}.{module.name}" for module in pkgutil.iter_modules(families.__path__))
    return {family.ARCHITECTURE: family for family in map(importlib.import_module, names)}


def _describe(checkpoint: Checkpoint, file: ConfigFile) -> ModelConfig:
    # A config that was saved with no model has only a type, such as qwen3_moe.
    names = file.get("architectures") or [file.get("model_type", "").title().replace("_", "") + "ForCausalLM"]
    runs_own_code = checkpoint.source.trust_remote_code and "AutoModelForCausalLM" in (file.get("auto_map") or ())
    if (family := native_families().get(names[0])) and not runs_own_code:
        try:
            config: ModelConfig = family.describe(ConfigFile(family.DEFAULTS | file | {"architectures": names}))
            return config
        except NotNative as cause:
            log.warning(f"{checkpoint.source.model} is left to transformers' own module, as {cause}.")
    from common_engine.models.hosted.inspection import describe

    return describe(checkpoint, file)
