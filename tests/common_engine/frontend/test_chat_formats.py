"""Formats that are detected from a template: the parser and the grammar must both agree with what it renders."""

import json
import pickle
import random
import shutil

import jsonschema
import numpy as np
import pytest
import tokenizers

from baton import LLM
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import InputSettings, ModelSettings
from common_engine.frontend.chat.known_formats import TOOL_FORMATS_BY_PARSER
from common_engine.frontend.chat.renderer import Chat, ChatRenderer
from common_engine.frontend.chat.template import load_templates
from common_engine.frontend.grammar.builder import build_grammar, translate_grammar
from common_engine.frontend.grammar.matcher import GrammarCompiler
from common_engine.frontend.input_processor import InputProcessor
from common_engine.frontend.output.choice import ChoiceReader
from common_engine.frontend.output.parser import AssistantMessage, OutputParser
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.protocol.events import Token
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.errors import RequestError, StartupError
from tests.support import templates
from tests.support.models import END_TOKEN
from tests.support.templates import CALL_FORMATS, TOOLS

HELLO = [{"role": "user", "content": "Hello"}]
SHORT = {"type": "string", "maxLength": 3}
PROPERTIES = {
    "note": {"type": "string", "minLength": 1, "maxLength": 24},
    "code": {"enum": ["12", "a b"]},
    "days": {"type": "integer", "minimum": 1, "maximum": 9},
    "zip": {"type": "string", "pattern": "^[0-9]{2}$"},
    "seat": {"anyOf": [SHORT, {"type": "null"}]},
    "bags": {"type": "array", "items": {"$ref": "#/$defs/bag"}, "maxItems": 1},
}
BAG = {"type": "object", "properties": {"tag": SHORT, "big": {"type": "boolean"}}, "required": ["big"]}
SCHEMAS = {
    "book": {"properties": PROPERTIES, "required": ["days"], "additionalProperties": False, "$defs": {"bag": BAG}},
    "book_all": {"properties": {}, "additionalProperties": False},
}
STRICT_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in SCHEMAS.items()
]
TRIP = {"note": ' It\'s "東京"\n<b> \\ {', "code": "12", "days": 3, "seat": None, "bags": [{"tag": "1", "big": True}]}
MARKERS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "<|python_tag|>",
    "<|calls|>",
    "<|do|>",
    "<|with|>",
    "<|done|>",
    "<k>",
    "</k>",
    "<v>",
    "</v>",
    "<q>",
    "<|start|>",
    "<|channel|>",
    "<|message|>",
    "<|end|>",
]


def calls_of(parsed):
    return [(call.name, json.loads(call.arguments)) for call in parsed.calls]


def parse_at_every_split(structure, text):
    results = []
    for chunks in (text, *([text[:cut], text[cut:]] for cut in range(len(text)))):
        parser = OutputParser(structure)
        parsed = AssistantMessage.of(
            [part for chunk in chunks for part in parser.feed(chunk)] + parser.feed("", last=True)
        )
        results.append((parsed.reasoning, parsed.content, calls_of(parsed)))
    assert results == results[:1] * len(results)
    return results[0]


def rendered_output(frontend, **message):
    """Returns what the template writes for an assistant's message, after the generation prompt."""
    prompt = frontend.render_chat(Chat(messages=HELLO, tools=STRICT_TOOLS)).text
    chat = Chat(messages=[*HELLO, {"role": "assistant", **message}], tools=STRICT_TOOLS, add_generation_prompt=False)
    return frontend.render_chat(chat).text.removeprefix(prompt).removesuffix("</s>")


@pytest.mark.parametrize("name", CALL_FORMATS)
def test_calls_that_a_template_renders_parse_back(frontend_with, name):
    frontend = frontend_with(CALL_FORMATS[name])
    calls = [("book", TRIP), ("book_all", {}), ("book", {"days": 1})][: 1 if name in ("llama 3", "channels") else 3]
    listed = [{"id": "a1", "function": {"name": tool, "arguments": json.dumps(value)}} for tool, value in calls]
    structure = pickle.loads(pickle.dumps(frontend.render_chat(Chat(messages=HELLO, tools=STRICT_TOOLS)).structure))
    assert parse_at_every_split(structure, rendered_output(frontend, tool_calls=listed)) == ("", "", calls)


def with_reasoning(before, after, generation_prompt=""):
    reasoning = "{% if m.reasoning_content %}" + before + "{{ m.reasoning_content }}" + after + "{% endif %}"
    header = "<|turn|>{{ m.role }}\n"
    return templates.with_calls("", message=header + reasoning + "{{ m.content }}") + generation_prompt


