"""Readies a JSON Schema for llguidance. It only ever narrows what a validator would accept."""

import re
from collections.abc import Iterator
from typing import Any

from common_engine.errors import RequestError, brief
from common_engine.text.json_values import check_size, checked_json, parse_json

_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
_HOLD_SCHEMAS = ("items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "oneOf", "allOf")
_MAP_SCHEMAS = ("properties", "patternProperties", "$defs", "definitions")
_LOOK_AROUND = re.compile(r"\(\?<?[=!]|\\[bB1-9]")
_BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
_LARGEST_BOUND = 10**15
# With free whitespace, a model can pad its answer for ever.
_SPACING = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def prepare_schema(schema: Any, where: str, *, lenient: bool = False) -> dict[str, Any]:
    """If `lenient`, keywords that cannot be enforced are ignored rather than refused."""
    if isinstance(schema, str):
        check_size(schema, where)
        schema = parse_json(schema, where)
    if schema is not True and not isinstance(schema, dict):
        raise RequestError(f"{where} must be a JSON Schema object, not {brief(schema)}.", where)
    root: dict[str, Any] = {} if schema is True else parse_json(checked_json(schema, where), where)
    parts = list(_walk(root))
    may_close = not any(map(_merges_schemas, parts))
    for part in parts:
        if isinstance(part.get("format"), str) and part["format"] not in _ENFORCED_FORMATS:
            del part["format"]  # an annotation, by the standard
        _avoid_look_around(part, lenient)
        _narrow_bounds(part)
        if may_close and _lists_its_keys(part):
            part.setdefault("additionalProperties", False)
    return root | {"x-guidance": _SPACING | {"lenient": lenient}}


def _walk(schema: Any) -> Iterator[dict[str, Any]]:
    if isinstance(schema, list):
        for item in schema:
            yield from _walk(item)
    elif isinstance(schema, dict):
        yield schema
        for key, value in schema.items():
            if key in _HOLD_SCHEMAS:
                yield from _walk(value)
            elif key in _MAP_SCHEMAS and isinstance(value, dict):
                yield from _walk(list(value.values()))


def _avoid_look_around(schema: dict[str, Any], lenient: bool) -> None:
    def looks_around(option: Any) -> bool:
        return isinstance(option, dict) and bool(_LOOK_AROUND.search(str(option.get("pattern", ""))))

    if lenient and looks_around(schema):
        del schema["pattern"]
    if isinstance(options := schema.get("anyOf"), list):  # as in Pydantic's Decimal
        schema["anyOf"] = [option for option in options if not looks_around(option)] or options


def _narrow_bounds(schema: dict[str, Any]) -> None:
    """Generated schemas give a type's whole range, which llguidance cannot spell."""
    for key in schema.keys() & _BOUNDS.keys():
        if isinstance(schema[key], int | float) and schema[key] * _BOUNDS[key] > _LARGEST_BOUND:
            schema[key] = _LARGEST_BOUND * _BOUNDS[key]


def _merges_schemas(schema: dict[str, Any]) -> bool:
    """Then an object's keys may be spread over several schemas, or closing one could hide that two of them overlap."""
    has_keys, refers = schema.keys() & {"properties", "required"}, schema.keys() & {"$ref", "anyOf"}
    return "allOf" in schema or "oneOf" in schema or bool(has_keys and refers)


def _lists_its_keys(schema: dict[str, Any]) -> bool:
    """Left open, such an object lets a model invent keys, which its author hardly wants."""
    properties, required = schema.get("properties"), schema.get("required", [])
    if not (properties and isinstance(properties, dict) and isinstance(required, list)):
        return False
    is_open = schema.keys() & {"patternProperties", "minProperties", "const", "enum"}
    return not is_open and all(isinstance(key, str) and key in properties for key in required)
