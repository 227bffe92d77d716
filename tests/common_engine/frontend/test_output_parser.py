import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common_engine.frontend.chat.known_formats import HARMONY, HERMES, TOOL_FORMATS_BY_MARKER, TOOL_FORMATS_BY_PARSER
from common_engine.frontend.output.parser import AssistantMessage, OutputParser, OutputStructure
from common_engine.frontend.tools.definitions import read_tool_use
from tests.support.templates import TOOLS

[LLAMA3] = TOOL_FORMATS_BY_PARSER["llama3_json"]
MISTRAL = TOOL_FORMATS_BY_MARKER["[TOOL_CALLS]"]
MISTRAL_ARGS = TOOL_FORMATS_BY_MARKER["[ARGS]"]
XML = TOOL_FORMATS_BY_MARKER["<parameter="]
PYTHONIC = TOOL_FORMATS_BY_MARKER["<|tool_call_start|>"]
KIMI = TOOL_FORMATS_BY_MARKER["<|tool_calls_section_begin|>"]
JSON_FORMATS = [HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS, KIMI]
FORMATS = [*JSON_FORMATS, XML, PYTHONIC]
FORMAT_NAMES = ["hermes", "llama3", "mistral", "mistral args", "kimi", "xml", "pythonic"]
OSLO = ("weather", '{"city": "Oslo"}')
OSLO_JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}'
FRAGMENTS = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "<|python_tag|>",
    OSLO_JSON,
    '{"name": "clock", "parameters": {',
    '"name"',
    "weather",
    "<tool",
    *'{}[]",:;\\ \na',
    "<function=weather>",
    "<parameter=city>",
    "</parameter>",
    "</function>",
    "<|tool_call_start|>[clock(",
    *"=')",
]
TRICKY = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
VALUES = st.recursive(
    TRICKY | st.integers() | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=3
)
CALLS = st.tuples(st.sampled_from(["weather", "clock"]), st.dictionaries(TRICKY, VALUES, max_size=2))


def structure_of(format, state="expected", parallel=True, streamed=False):
    tool_use = read_tool_use(TOOLS, "auto", parallel, format) if format else None
    return OutputStructure(state, tool_use, is_streamed=streamed)


def parse(structure, chunks):
    parser = OutputParser(structure)
    parsed = AssistantMessage.of([part for chunk in chunks for part in parser.feed(chunk)] + parser.feed("", last=True))
    return parsed.reasoning, parsed.content, [(call.name, call.arguments) for call in parsed.calls]


def is_json(text):
    try:
        json.loads(text)
    except ValueError:
        return False
    return True


def at_every_split(structure, text):
    whole = parse(structure, [text])
    assert parse(structure, text) == whole
    for split in range(len(text)):
        assert parse(structure, [text[:split], text[split:]]) == whole, split
    return whole


