"""What each JSON Schema keyword may hold, when it rules nothing out, and which values llguidance can enforce."""

import json
import math
from collections.abc import Callable
from typing import Any

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
# Numbers with bounds are written without an exponent, so one nearer to zero would take too many digits.
_NEAREST_TO_ZERO = 1e-30
# Each bound has the direction in which it limits a number: 1 from above, and -1 from below.
BOUNDS = {"maximum": 1, "exclusiveMaximum": 1, "minimum": -1, "exclusiveMinimum": -1}
# llguidance reads a bound as a double and spells it as a 64-bit integer. This is the largest number that is both.
LARGEST_BOUND = 2**63 - 1024


def _is_schema(value: Any) -> bool:
    return isinstance(value, dict | bool)


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)


def _is_count(value: Any) -> bool:
    return _is_number(value) and value >= 0 and value == int(value)


def _is_string(value: Any) -> bool:
    return isinstance(value, str)


def _is_schema_list(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_schema, value))


def _is_schema_map(value: Any) -> bool:
    return isinstance(value, dict) and all(map(_is_schema, value.values()))


def _is_type(value: Any) -> bool:
    return value in TYPES or (isinstance(value, list) and all(name in TYPES for name in value))


def _is_string_list(value: Any) -> bool:
    return isinstance(value, list) and all(map(_is_string, value))


def _is_anything(value: Any) -> bool:
    return True


_Rule = tuple[Callable[[Any], bool], str]
_SCHEMA: _Rule = (_is_schema, "a schema")
_SCHEMAS: _Rule = (_is_schema_list, "a list of schemas")
_SCHEMA_MAP: _Rule = (_is_schema_map, "an object of schemas")
_COUNT: _Rule = (_is_count, "a whole number, and not negative")
_NUMBER: _Rule = (_is_number, "a number")
_STRING: _Rule = (_is_string, "a string")
_ANYTHING: _Rule = (_is_anything, "")

# Every keyword that can rule a value out, under the type to which it applies. Any other is an annotation.
_KEYWORDS_BY_TYPE: dict[str, dict[str, _Rule]] = {
    "any": {
        "type": (_is_type, f"among {', '.join(TYPES)}"),
        "enum": (lambda value: isinstance(value, list), "a list"),
        "$ref": _STRING,
        "not": _SCHEMA,
        **dict.fromkeys(("allOf", "anyOf", "oneOf"), _SCHEMAS),
        **dict.fromkeys(("const", "if", "$dynamicRef", "$recursiveRef"), _ANYTHING),
    },
    "number": {
        **dict.fromkeys(("minimum", "maximum", "multipleOf"), _NUMBER),
        # In draft 4, these are boolean flags on `minimum` and `maximum`.
        **dict.fromkeys(("exclusiveMinimum", "exclusiveMaximum"), (lambda it: isinstance(it, int | float), "a number")),
    },
    "string": {"pattern": _STRING, "format": _STRING, "minLength": _COUNT, "maxLength": _COUNT},
    "array": {
        "items": (lambda value: _is_schema(value) or _is_schema_list(value), "a schema"),
        "prefixItems": _SCHEMAS,
        **dict.fromkeys(("additionalItems", "unevaluatedItems"), _SCHEMA),
        **dict.fromkeys(("minItems", "maxItems"), _COUNT),
        **dict.fromkeys(("uniqueItems", "contains"), _ANYTHING),
    },
    "object": {
        "required": (_is_string_list, "a list of strings"),
        **dict.fromkeys(("properties", "patternProperties"), _SCHEMA_MAP),
        **dict.fromkeys(("additionalProperties", "unevaluatedProperties", "propertyNames"), _SCHEMA),
        **dict.fromkeys(("minProperties", "maxProperties"), _COUNT),
        **dict.fromkeys(("dependencies", "dependentRequired", "dependentSchemas"), _ANYTHING),
    },
}
_RULES = {keyword: rule for rules in _KEYWORDS_BY_TYPE.values() for keyword, rule in rules.items()}
_APPLIES_TO = {keyword: kind for kind, rules in _KEYWORDS_BY_TYPE.items() for keyword in rules}


def value_error(keyword: str, value: Any) -> str | None:
    """Returns what is wrong with a keyword's value, or None if it is valid."""
    is_valid, expected = _RULES[keyword]
    return None if is_valid(value) else f"it must be {expected}"


