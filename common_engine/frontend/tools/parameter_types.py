"""What a tool's schema says of each parameter, for formats that write strings without quotes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from common_engine.frontend.schema.keywords import rules_nothing_out
from common_engine.frontend.schema.references import follow_pointer

Schema = Mapping[str, Any]
_JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}
_MAX_OPTIONS = 64
_MAX_COUNTED_STRING_LENGTH = 100_000
# A format that writes parameters one by one can enforce only these keywords on the arguments as a whole.
_OBJECT_KEYWORDS = {"type", "properties", "required", "additionalProperties"}


class RawString(NamedTuple):
    """A string whose schema a grammar can enforce without quotes."""

    choices: list[str] | None
    min_length: int
    max_length: int | None
    is_nullable: bool


def json_type(value: Any) -> str:
    return _JSON_TYPES.get(type(value), "null")


def resolved(schema: Any, root: Schema) -> Schema:
    """Returns the schema with its `$ref` replaced by the target's keywords, unless the two conflict."""
    for _ in range(_MAX_OPTIONS):
        if not isinstance(schema, Mapping):
            return {}
        target = _target(schema.get("$ref"), root)
        if target is None or any(schema[key] != target[key] for key in constraints(schema).keys() & target.keys()):
            break
        schema = {**target, **{key: value for key, value in schema.items() if key != "$ref"}}
    return dict(schema)


def parameter_schemas(root: Schema) -> dict[str, Any]:
    """Returns the schema of each listed parameter, including those that only an option of a union lists."""
    found: dict[str, list[Any]] = {}
    for option in _options(root, root):
        properties = option.get("properties")
        if not isinstance(properties, Mapping):
            continue
        for key, schema in properties.items():
            found.setdefault(key, []).append(schema)
    return {key: schemas[0] if len(schemas) == 1 else {"anyOf": schemas} for key, schemas in found.items()}


def unenforceable_keywords(root: Schema) -> set[str]:
    """Returns the keywords on the arguments as a whole that a grammar for separate parameters cannot enforce."""
    return constraints(resolved(root, root)).keys() - _OBJECT_KEYWORDS


def unlisted_schema(root: Schema) -> Any:
    """Returns the schema of a parameter that is not listed, or False if there can be none."""
    ignored = unenforceable_keywords(root)
    if "patternProperties" in ignored:  # `additionalProperties` does not apply to a key that matches a pattern.
        return True
    # A keyword that is ignored may be what allows other keys.
    return resolved(root, root).get("additionalProperties", bool(ignored) or not parameter_schemas(root))


def allowed_types(schema: Any, root: Schema) -> set[str]:
    """Returns the JSON types that a schema names, which may be none."""
    types: set[str] = set()
    for option in _options(schema, root):
        named = option.get("type")
        types.update(name for name in (named if isinstance(named, list) else [named]) if isinstance(name, str))
        values = [option["const"]] if "const" in option else option.get("enum")
        types.update(map(json_type, values if isinstance(values, list) else ()))
        if option.get("nullable") is True:
            types.add("null")
    return types | {"integer"} if "number" in types else types


def raw_string(schema: Any, root: Schema) -> RawString | None:
    """Returns None unless a grammar can enforce the whole schema on an unquoted string. Other values are JSON."""
    schema = constraints(resolved(schema, root))
    is_nullable = False
    if schema.keys() == {"anyOf"} and isinstance(schema["anyOf"], list):
        options = [constraints(resolved(option, root)) for option in schema["anyOf"]]
        if len(options) != 2 or {"type": "null"} not in options:
            return None
        is_nullable = True
        options.remove({"type": "null"})
        schema = options[0]
    named = schema.get("type")
    if named in (["string", "null"], ["null", "string"]) and not schema.keys() & {"enum", "const"}:
        is_nullable = True
    elif named not in ("string", None):
        return None
    if schema.keys() - {"type"} in ({"enum"}, {"const"}):
        choices = schema.get("enum", [schema.get("const")])
        is_text = isinstance(choices, list) and all(isinstance(choice, str) and choice for choice in choices)
        return RawString(choices, 0, None, is_nullable) if is_text and choices else None
    lengths = [schema[key] for key in ("minLength", "maxLength") if key in schema]
    are_counts = all(type(length) is int and 0 <= length <= _MAX_COUNTED_STRING_LENGTH for length in lengths)
    if named and schema.keys() <= {"type", "minLength", "maxLength"} and are_counts and lengths == sorted(lengths):
        return RawString(None, schema.get("minLength", 0), schema.get("maxLength"), is_nullable)
    return None


def standalone(schema: Any, root: Schema) -> dict[str, Any]:
    """Returns a parameter's schema, with its own copy of each part of the root that it refers to."""
    names: dict[str, str] = {}
    pending: list[tuple[str, Schema]] = []

    def redirected(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(redirected, value))
        if not isinstance(value, Mapping):
            return value
        copy = {key: redirected(item) for key, item in value.items()}
        reference = value.get("$ref")
        target = _target(reference, root)
        if target is not None:
            if reference not in names:
                names[str(reference)] = f"part{len(names)}"
                pending.append((names[str(reference)], target))
            copy["$ref"] = f"#/$defs/{names[str(reference)]}"
        return copy

    own: dict[str, Any] = redirected(schema) if isinstance(schema, Mapping) else {}
    definitions = {name: redirected(target) for name, target in pending}  # The list grows while it is read.
    return own | {"$defs": definitions} if definitions else own


def constraints(schema: Schema) -> Schema:
    """Returns the keywords of a schema that rule some value out."""
    keywords = dict(schema)
    return {key: value for key, value in keywords.items() if not rules_nothing_out(keywords, key)}


def _options(schema: Any, root: Schema) -> list[Schema]:
    """Returns the schema and those that it combines or refers to. The count is bounded, as the parser asks often."""
    options: list[Schema] = [schema if isinstance(schema, Mapping) else {}]
    for option in options:  # The list grows while it is read.
        found = [_target(option.get("$ref"), root)]
        for keyword in ("anyOf", "oneOf", "allOf"):
            if isinstance(option.get(keyword), list):
                found += option[keyword][:_MAX_OPTIONS]
        known = set(map(id, options))
        new = [each for each in found if isinstance(each, Mapping) and id(each) not in known]
        options += new[: _MAX_OPTIONS - len(options)]
    return options


def _target(reference: Any, root: Schema) -> Schema | None:
    if not isinstance(reference, str) or not (reference == "#" or reference.startswith("#/")):
        return None
    target = follow_pointer(root, reference.removeprefix("#"))
    return target if isinstance(target, Mapping) else None
