"""Anthropic's own client against /v1/messages. Its answers are compared with those of the equivalent chat."""

import anthropic
import pytest

from tests.support.cluster import baton_up
from tests.support.templates import TOOLS

HELLO = [{"role": "user", "content": "Hello"}]
GREEDY = {"model": "tiny", "max_tokens": 24, "extra_body": {"temperature": 0}}
THINKING = {"type": "enabled", "budget_tokens": 1024}


def as_anthropic_tool(tool):
    function = dict(tool["function"])
    schema = function.pop("parameters", {"type": "object", "properties": {}})
    return function | {"input_schema": schema}


ANTHROPIC_TOOLS = [as_anthropic_tool(tool) for tool in TOOLS]


def connect(api, **credentials):
    return anthropic.Anthropic(base_url=api.url, max_retries=0, **(credentials or {"api_key": "first-secret"}))


@pytest.fixture
def client(api):
    with connect(api) as client:
        yield client


@pytest.fixture
def scripted_client(scripted):
    with connect(scripted) as client:
        yield client


def streamed(client, **request):
    with client.messages.stream(**request) as stream:
        return stream.get_final_message()


def blocks(message):
    fields = {"type", "text", "thinking", "name", "input"}
    return [block.model_dump(include=fields) for block in message.content]


def test_a_message_has_the_text_and_the_usage_of_the_same_chat(api, client):
    system = [
        {"type": "text", "text": "x-anthropic-billing-header: cch=1"},
        {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}},
    ]
    chat = api.chat([{"role": "system", "content": "Be brief."}, *HELLO], temperature=0, max_tokens=24)
    whole = client.messages.create(system=system, messages=HELLO, **GREEDY)
    for message in (whole, streamed(client, system=system, messages=HELLO, **GREEDY)):
        assert blocks(message) == [{"type": "text", "text": chat["choices"][0]["message"]["content"]}]
        assert message.stop_reason == "max_tokens"
        assert message.usage.output_tokens == 24
        assert message.usage.input_tokens + message.usage.cache_read_input_tokens == chat["usage"]["prompt_tokens"]
    counted = client.messages.count_tokens(model="tiny", system=system, messages=HELLO)
    assert counted.input_tokens == chat["usage"]["prompt_tokens"]


def test_a_repeated_prompt_is_read_from_the_cache_and_a_stream_says_so_at_its_start(client):
    messages = [{"role": "user", "content": "A prompt that is long enough to fill several blocks. " * 4}]
    first = client.messages.create(messages=messages, **GREEDY).usage
    start, *_ = client.messages.create(messages=messages, stream=True, **GREEDY)
    assert first.cache_read_input_tokens == 0
    assert start.message.usage.cache_read_input_tokens == (first.input_tokens - 1) // 16 * 16
    assert start.message.usage.input_tokens + start.message.usage.cache_read_input_tokens == first.input_tokens


@pytest.mark.parametrize("thinking", [THINKING, {"type": "adaptive"}, {"type": "disabled"}, anthropic.omit])
def test_thinking_text_and_tool_calls_are_blocks_whole_and_streamed(scripted_client, thinking):
    request = GREEDY | {"messages": HELLO, "tools": ANTHROPIC_TOOLS, "thinking": thinking}
    # The scripted model writes its script only after a prompt that leaves thinking on.
    request["extra_body"] = {"temperature": 0, "chat_template_kwargs": {"enable_thinking": True}}
    expected = [
        {"type": "text", "text": "Looking it up."},
        {"type": "tool_use", "name": "weather", "input": {"city": "Oslo"}},
        {"type": "tool_use", "name": "clock", "input": {}},
    ]
    if thinking and thinking["type"] != "disabled":
        expected.insert(0, {"type": "thinking", "thinking": "It may rain."})
    for message in (scripted_client.messages.create(**request), streamed(scripted_client, **request)):
        assert blocks(message) == expected
        assert message.stop_reason == "tool_use"


@pytest.mark.parametrize("placement", ["local", "remote"])
def test_thinking_ends_at_its_budget_as_in_the_same_chat(scripted, scripted_client, placement):
    request = GREEDY | {"messages": HELLO, "tools": ANTHROPIC_TOOLS, "thinking": THINKING | {"budget_tokens": 1}}
    message = streamed(scripted_client, extra_headers={"x-baton-placement": placement}, **request)
    assert blocks(message)[:2] == [
        {"type": "thinking", "thinking": "It may"},
        {"type": "text", "text": "Looking it up."},
    ]
    chat = scripted.chat(HELLO, tools=TOOLS, temperature=0, thinking_token_budget=1, placement=placement)
    assert chat["choices"][0]["message"]["reasoning"] == "It may"