def llguidance_error(schema: dict[str, Any]) -> str:
    """Returns why llguidance rejects the schema, or '' if it accepts it."""
    from llguidance import LLMatcher

    error = LLMatcher.validate_grammar(json.dumps({"grammars": [{"json_schema": schema}]}))
    if error.startswith("regex parse error"):
        return error.rpartition("error: ")[2][:200]
    if error.startswith("Unable to determine"):
        return "it is too complex"
    return error.partition("\n")[0][:200].rstrip(".")


def allows_anything(schema: Any) -> bool:
    return schema is True or (isinstance(schema, dict) and not schema.keys() & _RULES.keys())


def rules_nothing_out(schema: dict[str, Any], keyword: str) -> bool:
    """Whether the schema would allow the same values without this keyword."""
    if keyword not in _RULES or not _may_apply(schema, _APPLIES_TO[keyword]):
        return True
    value = schema[keyword]
    match keyword:
        case "uniqueItems":
            return value is False or schema.get("maxItems") in (0, 1)
        case "contains":
            return schema.get("minContains") == 0 and "maxContains" not in schema
        case "if":
            return allows_anything(schema.get("then", True)) and allows_anything(schema.get("else", True))
        case "not":
            return value is False
        case "propertyNames":  # A key is always a string.
            return allows_anything(_without_string_type(value))
        case "dependencies" | "dependentRequired" | "dependentSchemas":
            return isinstance(value, dict) and all(_is_met(schema, needed) for needed in value.values())
        case "additionalItems":
            return not isinstance(schema.get("items"), list)
        case "maxLength" | "maxItems" | "maxProperties":  # No context holds so long an output.
            return _is_count(value) and value >= 2**31 - 1
        case "minLength" | "minItems" | "minProperties":
            return bool(value == 0)
        case "exclusiveMinimum" | "exclusiveMaximum":
            return value is False
    return False


def representable_bound(keyword: str, bound: float) -> float | None:
    """Returns the bound as llguidance can take it, or None if it cannot.

    Generated schemas often give the whole range of a 64-bit integer or of a float. Such a bound describes a type,
    and is moved to `LARGEST_BOUND`. No other bound is moved here.
    """
    outward = bound * BOUNDS[keyword]
    if outward >= 1e38 or any(limit - 1024 < outward <= limit + 1024 for limit in (2**63, 2**64)):
        return LARGEST_BOUND * BOUNDS[keyword]
    largest = 2**53 - 1 if keyword.startswith("exclusive") else LARGEST_BOUND
    return bound if abs(bound) <= largest and float(bound) == bound else None


def without_whole_exclusive_bound(bounds: dict[str, Any]) -> dict[str, Any]:
    """Replaces such a bound by the next double, since llguidance accepts the 2 itself in a range such as (2, 2.5]."""
    result = dict(bounds)
    for exclusive, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        bound = bounds.get(exclusive)
        inward = -BOUNDS[exclusive]
        # The bug affects only the end of the range that is nearer to zero.
        if bound is None or bound != int(bound) or bound * inward < 0:
            continue
        opposites = (bounds[keyword] for keyword, side in BOUNDS.items() if side == inward and keyword in bounds)
        if any(0 < (opposite - bound) * inward < 1 for opposite in opposites):
            nearest = math.nextafter(bound, inward * math.inf) if bound else inward * _NEAREST_TO_ZERO
            del result[exclusive]
            result[inclusive] = inward * max(inward * nearest, inward * bounds.get(inclusive, nearest))
    return result


def has_inexact_number(value: Any) -> bool:
    """Whether the value holds a number that llguidance would round, and so write as a different one."""
    if isinstance(value, dict | list):
        return any(map(has_inexact_number, value.values() if isinstance(value, dict) else value))
    return _is_number(value) and (abs(value) > LARGEST_BOUND or not math.isfinite(value) or float(value) != value)


def _may_apply(schema: dict[str, Any], kind: str) -> bool:
    declared = schema.get("type")
    if kind == "any" or not _is_type(declared):
        return True
    names = declared if isinstance(declared, list) else [declared]
    return kind in names or (kind == "number" and "integer" in names)


def _without_string_type(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return schema
    return {keyword: value for keyword, value in schema.items() if (keyword, value) != ("type", "string")}


def _is_met(schema: dict[str, Any], needed: Any) -> bool:
    """Whether every object already meets a dependency, which is a list of keys or a schema."""
    required = schema.get("required")
    if isinstance(needed, list):
        return all(isinstance(required, list) and key in required for key in needed)
    return allows_anything(needed)