@pytest.mark.parametrize(
    "template",
    [
        with_reasoning("<muse>\n", "\n</muse>\n\n"),
        with_reasoning("<muse>", "</muse>", "{{ '<muse>' if add_generation_prompt }}"),
        with_reasoning("Let me see: ", "\n[MY ANSWER]\n"),
        templates.CHANNELS,
    ],
    ids=["tags", "opened by the prompt", "words", "channels"],
)
def test_reasoning_that_a_template_renders_parses_back(frontend_with, template):
    frontend = frontend_with(template)
    text = rendered_output(frontend, reasoning="Is 1 < 2?\n\nYes.", content="It is.")
    structure = frontend.render_chat(Chat(messages=HELLO)).structure
    assert parse_at_every_split(structure, text) == ("Is 1 < 2?\n\nYes.", "It is.", [])


def test_formats_that_a_template_only_names_are_known(frontend_with):
    prompt = "Think in [THINK] and [/THINK]. Call with <function=name><parameter=key>. {{ tools | tojson }}"
    structure = (
        frontend_with(prompt + templates.NO_SYSTEM_ROLE).render_chat(Chat(messages=HELLO, tools=TOOLS)).structure
    )
    call = "<tool_call>\n<function=weather>\n<parameter=city>\nOslo\n</parameter>\n</function>\n</tool_call>"
    assert parse_at_every_split(structure, f"[THINK]Hm.[/THINK]So:{call}") == (
        "Hm.",
        "So:",
        [("weather", {"city": "Oslo"})],
    )


def test_text_before_a_call_on_another_channel_is_content(frontend_with):
    structure = frontend_with(templates.CHANNELS).render_chat(Chat(messages=HELLO, tools=TOOLS)).structure
    messages = [
        "analysis<|message|>Hm.",
        "commentary<|message|>Wait.",
        "commentary to=functions.clock json<|message|>{}",
    ]
    text = "<|end|><|start|>assistant".join("<|channel|>" + message for message in messages)
    assert parse_at_every_split(structure, text) == ("Hm.", "Wait.", [("clock", {})])


def test_llama4_may_leave_out_the_tags_that_its_template_writes_before_a_call(frontend_with):
    call = '{"name": "{{ f.name }}", "parameters": {{ f.arguments | tojson }}{{ "}" }}'
    frontend = frontend_with(templates.with_calls(call, opening="<|python_start|><|python_end|>"))
    structure = frontend.render_chat(Chat(messages=HELLO, tools=TOOLS)).structure
    assert parse_at_every_split(structure, '{"name": "clock", "parameters": {}}') == ("", "", [("clock", {})])


def test_python_style_calls_are_found_in_a_template_that_quotes_every_value(frontend_with):
    arguments = '{% for key in f.arguments %}{{ key }}="{{ f.arguments[key] }}"{{ ", " if not loop.last }}{% endfor %}'
    template = templates.with_calls("{{ f.name }}(" + arguments + ")", opening="[", between=", ", closing="]")
    frontend = frontend_with("Write [func_name1(param1=value1)]. " + template)
    structure = frontend.render_chat(Chat(messages=HELLO, tools=STRICT_TOOLS)).structure
    text = "[book(days=3, code='12', bags=[{'big': True}]), book_all()]"
    calls = [("book", {"days": 3, "code": "12", "bags": [{"big": True}]}), ("book_all", {})]
    assert parse_at_every_split(structure, text) == ("", "", calls)


def structure_with_parsers(model, template, **parsers):
    frontend = InputProcessor(
        Checkpoint.open(ModelSettings(model=str(model))), InputSettings(chat_template=template, **parsers)
    )
    return frontend.render_chat(Chat(messages=HELLO, tools=STRICT_TOOLS)).structure


@pytest.mark.parametrize(
    ("tool_call_parser", "reasoning_parser", "text"),
    [
        ("hermes", "mistral", '[THINK]Hm.[/THINK]<tool_call>{"name": "book", "arguments": {"days": 3}}</tool_call>'),
        ("llama4_pythonic", "deepseek_r1", "<think>Hm.</think>[book(days=3)]"),
        ("gemma4", "gemma4", "<|channel>thought\nHm.<channel|><|tool_call>call:book{days:3}<tool_call|>"),
        (
            "glm47",
            "glm45",
            "<think>Hm.</think><tool_call>book<arg_key>days</arg_key><arg_value>3</arg_value></tool_call>",
        ),
        (
            "minimax_m2",
            "minimax_m2",
            '<think>Hm.</think><minimax:tool_call>\n<invoke name="book">\n<parameter name="days">3</parameter>\n'
            "</invoke>\n</minimax:tool_call>",
        ),
        (
            "openai",
            "openai_gptoss",
            "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
            '<|channel|>commentary to=functions.book <|constrain|>json<|message|>{"days": 3}',
        ),
    ],
)
def test_the_names_of_vllms_parsers_override_the_template(tiny_model, tool_call_parser, reasoning_parser, text):
    parsers = {"tool_call_parser": tool_call_parser, "reasoning_parser": reasoning_parser}
    structure = structure_with_parsers(tiny_model, templates.XML, **parsers)
    assert parse_at_every_split(structure, text) == ("Hm.", "", [("book", {"days": 3})])


