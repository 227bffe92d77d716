"""Translates a JSON Schema into the keywords that llguidance enforces, or refuses it and names the keyword's place.

The translation allows the same values, with one exception: an object that lists its properties gets no other keys.
"""

import collections
import enum
from typing import Any, NamedTuple

from common_engine.frontend.json_limits import check_size, checked_json, parse_json
from common_engine.frontend.schema import keywords
from common_engine.frontend.schema.overlap import OverlapProver, Schema
from common_engine.frontend.schema.patterns import PatternError, translate_pattern
from common_engine.frontend.schema.references import References
from common_engine.support.errors import RequestError, brief

_Json = dict[str, Any]

_TAG = "x-baton"
_OPTIONS = {
    # With free whitespace, a model can pad its output for ever.
    "whitespace_flexible": False,
    "item_separator": ", ",
    "key_separator": ": ",
    # Otherwise a model that begins to write "\u00e9" is forced to end it as a control character.
    "json_allow_general_unicode_escapes": True,
}
_ENFORCED_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri")
# llguidance's dates have a 29 February in every year.
_LEAP_YEAR = r"(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:[02468][048]|[13579][26])00)"
_REAL_DATE = rf"^(?:\d{{4}}-(?:0[13-9]|1|02-(?:[01]|2[0-8]))|{_LEAP_YEAR}-02)"
_APPLICATORS = ("$ref", "allOf", "anyOf", "oneOf")
# With any of these, an object may need keys that `properties` does not list.
_OPEN_OBJECT_KEYWORDS = {
    "additionalProperties",
    "patternProperties",
    "propertyNames",
    "unevaluatedProperties",
    "const",
    "enum",
    "if",
    "dependencies",
    "dependentRequired",
    "dependentSchemas",
    "$dynamicRef",
    "$recursiveRef",
}
# These keywords describe what an object or an array holds.
_NESTING_KEYWORDS = {
    "properties",
    "required",
    "minProperties",
    "items",
    "prefixItems",
    "additionalItems",
    "unevaluatedItems",
}


class _Closing(enum.Enum):
    """Which objects are closed to unlisted keys. A schema cannot decide that alone if others describe its value."""

    ALL = enum.auto()
    NESTED = enum.auto()
    NONE = enum.auto()


class _Context(NamedTuple):
    closing: _Closing = _Closing.ALL
    tags: tuple[str, ...] = ()  # These are the discriminators of the unions in which the schema is an option.

    def nested(self) -> "_Context":
        return _Context(_Closing.NONE if self.closing is _Closing.NONE else _Closing.ALL)


class _OneOf(NamedTuple):
    source: _Json
    siblings: _Json
    generated: list[Schema]
    accepted: list[Schema]  # These are the same options as a validator reads them, with no object closed.


def prepare_schema(schema: Any, where: str, *, lenient: bool = False) -> _Json:
    """Checks a schema's size, and tags it for `finish_schema`. If `lenient`, what cannot be enforced is ignored."""
    if isinstance(schema, str):
        check_size(schema, where)
        schema = parse_json(schema, where)
    if schema is not True and not isinstance(schema, dict):
        raise RequestError(f"{where} must be a JSON Schema object, not {brief(schema)}.", where)
    root: _Json = {} if schema is True else parse_json(checked_json(schema, where), where)
    return root | {_TAG: {"where": where, "lenient": lenient}}


def finish_schema(prepared: _Json) -> _Json:
    """Returns the schema for llguidance. This can take long, so only a grammar checker's process calls it."""
    lenient = prepared[_TAG]["lenient"]
    translated = _Translator(prepared, prepared[_TAG]["where"], lenient).translate_root()
    if lenient and keywords.llguidance_error(translated):
        # No single keyword causes the error. The schema may contradict itself, for example.
        translated = {"type": "object"} if prepared.get("type") == "object" else {}
    return translated | {"x-guidance": _OPTIONS}


