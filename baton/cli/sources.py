"""Builds a command's settings from its flags, the BATON_* variables and the config file, in that precedence."""

import difflib
from collections import ChainMap
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any, TypeVar

from baton.bench.config import LatencySettings, ServeSettings, ThroughputSettings
from baton.cli.config_file import read_config_file
from baton.config import AggregatedSettings, ClientSettings, ReportSettings, UpSettings
from baton.simulation.config import GpuSettings
from baton.vllm_flags.table import VLLM_FLAGS
from baton.vllm_flags.translation import Problems, RawValue, apply_dependent_flags, parse, translate
from common_engine.config import EngineSettings, HostSettings, NodeSettings, TransferSettings
from common_engine.config.fields import SettingField, Settings, fields_of, flag, is_list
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
_SEVERAL_HOSTS = "Run `baton decode` with it on each host, and one `baton router` (docs/parallelism.md)."


def load_settings(
    settings_class: type[SettingsT],
    flags: Mapping[str, RawValue],
    environment: Mapping[str, str],
    config_file: str | None,
    known_fields: Mapping[str, SettingField],
    problems: Problems | None = None,
) -> SettingsT:
    """`flags` holds only the flags that were typed. The file can serve every command, so it may set any known field.

    One error reports all the values that are wrong, after any `problems` that the command line already has.
    """
    problems = problems or Problems()
    fields = fields_of(settings_class)
    refused_fields = _refused_fields(settings_class)
    address_fields = _select(fields_of(RouterSettings), ("host", "port", "ssl_certfile"))
    raw_values = ChainMap(
        _from_flags(flags, settings_class, known_fields, problems),
        translate(_from_environment(environment, address_fields | refused_fields | fields), problems),
        _from_file(config_file or environment.get("BATON_CONFIG"), known_fields, problems),
        _from_vllm_environment(environment),
    )
    for name, value in _parse_all(refused_fields, raw_values, problems).items():
        # They are compared as text because a size, such as `swap_space`, stays text while its default is a number.
        if str(value) != str(refused_fields[name].default):
            source = raw_values[name].source
            problems.add(f"{source} would change the result, but this command cannot apply it. Remove it.")
    values = _parse_all(fields, raw_values, problems)
    needs_url = issubclass(settings_class, ClientSettings | PlannerSettings) and "url" not in raw_values
    address = _parse_all(address_fields, raw_values, problems) if needs_url else {}
    problems.raise_if_any()
    apply_dependent_flags(values, raw_values)
    if settings_class is AggregatedSettings:
        _replicate_in_place_of_data_parallelism(values)
    sources = {flag(name): raw_values[name].source for name in values.keys() & raw_values.keys()}
    if needs_url:
        # A client connects to where a router with the same settings listens, rather than to some other router.
        router = RouterSettings(**address)
        values["url"] = f"{router.scheme}://{join_address(local_host(router.host), router.port)}"
    try:
        return settings_class(**values)
    except StartupError as error:
        # The message begins with a flag, but the value may have come from a variable or from the file.
        subject, _, rest = str(error).partition(" ")
        raise StartupError(f"{sources.get(subject, subject)} {rest}") from None


def read_settings_file(settings_class: type[Settings], path: Path, named_by: str) -> dict[str, Any]:
    """Returns only the values that the file sets."""
    fields = fields_of(settings_class)
    problems = Problems()
    raw_values = _from_file(str(path), fields, problems, named_by)
    values = _parse_all(fields, raw_values, problems)
    problems.raise_if_any()
    apply_dependent_flags(values, raw_values)
    return values


