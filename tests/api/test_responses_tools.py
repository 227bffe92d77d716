"""The tools that /v1/responses has and chat lacks, as Codex sends them."""

import json

import pytest

from router.api.openai.responses_tools import CustomInputParser
from tests.support.templates import CLOCK, WEATHER

TEXT = 'a "b"\né🙂\\'
PATCH = {"type": "custom", "name": "patch", "format": {"type": "grammar", "syntax": "regex", "definition": 'a "b"\né'}}
HOME = {"type": "namespace", "name": "home", "description": "At home.", "tools": [{"type": "function", **CLOCK}]}
TOOLS = [{"type": "web_search"}, {"type": "function", **WEATHER}, PATCH, HOME]
UNENFORCEABLE = {"type": "function", "name": "a", "strict": True, "parameters": {"not": {"required": ["a"]}}}
REQUEST = {"model": "tiny", "input": "Hi", "tools": TOOLS, "temperature": 0}


def respond(api, **fields):
    return api.post("/v1/responses", **{"input": "Hi", "temperature": 0} | fields)


def test_a_custom_tool_is_called_with_text_and_a_built_in_one_is_left_out(scripted, connect):
    client = connect(scripted)
    request = REQUEST | {"tool_choice": {"type": "custom", "name": "patch"}}
    with client.responses.stream(**request) as stream:
        deltas = [event.delta for event in stream if event.type == "response.custom_tool_call_input.delta"]
        streamed = stream.get_final_response()
    assert "".join(deltas) == 'a "b"\né'
    for response in (streamed, client.responses.create(**request)):
        call = response.output[-1]
        assert call.type == "custom_tool_call"
        assert call.name == "patch"
        assert call.input == 'a "b"\né'
        assert [tool.type for tool in response.tools] == ["function", "custom", "namespace"]


def test_a_call_in_a_namespace_names_it(scripted):
    call = respond(scripted, tools=TOOLS, tool_choice={"type": "function", "name": "clock"}).json()["output"][-1]
    assert call["type"] == "function_call"
    assert call["namespace"] == "home"
    assert call["name"] == "clock"
    assert call["arguments"] == "{}"


def test_the_model_sees_these_tools_and_their_calls_as_functions(api):
    items = [
        {"role": "user", "content": "Hi"},
        {"type": "custom_tool_call", "call_id": "a", "name": "say", "input": TEXT},
        {"type": "function_call", "call_id": "b", "namespace": "home", "name": "clock", "arguments": "{}"},
        {"type": "custom_tool_call_output", "call_id": "a", "output": "Said"},
        {"type": "function_call_output", "call_id": "b", "output": "Noon"},
    ]
    tools = [{"type": "custom", "name": "say"}, HOME | {"tools": [{"type": "function", "name": "clock"}]}]
    one_string = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
    functions = [{"name": "say", "parameters": one_string}, {"name": "home__clock", "description": "At home."}]
    calls = [
        {"id": "a", "function": {"name": "say", "arguments": json.dumps({"input": TEXT})}},
        {"id": "b", "function": {"name": "home__clock", "arguments": "{}"}},
    ]
    results = [{"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]} for item in items[3:]]
    messages = [items[0], {"role": "assistant", "tool_calls": calls}, *results]
    chat = api.chat(messages, tools=[{"type": "function", "function": each} for each in functions], max_tokens=1)
    response = respond(api, input=items, tools=tools, max_output_tokens=1).json()
    assert response["usage"]["input_tokens"] == chat["usage"]["prompt_tokens"]


@pytest.mark.parametrize(("strict", "city"), [({}, "Rome"), ({"strict": None}, "Rome"), ({"strict": False}, "Oslo")])
def test_a_tool_is_strict_unless_it_says_otherwise(scripted, strict, city):
    # The model wants to say Oslo. The second property has a keyword that cannot be enforced.
    properties = {"city": {"const": "Rome"}, "days": {"uniqueItems": True, "const": []}}
    tool = {"type": "function", "name": "weather", "parameters": {"properties": properties, "required": ["city"]}}
    output = respond(scripted, tools=[tool | strict], parallel_tool_calls=False).json()["output"]
    assert json.loads(output[-1]["arguments"])["city"] == city


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"tools": [TOOLS[0], HOME | {"tools": [PATCH | {"name": "a b"}]}]}, "tools[1].tools[0]", "needs a name"),
        ({"tools": [TOOLS[0], UNENFORCEABLE]}, "tools", "'#/not' in tools[1].parameters"),
        ({"tools": [PATCH | {"format": PATCH["format"] | {"definition": r"(a)\1"}}]}, "tools", "back-reference"),
        ({"tools": [{"type": "funktion"}]}, "tools[0]", "funktion"),
        ({"tools": [{"type": "function", "function": CLOCK}]}, "tools[0]", "beside `type`"),
        ({"tools": TOOLS, "tool_choice": TOOLS[0]}, "tool_choice", "no built-in tools"),
    ],
)
def test_a_refusal_names_the_field_in_the_request(api, fields, param, words):
    error = respond(api, **fields).json()["error"]
    assert error["param"] == param
    assert words in error["message"]


@pytest.mark.parametrize("ensure_ascii", [False, True])
def test_a_custom_input_is_the_same_wherever_its_text_is_cut(ensure_ascii):
    arguments = json.dumps({"input": TEXT}, ensure_ascii=ensure_ascii)
    for cut in range(len(arguments)):
        parser = CustomInputParser()
        assert parser.add(arguments[:cut]) + parser.add(arguments[cut:]) == TEXT
