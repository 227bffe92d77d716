"""Reads the settings in the YAML file that `--config` names."""

import contextlib
import json
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from common_engine.config.fields import JSON_SETTINGS, unknown_setting
from common_engine.config.yaml_file import YamlFile
from common_engine.support.errors import StartupError

_JSON_WORDS = {"true": "true", "false": "false", "null": "null", "~": "null", "": "null"}


class RawValue(NamedTuple):
    """A setting's value before validation, and where it came from: a flag, a variable or a line of the file."""

    value: Any
    source: str


def read_config_file(path: Path, known_names: Collection[str], named_by: str = "--config") -> dict[str, RawValue]:
    """Returns each setting in the file as a string or a list of strings. A null becomes the empty string."""
    file = YamlFile(path, named_by)
    if file.root is None:
        return {}
    values: dict[str, RawValue] = {}
    for key, node in file.pairs(file.root):
        location = file.location(key)
        name = str(key.value).removeprefix("--").replace("-", "_")
        if name not in known_names:
            raise StartupError(f"{location}: {unknown_setting(name, known_names)}")
        source = f"{location}: {name}"
        if name in values:
            raise StartupError(f"{source} is set a second time. Keep one of the two.")
        if isinstance(node, yaml.MappingNode) and name in JSON_SETTINGS:
            values[name] = RawValue(_as_json(node, source), source)
        else:
            values[name] = RawValue(file.value(node, name), source)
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
