"""Reads the YAML files that people write: `--config`, and those that a router follows while it runs.

A file is read through PyYAML's node tree rather than with `safe_load`. That keeps each value as it was typed, so a
revision such as 1.10 or a key such as 007 is not turned into a number, and it gives every error its line.
"""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from common_engine.support.errors import StartupError

# Text that was copied from a web page or a word processor has these spaces, and YAML treats them as letters.
_UNICODE_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]")
_CURLY_QUOTES = ("\u201c", "\u201d", "\u201e", "\u2018", "\u2019")
# This matches a name that is followed by an equals sign, a full-width colon, or a colon with no space after it.
_MALFORMED_PAIR = re.compile(r"\s*[\w-]+\s*(=|\uff1a|:\S)")
_NULL_TAG = "tag:yaml.org,2002:null"


class YamlFile:
    def __init__(self, path: Path, flag: str) -> None:
        """`flag` is the command-line flag that named the file."""
        self.path = path
        self._text = _read_text(path, flag)
        root = _parse(path, self._text)
        self.root = None if root is None or is_null(root) else root

    def location(self, node: yaml.Node) -> str:
        return f"{self.path}, line {node.start_mark.line + 1}"

    def pairs(self, node: yaml.Node) -> list[tuple[yaml.Node, yaml.Node]]:
        if not isinstance(node, yaml.MappingNode):
            raise StartupError(f"{self.location(node)}: write each setting as `name: value`.")
        return list(node.value)

    def sections(self, node: yaml.Node) -> dict[str, yaml.Node]:
        """Returns the values of a mapping by their names. PyYAML would keep only the last of two with one name."""
        sections = {}
        for key, value in self.pairs(node):
            name = self.scalar(key, "a name")
            if name in sections:
                raise StartupError(f"{self.location(key)}: this name is there a second time. Keep one of the two.")
            sections[name] = value
        return sections

    def value(self, node: yaml.Node, name: str) -> Any:
        """Returns a string, or a list of strings. A null becomes the empty string."""
        if isinstance(node, yaml.SequenceNode):
            return [self.scalar(item, name) for item in node.value]
        return "" if is_null(node) else self.scalar(node, name)

    def scalar(self, node: yaml.Node, name: str) -> str:
        location = self.location(node)
        if not isinstance(node, yaml.ScalarNode):
            raise StartupError(f"{location}: {name} takes a single value.")
        original = self._text[node.start_mark.index : node.end_mark.index]
        if original.startswith(_CURLY_QUOTES) and original.endswith(_CURLY_QUOTES):
            raise StartupError(
                f"{location}: YAML does not take {original[0]} for a quotation mark. Use a straight one."
            )
        if not _UNICODE_SPACE.search(original):
            return str(node.value)
        # The file was parsed with plain spaces in place of Unicode ones. Inside a value those belong to the user's
        # text, so the value is parsed again with only its indentation replaced.
        reindented = re.sub(r"(?m)^\s+", lambda indent: _UNICODE_SPACE.sub(" ", indent[0]), original)
        try:
            return str(yaml.load(reindented, yaml.BaseLoader))
        except yaml.YAMLError:
            raise StartupError(f"{location}: the value holds a no-break space. Replace it with a plain one.") from None


def is_null(node: yaml.Node) -> bool:
    return node.tag == _NULL_TAG


def _read_text(path: Path, flag: str) -> str:
    try:
        data = path.read_bytes()
        # YAML allows the same encodings as JSON and tells them apart by the same rule, so nothing is guessed.
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check {flag}.") from None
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
    except (OverflowError, RecursionError, ValueError):
        raise StartupError(f"{path} is not valid YAML. It is nested too deeply, or has a wrong escape.") from None
    return root


def _describe_syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    error_line = error.problem_mark.line + 1 if error.problem_mark else 1
    # The parser notices a line such as `port=1` only on a later line, so the earlier ones are searched first.
    for number, line in enumerate(text.splitlines()[:error_line], start=1):
        if _MALFORMED_PAIR.match(line):
            return f"{path}, line {number}: write each setting as `name: value`, with a plain colon and a space."
    # PyYAML quotes the name of an alias or a tag in full, and that may be a secret which begins with * or !.
    problem = re.sub(r"(alias|tag handle) '.*'", r"\1", str(error.problem))
    return f"{path}, line {error_line}: this is not valid YAML ({problem})."
