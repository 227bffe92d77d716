"""How a setting is declared and validated.

A group of settings is a frozen dataclass that derives from `Settings` and declares each field with `setting`. The
command line, the BATON_* variables, the YAML keys and the Helm chart's schema are all derived from those fields.
Pydantic checks their types and bounds, and a group's `__post_init__` checks the rules that span several fields.
"""

import dataclasses
import difflib
import functools
import re
import typing
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import pydantic

from common_engine.support.errors import StartupError, brief

SettingField = dataclasses.Field[Any]

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])i?)?b?", re.IGNORECASE)
_UNIT_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}
# These settings are text that holds a JSON object, for which a file or `LLM` may give the object itself.
JSON_SETTINGS = (
    *("hf_overrides", "limit_mm_per_prompt", "mm_processor_kwargs"),
    *("default_chat_template_kwargs", "override_generation_config"),
)
# The keys are the first words of pydantic's error types, such as `int_parsing` and `string_type`.
_TYPE_DESCRIPTIONS = {
    "bool": "true or false",
    "int": "a whole number",
    "float": "a number",
    "string": "text",
    "list": "a list",
}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of every group of settings. An invalid value raises a StartupError that names its flag."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            validate(field, getattr(self, field.name), flag(field.name), strict=True)

    def shared_with(self, kind: type["Settings"]) -> dict[str, Any]:
        """Returns the values of the fields that `kind` has too, as keyword arguments for its constructor."""
        names = {field.name for field in dataclasses.fields(kind)}
        return {name: value for name, value in dataclasses.asdict(self).items() if name in names}


def setting(
    default: Any, help: str, *, minimum: float | None = None, maximum: float | None = None, short: str | None = None
) -> Any:
    """Declares a field, with the text that `--help` shows for it. Both bounds are inclusive."""
    metadata = {"help": help, "minimum": minimum, "maximum": maximum, "short": short}
    return dataclasses.field(default=default, metadata=metadata)


def validate(field: SettingField, value: Any, source: str, *, strict: bool) -> Any:
    """Returns `value` as the field's type, or raises an error that calls it `source`.

    Unless `strict` is set, text is parsed into the number or boolean that the field needs.
    """
    if isinstance(value, list) and not is_list(field):
        raise StartupError(f"{source} takes a single value.")
    if isinstance(value, list) and (not value or "" in value):
        raise StartupError(f"{source} is empty. Give it a value, or leave it out.")
    validator = _validator(field)
    try:
        return validator.validate_python(value, strict=strict)
    except pydantic.ValidationError as error:
        raise StartupError(f"{source} {_describe_error(field, value, error)}") from None


# The annotation is quoted so that `baton --help`, which validates nothing, does not load the bulk of pydantic.
@functools.cache
def _validator(field: SettingField) -> "pydantic.TypeAdapter[Any]":
    bounds = pydantic.Field(ge=field.metadata["minimum"], le=field.metadata["maximum"])
    annotation: Any = Annotated[field.type, bounds]
    return pydantic.TypeAdapter(annotation)


def _describe_error(field: SettingField, value: Any, error: "pydantic.ValidationError") -> str:
    details = error.errors()[0]
    if details["type"] == "greater_than_equal":
        return f"must be at least {field.metadata['minimum']}, not {value}."
    if details["type"] == "less_than_equal":
        return f"must be at most {field.metadata['maximum']}, not {value}."
    if details["type"] == "literal_error":
        return f"must be one of {', '.join(choices_of(field))}, not {brief(value)}."
    expected = _TYPE_DESCRIPTIONS.get(details["type"].partition("_")[0])
    advice = f"It must be {expected}" if expected else details["msg"]
    return f"is {brief(details['input'])}. {advice}."


def fields_of(*settings_classes: type[Settings]) -> dict[str, SettingField]:
    return {field.name: field for each in settings_classes for field in dataclasses.fields(each)}


def is_list(field: SettingField) -> bool:
    return list[str] in typing.get_args(field.type)


def is_switch(field: SettingField) -> bool:
    return field.type in (bool, bool | None)


def choices_of(field: SettingField) -> tuple[str, ...]:
    """Returns the values that a `Literal` field allows, and nothing for any other field."""
    for annotation in (field.type, *typing.get_args(field.type)):
        if typing.get_origin(annotation) is Literal:
            return typing.get_args(annotation)
    return ()


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def unknown_setting(name: str, known: Iterable[str]) -> str:
    """Returns the error message for a misspelt setting."""
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
    return f"{brief(name)} is not a setting. The nearest is {nearest!r}."


def parse_size(size: str | int, name: str) -> int:
    """Converts `1GiB`, `512 MB` or a plain number to bytes.

    Every unit is a power of 1024, as memory is counted. Pydantic's `ByteSize` would read `1GB` as 10**9.
    """
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise StartupError(f"{flag(name)} must be a size such as 512MiB or 2GiB, not {brief(size)}.")
    unit = (match[2] or "").lower()
    return int(float(match[1]) * _UNIT_BYTES[unit])