class _Translator:
    def __init__(self, root: _Json, where: str, lenient: bool) -> None:
        self._root = root
        self._where = where
        self._lenient = lenient
        self._references = References(root)
        self._names: dict[tuple[int, _Context], str] = {}
        # Targets wait here, since a chain of references may be longer than the stack is deep.
        self._waiting: list[tuple[str, _Json, _Context]] = []
        self._one_ofs: list[_OneOf] = []

    def translate_root(self) -> _Json:
        root = self._translate(self._root, _Context())
        definitions: dict[str, Schema] = {}
        while self._waiting:
            name, target, context = self._waiting.pop()
            definitions[name] = self._translate(target, context)
        prover = OverlapProver({f"#/$defs/{name}": schema for name, schema in definitions.items()})
        for one_of in self._one_ofs:
            self._check_one_of(one_of, prover)
        return (root if isinstance(root, dict) else {"allOf": [root]}) | {"$defs": definitions}

    def _refuse(self, source: _Json, keyword: str, reason: str) -> None:
        """Raises, unless the schema is lenient. Then it returns, and the caller leaves the keyword out."""
        if not self._lenient:
            place = brief(self._references.place(source, keyword), 300)
            raise RequestError(f"{keyword} at {place} in {self._where} cannot be enforced: {reason}.")

    def _translate(self, source: Schema, context: _Context) -> Schema:
        if isinstance(source, bool):
            return source
        # Each step below takes the keywords that it handles out of `given`.
        given = self._effective_keywords(source)
        if "not" in given and keywords.allows_anything(given["not"]):
            return False
        has_applicators = bool(given.keys() & _APPLICATORS)
        is_merged = _count_contributors(given) > 1
        closes_here = context.closing is _Closing.ALL and (is_merged or not has_applicators)
        listed_keys = self._listed_keys(source) if closes_here else None
        if is_merged and context.closing is not _Closing.NONE:
            shares_values = self._shares_nested_values(source)
            context = context._replace(closing=_Closing.NONE if shares_values else _Closing.NESTED)
        structural = [key for key in given if key in _APPLICATORS or key in _NESTING_KEYWORDS]
        applicators_come_first = bool(structural) and structural[0] in _APPLICATORS
        if not has_applicators:
            _replace_unevaluated(given)
            tags = [tag for tag in context.tags if tag in given.get("properties", ())]
            if tags:
                given["required"] = list(dict.fromkeys([*given.get("required", ()), *tags]))
            if listed_keys is not None:
                given["additionalProperties"] = False

        own = self._general_keywords(source, given) | self._number_keywords(source, given)
        own |= self._array_keywords(given, context.nested()) | self._object_keywords(source, given, context.nested())
        lengths, *strings = self._string_schemas(source, given)
        own |= lengths
        applied = self._applied_schemas(source, given, context, own)
        for keyword, value in given.items():
            if not (keyword.startswith("unevaluated") and keywords.allows_anything(value)):
                self._refuse(source, keyword, "a grammar cannot express it")

        # llguidance orders an object's keys as it meets them.
        parts = [*applied, own, *strings] if applicators_come_first else [own, *strings, *applied]
        if has_applicators and listed_keys is not None:
            parts.append({"properties": dict.fromkeys(listed_keys, True), "additionalProperties": False})
        parts = [part for part in parts if part != {}]
        if not parts:
            return {}
        return parts[0] if len(parts) == 1 else {"allOf": parts}

    def _effective_keywords(self, source: _Json) -> _Json:
        given = {}
        for keyword, value in source.items():
            if keywords.rules_nothing_out(source, keyword):
                continue
            reason = keywords.value_error(keyword, value)
            if reason:
                self._refuse(source, keyword, reason)
            else:
                given[keyword] = value
        return given

    def _is_accepted(self, source: _Json, keyword: str, trial: _Json) -> bool:
        """llguidance's own errors name no place, so a keyword that it may reject is first tried in a small schema."""
        reason = keywords.llguidance_error(trial)
        # An option of a union, or an optional property, may well allow no value.
        if not reason or reason.startswith("Unsatisfiable"):
            return True
        self._refuse(source, keyword, reason)
        return False

    def _general_keywords(self, source: _Json, given: _Json) -> _Json:
        own: _Json = {}
        if "type" in given:
            declared = given.pop("type")
            own["type"] = declared if isinstance(declared, list) else [declared]
        for keyword in ("enum", "const"):
            if keyword not in given:
                continue
            values = given.pop(keyword) if keyword == "enum" else [given.pop(keyword)]
            if keywords.has_inexact_number(values):
                self._refuse(source, keyword, "it has a number that is too long to write exactly")
            elif "enum" in own:
                own["allOf"] = [{"enum": values}]
            else:
                own["enum"] = values
        return own

    def _number_keywords(self, source: _Json, given: _Json) -> _Json:
        own: _Json = {}
        for flag, inclusive in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
            if given.get(flag) is True:  # In draft 4, this keyword is a flag on the inclusive bound.
                del given[flag]
                if inclusive in given:
                    given[flag] = given.pop(inclusive)
        for keyword in (*keywords.BOUNDS, "multipleOf"):
            if keyword not in given:
                continue
            value = given.pop(keyword)
            if keyword in keywords.BOUNDS:
                value = keywords.representable_bound(keyword, value)
            if value is None:
                self._refuse(source, keyword, "the number is too long to write exactly")
            elif self._is_accepted(source, keyword, {"type": "number", **own, keyword: value}):
                own[keyword] = value
        return keywords.without_whole_exclusive_bound(own) if source.get("type") != "integer" else own

    def _string_schemas(self, source: _Json, given: _Json) -> list[_Json]:
        """Returns a schema of the lengths, and then one for the format and each regex that the pattern becomes."""
        own: _Json = {keyword: int(given.pop(keyword)) for keyword in ("minLength", "maxLength") if keyword in given}
        parts = [own]
        # By the standard, a format that is not known is an annotation.
        name = given.pop("format", None)
        if name in _ENFORCED_FORMATS:
            parts.append({"format": name, "pattern": _REAL_DATE} if name.startswith("date") else {"format": name})
        if "pattern" in given:
            regexes = self._regexes(source, "pattern", given.pop("pattern"))
            extended = [*parts, *({"pattern": regex} for regex in regexes)]
            if self._is_accepted(source, "pattern", {"type": "string", "allOf": extended}):
                parts = extended
        return parts

    def _regexes(self, source: _Json, keyword: str, pattern: str) -> list[str]:
        try:
            return translate_pattern(pattern)
        except PatternError as error:
            self._refuse(source, keyword, str(error))
            return []

    def _array_keywords(self, given: _Json, context: _Context) -> _Json:
        own: _Json = {keyword: int(given.pop(keyword)) for keyword in ("minItems", "maxItems") if keyword in given}
        if isinstance(given.get("items"), list):  # Before draft 2020-12, a tuple was written this way.
            given["prefixItems"] = given["items"]
            given["items"] = given.pop("additionalItems", True)
        if "prefixItems" in given:
            own["prefixItems"] = [self._translate(item, context) for item in given.pop("prefixItems")]
        if "items" in given:
            own["items"] = self._translate(given.pop("items"), context)
        return own

    def _object_keywords(self, source: _Json, given: _Json, context: _Context) -> _Json:
        if "propertyNames" in given:
            self._replace_property_names(given)
        own: _Json = {}
        if "properties" in given:
            own["properties"] = {key: self._translate(value, context) for key, value in given.pop("properties").items()}
        if "required" in given:
            own["required"] = given.pop("required")
        if "additionalProperties" in given:
            own["additionalProperties"] = self._translate(given.pop("additionalProperties"), context)
        patterns = given.pop("patternProperties", None)
        if patterns:
            own |= self._pattern_properties(source, patterns, context)
        is_closed = own.get("additionalProperties") is False and "patternProperties" not in own
        if is_closed and given.get("maxProperties", -1) >= len(own.get("properties", ())):
            del given["maxProperties"]
        for keyword in ("minProperties", "maxProperties"):
            if keyword in given:
                count = int(given.pop(keyword))
                if self._is_accepted(source, keyword, _keys_only(own) | {keyword: count}):
                    own[keyword] = count
        return own

    def _pattern_properties(self, source: _Json, patterns: _Json, context: _Context) -> _Json:
        translated = {}
        for pattern, value in patterns.items():
            regexes = self._regexes(source, "patternProperties", pattern)
            if len(regexes) == 1:
                translated[regexes[0]] = self._translate(value, context)
        reason = keywords.llguidance_error(_keys_only({"patternProperties": translated}))
        if reason or len(translated) < len(patterns):
            self._refuse(source, "patternProperties", reason or "its patterns must not overlap or have look-around")
            return {"additionalProperties": True}  # The keys that the patterns allowed must stay possible.
        return {"patternProperties": translated}

    def _replace_property_names(self, given: _Json) -> None:
        """Rewrites the maps whose keys are listed or match a pattern. Any other use is left to be refused."""
        names = given["propertyNames"]
        if isinstance(names, dict) and self._effective_keywords(names).keys() == {"$ref"}:
            names = self._references.target(names)
        if not isinstance(names, dict) or given.keys() & {"properties", "patternProperties"}:
            return
        rules = self._effective_keywords(names)
        if rules.pop("type", "string") != "string":
            return
        if rules.get("format") not in _ENFORCED_FORMATS:
            rules.pop("format", None)
        values = given.get("additionalProperties", True)
        if rules.keys() in ({"enum"}, {"const"}):
            listed = rules.get("enum", [rules.get("const")])
            given["properties"] = {name: values for name in listed if isinstance(name, str)}
        elif rules.keys() == {"pattern"}:
            given["patternProperties"] = {rules["pattern"]: values}
        elif rules.keys() <= {"minLength", "maxLength"}:
            longest = int(rules["maxLength"]) if "maxLength" in rules else ""
            given["patternProperties"] = {f"^[^]{{{int(rules.get('minLength', 0))},{longest}}}$": values}
        else:
            return
        given["additionalProperties"] = False
        del given["propertyNames"]

    def _applied_schemas(self, source: _Json, given: _Json, context: _Context, own: _Json) -> list[Schema]:
        applied: list[Schema] = []
        for keyword in [keyword for keyword in given if keyword in _APPLICATORS]:
            value = given.pop(keyword)
            if keyword == "$ref":
                applied.append(self._reference(source, context))
            elif keyword == "allOf":
                applied += [self._translate(part, context) for part in value]
            else:
                applied.append(self._union(source, keyword, context, own))
        return applied

    def _reference(self, source: _Json, context: _Context) -> Schema:
        target = self._references.target(source)
        if target is None:
            self._refuse(source, "$ref", f"{brief(source['$ref'], 200)} is not a part of this schema")
            return True
        if isinstance(target, bool):
            return target
        key = (id(target), context)
        if key not in self._names:
            self._names[key] = str(len(self._names))
            self._waiting.append((self._names[key], target, context))
        return {"$ref": f"#/$defs/{self._names[key]}"}

    def _union(self, source: _Json, keyword: str, context: _Context, own: _Json) -> Schema:
        discriminator = source.get("discriminator")
        tag = discriminator.get("propertyName") if isinstance(discriminator, dict) else None
        # Pydantic does not list a tag that has a default as required, yet it cannot read the union without one.
        if isinstance(tag, str) and tag not in context.tags:
            context = context._replace(tags=(*context.tags, tag))
        options = [self._translate(option, context) for option in source[keyword]]
        if keyword == "oneOf" and not self._lenient:
            accepted = options
            if context.closing is not _Closing.NONE:
                accepted = [self._translate(option, _Context(_Closing.NONE)) for option in source[keyword]]
            self._one_ofs.append(_OneOf(source, own, options, accepted))
        return {"anyOf": options}

    def _check_one_of(self, one_of: _OneOf, prover: OverlapProver) -> None:
        pair = prover.first_overlap(one_of.siblings, one_of.generated, one_of.accepted)
        if pair:
            reason = f"a value may fit both option {pair[0]} and option {pair[1]}. Use anyOf, or add a required tag"
            self._refuse(one_of.source, "oneOf", reason)

    def _listed_keys(self, source: _Json) -> list[str] | None:
        """Returns the keys of an object that lists them all. Left open, it would let a model invent others."""
        if not source.keys() & {"properties", *_APPLICATORS}:
            return None
        listed: dict[str, None] = {}
        required = []
        min_properties = 0
        for part in self._references.in_place(source):
            given = {key: value for key, value in part.items() if not keywords.rules_nothing_out(part, key)}
            if given.keys() & _OPEN_OBJECT_KEYWORDS or any(
                keywords.value_error(key, value) for key, value in given.items()
            ):
                return None
            listed |= dict.fromkeys(given.get("properties", ()))
            required += given.get("required", ())
            min_properties = max(min_properties, given.get("minProperties", 0))
        # Empty `properties` often mean a free-form object.
        return list(listed) if listed and listed.keys() >= set(required) and len(listed) >= min_properties else None

    def _shares_nested_values(self, source: _Json) -> bool:
        """Whether two of the schemas that apply to a value may describe the same object within it."""
        described: collections.Counter[str | None] = collections.Counter()  # None stands for an array's items.
        for part in self._references.in_place(source):
            has_map_values = isinstance(part.get("additionalProperties"), dict)
            if has_map_values or part.keys() & {"patternProperties", "enum", "const"}:
                return True
            if part.keys() & {"items", "prefixItems"}:
                described[None] += 1
            if isinstance(part.get("properties"), dict):
                described.update(key for key, value in part["properties"].items() if _may_describe_object(value))
        return any(count > 1 for count in described.values())


