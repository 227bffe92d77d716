"""The validation of chat messages, which must be the same for `LLM` and for each route that takes them."""

import json

import pytest

from common_engine.frontend.chat.messages import TEXT_PARTS, plain_messages
from common_engine.support.errors import RequestError
from router.api.openai.chat import ChatBody
from router.api.openai.responses import ResponsesBody

USER = {"role": "user", "content": "Hi"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}
AUDIO = {"type": "input_audio", "input_audio": {"data": "", "format": "wav"}}


def parse_chat(messages):
    return ChatBody.parse(json.dumps({"messages": messages}).encode()).messages


@pytest.mark.parametrize("validate", [plain_messages, parse_chat])
@pytest.mark.parametrize(
    ("messages", "param", "cause"),
    [
        ([], "messages", "at least 1 item"),
        ("Hi", "messages", "list"),
        ([USER] * 10_001, "messages", "at most 10000"),
        ([USER, "Hi"], "messages[1]", "dictionary"),
        ([{"content": "Hi"}], "messages[0].role", "required"),
        ([USER | {"role": "narrator"}], "messages[0].role", "'assistant', not 'narrator'"),
        ([USER | {"role": "a" * 10**6}], "messages[0].role", "not 'aaa"),
        ([{"role": "user"}], "messages[0].content", "required"),
        ([USER | {"content": 5}], "messages[0].content", "a valid string or a valid list"),
        ([USER | {"content": ["a", AUDIO]}], "messages[0].content[1].type", "not 'input_audio'"),
        ([{"role": "system", "content": [IMAGE]}], "messages[0].content[0].type", "not 'image_url'"),
        ([USER | {"content": [{"type": "text"}]}], "messages[0].content[0].text", "required"),
        ([USER | {"content": [5] * 100_000}], "messages[0].content[0]", "string"),
        ([USER | {"audio": {"id": "a"}}], "messages[0].audio", "not supported"),
        ([USER | {"tool_call_id": 5}], "messages[0].tool_call_id", "string"),
        ([{"role": "assistant", "tool_calls": "a"}], "messages[0].tool_calls", "list"),
        (
            [{"role": "assistant", "tool_calls": [{"function": {"name": "a" * 257}}]}],
            "messages[0].tool_calls[0]",
            "256",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_names_the_field_and_the_cause(validate, messages, param, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        validate(messages)
    assert refusal.value.param == param
    assert str(refusal.value).startswith(param)
    assert len(str(refusal.value)) < 250


def test_what_clients_send_back_is_accepted_with_its_keys_in_order():
    call = {"id": 7, "function": {"name": "clock", "arguments": '{"zone'}}
    messages = [
        {"name": "Ada", "content": ["a", {"type": "input_text", "text": "b"}], "role": "user", "audio": None},
        {"role": "assistant", "content": None, "refusal": "No.", "tool_calls": "", "function_call": None},
        {"role": "assistant", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": None, "content": "Noon", "tool_calls": 5},
    ]
    plain = plain_messages(parse_chat(messages))
    assert plain == [
        {"name": "Ada", "content": "a\nb", "role": "user", TEXT_PARTS: ["a", "b"]},
        {"role": "assistant", "refusal": "No.", "content": "No."},
        {"role": "assistant", "content": "", "tool_calls": [call | {"id": "7", "type": "function"}]},
        {"role": "tool", "content": "Noon"},
    ]
    assert list(plain[0])[:3] == ["name", "content", "role"]


@pytest.mark.parametrize(
    ("items", "param", "cause"),
    [
        (5, "input", "a valid string or a valid list"),
        ([], "input", "at least 1 item"),
        ([USER, {"type": "item_reference"}], "input[1]", "not 'item_reference'"),
        ([{"type": "function_call"}], "input[0].name", "required"),
        ([{"type": "function_call_output", "output": [AUDIO]}], "input[0].output[0].type", "not 'input_audio'"),
    ],
)
def test_an_error_in_the_input_of_a_response_names_the_field_and_the_cause(items, param, cause):
    with pytest.raises(RequestError, match=cause) as refusal:
        ResponsesBody.parse(json.dumps({"input": items}).encode())
    assert refusal.value.param == param
