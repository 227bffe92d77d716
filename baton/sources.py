"""Gathers settings from flags, then BATON_* variables, then a YAML file. The first that has a value wins."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

import yaml

from common_engine.errors import StartupError, brief, first_line
from common_engine.settings import Settings, choices_of, flag, takes_several, unknown_setting

S = TypeVar("S", bound=Settings)

# For a Service named baton, Kubernetes sets BATON_PORT=tcp://10.0.0.1:8000 in every pod.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
_TRUE, _FALSE = ("true", "yes", "on", "t", "y", "1"), ("false", "no", "off", "f", "n", "0")


class _Given(NamedTuple):
    value: Any
    origin: str


def load_settings(
    kind: type[S], flags: Mapping[str, Any], environment: Mapping[str, str], file: str | None, known: Collection[str]
) -> S:
    """One file can serve every command, so it may hold any of the `known` keys."""
    file = file or environment.get("BATON_CONFIG")
    in_file = _read_file(Path(file).expanduser(), known) if file else {}
    values, origins = {}, {}
    for field in dataclasses.fields(kind):
        name, variable = field.name, f"BATON_{field.name.upper()}"
        if flags.get(name) is not None:
            given = _Given(flags[name], flag(name))
        elif (text := environment.get(variable)) is not None and _counts(name, text) and not _SERVICE_LINK.match(text):
            given = _Given([item.strip() for item in text.split(",")] if takes_several(field) else text, variable)
        elif name in in_file:
            given = in_file[name]
        else:
            continue
        values[name], origins[flag(name)] = _convert(given, field), given.origin
    try:
        return kind(**values)
    except StartupError as error:
        # A message that begins with a flag names where its value really came from.
        subject, _, rest = str(error).partition(" ")
        raise StartupError(f"{origins.get(subject, subject)} {rest}") from None


def _counts(name: str, text: str) -> bool:
    """A blank value means the default, except that a blank key must not leave the API open."""
    return bool(text) or name == "api_key"


def _convert(given: _Given, field: dataclasses.Field[Any]) -> Any:
    """Not with pydantic, since the nodes and the benchmarks run where it is not installed."""
    kinds = get_args(field.type) or (field.type,)
    if takes_several(field):
        return [given.value] if isinstance(given.value, str) else given.value
    if isinstance(given.value, list):
        raise StartupError(f"{given.origin} takes a single value.")
    if choices_of(field) or str in kinds:
        return given.value  # the settings check these, and list the choices
    parse, wanted = next(parser for kind, parser in _PARSERS.items() if kind in kinds)
    try:
        return parse(str(given.value))
    except ValueError:
        raise StartupError(f"{given.origin} is {brief(given.value)}. It must be {wanted}.") from None


def _boolean(text: str) -> bool:
    return (_TRUE + _FALSE).index(text.strip().lower()) < len(_TRUE)


def _integer(text: str) -> int:
    whole, _, fraction = text.strip().partition(".")
    return int(text if fraction.strip("0") else whole)


_PARSERS: dict[type, tuple[Callable[[str], object], str]] = {
    bool: (_boolean, "true or false"),
    float: (float, "a number"),
    int: (_integer, "a whole number"),
}


def _read_file(path: Path, known: Collection[str]) -> dict[str, _Given]:
    try:
        # Values stay as they were typed, so that a revision such as 1.10 or 0123 is not taken for a number.
        root = yaml.compose(path.read_bytes(), yaml.SafeLoader)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except yaml.MarkedYAMLError as error:
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise StartupError(f"{path}, line {line}: this is not valid YAML ({error.problem}).") from None
    except yaml.YAMLError as error:
        raise StartupError(f"{path} is not text ({first_line(error)}). Save it as UTF-8.") from None
    if root is None or _is_null(root):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path}, line {root.start_mark.line + 1}: write each setting as `name: value`.")
    found: dict[str, _Given] = {}
    for key, value in root.value:
        where, name = f"{path}, line {key.start_mark.line + 1}", str(key.value).removeprefix("--").replace("-", "_")
        if name not in known:
            raise StartupError(f"{where}: {unknown_setting(name, known)}")
        if name in found:
            raise StartupError(f"{where}: {name} is set a second time. Keep one of the two.")
        if isinstance(value, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in value.value):
            found[name] = _Given([item.value for item in value.value], f"{where}: {name}")
        elif not isinstance(value, yaml.ScalarNode):
            raise StartupError(f"{where}: {name} takes a single value.")
        elif _counts(name, text := "" if _is_null(value) else value.value):
            found[name] = _Given(text, f"{where}: {name}")
    return found


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