def _count_contributors(given: _Json) -> int:
    """Counts the schemas that describe an object or an array here at the same time."""
    count = len(given.get("allOf", ())) + len(given.keys() & {"$ref", "anyOf", "oneOf"})
    if given.keys() & (_OPEN_OBJECT_KEYWORDS | _NESTING_KEYWORDS):
        count += 1
    return count


def _may_describe_object(schema: Any) -> bool:
    if not isinstance(schema, dict):
        return False
    values = schema["enum"] if isinstance(schema.get("enum"), list) else [schema.get("const")]
    structural = (_OPEN_OBJECT_KEYWORDS | _NESTING_KEYWORDS | set(_APPLICATORS)) - {"const", "enum"}
    return bool(schema.keys() & structural) or any(isinstance(value, dict | list) for value in values)


def _replace_unevaluated(given: _Json) -> None:
    """Replaces `unevaluated*` by the older keywords, which mean the same in a schema that applies no other."""
    if "unevaluatedProperties" in given:
        given.setdefault("additionalProperties", given.pop("unevaluatedProperties"))
    if "unevaluatedItems" in given:
        rest = "additionalItems" if isinstance(given.get("items"), list) else "items"
        given.setdefault(rest, given.pop("unevaluatedItems"))


def _keys_only(own: _Json) -> _Json:
    """Returns an object's schema without the schemas of its values, which may hold references."""
    shallow = {"type": "object"} | own
    for keyword in own.keys() & {"properties", "patternProperties"}:
        shallow[keyword] = dict.fromkeys(own[keyword], True)
    return shallow | {"additionalProperties": own.get("additionalProperties") is not False}