@pytest.mark.parametrize(
    ("format", "text", "content", "calls"),
    [
        (HERMES, f"Sure.\n\n<tool_call>\n{OSLO_JSON}\n</tool_call>\n", "Sure.", [OSLO]),
        (HERMES, f"<tool_call>{OSLO_JSON}", "", [OSLO]),
        (HERMES, f"<tool_call>{OSLO_JSON[:-1]}\n</tool_call><tool_call>{OSLO_JSON}</tool_call>", "", [OSLO, OSLO]),
        (HERMES, '<tool_call>{"arguments": {"city":"Oslo"}, "name": "weather"}</tool_call>Done', "Done", [OSLO]),
        (HERMES, '<tool_call>{"name": "weather", "arguments": "{\\"city\\": \\"Oslo\\"}"}</tool_call>', "", [OSLO]),
        (HERMES, '<tool_call>{"name": "clock"}</tool_call>', "", [("clock", "{}")]),
        (HERMES, f"<tool_call>[{OSLO_JSON}, {OSLO_JSON}]</tool_call>", "", [OSLO, OSLO]),
        (HERMES, "<tool_call>{'name': 'weather', 'arguments': {city: 'Oslo',},}</tool_call>", "", [OSLO]),
        (HERMES, '<tool_call>{"name": "a", "arguments": {"b": "1\n\\d"}}', "", [("a", '{"b": "1\\n\\\\d"}')]),
        (HERMES, '<tool_call>{"name": "a", "arguments": {"b": "a "b" c"}}', "", [("a", r'{"b": "a \"b\" c"}')]),
        (HERMES, '<tool_call>{"name": "a", "arguments": {"b": "{"c"}; d"}}', "", [("a", r'{"b": "{\"c\"}; d"}')]),
        (HERMES, '<tool_call>{"name": "a", "arguments": {"b": """c "d", e"""}}', "", [("a", r'{"b": "c \"d\", e"}')]),
        (PYTHONIC, "<|tool_call_start|>[a(b='''c''', d=\"\")]", "", [("a", '{"b": "c", "d": ""}')]),
        (XML, "<function=weather><parameter=city>Oslo</parameter></function>", "", [OSLO]),
        (
            XML,
            "<tool_call><function=a><parameter=b></parameter>!</parameter></function>",
            "",
            [("a", '{"b": "</parameter>!"}')],
        ),
        (
            PYTHONIC,
            "<|tool_call_start|>[a(b='it's', c=(None, True))]",
            "",
            [("a", '{"b": "it\'s", "c": [null, true]}')],
        ),
        (HARMONY, '<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{"city":"Oslo"}', "", [OSLO]),
        (LLAMA3, '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}', "", [OSLO]),
        (LLAMA3, f" {OSLO_JSON}; {OSLO_JSON}", "", [OSLO, OSLO]),
        (MISTRAL, f'[TOOL_CALLS] [{OSLO_JSON[:-1]}, "id": "abc"}}, {OSLO_JSON}]', "", [OSLO, OSLO]),
        (MISTRAL_ARGS, 'On it.[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}', "On it.", [OSLO]),
    ],
)
def test_calls_are_read_as_models_write_them(format, text, content, calls):
    assert at_every_split(structure_of(format), text) == ("", content, calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, "Use the <tool_call> tag, or <tool "),
        (HERMES, 'A <tool_call>\n{"name": broken}\n</tool_call> B'),
        (HERMES, OSLO_JSON),
        (HERMES, f"<tool_call>{OSLO_JSON[:-6]}"),
        (HERMES, '<tool_call>{"name": "weather", "arguments": {"days": NaN}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "weather", "city": "Oslo"}</tool_call>'),
        (HERMES, '<tool_call>{"name": "run", "arguments": {"code": "end = "}" + rest"}}</tool_call>'),
        (HERMES, '<tool_call>{"name": "weather", "arguments": {"city": ' + "[" * 200),
        (XML, "<tool_call>\n<function=weather>\n<parameter=city>\nOs"),
        (XML, "In <function=other></function> there is no tool."),
        (LLAMA3, ' {"name": "Ada", "parameters": {"age": 36}} is a person'),
        (LLAMA3, '{"answer": 42}'),
        (MISTRAL, "[TOOL_CALLS] [1, 2]"),
        (MISTRAL_ARGS, "[TOOL_CALLS]no marker follows"),
        (None, f" <thin <think>a</think> <tool_call>{OSLO_JSON}"),
    ],
)
def test_what_is_no_call_stays_content_unchanged(format, text):
    assert at_every_split(structure_of(format), text) == ("", text, [])


@pytest.mark.parametrize(
    ("state", "text", "expected"),
    [
        ("expected", "\n<think>\nHm <tool_call>.\n</think>\n\nYes", ("Hm <tool_call>.", "Yes", [])),
        ("open", f"Hm.</think><tool_call>{OSLO_JSON}</tool_call>", ("Hm.", "", [OSLO])),
        ("expected", f"<think>Hm.\n<tool_call>{OSLO_JSON}</tool_call>", ("Hm.", "", [OSLO])),
        ("open", f"Say <tool_call>{OSLO_JSON}? No.</think> Yes", (f"Say <tool_call>{OSLO_JSON}? No.", "Yes", [])),
        ("open", "Cut short </thi", ("Cut short </thi", "", [])),
        ("over", "<think>a</think>", ("", "<think>a</think>", [])),
    ],
)
def test_reasoning_goes_to_its_own_field(state, text, expected):
    assert at_every_split(structure_of(HERMES, state), text) == expected


@given(format=st.sampled_from(JSON_FORMATS), calls=st.lists(CALLS, min_size=1, max_size=3), parallel=st.booleans())
def test_any_calls_are_read_back_at_every_split(format, calls, parallel):
    expected = [(name, json.dumps(arguments)) for name, arguments in (calls if parallel else calls[:1])]
    assert at_every_split(structure_of(format, parallel=parallel), format.write(calls)) == ("", "", expected)


