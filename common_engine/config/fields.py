"""Settings are dataclass fields. The CLI derives flags, variables and file keys from them."""

import dataclasses
import difflib
import re
import types
import typing
from collections.abc import Iterable
from typing import Any, Literal

from common_engine.support.errors import StartupError, brief

_SIZE = re.compile(r"(\d+(?:\.\d+)?)\s*(?:([kmgt])(i?))?b?", re.IGNORECASE)


def setting(default: Any, help: str, *, minimum: float | None = None, maximum: float | None = None) -> Any:
    return dataclasses.field(default=default, metadata={"help": help, "minimum": minimum, "maximum": maximum})


def takes_several(field: dataclasses.Field[Any]) -> bool:
    return list[str] in typing.get_args(field.type)


def choices_of(field: dataclasses.Field[Any]) -> tuple[str, ...]:
    """Empty if it takes any value of its type."""
    kinds = (field.type, *typing.get_args(field.type))
    return next((typing.get_args(kind) for kind in kinds if typing.get_origin(kind) is Literal), ())


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def unknown_setting(name: str, known: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(name, list(known), n=1, cutoff=0)[0]
    return f"{brief(name)} is not a setting. The nearest is {nearest!r}."


def parse_size(size: str | int, name: str) -> int:
    """Bytes, from `1GiB`, `512 MB` or a plain number. Every unit is a power of 1024, as memory is counted."""
    match = _SIZE.fullmatch(str(size).strip())
    if not match:
        raise StartupError(f"{flag(name)} must be a size such as 512MiB or 2GiB, not {brief(size)}.")
    return int(float(match[1]) * 1024 ** " kmgt".index((match[2] or " ").lower()))


def _fits(value: object, annotation: Any) -> bool:
    origin, options = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        return value in options
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, option) for option in options)
    if origin is list:
        return isinstance(value, list) and all(_fits(item, options[0]) for item in value)
    if isinstance(value, bool):
        return annotation is bool
    return isinstance(value, int | float if annotation is float else origin or annotation)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """Checks each field against its type and its bounds."""

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            value, name = getattr(self, field.name), flag(field.name)
            if not _fits(value, field.type):
                wanted = (
                    f"one of {', '.join(choices)}"
                    if (choices := choices_of(field))
                    else getattr(field.type, "__name__", field.type)
                )
                raise StartupError(f"{name} must be {wanted}, not {brief(value)}.")
            if isinstance(value, list) and not (value and all(value)):
                raise StartupError(f"{name} is empty. Give it a value, or leave it out.")
            minimum, maximum = field.metadata["minimum"], field.metadata["maximum"]
            if value is not None and minimum is not None and not value >= minimum:
                raise StartupError(f"{name} must be at least {minimum}, not {value}.")
            if value is not None and maximum is not None and not value <= maximum:
                raise StartupError(f"{name} must be at most {maximum}, not {value}.")

    def shared_with(self, kind: type["Settings"]) -> dict[str, Any]:
        names = {field.name for field in dataclasses.fields(kind)}
        return {name: value for name, value in dataclasses.asdict(self).items() if name in names}
