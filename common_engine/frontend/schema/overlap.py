"""Proves that no value fits several schemas at once, which lets `anyOf` stand for `oneOf`."""

import math
from collections.abc import Mapping
from typing import Any

# The schemas here are translated ones, so they have only the keywords that llguidance knows.
Schema = dict[str, Any] | bool
_Simple = list[dict[str, Any]]

_ALL_TYPES = frozenset({"null", "boolean", "number", "string", "array", "object"})
_TYPE_OF = {type(None): "null", bool: "boolean", str: "string", list: "array", dict: "object"}
_MAX_DEPTH = 12
_MAX_STEPS = 20_000


class OverlapProver:
    """It may fail to find a proof that exists, but never finds a wrong one."""

    def __init__(self, definitions: Mapping[str, Schema]) -> None:
        self._definitions = definitions  # The keys are the values of `$ref`.
        self._num_steps = 0

    def first_overlap(self, common: Schema, firsts: list[Schema], seconds: list[Schema]) -> tuple[int, int] | None:
        """Returns two different indices, one into each list, whose schemas may share a value that fits `common`."""
        # A list of a thousand titled constants is usual, and too long to prove pair by pair.
        literals = list(map(_literals, seconds))
        for index, first in enumerate(firsts):
            ours = _literals(first)
            for other, theirs in enumerate(literals):
                if index == other or (ours and theirs and ours.isdisjoint(theirs)):
                    continue
                self._num_steps = 0
                if not self._is_empty([common, first, seconds[other]], simple=[], depth=0):
                    return index, other
        return None

    def _is_empty(self, pending: list[Schema], simple: _Simple, depth: int) -> bool:
        """Whether no value fits all the schemas. Those in `simple` have had `$ref`, `allOf` and `anyOf` expanded."""
        while pending:
            self._num_steps += 1
            if depth > _MAX_DEPTH or self._num_steps > _MAX_STEPS:
                return False
            schema = pending.pop()
            if schema is False:
                return True
            if schema is True:
                continue
            simple = [*simple, schema]
            pending += schema.get("allOf", ())
            if "$ref" in schema:
                pending.append(self._definitions[schema["$ref"]])
            if "anyOf" in schema:
                return all(self._is_empty([*pending, option], simple, depth + 1) for option in schema["anyOf"])
        return all(self._has_none_of_type(kind, simple, depth) for kind in _common_types(simple))

    def _has_none_of_type(self, kind: str, simple: _Simple, depth: int) -> bool:
        if kind == "object":
            required = {key for schema in simple for key in schema.get("required", ())}
            values = ([_property_schema(schema, key) for schema in simple] for key in sorted(required))
            return any(self._is_empty(schemas, [], depth + 1) for schemas in values)
        if kind == "array":
            if _is_empty_range(simple, "minItems", "maxItems"):
                return True
            firsts = [(schema.get("prefixItems") or [schema.get("items", True)])[0] for schema in simple]
            return any(schema.get("minItems") for schema in simple) and self._is_empty(firsts, [], depth + 1)
        if kind == "string":
            return _is_empty_range(simple, "minLength", "maxLength")
        if kind == "number":
            return _is_empty_range(simple, "minimum", "maximum")
        return False


def _literals(schema: Schema) -> frozenset[Any]:
    """Returns the values of the schema's `enum` if they are all scalars, and otherwise an empty set."""
    values = schema.get("enum", ()) if isinstance(schema, dict) else ()
    return frozenset(() if any(isinstance(value, dict | list) for value in values) else values)


def _common_types(simple: _Simple) -> set[str]:
    types = set(_ALL_TYPES)
    for schema in simple:
        types &= {"number" if name == "integer" else name for name in schema.get("type", _ALL_TYPES)}
    enums = [schema["enum"] for schema in simple if "enum" in schema]
    if enums:
        common = [value for value in enums[0] if all(value in other for other in enums[1:])]
        types &= {_TYPE_OF.get(type(value), "number") for value in common}
    return types


def _property_schema(schema: dict[str, Any], key: str) -> Schema:
    """Returns the schema of one key's value. It may allow too much, since patterns are not evaluated here."""
    others = True if "patternProperties" in schema else schema.get("additionalProperties", True)
    value: Schema = schema.get("properties", {}).get(key, others)
    return value


def _is_empty_range(simple: _Simple, lower: str, upper: str) -> bool:
    low = max((schema.get(lower, -math.inf) for schema in simple), default=-math.inf)
    high = min((schema.get(upper, math.inf) for schema in simple), default=math.inf)
    if lower != "minimum":
        return low > high
    above = max((schema.get("exclusiveMinimum", -math.inf) for schema in simple), default=-math.inf)
    below = min((schema.get("exclusiveMaximum", math.inf) for schema in simple), default=math.inf)
    return low > high or above >= min(high, below) or low >= below
