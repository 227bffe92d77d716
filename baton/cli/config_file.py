"""Reads the YAML file that `--config` names.

The file is read through PyYAML's node tree rather than with `safe_load`. That keeps each value as it was typed, so a
revision such as 1.10 or a key such as 007 is not turned into a number, and it gives every error its line.
"""

import contextlib
import json
import re
from collections.abc import Collection
from pathlib import Path
from typing import Any, NamedTuple

import yaml

from common_engine.config.fields import JSON_SETTINGS, unknown_setting
from common_engine.support.errors import StartupError

# Text that was copied from a web page or a word processor has these spaces, and YAML treats them as letters.
_UNICODE_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]")
_CURLY_QUOTES = ("\u201c", "\u201d", "\u201e", "\u2018", "\u2019")
# This matches a name that is followed by an equals sign, a full-width colon, or a colon with no space after it.
_MALFORMED_PAIR = re.compile(r"[\w-]+\s*(=|\uff1a|:\S)")
_NULL_TAG = "tag:yaml.org,2002:null"
_JSON_WORDS = {"true": "true", "false": "false", "null": "null", "~": "null", "": "null"}


class RawValue(NamedTuple):
    """A setting's value before validation, and where it came from: a flag, a variable or a line of the file."""

    value: Any
    source: str


def read_config_file(path: Path, known_names: Collection[str]) -> dict[str, RawValue]:
    """Returns each setting in the file as a string or a list of strings. A null becomes the empty string."""
    text = _read_text(path)
    root = _parse(path, text)
    if root is None or root.tag == _NULL_TAG:
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path}, line {root.start_mark.line + 1}: write each setting as `name: value`.")
    values: dict[str, RawValue] = {}
    for key, node in root.value:
        location = f"{path}, line {key.start_mark.line + 1}"
        name = str(key.value).removeprefix("--").replace("-", "_")
        if name not in known_names:
            raise StartupError(f"{location}: {unknown_setting(name, known_names)}")
        source = f"{location}: {name}"
        if name in values:
            raise StartupError(f"{source} is set a second time. Keep one of the two.")
        if isinstance(node, yaml.SequenceNode):
            values[name] = RawValue([_scalar(item, text, location, name) for item in node.value], source)
        elif isinstance(node, yaml.MappingNode) and name in JSON_SETTINGS:
            values[name] = RawValue(_as_json(node, source), source)
        elif node.tag == _NULL_TAG:
            values[name] = RawValue("", source)
        else:
            values[name] = RawValue(_scalar(node, text, location, name), source)
    return values


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        # YAML allows the same encodings as JSON and tells them apart by the same rule, so nothing is guessed.
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _parse(path: Path, text: str) -> yaml.Node | None:
    try:
        root: yaml.Node | None = yaml.compose(_UNICODE_SPACE.sub(" ", text), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise StartupError(_describe_syntax_error(path, text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise StartupError(f"{path}, line {line}: YAML forbids the character U+{error.character:04X}.") from None
    return root


def _describe_syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    error_line = error.problem_mark.line + 1 if error.problem_mark else 1
    # The parser notices a line such as `port=1` only on a later line, so the earlier ones are searched first.
    for number, line in enumerate(text.splitlines()[:error_line], start=1):
        if _MALFORMED_PAIR.match(line):
            return f"{path}, line {number}: write each setting as `name: value`, with a plain colon and a space."
    return f"{path}, line {error_line}: this is not valid YAML ({error.problem})."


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


def _scalar(node: yaml.Node, text: str, location: str, name: str) -> str:
    if not isinstance(node, yaml.ScalarNode):
        raise StartupError(f"{location}: {name} takes a single value.")
    original = text[node.start_mark.index : node.end_mark.index]
    if original.startswith(_CURLY_QUOTES) and original.endswith(_CURLY_QUOTES):
        raise StartupError(f"{location}: YAML does not take {original[0]} for a quotation mark. Use a straight one.")
    if not _UNICODE_SPACE.search(original):
        return str(node.value)
    # The file was parsed with plain spaces in place of Unicode ones. Inside a value those belong to the user's text,
    # so the value is parsed again with only its indentation replaced.
    reindented = re.sub(r"(?m)^\s+", lambda indent: _UNICODE_SPACE.sub(" ", indent[0]), original)
    try:
        return str(yaml.load(reindented, yaml.BaseLoader))
    except yaml.YAMLError:
        raise StartupError(f"{location}: the value holds a no-break space. Replace it with a plain one.") from None