def test_a_template_keeps_its_own_form_of_a_named_format(tiny_model):
    named = structure_with_parsers(tiny_model, templates.MISTRAL_ARGS, tool_call_parser="mistral")
    assert named.tool_use.format == structure_with_parsers(tiny_model, templates.MISTRAL_ARGS).tool_use.format


@pytest.mark.parametrize("setting", ["tool_call_parser", "reasoning_parser"])
def test_an_unknown_parser_is_refused_with_the_known_ones(tiny_model, setting):
    with pytest.raises(StartupError, match=f"--{setting.replace('_', '-')} .*kimi-k2.*kimi_k2"):
        LLM(tiny_model, **{setting: "kimi-k2"})


class GrammarHarness:
    """Checks or samples outputs under a request's grammar, and parses them as the router does."""

    def __init__(self, vocabulary, template, structured=None, parser=None, **chat):
        self._tokenizer, compiler = vocabulary
        renderer = ChatRenderer(*load_templates(self._tokenizer, template), tool_call_parser=parser)
        structure = renderer.render(Chat(messages=HELLO, **chat)).structure
        grammar = build_grammar(structured, structure, self._tokenizer, "structured_outputs")
        self.structure = grammar.structure
        self._matcher = compiler.compile(translate_grammar(grammar.source))

    def read(self, text):
        """Returns the content and the calls, or None if the grammar forbids the text."""
        tokens = [*self._tokenizer.encode(text, add_special_tokens=False), END_TOKEN]
        return self._parse(tokens) if self._matcher.validate_tokens(tokens) == len(tokens) else None

    def sample(self, rng):
        matcher = self._matcher.deep_copy()
        tokens = []
        for _ in range(2000):
            bits = np.unpackbits(np.frombuffer(matcher.compute_bitmask(), np.uint8), bitorder="little")
            if bits[END_TOKEN]:
                break
            tokens.append(rng.choice(bits.nonzero()[0].tolist()))
            matcher.consume_token(tokens[-1])
        return self._parse([*tokens, END_TOKEN])

    def _parse(self, tokens):
        reader = ChoiceReader(self._tokenizer, Request([1], SamplingParams()), self.structure)
        parts = []
        for token in tokens:
            if not reader.finished:
                parts += reader.read(Token(0, 0, token, finish_reason="stop" if token == END_TOKEN else None)).parts
        parsed = AssistantMessage.of(parts)
        return parsed.content, calls_of(parsed)


@pytest.fixture(scope="module", params=["spelt out", "special tokens"])
def vocabulary(request, tiny_model, tmp_path_factory):
    folder = shutil.copytree(tiny_model, tmp_path_factory.mktemp("markers") / "model")
    backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    backend.add_special_tokens(MARKERS if request.param == "special tokens" else [])
    backend.save(str(folder / "tokenizer.json"))
    tokenizer = Tokenizer(Checkpoint.open(ModelSettings(model=str(folder))))
    return tokenizer, GrammarCompiler(tokenizer.vocabulary())


@pytest.mark.parametrize("name", sorted(CALL_FORMATS.keys() - {"channels"}))
def test_every_forced_call_fits_its_schema(vocabulary, name):
    # The prompt ends the reasoning, which random tokens would never do.
    template = CALL_FORMATS[name] + "{{ '</think>' if add_generation_prompt }}"
    harness = GrammarHarness(vocabulary, template, tools=STRICT_TOOLS, tool_choice="required")
    rng = random.Random(0)
    keys = set()
    for _ in range(40):
        content, calls = harness.sample(rng)
        assert (content, bool(calls)) == ("", True)
        for tool, arguments in calls:
            assert jsonschema.Draft202012Validator(SCHEMAS[tool]).is_valid(arguments), arguments
            keys.update(arguments)
    assert len(keys) > 2


