import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from common_engine.text.answer import Answer, AnswerShape
from common_engine.text.answer_parser import AnswerParser
from common_engine.text.tool_formats import HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS
from common_engine.text.tools import read_tool_use
from tests.support.templates import TOOLS

FORMATS = [HERMES, LLAMA3, MISTRAL, MISTRAL_ARGS]
OSLO = ("weather", '{"city": "Oslo"}')
OSLO_JSON = '{"name": "weather", "arguments": {"city": "Oslo"}}'
FRAGMENTS = [
    *("<think>", "</think>", "<tool_call>", "</tool_call>", "[TOOL_CALLS]", "[ARGS]", "<|python_tag|>", OSLO_JSON),
    *('{"name": "clock", "parameters": {', '"name"', "weather", "<tool", *'{}[]",:;\\ \na'),
]
TRICKY = st.lists(st.sampled_from(FRAGMENTS), max_size=12).map("".join)
VALUES = st.recursive(
    TRICKY | st.integers() | st.none(), lambda inner: st.lists(inner) | st.dictionaries(TRICKY, inner), max_leaves=3
)
CALLS = st.tuples(st.sampled_from(["weather", "clock"]), st.dictionaries(TRICKY, VALUES, max_size=2).map(json.dumps))


def shape_of(format, thinking="expected", parallel=True):
    return AnswerShape(thinking, format and read_tool_use(TOOLS, "auto", parallel, format))


def parse(shape, pieces):
    parser = AnswerParser(shape)
    answer = Answer.of([part for piece in pieces for part in parser.feed(piece)] + parser.feed("", last=True))
    return answer.reasoning, answer.content, [(call.name, call.arguments) for call in answer.calls]


def at_every_split(shape, text):
    whole = parse(shape, [text])
    assert parse(shape, text) == whole
    for split in range(len(text)):
        assert parse(shape, [text[:split], text[split:]]) == whole, split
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
        (HERMES, f"<tool_call>{OSLO_JSON[:-6]}", "", [("weather", '{"city": "O')]),
        (LLAMA3, '<|python_tag|>{"type": "function", "name": "weather", "parameters": {"city": "Oslo"}}', "", [OSLO]),
        (LLAMA3, f" {OSLO_JSON}; {OSLO_JSON}", "", [OSLO, OSLO]),
        (MISTRAL, f'[TOOL_CALLS] [{OSLO_JSON[:-1]}, "id": "abc"}}, {OSLO_JSON}]', "", [OSLO, OSLO]),
        (MISTRAL_ARGS, 'On it.[TOOL_CALLS]weather[CALL_ID]a1[ARGS]{"city": "Oslo"}', "On it.", [OSLO]),
    ],
)
def test_calls_are_read_as_models_write_them(format, text, content, calls):
    assert at_every_split(shape_of(format), text) == ("", content, calls)


@pytest.mark.parametrize(
    ("format", "text"),
    [
        (HERMES, "Use the <tool_call> tag, or <tool "),
        (HERMES, 'A <tool_call>\n{"name": broken}\n</tool_call> B'),
        (HERMES, OSLO_JSON),
        (LLAMA3, ' {"name": "Ada", "parameters": {"age": 36}} is a person'),
        (LLAMA3, '{"answer": 42}'),
        (MISTRAL, "[TOOL_CALLS] [1, 2]"),
        (MISTRAL_ARGS, "[TOOL_CALLS]no marker follows"),
        (None, f" <thin <think>a</think> <tool_call>{OSLO_JSON}"),
    ],
)
def test_what_is_no_call_stays_content_unchanged(format, text):
    assert at_every_split(shape_of(format), text) == ("", text, [])


@pytest.mark.parametrize(
    ("thinking", "text", "expected"),
    [
        ("expected", "\n<think>\nHm <tool_call>.\n</think>\n\nYes", ("Hm <tool_call>.", "Yes", [])),
        ("open", f"Hm.</think><tool_call>{OSLO_JSON}</tool_call>", ("Hm.", "", [OSLO])),
        ("open", "Cut short </thi", ("Cut short </thi", "", [])),
        ("over", "<think>a</think>", ("", "<think>a</think>", [])),
    ],
)
def test_a_thought_goes_to_its_own_field(thinking, text, expected):
    assert at_every_split(shape_of(HERMES, thinking), text) == expected


@given(format=st.sampled_from(FORMATS), calls=st.lists(CALLS, min_size=1, max_size=3), parallel=st.booleans())
def test_any_calls_are_read_back_at_every_split(format, calls, parallel):
    expected = calls if parallel else calls[:1]
    assert at_every_split(shape_of(format, parallel=parallel), format.write(calls)) == ("", "", expected)


@pytest.mark.parametrize("format", FORMATS, ids=["hermes", "llama3", "mistral", "mistral args"])
@given(text=TRICKY, thinking=st.sampled_from(["open", "expected", "over"]), parallel=st.booleans())
def test_any_text_reads_the_same_at_every_split(format, text, thinking, parallel):
    reasoning, content, calls = at_every_split(shape_of(format, thinking, parallel), text)
    if not calls and thinking == "over" and "<|python_tag|>" not in text:
        assert (reasoning, content) == ("", text)


def test_arguments_are_passed_on_as_they_are_written():
    parser = AnswerParser(shape_of(HERMES))
    assert parser.feed('<tool_call>{"name": "weather", "arguments": {"ci') == [
        ("call", "weather"),
        ("arguments", '{"ci'),
    ]
    assert parser.feed('ty": ') == [("arguments", 'ty": ')]


@pytest.mark.parametrize("format", FORMATS, ids=["hermes", "llama3", "mistral", "mistral args"])
def test_forced_calls_that_are_cut_anywhere_leave_no_markup_and_do_not_look_finished(format):
    text = format.write([OSLO, OSLO])
    for cut in range(len(text)):
        parser = AnswerParser(AnswerShape("over", read_tool_use(TOOLS, "required", True, format)))
        parts = [part for character in text[:cut] for part in parser.feed(character)] + parser.feed("", last=True)
        assert (Answer.of(parts).content, parser.done) == ("", False), text[:cut]