def _from_flags(
    flags: Mapping[str, RawValue],
    settings_class: type[Settings],
    known_fields: Mapping[str, SettingField],
    problems: Problems,
) -> dict[str, RawValue]:
    """Unlike a file, a command line is for one command, so a flag that is meant for another is refused."""
    fields = fields_of(settings_class)
    if "headless" in flags and settings_class is not NodeSettings:
        problems.add(f"--headless is for the node commands. {_SEVERAL_HOSTS}")
    values = {}
    for name, raw in translate(flags, problems).items():
        if name in fields:
            values[name] = raw
        elif name in VLLM_FLAGS and name not in known_fields:
            continue
        elif name in fields_of(HostSettings) and issubclass(settings_class, UpSettings):
            problems.add(f"{raw.source} is for the node commands. {_SEVERAL_HOSTS}")
        elif name in fields_of(RouterSettings) and settings_class is NodeSettings:
            problems.add(f"{raw.source} is not a flag of a node. Give it to `baton router`.")
        elif name in known_fields:
            problems.add(f"{raw.source} is not a flag of this command. Drop it, or see --help.")
        else:
            nearest = difflib.get_close_matches(name, fields, n=1, cutoff=0.75)
            advice = f"Did you mean {flag(nearest[0])}?" if nearest else "Drop it, or see --help."
            problems.add(f"{raw.source} is not a flag of Baton. {advice}")
    return values


def _replicate_in_place_of_data_parallelism(values: dict[str, Any]) -> None:
    """Without expert parallelism, vLLM's data-parallel ranks are replicas, which Baton calls nodes."""
    if values.get("data_parallel_size", 1) > 1 and not values.get("enable_expert_parallel"):
        values["decode"] = values.get("decode", 1) * values.pop("data_parallel_size")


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


def _from_file(
    path: str | None, known_fields: Mapping[str, SettingField], problems: Problems, named_by: str = "--config"
) -> dict[str, RawValue]:
    if not path:
        return {}
    values = read_config_file(Path(path).expanduser(), known_fields, problems, named_by)
    return translate({name: raw for name, raw in values.items() if not _means_default(name, raw.value)}, problems)


def _from_vllm_environment(environment: Mapping[str, str]) -> dict[str, RawValue]:
    """An environment that was copied from vLLM must not leave the API open. As in vLLM, the variable holds one key."""
    if "VLLM_API_KEY" not in environment:
        return {}
    return {"api_key": RawValue(environment["VLLM_API_KEY"].strip(), "VLLM_API_KEY")}


def _means_default(name: str, value: Any) -> bool:
    """A blank value selects the default. For the API keys it is an error instead, as it would leave the API open."""
    return value == "" and name not in ("api_key", "api_keys_file")


def _parse_all(
    fields: Mapping[str, SettingField], raw_values: Mapping[str, RawValue], problems: Problems
) -> dict[str, Any]:
    values = {}
    for name in (name for name in fields if name in raw_values):
        try:
            values[name] = parse(fields[name], raw_values[name])
        except StartupError as error:
            problems.add(str(error))
    return values


def _refused_fields(settings_class: type[Settings]) -> dict[str, SettingField]:
    """Returns the settings of other commands that would change this command's result, but that it cannot apply.

    Commands can share a file and an environment, so most settings that a command lacks are meant for another one and
    are skipped. These are not, because the user would believe that they had taken effect.
    """
    relevant: dict[str, SettingField] = {}
    if issubclass(settings_class, UpSettings):
        relevant |= fields_of(NodeSettings)
    if issubclass(settings_class, ReportSettings):
        relevant |= _select(fields_of(LatencySettings, ThroughputSettings, ServeSettings), _LOAD_SETTINGS)
    if issubclass(settings_class, ReportSettings) and issubclass(settings_class, EngineSettings):
        relevant |= fields_of(TransferSettings)
    if issubclass(settings_class, GpuSettings):
        relevant |= _without(fields_of(EngineSettings, TransferSettings), _IRRELEVANT_TO_SIMULATION)
        relevant |= _select(fields_of(UpSettings), _POOL_SETTINGS)
    return _without(relevant, fields_of(settings_class))


def _select(fields: Mapping[str, SettingField], names: Collection[str]) -> dict[str, SettingField]:
    return {name: fields[name] for name in names}


def _without(fields: Mapping[str, SettingField], names: Collection[str]) -> dict[str, SettingField]:
    return {name: field for name, field in fields.items() if name not in names}
