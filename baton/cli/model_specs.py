"""Turns each of the models that `baton up` is given into the settings of that model's nodes."""

import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import Any

from baton.cli.sources import read_settings_file
from baton.config import UpSettings
from common_engine.checkpoint.files import parse_source
from common_engine.config import ClusterSettings, NodeSettings, ServedNameSettings
from common_engine.config.fields import Settings, flag
from common_engine.support.errors import StartupError, brief
from router.models.models_file import ModelEntry, read_models_file

# Each of these could be right for only one of the models.
_ONE_MODEL_SETTINGS = (
    *("model", "revision", "served_model_name", "model_version"),
    *("weights_digest", "lora_modules", "speculative_model"),
)


def _names(settings_class: type[Settings]) -> set[str]:
    return {field.name for field in dataclasses.fields(settings_class)}


_SHARED_SETTINGS = (_names(ClusterSettings) - _names(ServedNameSettings)) | {"port", "shared_cores", "device"}
_MODEL_SETTINGS = ((_names(UpSettings) & _names(NodeSettings)) - _SHARED_SETTINGS) | {"encode", "prefill", "decode"}


def is_model_spec(text: str) -> bool:
    """Whether the text is more than the name or the folder of a model."""
    return not Path(text).expanduser().is_dir() and ("=" in text or text.endswith((".yaml", ".yml")))


def read_model_specs(settings: UpSettings) -> list[UpSettings]:
    """The command's flags apply to every model, unless a model's own file sets them."""
    for field in dataclasses.fields(settings):
        if field.name in _ONE_MODEL_SETTINGS and getattr(settings, field.name) != field.default:
            raise StartupError(
                f"{flag(field.name)} is for one model. Put it in that model's .yaml file, and give the file as MODEL."
            )
    models = [_read_spec(spec, settings) for spec in settings.models or ()]
    _check_names(models, settings)
    return models


def _read_spec(spec: str, settings: UpSettings) -> UpSettings:
    if is_model_spec(spec) and "=" not in spec:
        values = _read_file(Path(spec).expanduser())
    else:
        title, _, source = spec.partition("=") if is_model_spec(spec) else ("", "", spec)
        model = parse_source(source)
        name, separator, version = title.partition("@")
        if separator and not (name and version):
            raise StartupError(f"Write {brief(spec, 200)} as NAME@VERSION=MODEL.")
        values = {"model": model.model, "revision": model.revision, "model_version": version or None}
        values["served_model_name"] = [name] if name else None
    try:
        return dataclasses.replace(settings, models=None, discover_models=False, **values)
    except StartupError as error:
        raise StartupError(f"{brief(spec, 200)}: {error}") from None


def _read_file(path: Path) -> dict[str, Any]:
    values = read_settings_file(UpSettings, path, "the arguments of `baton up`")
    if "model" not in values:
        raise StartupError(f"{path} lacks `model: NAME`. For a file of the whole cluster's settings, use --config.")
    if others := sorted(values.keys() - _MODEL_SETTINGS):
        raise StartupError(
            f"{path} sets {others[0]}, which is not a setting of one model's nodes. "
            "Give it to the command, or put a model's SLO and placement in --models-file."
        )
    return values


def _check_names(models: list[UpSettings], settings: UpSettings) -> None:
    entries = read_models_file(Path(settings.models_file).expanduser(), settings) if settings.models_file else {}
    versions = defaultdict(list)
    for model in models:
        for name in model.served_names:
            versions[name].append(model.model_version)
    for name, labels in versions.items():
        if unknown := sorted(entries.get(name, ModelEntry()).traffic.keys() - set(labels)):
            raise StartupError(f"--models-file gives a share to {name}@{unknown[0]}, which is not among the models.")
        if len(labels) == 1:
            continue
        if None in labels or len(set(labels)) < len(labels):
            raise StartupError(f"Two models are named {name}. Name them apart, or give each as {name}@VERSION=MODEL.")
        if not any(entry in entries and entries[entry].traffic for entry in _primary_names(models, name)):
            example = f"{name}: {{traffic: {{{labels[0]}: 90, {labels[1]}: 10}}}}"
            raise StartupError(f"{name} has several versions. Give their shares in a --models-file, as `{example}`.")


def _primary_names(models: list[UpSettings], name: str) -> set[str]:
    return {model.served_names[0] for model in models if name in model.served_names}