@pytest.mark.parametrize("format", FORMATS, ids=FORMAT_NAMES)
@given(text=TRICKY, state=st.sampled_from(["open", "expected", "over"]), parallel=st.booleans())
def test_any_text_reads_the_same_at_every_split(format, text, state, parallel):
    reasoning, content, calls = at_every_split(structure_of(format, state, parallel), text)
    assert all(isinstance(json.loads(arguments), dict) for _, arguments in calls)
    *streamed_texts, streamed_calls = at_every_split(structure_of(format, state, parallel, streamed=True), text)
    assert streamed_texts == [reasoning, content]
    assert [call for call in streamed_calls if is_json(call[1])] == calls
    if not calls and state == "over":
        assert (reasoning, content) == ("", text)


@pytest.mark.parametrize(
    ("format", "head"),
    [(HERMES, '<tool_call>{"name": "weather", "arguments": {"city": "'), (XML, "<function=weather><parameter=city>")],
    ids=["json", "xml"],
)
def test_arguments_are_streamed_as_they_are_written(format, head):
    parser = OutputParser(structure_of(format, streamed=True))
    assert parser.feed(head + "O") == [("call", "weather"), ("arguments", '{"city": "O')]
    assert parser.feed("sl") == [("arguments", "sl")]


@pytest.mark.parametrize("format", FORMATS, ids=FORMAT_NAMES)
def test_a_call_that_breaks_off_anywhere_is_content_and_is_never_completed(format):
    arguments = {"city": 'O"s\\lo', "days": [1, {"a": None, "b": "]"}], "hot": True}
    text = format.write([("weather", arguments)])
    for broken in (text[:cut] + garbage for cut in range(1, len(text)) for garbage in ("", " ?! ")):
        _, content, calls = parse(structure_of(format), broken)
        assert calls == [("weather", json.dumps(arguments))] or (content, calls) == (broken, [])
        _, streamed_content, streamed_calls = parse(structure_of(format, streamed=True), broken)
        assert streamed_content == content
        assert [call for call in streamed_calls if is_json(call[1])] == calls


@pytest.mark.parametrize(
    ("schema", "written", "value"),
    [
        ({"type": "string"}, "12", "12"),
        ({"type": "string"}, '  "a"\n', '  "a"\n'),
        ({"type": "integer"}, "12.0", 12),
        ({"type": "integer"}, "many", "many"),
        ({"type": "boolean"}, "True", True),
        ({"enum": ["1", "true"]}, "true", "true"),
        ({"type": ["string", "null"]}, "null", None),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "[1]", "[1]"),
        ({"$ref": "#/$defs/code"}, "150", "150"),
        ({"type": "object"}, "{'a': [None, 1e3]}", {"a": [None, 1000.0]}),
        ({}, "[1]", [1]),
    ],
)
def test_a_value_without_quotes_gets_the_type_of_its_schema(schema, written, value):
    parameters = {"properties": {"key": schema}, "$defs": {"code": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "f", "parameters": parameters}}]
    structure = OutputStructure("over", read_tool_use(tools, "auto", True, XML))
    expected = [("f", json.dumps({"key": value}))]
    assert at_every_split(structure, XML.write([("f", {"key": written})])) == ("", "", expected)


def test_a_call_within_truncated_reasoning_stays_reasoning():
    text = f"Maybe <tool_call>{OSLO_JSON}</tool_call>, or"
    assert OutputParser(structure_of(HERMES, "open")).feed(text, last=True, truncated=True) == [("reasoning", text)]


@pytest.mark.parametrize("format", FORMATS, ids=FORMAT_NAMES)
@pytest.mark.parametrize("filler", [" ", "\n<", "a"])
def test_the_text_that_waits_to_be_read_again_is_bounded(format, filler):
    """This bound keeps the parsing time linear in the output's length."""
    call = format.write([("weather", {"city": "Oslo"})])
    for cut in range(0, len(call), 5):
        parser = OutputParser(structure_of(format))
        for chunk in (call[:cut], *[filler * 500] * 4):
            parser.feed(chunk)
        assert cut + len(filler) * 2000 - parser._text.num_taken < 1000


@pytest.mark.parametrize("format", FORMATS, ids=FORMAT_NAMES)
def test_forced_calls_that_are_cut_anywhere_leave_no_markup_and_do_not_look_finished(format):
    text = format.write([("weather", {"city": "Oslo"})] * 2)
    for cut in range(len(text)):
        parser = OutputParser(OutputStructure("over", read_tool_use(TOOLS, "required", True, format)))
        parts = [part for character in text[:cut] for part in parser.feed(character)] + parser.feed("", last=True)
        assert (AssistantMessage.of(parts).content, parser.done) == ("", False), text[:cut]