@pytest.mark.parametrize("name", CALL_FORMATS)
@pytest.mark.parametrize("structured", [None, {"json": {"type": "string"}}], ids=["strict", "beside a schema"])
def test_under_auto_a_grammar_takes_text_or_right_calls(vocabulary, name, structured):
    harness = GrammarHarness(vocabulary, CALL_FORMATS[name], structured, tools=STRICT_TOOLS)
    write = harness.structure.tool_use.format.write
    calls = [("book", TRIP), ("book_all", {})][: 1 if name == "channels" else 2]
    content_start = harness.structure.format.content_start
    assert harness.read(write(calls)) == ("", calls)
    for wrong in ({"days": 10}, {"code": "12"}, {"days": 1, "other": 1}, {"note": "", "days": 1}):
        assert harness.read(write([("book", wrong)])) is None
    assert harness.read(content_start + '"42"') == ('"42"', [])
    assert harness.read(content_start + "Hello") == (None if structured else ("Hello", []))


@pytest.mark.parametrize("parser", TOOL_FORMATS_BY_PARSER)
def test_a_grammar_forces_calls_in_each_named_format(vocabulary, parser):
    harness = GrammarHarness(
        vocabulary, templates.NO_SYSTEM_ROLE, parser=parser, tools=STRICT_TOOLS, tool_choice="required"
    )
    write = TOOL_FORMATS_BY_PARSER[parser][0].write
    assert harness.read(write([("book", TRIP)])) == ("", [("book", TRIP)])
    assert harness.read(write([("book", {"days": 10})])) is None


def test_text_after_calls_under_a_grammar_is_left_out(vocabulary):
    harness = GrammarHarness(vocabulary, templates.HERMES, tools=STRICT_TOOLS)
    calls = [("book_all", {})]
    assert harness.read(harness.structure.tool_use.format.write(calls) + " And so on.") == ("", calls)


def test_a_structured_output_may_quote_the_start_of_a_call(vocabulary):
    harness = GrammarHarness(vocabulary, templates.XML, {"json": {"type": "string"}}, tools=TOOLS)
    assert harness.read('"<function=clock></function>"') == ('"<function=clock></function>"', [])


def test_under_a_grammar_a_call_can_end_reasoning(vocabulary):
    harness = GrammarHarness(vocabulary, templates.THINKING, tools=STRICT_TOOLS, variables={"open": True})
    write = harness.structure.tool_use.format.write
    assert harness.read("Hm." + write([("book_all", {})])) == ("", [("book_all", {})])
    assert harness.read("Hm." + write([("book", {})])) is None


@pytest.mark.parametrize(
    ("parameters", "place"),
    [
        ({"properties": {"a": {"type": "array", "uniqueItems": True}}}, "#/properties/a/uniqueItems"),
        ({"anyOf": [{"required": ["a"]}, {"required": ["b"]}]}, "#/anyOf"),
    ],
)
def test_what_a_tagged_format_cannot_enforce_is_refused_only_if_strict(vocabulary, parameters, place):
    def harness(strict):
        tools = [{"type": "function", "function": {"name": "f", "parameters": parameters, "strict": strict}}]
        return GrammarHarness(vocabulary, templates.XML, tools=tools, tool_choice="required")

    with pytest.raises(RequestError, match=place):
        harness(True)
    lenient = harness(False)
    assert lenient.read(lenient.structure.tool_use.format.write([("f", {"a": [1]})])) == ("", [("f", {"a": [1]})])


@pytest.mark.parametrize("name", ["hermes", "xml"])
@pytest.mark.parametrize(
    ("parameters", "arguments"),
    [
        ({"type": "object"}, {"b": 1, "Content-Type": [], "größe": None}),
        ({"properties": {"a": SHORT}, "anyOf": [{"properties": {"b": SHORT}}, {"properties": {"c": {}}}]}, {"b": "x"}),
        ({"allOf": [{"properties": {"a": SHORT}}, {"properties": {"b": SHORT}}]}, {"a": "x", "b": "y"}),
        ({"properties": {"a": SHORT}, "patternProperties": {"^b": {}}, "additionalProperties": False}, {"b": 1}),
        ({"patternProperties": {"^b": {"type": "array"}}, "additionalProperties": SHORT}, {"b": [1, 2, 3]}),
        ({"properties": {"a": {"anyOf": [SHORT]}, "b": {"$ref": "#/properties/%61/anyOf/0"}}}, {"b": "x"}),
    ],
    ids=["free-form", "anyOf", "allOf", "pattern", "pattern and others", "reference into a list"],
)
def test_a_forced_call_can_have_every_key_that_its_schema_allows(vocabulary, name, parameters, arguments):
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    harness = GrammarHarness(vocabulary, CALL_FORMATS[name], tools=tools, tool_choice="required")
    calls = [("f", arguments)]
    assert harness.read(harness.structure.tool_use.format.write(calls)) == ("", calls)
