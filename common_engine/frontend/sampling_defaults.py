"""The sampling parameters that a request gets unless it sets its own, from the model's generation config."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from common_engine.checkpoint.files import Checkpoint
from common_engine.config import GenerationConfigSettings
from common_engine.protocol.params import SamplingParams
from common_engine.support.errors import RequestError, StartupError, first_line

_FIELDS = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "max_new_tokens")
_OVERRIDE_FIELDS = (*_FIELDS, "presence_penalty", "frequency_penalty")


class SamplingDefaults(NamedTuple):
    params: dict[str, Any]  # These are keyword arguments of `SamplingParams`.
    max_tokens: int | None  # Unlike a request's own value, this gives way to the context length.
    max_tokens_limit: int | None  # As in vLLM, a `max_new_tokens` that the operator sets also caps every request.


def read_sampling_defaults(checkpoint: Checkpoint, settings: GenerationConfigSettings) -> SamplingDefaults:
    values = {}
    if settings.generation_config == "auto":
        # transformers reads these from config.json if the model has no generation_config.json.
        file = "generation_config.json" if (checkpoint.folder / "generation_config.json").is_file() else "config.json"
        values = _checked(_sampling_fields(checkpoint.json(file)), f"the model's {file}")
    overrides = read_overrides(settings)
    values |= overrides
    max_tokens = values.pop("max_new_tokens", None)
    if max_tokens:
        values["max_tokens"] = None
    return SamplingDefaults(values, max_tokens, overrides.get("max_new_tokens"))


def read_overrides(settings: GenerationConfigSettings) -> dict[str, Any]:
    """Returns the values that come from the operator's folder and flag, and not from the model."""
    values = {}
    if settings.generation_config not in ("auto", "vllm"):
        path = Path(settings.generation_config).expanduser() / "generation_config.json"
        try:
            config = dict(json.loads(path.read_bytes()))
        except (OSError, TypeError, ValueError) as error:
            raise StartupError(
                f"--generation-config must be auto, vllm or a folder with a generation_config.json: {first_line(error)}"
            ) from None
        values = _checked(_sampling_fields(config), str(path))
    overrides = {name: value for name, value in settings.generation_overrides().items() if value is not None}
    if unknown := overrides.keys() - _OVERRIDE_FIELDS:
        known = ", ".join(_OVERRIDE_FIELDS)
        raise StartupError(f"--override-generation-config cannot set {min(unknown)}. It takes {known}.")
    return values | _checked(overrides, "--override-generation-config")


def _sampling_fields(config: dict[str, Any]) -> dict[str, Any]:
    return {name: config[name] for name in _FIELDS if config.get(name) is not None}


def _checked(values: dict[str, Any], source: str) -> dict[str, Any]:
    try:
        SamplingParams(**{name.replace("max_new_", "max_"): value for name, value in values.items()})
    except RequestError as error:
        raise StartupError(f"Fix {source}: {error}") from None
    return values
