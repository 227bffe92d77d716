"""A schema's grammar against a real validator, with no model: it takes what is valid, and nothing else."""

import contextlib
import datetime
import itertools
import json
import random
import re
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest
from llguidance import LLMatcher, LLTokenizer

from common_engine.frontend.schema.translator import finish_schema, prepare_schema
from common_engine.support.errors import RequestError

BYTES = LLTokenizer("byte")
STRING = {"type": "string"}
INTEGER = {"type": "integer"}
ZOD_EMAIL = r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[A-Za-z0-9_+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$"


def grammar_of(schema, lenient=False):
    """Returns a function that says whether the schema's grammar accepts a value."""
    definition = {"grammars": [{"json_schema": finish_schema(prepare_schema(schema, "schema", lenient=lenient))}]}
    start = LLMatcher(BYTES, json.dumps(definition), log_level=0)
    if start.is_error():
        raise RequestError(start.get_error())

    def accepts(value, ensure_ascii=False):
        tokens = [*json.dumps(value, ensure_ascii=ensure_ascii).encode(), BYTES.eos_token]
        return start.validate_tokens(tokens) == len(tokens)

    return accepts


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


def matching(pattern):
    return STRING | {"pattern": pattern}


CASES = {
    "Zod's nullable e-mail": (
        {"anyOf": [matching(ZOD_EMAIL) | {"format": "email"}, {"type": "null"}]},
        ["a.b@example.com", None],
        [".a@example.com", "a..b@example.com", "a"],
    ),
    "Pydantic's Decimal": (
        {"anyOf": [{"type": "number"}, matching(r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$")]},
        [1.5, "-1.50"],
        ["", "-.", "a"],
    ),
    "a rate above zero": ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, [0.001, 0.5], [0, 0.0, 0.6]),
    "just below -2": ({"type": "number", "minimum": -2.5, "exclusiveMaximum": -2}, [-2.5, -2.01], [-2, -2.0]),
    "Zod's optional": ({"anyOf": [{"not": {}}, STRING]}, ["a"], [1]),
    "unknown dialect": ({"$schema": "http://example.invalid/schema", **STRING}, [""], [1]),
    "free-form object": (record(a={"type": "object", "properties": {}}), [{"a": {"x": 1}}], [{"a": {}, "b": 1}]),
    "items that may repeat": ({"type": "array", "uniqueItems": False}, [[1, 1]], [1]),
    "string keys": ({"propertyNames": STRING, "additionalProperties": INTEGER}, [{"a": 1}], [{"a": "b"}]),
    "listed keys": (pydantic.TypeAdapter(dict[Literal["a", "b"], int]).json_schema(), [{}, {"b": 1}], [{"c": 1}]),
    "keys by pattern": ({"propertyNames": matching("^a")}, [{"ab": 1}], [{"b": 1}]),
    "keys by length": ({"propertyNames": {"maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "idle keywords": ({"if": STRING, "dependentRequired": {}, "minContains": 2, "type": "array"}, [[]], ["a"]),
    "keyword of another type": (STRING | {"uniqueItems": True}, ["a"], [[]]),
    "Zod's integer": (INTEGER | {"maximum": 2**53 - 1}, [2**53 - 1], [2**53]),
    "64-bit integer": (INTEGER | {"minimum": -(2**63), "maximum": 2**63 - 1}, [9 * 10**18, -(10**18)], [2**63]),
    "draft 4": (
        {"$schema": "http://json-schema.org/draft-04/schema#", "minimum": 1, "exclusiveMinimum": True},
        [2],
        [1],
    ),
    "draft 7 tuple": ({"items": [STRING], "additionalItems": False}, [["a"]], [["a", 1], [1]]),
    "leap years": (
        STRING | {"format": "date"},
        ["2024-02-29", "2000-02-29", "2023-12-31"],
        ["2023-02-29", "1900-02-29"],
    ),
    "any character": (matching("^[^]*$"), ["a\n"], [1]),
    "escaped punctuation": (matching(r"^\<?a*$"), ["<a", "a"], [">"]),
    "operators of Rust": (matching("^[a&&b[+--]{x}$"), ["&{x}", "[{x}", ",{x}"], ["c{x}"]),
    "surrogate pair": (matching(r"^\uD83D\uDE42$"), ["🙂"], ["a"]),
    "class of Python": (matching("^[^]]$"), ["a"], ["]"]),
    "base class": (
        {"allOf": [{"$ref": "#/$defs/base"}, record(b=record(y=INTEGER))], "$defs": {"base": record(a=INTEGER)}},
        [{"a": 1, "b": {"y": 1}}],
        [{"a": 1, "b": {"y": 1}, "c": 1}, {"a": 1, "b": {"y": 1, "z": 1}}],
    ),
    "keys spread over two schemas": (
        {"allOf": [record(a=record(x=INTEGER)), record(a=record(y=INTEGER))]},
        [{"a": {"x": 1, "y": 1}}],
        [{"a": {"x": 1}}],
    ),
    "options with their own keys": ({"oneOf": [record(a=INTEGER), record(b=INTEGER)]}, [{"b": 1}], [{"a": 1, "b": 1}]),
    "reference into a union": (
        record(a={"oneOf": [STRING, INTEGER]}, b={"$ref": "#/properties/a/oneOf/1"}),
        [{"a": "", "b": 1}],
        [{"a": "", "b": ""}],
    ),
    "many titled constants": ({"oneOf": [{"const": n, "title": "A"} for n in range(1000)]}, [999], [1000]),
    "discriminator that an option lacks": (
        {"anyOf": [record(a=INTEGER), record(kind=STRING)], "discriminator": {"propertyName": "kind"}},
        [{"a": 1}, {"kind": ""}],
        [{}],
    ),
    "reference by id": ({"$id": "Node", "type": "array", "items": {"$ref": "Node"}}, [[[], [[]]]], [[1]]),
}


@pytest.mark.parametrize("lenient", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_a_schema_is_enforced(name, lenient):
    schema, valid, invalid = CASES[name]
    accepts = grammar_of(schema, lenient)
    assert [value for value in valid + invalid if accepts(value)] == valid


def test_a_string_may_escape_any_character():
    assert grammar_of(STRING | {"maxLength": 2})("é🙂", ensure_ascii=True)


@pytest.mark.parametrize("has_defaults", [False, True])
def test_a_discriminated_union_has_its_tag_and_no_invented_keys(has_defaults):
    class Cat(pydantic.BaseModel):
        kind: Literal["cat"] = "cat" if has_defaults else ...

    class Dog(pydantic.BaseModel):
        kind: Literal["dog"] = "dog" if has_defaults else ...
        born: datetime.date | None = None
        friends: list[Annotated["Cat | Dog", pydantic.Field(discriminator="kind")]] = []

    class Owner(pydantic.BaseModel):
        pet: Cat | Dog = pydantic.Field(discriminator="kind")

    accepts = grammar_of(Owner.model_json_schema())
    valid = [{"kind": "cat"}, {"kind": "dog", "friends": [{"kind": "dog"}]}]
    invalid = [{}, {"kind": "cat", "": ""}, {"kind": "dog", "friends": [{}]}]
    assert [pet for pet in valid + invalid if accepts({"pet": pet})] == valid
    assert not accepts({"pet": valid[0], "": ""})


@pytest.mark.parametrize(
    ("part", "keyword", "valid"),
    [
        ({"type": "array", "uniqueItems": True}, "uniqueItems", [1]),
        ({"not": STRING}, "not", 1),
        ({"if": STRING, "then": {"minLength": 1}}, "if", "a"),
        ({"contains": STRING}, "contains", ["a"]),
        ({"dependentRequired": {"a": ["b"]}}, "dependentRequired", {}),
        ({"propertyNames": {"format": "uuid"}}, "propertyNames", {}),
        ({"allOf": [record(a=STRING)], "unevaluatedProperties": False}, "unevaluatedProperties", {"a": ""}),
        ({"oneOf": [INTEGER, {"type": "number"}]}, "oneOf", 1.5),
        ({"anyOf": [matching("a(?=b)"), {"type": "null"}]}, "anyOf/0/pattern", "ab"),
        (matching(r"(a)\1"), "pattern", "aa"),
        (matching("(a"), "pattern", "a"),
        (matching(r"\p{Nothing}"), "pattern", "a"),
        (
            {"patternProperties": {"a": STRING, "b": STRING}, "additionalProperties": False},
            "patternProperties",
            {"a": ""},
        ),
        ({"properties": dict.fromkeys("abc", STRING), "maxProperties": 2}, "maxProperties", {"a": ""}),
        ({"const": 2**53 + 1}, "const", 2**53 + 1),
        (INTEGER | {"maximum": 10**30}, "maximum", 10**29),
        ({"multipleOf": 1e-12}, "multipleOf", 1),
        ({"type": "text"}, "type", "a"),
        (STRING | {"minLength": "1"}, "minLength", "a"),
        ({"$ref": "https://example.invalid/a"}, "$ref", 1),
    ],
)
def test_a_keyword_that_cannot_be_enforced_is_refused_by_its_place_or_ignored_if_lenient(part, keyword, valid):
    schema = record(**{"a/b": {"$ref": "#/$defs/part"}, "n": INTEGER}) | {"$defs": {"part": part}}
    with pytest.raises(RequestError, match=re.escape(f"at '#/$defs/part/{keyword}' in schema")):
        grammar_of(schema)
    accepts = grammar_of(schema, lenient=True)
    assert accepts({"a/b": valid, "n": 1})
    assert not accepts({"a/b": valid, "n": "1"})


def test_an_ignored_condition_may_still_add_keys():
    schema = record(a=STRING) | {"if": record(a={"const": "x"}), "then": record(b=INTEGER)}
    assert grammar_of(schema, lenient=True)({"a": "x", "b": 1})


def test_no_odd_value_gives_another_error_and_a_lenient_schema_is_never_refused():
    odd = [None, True, -1, 10**400, 0.5, "", "[", "#", [], [[]], [None], [{}], {}, {"type": []}, {"a": []}, {"$ref": 1}]
    names = ["$id", "$ref", "type", "enum", "const", "oneOf", "allOf", "not", "discriminator", "maximum", "multipleOf"]
    names += ["pattern", "format", "minLength", "items", "minItems", "properties", "patternProperties", "required"]
    names += ["propertyNames", "additionalProperties", "minProperties", "dependencies", "unevaluatedItems"]
    rng = random.Random(0)
    for _ in range(3 * ROUNDS):
        part = {name: rng.choice(odd) for name in rng.sample(names, 2)}
        schema = rng.choice([part, {"oneOf": [part, record(a=part)], "required": ["a"]}, {"propertyNames": part}])
        with contextlib.suppress(RequestError):
            grammar_of(schema)
        grammar_of(schema, lenient=True)


@pytest.mark.parametrize("seed", range(4))
def test_a_pattern_matches_what_python_matches(seed):
    rng = random.Random(seed)
    texts = ["".join(letters) for length in range(5) for letters in itertools.product("a.<\n", repeat=length)]
    atoms = ["a", r"\.", r"\<", ".", "[a.]", "[^a]", r"\s", r"[\w-]", r"\x3c"]
    looks = ["(?!X)", "(?!XY)", "(?!XY$)", "(?!^X*$)", "(?!X+$)", "(?!X*Y)", "(?!X*YY)", "(?!X|Y$)", "(?=X*Y)", ""]
    for look in looks * 2:
        first, second, third = rng.choices(atoms, k=3)
        rest = rng.choice(["", f"{third}*$", f"(?:{third}|a){{1,2}}"])
        pattern = "^" + look.replace("X", first).replace("Y", second) + rest
        # Python's `$` also matches before a last line break.
        expected = [text for text in texts if re.search(pattern.replace("$", r"\Z"), text)]
        accepts = grammar_of({"anyOf": [matching(pattern), {"type": "null"}]})
        assert [text for text in texts if accepts(text)] == expected, pattern


ROUNDS = 200
SCALARS = [None, True, False, 0, 1, 2, 6, -3, 1.5, "", "a", "ab", "ba", "abc"]


def random_value(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind == 2:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(3))]
    if kind == 3:
        return {key: random_value(rng, depth - 1) for key in "ab" if rng.random() < 0.6}
    return rng.choice(SCALARS)


def random_schema(rng, depth, is_open):
    def child():
        return random_schema(rng, depth - 1, is_open) if rng.random() < 0.9 else rng.random() < 0.7

    def properties():
        listed = {"properties": {key: child() for key in rng.choice(["a", "ab", "ab"])}}
        return listed | {"additionalProperties": child()} if is_open else listed

    leaves = [
        lambda: {"type": rng.choice(["string", "integer", "number", "object", "array", ["null", "boolean"]])},
        lambda: {"enum": rng.sample(SCALARS, 3)},
        lambda: {"const": random_value(rng, 1)},
        lambda: {rng.choice(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]): rng.randrange(3)},
        lambda: {rng.choice(["minLength", "maxLength", "minItems", "maxItems"]): rng.randrange(3)},
        lambda: {"multipleOf": rng.choice([2, 3])},
        lambda: {"pattern": rng.choice(["^a", "b$", "^(?!a)"])},
        lambda: {"required": rng.sample("ab", 1)},
        lambda: {"uniqueItems": rng.random() < 0.2},
        lambda: {"propertyNames": rng.choice([STRING, {"enum": ["a"]}, {"pattern": "b"}])},
    ]
    branches = [
        properties,
        lambda: {"type": "object"} | properties(),
        lambda: {"items": child()},
        lambda: {"prefixItems": [child()]},
        lambda: {rng.choice(["anyOf", "oneOf", "allOf"]): [child(), child()]},
        lambda: {"oneOf": [record(a={"const": tag}) | {"additionalProperties": child()} for tag in ("a", 1)]},
        lambda: {"$ref": "#/$defs/shared"},
    ]
    schema = {}
    for _ in range(rng.randint(1, 2)):
        schema |= rng.choice(leaves + branches * 2 if depth > 0 else leaves)()
    return schema


def orderings(value):
    """Returns the value with its keys in every order, since a grammar accepts only one of them."""
    if isinstance(value, list):
        return [list(items) for items in itertools.product(*map(orderings, value))]
    if not isinstance(value, dict):
        return [value]
    return [
        dict(zip(keys, values, strict=True))
        for keys in itertools.permutations(value)
        for values in itertools.product(*(orderings(value[key]) for key in keys))
    ]


@pytest.mark.parametrize("is_open", [True, False], ids=["other keys stated", "other keys left unsaid"])
def test_random_schemas_agree_with_a_validator(is_open):
    rng = random.Random(is_open)
    values = SCALARS + [random_value(rng) for _ in range(60)]
    enforced = 0
    for _ in range(ROUNDS):
        schema = random_schema(rng, 2, is_open) | {"$defs": {"shared": random_schema(rng, 0, is_open)}}
        valid = list(map(jsonschema.Draft202012Validator(schema).is_valid, values))
        try:
            accepts = grammar_of(schema)
        except RequestError as error:
            # llguidance also refuses a schema in which a definition allows no value.
            is_explained = "at '#/" in str(error) or re.search("Unsatisfiable.*while processing", str(error), re.DOTALL)
            assert is_explained or not any(valid), schema
            continue
        enforced += 1
        for value, is_valid in zip(values, valid, strict=True):
            is_accepted = any(map(accepts, orderings(value)))
            # An object that lists only `a` gets no `b`, unless the schema says what other keys may hold.
            may_be_closed = not is_open and '"b"' in json.dumps(value)
            assert is_accepted == is_valid or (may_be_closed and is_valid), (schema, value)
    assert enforced > 0.7 * ROUNDS
