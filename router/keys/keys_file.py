"""Reads `--api-keys-file`, which has a section of settings under each key's name.

A secret may have been typed anywhere in the file, so an error gives the line and quotes nothing from it.
"""

import dataclasses
import re
from dataclasses import dataclass
from pathlib import Path

import yaml

from common_engine.config.fields import SettingField, Settings, is_list, setting, validate
from common_engine.config.yaml_file import YamlFile
from common_engine.support.errors import StartupError

_MAX_LIMIT = 10**15


@dataclass(frozen=True, kw_only=True)
class KeySettings(Settings):
    """Each field's help text says what it must be, for the message that refuses another value."""

    key: list[str] | None = setting(None, "printable ASCII with no spaces, or a list of such keys")
    models: list[str] | None = setting(None, "a model's name, or a list of them")
    weight: float = setting(1.0, "a number from 0.01 to 1000", minimum=0.01, maximum=1000)
    requests_per_minute: int | None = setting(None, "a whole number above 0", minimum=1, maximum=_MAX_LIMIT)
    tokens_per_minute: int | None = setting(None, "a whole number above 0", minimum=1, maximum=_MAX_LIMIT)
    operator: bool = setting(False, "true or false")


_FIELDS = {field.name.replace("_", "-"): field for field in dataclasses.fields(KeySettings)}


def read_keys_file(path: Path) -> dict[str, KeySettings]:
    file = YamlFile(path, "--api-keys-file")
    if file.root is None:
        raise StartupError(f"{path} is empty. Add a key, or write {{}} to let nobody in.")
    return {name: _read_key(file, name, section) for name, section in file.sections(file.root).items()}


def _read_key(file: YamlFile, name: str, section: yaml.Node) -> KeySettings:
    location = file.location(section)
    if not isinstance(section, yaml.MappingNode):
        raise StartupError(f"{location}: put `key: SECRET` on an indented line below each key's name.")
    if not re.fullmatch(r"[A-Za-z0-9][\w.@-]{0,62}", name, re.ASCII):
        raise StartupError(f"{location}: the name above must be at most 63 ASCII letters, digits and the signs _.@-")
    values = {}
    for field_name, node in file.sections(section).items():
        field = _FIELDS.get(field_name.replace("_", "-"))
        if field is None:
            raise StartupError(f"{file.location(node)}: a key has only the settings {', '.join(_FIELDS)}.")
        if field.name in values:
            raise StartupError(f"{file.location(node)}: {field_name} is set a second time. Keep one of the two.")
        values[field.name] = _read_value(file, node, field, field_name)
    if "key" not in values:
        raise StartupError(f"{location}: this section lacks `key: SECRET`.")
    return KeySettings(**values)  # type: ignore[arg-type]


def _read_value(file: YamlFile, node: yaml.Node, field: SettingField, field_name: str) -> object:
    value = file.value(node, field_name)
    if is_list(field) and isinstance(value, str):
        value = [value]
    refusal = StartupError(f"{file.location(node)}: {field_name} must be {field.metadata['help']}.")
    if field.name == "key" and not all(re.fullmatch(r"[!-~]+", secret) for secret in value):
        raise refusal
    try:
        return validate(field, value, field_name, strict=False)
    except StartupError:
        raise refusal from None
