"""Reads `--models-file`, which has a section of settings under each model's name."""

import dataclasses
import math
import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from common_engine.config.fields import unknown_setting, validate
from common_engine.config.model import VERSION_PATTERN
from common_engine.config.yaml_file import YamlFile, is_null
from common_engine.support.errors import StartupError, brief
from router.config import PolicySettings

_FIELDS = {field.name.replace("_", "-"): field for field in dataclasses.fields(PolicySettings)}


@dataclass(frozen=True)
class ModelEntry:
    overrides: dict[str, Any] = field(default_factory=dict)  # the values that replace the router's `PolicySettings`
    traffic: dict[str, float] = field(default_factory=dict)  # each version's share, as a fraction

    def policy(self, defaults: PolicySettings) -> PolicySettings:
        return PolicySettings(**defaults.shared_with(PolicySettings) | self.overrides)


def read_models_file(path: Path, defaults: PolicySettings) -> dict[str, ModelEntry]:
    file = YamlFile(path, "--models-file")
    if file.root is None:
        # An editor or a copy that has been cut short leaves such a file, which must not reset the shares.
        raise StartupError(f"{path} is empty. Add a model, or write {{}}.")
    return {name: _read_entry(file, section, defaults) for name, section in file.sections(file.root).items()}


def _read_entry(file: YamlFile, section: yaml.Node, defaults: PolicySettings) -> ModelEntry:
    if is_null(section):
        return ModelEntry()
    overrides = {}
    traffic = {}
    for name, node in file.sections(section).items():
        source = f"{file.location(node)}: {name}"
        if name == "traffic":
            traffic = _read_traffic(file, node)
            continue
        setting = _FIELDS.get(name.replace("_", "-"))
        if setting is None:
            raise StartupError(f"{file.location(node)}: {unknown_setting(name, [*_FIELDS, 'traffic'])}")
        if setting.name in overrides:
            raise StartupError(f"{source} is set a second time. Keep one of the two.")
        value = file.value(node, name)
        overrides[setting.name] = setting.default if value == "" else validate(setting, value, source, strict=False)
    entry = ModelEntry(overrides, traffic)
    try:
        entry.policy(defaults)
    except StartupError as error:
        raise StartupError(f"{file.location(section)}: {error}") from None
    return entry


def _read_traffic(file: YamlFile, section: yaml.Node) -> dict[str, float]:
    weights = {}
    for version, node in file.sections(section).items():
        location = file.location(node)
        if not re.fullmatch(VERSION_PATTERN, version):
            raise StartupError(f"{location}: {brief(version)} cannot be a --model-version.")
        try:
            weights[version] = float(file.scalar(node, version).removesuffix("%"))
        except ValueError:
            weights[version] = math.nan
        if not 0 <= weights[version] <= 1e9:
            raise StartupError(f"{location}: the share of {version} must be a number of 0 or more, such as 10.")
    total = sum(weights.values())
    if not total:
        raise StartupError(f"{file.location(section)}: traffic gives no version a share above 0.")
    return {version: weight / total for version, weight in weights.items()}
