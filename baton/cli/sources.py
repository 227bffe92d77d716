"""Gathers settings from flags, then BATON_* variables, then a YAML file. The first that has a value wins."""

import dataclasses
import json
import re
from collections.abc import Callable, Collection, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeVar, get_args

import yaml

from baton.cli.shared_settings import refused_settings
from baton.config import ClientSettings
from common_engine.config.fields import Settings, choices_of, flag, takes_several, unknown_setting
from common_engine.support.errors import StartupError, brief
from common_engine.support.network import join_address, local_host
from router.autoscaler.config import PlannerSettings
from router.config import RouterSettings

S = TypeVar("S", bound=Settings)

# For a Service named baton, Kubernetes sets BATON_PORT=tcp://10.0.0.1:8000 in every pod.
_SERVICE_LINK = re.compile(r"(tcp|udp|sctp)://")
# Text that was copied from a web page or a word processor has these, and YAML takes them for letters.
_UNICODE_SPACE = re.compile("[\xa0\u2000-\u200b\u202f\u205f\u2060\u3000\ufeff]")
_CURLY_QUOTES = ("\u201c", "\u201d", "\u201e", "\u2018", "\u2019")
# A name that is followed by an equals sign, a full-width colon, or a colon with no space after it.
_BROKEN_PAIR = re.compile(r"[\w-]+\s*(=|\uff1a|:\S)")
_TRUE = ("true", "yes", "on", "t", "y", "1")
_FALSE = ("false", "no", "off", "f", "n", "0")


class _Given(NamedTuple):
    value: Any
    origin: str


def load_settings(
    kind: type[S], flags: Mapping[str, Any], environment: Mapping[str, str], file: str | None, known: Collection[str]
) -> S:
    """One file can serve every command, so it may hold any of the `known` keys."""
    file = file or environment.get("BATON_CONFIG")
    in_file = _read_file(Path(file).expanduser(), known) if file else {}

    def look_up(field: dataclasses.Field[Any]) -> _Given | None:
        if flags.get(field.name) is not None:
            return _Given(flags[field.name], flag(field.name))
        return _from_variable(field, environment) or in_file.get(field.name) or _from_vllm(field, environment)

    for field in refused_settings(kind).values():
        if (given := look_up(field)) and str(_convert(given, field)) != str(field.default):
            raise StartupError(f"{given.origin} would change the result, but this command cannot apply it. Remove it.")
    values = {}
    origins = {}
    for field in dataclasses.fields(kind):
        if given := look_up(field):
            values[field.name] = _convert(given, field)
            origins[flag(field.name)] = given.origin
    if issubclass(kind, ClientSettings | PlannerSettings) and "url" not in values:
        values["url"] = _router_url(look_up)
    try:
        return kind(**values)
    except StartupError as error:
        # A message that begins with a flag names where its value really came from.
        subject, _, rest = str(error).partition(" ")
        raise StartupError(f"{origins.get(subject, subject)} {rest}") from None


def _from_variable(field: dataclasses.Field[Any], environment: Mapping[str, str]) -> _Given | None:
    variable = f"BATON_{field.name.upper()}"
    text = environment.get(variable)
    if text is None or not _counts(field.name, text) or _SERVICE_LINK.match(text):
        return None
    return _Given([item.strip() for item in text.split(",")] if takes_several(field) else text, variable)


def _from_vllm(field: dataclasses.Field[Any], environment: Mapping[str, str]) -> _Given | None:
    """An environment that was copied from vLLM must not leave the API open. As there, the variable holds one key."""
    if field.name == "api_key" and "VLLM_API_KEY" in environment:
        return _Given(environment["VLLM_API_KEY"].strip(), "VLLM_API_KEY")
    return None


def _router_url(look_up: Callable[[dataclasses.Field[Any]], _Given | None]) -> str:
    """Where a router with the same settings listens, so that a client reaches it rather than some other one."""
    address: dict[str, Any] = {}
    for field in dataclasses.fields(RouterSettings):
        if field.name in ("host", "port"):
            given = look_up(field)
            address[field.name] = _convert(given, field) if given else field.default
    return f"http://{join_address(local_host(address['host']), address['port'])}"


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
    text = _read_text(path)
    try:
        # Values stay as they were typed, so that a revision such as 1.10 or 0123 is not taken for a number.
        root = yaml.compose(_UNICODE_SPACE.sub(" ", text), yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise StartupError(_syntax_error(path, text, error)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + 1
        raise StartupError(f"{path}, line {line}: YAML forbids the character U+{error.character:04X}.") from None
    if root is None or _is_null(root):
        return {}
    if not isinstance(root, yaml.MappingNode):
        raise StartupError(f"{path}, line {root.start_mark.line + 1}: write each setting as `name: value`.")
    found: dict[str, _Given] = {}
    for key, value in root.value:
        where = f"{path}, line {key.start_mark.line + 1}"
        name = str(key.value).removeprefix("--").replace("-", "_")
        if name not in known:
            raise StartupError(f"{where}: {unknown_setting(name, known)}")
        if name in found:
            raise StartupError(f"{where}: {name} is set a second time. Keep one of the two.")
        if isinstance(value, yaml.SequenceNode) and all(isinstance(item, yaml.ScalarNode) for item in value.value):
            found[name] = _Given([_value_of(item, text, where) for item in value.value], f"{where}: {name}")
        elif not isinstance(value, yaml.ScalarNode):
            raise StartupError(f"{where}: {name} takes a single value.")
        elif _counts(name, scalar := "" if _is_null(value) else _value_of(value, text, where)):
            found[name] = _Given(scalar, f"{where}: {name}")
    return found


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
        # JSON and YAML allow the same encodings, and tell them apart in the same way.
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check --config.") from None
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise StartupError(f"{path}, line {line}: this is not UTF-8 text. Save the file as UTF-8.") from None


def _syntax_error(path: Path, text: str, error: yaml.MarkedYAMLError) -> str:
    """The parser notices a line that is no `name: value` only on the next one, so such a line is looked for first."""
    last = error.problem_mark.line + 1 if error.problem_mark else 1
    for number, line in enumerate(text.splitlines()[:last], 1):
        if _BROKEN_PAIR.match(line):
            return f"{path}, line {number}: write each setting as `name: value`, with a plain colon and a space."
    return f"{path}, line {last}: this is not valid YAML ({error.problem})."


def _value_of(node: yaml.ScalarNode, text: str, where: str) -> str:
    """Unicode spaces were read as plain ones around the value, but within it they are the user's text."""
    typed = text[node.start_mark.index : node.end_mark.index]
    if typed.startswith(_CURLY_QUOTES) and typed.endswith(_CURLY_QUOTES):
        raise StartupError(f"{where}: YAML does not take {typed[0]} for a quotation mark. Use a straight one.")
    if not _UNICODE_SPACE.search(typed):
        return str(node.value)
    plainly_indented = re.sub(r"(?m)^\s+", lambda indent: _UNICODE_SPACE.sub(" ", indent[0]), typed)
    try:
        return str(yaml.load(plainly_indented, yaml.BaseLoader))
    except yaml.YAMLError:
        raise StartupError(f"{where}: the value holds a no-break space. Replace it with a plain one.") from None


def _is_null(node: yaml.Node) -> bool:
    return bool(node.tag == "tag:yaml.org,2002:null")
