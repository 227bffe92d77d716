"""Structured output on models with random weights, where only the grammar can make an output valid."""

import json
import re
import shutil

import jsonschema
import pytest
import tokenizers

from baton import LLM, SamplingParams
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import ModelSettings
from common_engine.frontend.grammar.builder import Grammar
from common_engine.frontend.grammar.checker import GrammarChecker
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.support.errors import RequestError
from tests.support import templates
from tests.support.models import END_TOKEN
from tests.support.results import generate
from tests.support.templates import TOOLS, WEATHER

WORD = {"type": "string", "maxLength": 6}
SMALL = {"type": "integer", "minimum": -40, "maximum": 999}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


SCHEMAS = [
    record(name=WORD, age=SMALL, member={"type": "boolean"}),
    {"type": "array", "items": {"enum": ["é", 'quo"te', None, 1.5, {"a": []}]}, "minItems": 2, "maxItems": 4},
    {
        "type": "object",
        "properties": {"format": {"type": "string", "format": "date"}, "path": WORD | {"format": "path"}},
    },
    {"anyOf": [record(kind={"const": "a"}, n=SMALL), record(kind={"const": "b"}, s=WORD)]},
    {"oneOf": [record(kind={"const": kind}, s=WORD) | {"additionalProperties": False} for kind in "ab"]},
    {"$ref": "#/$defs/node", "$defs": {"node": record(next={"anyOf": [{"type": "null"}, {"$ref": "#/$defs/node"}]})}},
    {"allOf": [record(a=SMALL), record(a={"multipleOf": 5}) | {"additionalProperties": False}]},
    {"type": "array", "prefixItems": [WORD, SMALL], "items": False, "minItems": 2},
    record(
        n={"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1},
        x={"type": "integer", "maximum": 3e38, "minimum": 0},
    ),
    {"anyOf": [SMALL, {"type": "string", "pattern": r"^(?!x)\d$"}]},
    record(id={"type": "string", "pattern": r"^[A-F]{2}-\d{3}$"}),
    record(**{"世界/\n": {"type": "string", "format": "uuid"}}),
]
REGEXES = [
    r"\d{3}-\d{4}",
    r"(yes|no|maybe)",
    r"[a-z]{2,6}@[a-z]{3}\.(com|org)",
    r"^ [äöü世]{1,4}🙂$",
    r"https?://\w{1,5}/x",
    r"(ab|cd){2,4}\n?",
    r"-?(0|[1-9]\d{0,3})\.\d\d",
    r'"[^"]{0,5}"',
    r"\s{2}\S{2}",
    r"(?i)end",
]
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture(scope="module", params=["tiny_model", "tiny_sentencepiece_model"])
def any_llm(request):
    return LLM(request.getfixturevalue(request.param), kv_cache_size="16MiB")


def samples(llm, structured, n=10, **params):
    outputs = generate(llm, "Hello", n=n, seed=1, max_tokens=900, structured_outputs=structured, **params).outputs
    assert {output.finish_reason for output in outputs} == {"stop"}
    return [output.text for output in outputs]


@pytest.mark.parametrize("index", range(len(SCHEMAS)))
def test_every_sample_fits_its_schema(any_llm, index):
    texts = samples(any_llm, {"json": SCHEMAS[index]})
    for text in texts:
        jsonschema.validate(json.loads(text), SCHEMAS[index], format_checker=jsonschema.FormatChecker())
    assert len(set(texts)) > 1


@pytest.mark.parametrize("regex", REGEXES)
def test_every_sample_matches_its_regex(any_llm, regex):
    texts = samples(any_llm, {"regex": regex})
    assert [text for text in texts if not re.fullmatch(regex, text)] == []
    assert len(set(texts)) > 1


@pytest.mark.parametrize(
    "structured",
    [
        {"choice": ["a", 'a"b']},
        {"grammar": 'start: "a" tail?\ntail: "\\"b"'},
        {"grammar": 'root ::= "a" | "a\\"b"'},
        {"regex": 'a("b)?', "json": None, "disable_any_whitespace": True},
    ],
    ids=["choice", "lark", "gbnf", "regex"],
)
def test_choices_and_grammars(any_llm, structured):
    assert set(samples(any_llm, structured, n=60, temperature=50)) == {"a", 'a"b'}


def test_the_grammar_overrules_min_tokens_and_bias(llm):
    assert samples(llm, {"choice": ["yes"]}, n=1, min_tokens=20, logit_bias={END_TOKEN: -100, 9: 100}) == ["yes"]


def chain(length):
    links = {str(i): {"$ref": f"#/$defs/{i + 1}"} for i in range(length)}
    return {"$ref": "#/$defs/0", "$defs": links | {str(length): SMALL}}


def nested(depth):
    return {"type": "array", "minItems": 1, "maxItems": 1, "items": nested(depth - 1)} if depth else SMALL


@pytest.mark.parametrize(
    ("structured", "reason"),
    [
        ({"json": ""}, "not valid JSON"),
        ({"json": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"json": {"$ref": "#/nowhere"}}, "nowhere"),
        ({"json": {"description": "a" * 300_000}}, "limit of 262144 characters"),
        ({"json": nested(101)}, "limit of 100 levels"),
        ({"json": chain(5000)}, "too complex"),
        ({"json": {"oneOf": [record(a=SMALL), record(a=SMALL, b=SMALL)]}}, "oneOf"),
        ({"regex": "[a-"}, "unclosed character class"),
        ({"regex": r"[^\s\S]"}, "no text can satisfy it"),
        ({"grammar": "start: missing"}, "missing"),
        ({"grammar": "\n" * 100_000 + "root ::= ("}, "neither Lark nor GBNF"),
        ({"choice": []}, "not empty"),
        ({"regex": "a", "choice": ["a"]}, "exactly one"),
        ({"structural_tag": "{}"}, "not supported"),
    ],
)
def test_a_grammar_that_cannot_be_kept_is_refused_and_the_next_is_served(llm, structured, reason):
    with pytest.raises(RequestError, match=reason) as refusal:
        samples(llm, structured)
    assert (refusal.value.status, refusal.value.param.partition(".")[0]) == (400, "structured_outputs")
    assert samples(llm, {"choice": [reason]}, n=1) == [reason]


def test_a_grammar_that_grows_slow_fails_its_own_request(llm):
    with pytest.raises(RequestError, match="slower than the limit"):
        generate(
            llm, "a", max_tokens=2000, min_tokens=2000, structured_outputs={"grammar": "start: s\ns: s s | /[a-z ]/"}
        )


def test_compiling_has_a_time_limit(tiny_model):
    checker = GrammarChecker(Tokenizer(Checkpoint.open(ModelSettings(model=str(tiny_model)))), seconds=0.02)
    with pytest.raises(RequestError, match=r"limit of 0\.02 s"):
        checker.check(
            Grammar(json.dumps({"grammars": [{"lark_grammar": "start: /((a{1000}){1000}){1000}/"}]}), "a", None)
        )


def test_deep_schemas_within_the_limits_work(llm):
    assert samples(llm, {"json": nested(98)}, n=1)[0].startswith("[" * 98)
    assert int(samples(llm, {"json": chain(100)}, n=1)[0]) <= 999


@pytest.fixture(scope="module", params=["spelt out", "added tokens", "special tokens"])
def model_with_markers(request, tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("markers") / "model")
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    markers = ["<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>"]
    if request.param != "spelt out":
        (tokenizer.add_tokens if request.param == "added tokens" else tokenizer.add_special_tokens)(markers)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, [tokenizer.token_to_id(marker) for marker in markers]


@pytest.mark.parametrize("name", ["HERMES", "LLAMA3", "XML", "NO_SYSTEM_ROLE"])
def test_a_model_makes_the_calls_that_tool_choice_forces(model_with_markers, name):
    # The prompt ends the reasoning, which a random model would never do.
    llm = LLM(model_with_markers[0], kv_cache_size="4MiB", chat_template=getattr(templates, name) + "</think>")

    def calls(stop=None, **options):
        params = SamplingParams(n=16, seed=1, temperature=50, max_tokens=2000, stop=stop)
        outputs = llm.chat(HELLO, params, use_tqdm=False, tools=TOOLS, **options)[0].outputs
        assert {(output.text, output.finish_reason) for output in outputs} == {("", "tool_calls")}
        for call in (call for output in outputs for call in output.tool_calls):
            empty = {"type": "object", "maxProperties": 0}
            jsonschema.validate(json.loads(call.arguments), WEATHER["parameters"] if call.name == "weather" else empty)
        return {tuple(call.name for call in output.tool_calls) for output in outputs}

    assert calls(tool_choice="required", stop=["\n", "}"]) >= {("weather",), ("clock",)}
    assert calls(tool_choice="required", parallel_tool_calls=False) == {("weather",), ("clock",)}
    assert calls(tool_choice={"type": "function", "function": {"name": "weather"}}) == {("weather",)}
    only_clock = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[1:]}}
    assert {name for names in calls(tool_choice=only_clock) for name in names} == {"clock"}


def forced_arguments(llm, parameters, favoured):
    """Returns the arguments of a forced call, by a model that is biased towards one character."""
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    (token,) = llm._input_processor.tokenizer.encode(favoured, add_special_tokens=False)
    params = SamplingParams(temperature=0, max_tokens=200, logit_bias={token: 100})
    choice = {"type": "function", "function": {"name": "f"}}
    (call,) = llm.chat(HELLO, params, use_tqdm=False, tools=tools, tool_choice=choice)[0].outputs[0].tool_calls
    return json.loads(call.arguments)


@pytest.mark.parametrize(
    "extra", [{"required": []}, {"title": "Nothing"}, {"$schema": "http://json-schema.org/draft-07/schema#"}]
)
def test_a_forced_tool_with_empty_properties_gets_no_arguments(llm, extra):
    assert forced_arguments(llm, {"type": "object", "properties": {}} | extra, '"') == {}


@pytest.mark.parametrize("pattern", ["^[^]*$", r"^\<?a*$", r"^(a)\1|"])
def test_a_forced_tool_that_is_not_strict_takes_any_pattern(llm, pattern):
    assert forced_arguments(llm, record(a={"type": "string", "pattern": pattern}), '"') == {"a": ""}