def test_a_model_whose_thinking_cannot_be_limited_still_answers(tiny_model, tmp_path):
    request = GREEDY | {"messages": HELLO, "thinking": THINKING | {"budget_tokens": 1}}
    with baton_up(tmp_path, tiny_model, prefill=0, served_model_name="tiny", reasoning_parser="qwen3") as (_, api):
        with connect(api) as client:
            assert client.messages.create(**request).usage.output_tokens > 1
        refusal = api.post("/v1/chat/completions", messages=HELLO, thinking_token_budget=1)
        assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "thinking_token_budget")


def test_a_conversation_with_tool_results_makes_the_prompt_of_the_same_chat(scripted, scripted_client):
    request = {"model": "tiny", "tools": ANTHROPIC_TOOLS, "thinking": THINKING}
    reply = scripted_client.messages.create(messages=HELLO, **GREEDY | request)
    first, second = (block.id for block in reply.content[2:])
    results = [
        {"type": "tool_result", "tool_use_id": first, "content": [{"type": "text", "text": "Sunny"}]},
        {"type": "tool_result", "tool_use_id": second, "content": "Broken", "is_error": True},
    ]
    messages = [*HELLO, {"role": "assistant", "content": reply.content}, {"role": "user", "content": results}]
    calls = [
        {"id": first, "function": {"name": "weather", "arguments": {"city": "Oslo"}}},
        {"id": second, "function": {"name": "clock", "arguments": {}}},
    ]
    chat = [
        *HELLO,
        {"role": "assistant", "reasoning": "It may rain.", "content": "Looking it up.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": first, "content": "Sunny"},
        {
            "role": "tool",
            "tool_call_id": second,
            "content": [{"type": "text", "text": t} for t in ("Error: ", "Broken")],
        },
    ]
    tools = [
        {"type": "function", "function": {key.replace("input_schema", "parameters"): tool[key] for key in tool}}
        for tool in ANTHROPIC_TOOLS
    ]
    expected = scripted.post("/tokenize", messages=chat, tools=tools).json()["count"]
    assert scripted_client.messages.count_tokens(messages=messages, **request).input_tokens == expected


def test_a_forced_tool_and_an_output_format_are_enforced(client):
    schema = {"type": "object", "properties": {"sure": {"const": True}}, "required": ["sure"]}
    schema["additionalProperties"] = False
    request = GREEDY | {"messages": HELLO, "max_tokens": 200}
    tools = [{"name": "confirm", "input_schema": schema}]
    called = client.messages.create(tools=tools, tool_choice={"type": "tool", "name": "confirm"}, **request)
    assert blocks(called) == [{"type": "tool_use", "name": "confirm", "input": {"sure": True}}]
    formatted = client.messages.create(output_config={"format": {"type": "json_schema", "schema": schema}}, **request)
    assert "".join(formatted.content[0].text.split()) == '{"sure":true}'


def test_a_stop_sequence_is_reported(scripted_client):
    message = scripted_client.messages.create(messages=HELLO, thinking=THINKING, stop_sequences=[" it"], **GREEDY)
    assert message.content[-1].text == "Looking"
    assert (message.stop_reason, message.stop_sequence) == ("stop_sequence", " it")


def test_a_final_message_of_the_assistant_is_continued(api, client):
    messages = [*HELLO, {"role": "assistant", "content": "Well,"}]
    chat = api.chat(messages, continue_final_message=True, temperature=0, max_tokens=24)
    assert (
        client.messages.create(messages=messages, **GREEDY).content[0].text == chat["choices"][0]["message"]["content"]
    )


def test_the_key_may_be_a_bearer_token_and_lists_the_models(api, client):
    with connect(api, auth_token="second-secret") as other:
        assert other.messages.count_tokens(model="tiny", messages=HELLO).input_tokens > 0
    assert [model.id for model in client.models.list()] == ["tiny", "alias"]


@pytest.mark.parametrize(
    ("change", "error_class", "error_type", "cause"),
    [
        ({"extra_headers": {"x-api-key": "wrong"}}, anthropic.AuthenticationError, "authentication_error", "x-api-key"),
        ({"model": "other"}, anthropic.NotFoundError, "not_found_error", "'other' does not exist"),
        ({"max_tokens": 0}, anthropic.BadRequestError, "invalid_request_error", "max_tokens"),
        (
            {"tools": [{"type": "web_search_20250305", "name": "web_search"}]},
            anthropic.BadRequestError,
            "invalid_request_error",
            "built-in tool 'web_search_20250305'",
        ),
        (
            {"messages": [{"role": "user", "content": [{"type": "document", "source": {}}]}]},
            anthropic.BadRequestError,
            "invalid_request_error",
            "messages[0].content[0].type",
        ),
    ],
)
def test_errors_have_anthropics_shape(client, change, error_class, error_type, cause):
    with pytest.raises(error_class) as raised:
        client.messages.create(**GREEDY | {"messages": HELLO} | change)
    assert raised.value.body["type"] == "error"
    assert raised.value.body["error"]["type"] == error_type
    assert cause in raised.value.body["error"]["message"]
