"""Builds a command's settings from its flags, the BATON_* variables and the config file, in that precedence."""

import dataclasses
from collections import ChainMap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from baton.bench.config import LatencySettings, ServeSettings, ThroughputSettings
from baton.cli.config_file import RawValue, read_config_file
from baton.config import ClientSettings, ReportSettings, UpSettings
from baton.simulation.config import GpuSettings
from common_engine.config import EngineSettings, NodeSettings, TransferSettings
from common_engine.config.fields import SettingField, Settings, flag, is_list, validate
from common_engine.support.errors import StartupError
from common_engine.support.network import join_address, local_host
from router.autoscaler.config import PlannerSettings
from router.config import RouterSettings

SettingsT = TypeVar("SettingsT", bound=Settings)

# For a Service named baton, Kubernetes sets BATON_PORT=tcp://10.0.0.1:8000 in every pod.
_SERVICE_LINK_SCHEMES = ("tcp://", "udp://", "sctp://")
_LOAD_SETTINGS = (
    "trace",
    "scale",
    "preset",
    "request_rate",
    "burstiness",
    "max_concurrency",
    "num_prompts",
    "batch_size",
    "input_len",
    "output_len",
    "random_range_ratio",
)
_POOL_SETTINGS = ("prefill", "decode", "placement")
# A simulation computes nothing, so it needs no weights and no device.
_IRRELEVANT_TO_SIMULATION = ("load_format", "device", "weight_cache_size")


def load_settings(
    settings_class: type[SettingsT],
    flags: Mapping[str, Any],
    environment: Mapping[str, str],
    config_file: str | None,
    known_names: Collection[str],
) -> SettingsT:
    """`flags` holds only the flags that were typed. The file can serve every command, so it may set any known name."""
    fields = _fields_of(settings_class)
    refused_fields = _refused_fields(settings_class)
    address_fields = _select(_fields_of(RouterSettings), ("host", "port"))
    raw_values = ChainMap(
        {name: RawValue(value, flag(name)) for name, value in flags.items()},
        _from_environment(environment, address_fields | refused_fields | fields),
        _from_file(config_file or environment.get("BATON_CONFIG"), known_names),
        _from_vllm_environment(environment),
    )
    for name, value in _parse_all(refused_fields, raw_values).items():
        # They are compared as text because a size, such as `swap_space`, stays text while its default is a number.
        if str(value) != str(refused_fields[name].default):
            source = raw_values[name].source
            raise StartupError(f"{source} would change the result, but this command cannot apply it. Remove it.")
    values = _parse_all(fields, raw_values)
    sources = {flag(name): raw_values[name].source for name in values}
    if issubclass(settings_class, ClientSettings | PlannerSettings) and "url" not in values:
        # A client connects to where a router with the same settings listens, rather than to some other router.
        router = RouterSettings(**_parse_all(address_fields, raw_values))
        values["url"] = f"http://{join_address(local_host(router.host), router.port)}"
    try:
        return settings_class(**values)
    except StartupError as error:
        # The message begins with a flag, but the value may have come from a variable or from the file.
        subject, _, rest = str(error).partition(" ")
        raise StartupError(f"{sources.get(subject, subject)} {rest}") from None


def read_settings_file(settings_class: type[Settings], path: Path, named_by: str) -> dict[str, Any]:
    """Returns only the values that the file sets."""
    fields = _fields_of(settings_class)
    raw_values = read_config_file(path, fields, named_by)
    return _parse_all(fields, {name: raw for name, raw in raw_values.items() if not _means_default(name, raw.value)})


def _from_environment(environment: Mapping[str, str], fields: Mapping[str, SettingField]) -> dict[str, RawValue]:
    values = {}
    for name, field in fields.items():
        variable = f"BATON_{name.upper()}"
        text = environment.get(variable)
        if text is None or _means_default(name, text) or text.startswith(_SERVICE_LINK_SCHEMES):
            continue
        value = [item.strip() for item in text.split(",")] if is_list(field) else text
        values[name] = RawValue(value, variable)
    return values


def _from_file(path: str | None, known_names: Collection[str]) -> dict[str, RawValue]:
    if not path:
        return {}
    values = read_config_file(Path(path).expanduser(), known_names)
    return {name: raw for name, raw in values.items() if not _means_default(name, raw.value)}


def _from_vllm_environment(environment: Mapping[str, str]) -> dict[str, RawValue]:
    """An environment that was copied from vLLM must not leave the API open. As in vLLM, the variable holds one key."""
    if "VLLM_API_KEY" not in environment:
        return {}
    return {"api_key": RawValue(environment["VLLM_API_KEY"].strip(), "VLLM_API_KEY")}


def _means_default(name: str, value: Any) -> bool:
    """A blank value selects the default. For the API keys it is an error instead, as it would leave the API open."""
    return value == "" and name not in ("api_key", "api_keys_file")


def _parse_all(fields: Mapping[str, SettingField], raw_values: Mapping[str, RawValue]) -> dict[str, Any]:
    return {name: _parse(field, raw_values[name]) for name, field in fields.items() if name in raw_values}


def _parse(field: SettingField, raw: RawValue) -> Any:
    value = raw.value
    if isinstance(value, str) and is_list(field):
        value = [value]
    elif isinstance(value, str) and field.type is bool:
        value = value.strip()  # Pydantic ignores spaces around a number, but not around a boolean.
    return validate(field, value, raw.source, strict=False)


def _refused_fields(settings_class: type[Settings]) -> dict[str, SettingField]:
    """Returns the settings of other commands that would change this command's result, but that it cannot apply.

    Commands can share a file and an environment, so most settings that a command lacks are meant for another one and
    are skipped. These are not, because the user would believe that they had taken effect.
    """
    relevant: dict[str, SettingField] = {}
    if settings_class is UpSettings:
        relevant |= _fields_of(NodeSettings)
    if issubclass(settings_class, ReportSettings):
        relevant |= _select(_fields_of(LatencySettings, ThroughputSettings, ServeSettings), _LOAD_SETTINGS)
    if issubclass(settings_class, ReportSettings) and issubclass(settings_class, EngineSettings):
        relevant |= _fields_of(TransferSettings)
    if issubclass(settings_class, GpuSettings):
        relevant |= _without(_fields_of(EngineSettings, TransferSettings), _IRRELEVANT_TO_SIMULATION)
        relevant |= _select(_fields_of(UpSettings), _POOL_SETTINGS)
    return _without(relevant, _fields_of(settings_class))


def _fields_of(*settings_classes: type[Settings]) -> dict[str, SettingField]:
    return {field.name: field for each in settings_classes for field in dataclasses.fields(each)}


def _select(fields: Mapping[str, SettingField], names: Collection[str]) -> dict[str, SettingField]:
    return {name: fields[name] for name in names}


def _without(fields: Mapping[str, SettingField], names: Collection[str]) -> dict[str, SettingField]:
    return {name: field for name, field in fields.items() if name not in names}
