"""Reads the settings in the YAML file that `--config` names."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from baton.vllm_flags.table import VLLM_FLAGS
from baton.vllm_flags.translation import Problems, RawValue, negated_switch, switch_value, switches_among
from common_engine.config.fields import JSON_SETTINGS, SettingField, unknown_setting
from common_engine.config.yaml_file import YamlFile
from common_engine.support.errors import StartupError

_JSON_WORDS = {"true": "true", "false": "false", "null": "null", "~": "null", "": "null"}


def read_config_file(
    path: Path, known_fields: Mapping[str, SettingField], problems: Problems, named_by: str = "--config"
) -> dict[str, RawValue]:
    """Returns each setting in the file as a string or a list of strings. A null becomes the empty string."""
    file = YamlFile(path, named_by)
    if file.root is None:
        return {}
    known = switches_among(known_fields)
    values: dict[str, RawValue] = {}
    for key, node in file.pairs(file.root):
        location = file.location(key)
        spelling = str(key.value).removeprefix("--").replace("-", "_")
        name, is_inverted = negated_switch(spelling, known) or (spelling, False)
        source = f"{location}: {spelling}"
        if name not in known:
            problems.add(f"{location}: {unknown_setting(name, known_fields)}")
        elif name in values:
            raise StartupError(f"{source} is set a second time. Keep one of the two.")
        elif isinstance(node, yaml.MappingNode) and (name in JSON_SETTINGS or name in VLLM_FLAGS):
            values[name] = RawValue(_as_json(node, source), source)
        else:
            value = file.value(node, name)
            values[name] = RawValue(switch_value(value, is_inverted=True) if is_inverted else value, source)
    return values


def _as_json(node: yaml.MappingNode, source: str) -> str:
    try:
        return json.dumps(_plain_value(node))
    except RecursionError:
        raise StartupError(f"{source} refers to itself.") from None


def _plain_value(node: yaml.Node) -> Any:
    """An unquoted scalar is read as JSON where it can be, because PyYAML would take a number such as 1e6 for text."""
    if isinstance(node, yaml.MappingNode):
        return {str(key.value): _plain_value(value) for key, value in node.value}
    if isinstance(node, yaml.SequenceNode):
        return [_plain_value(item) for item in node.value]
    assert isinstance(node, yaml.ScalarNode)
    if node.style is None:
        with contextlib.suppress(ValueError):
            return json.loads(_JSON_WORDS.get(node.value.lower()) or node.value)
    return node.value
