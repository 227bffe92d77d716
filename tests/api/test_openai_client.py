"""The official client, unchanged but for its base URL."""

from typing import Literal

import openai
import pydantic
import pytest
from openai.lib.streaming.chat import ChatCompletionStreamState

from baton import LLM, SamplingParams
from tests.support.templates import CLOCK, TOOLS, WEATHER

HELLO = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": "What is the weather in Oslo?"}]
SEEDED = {"model": "tiny", "messages": HELLO, "seed": 1}
FLAT_TOOLS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]
CALLS = [("weather", '{"city": "Oslo"}'), ("clock", "{}")]


class Place(pydantic.BaseModel):
    city: Literal["Oslo", "Lima"]
    floor: int | None = pydantic.Field(ge=0, le=99)


class Trip(pydantic.BaseModel):
    stops: list[Place] = pydantic.Field(min_length=1, max_length=3)


def test_chat_streams_join_to_the_whole_response(api, connect):
    client = connect(api)
    request = SEEDED | {"n": 2, "max_completion_tokens": 30, "logprobs": True, "top_logprobs": 2}
    whole = client.chat.completions.create(**request)
    chunks = [c for chunk in client.chat.completions.create(stream=True, **request) for c in chunk.choices]
    for choice in whole.choices:
        own = [chunk for chunk in chunks if chunk.index == choice.index]
        assert "".join(chunk.delta.content or "" for chunk in own) == choice.message.content
        assert [entry for chunk in own[1:] for entry in chunk.logprobs.content] == choice.logprobs.content
        assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}


def test_parse_gives_a_pydantic_model(api, connect):
    client = connect(api)
    trip = client.chat.completions.parse(response_format=Trip, **SEEDED).choices[0].message.parsed
    assert isinstance(trip, Trip)
    with client.chat.completions.stream(response_format=Trip, **SEEDED) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == trip
    assert (
        client.responses.parse(model="tiny", input=HELLO, text_format=Trip, extra_body={"seed": 1}).output_parsed
        == trip
    )


def test_a_forced_tool_makes_a_round_trip(api, connect):
    client = connect(api)
    tools = [openai.pydantic_function_tool(Place)]
    first = client.chat.completions.parse(tools=tools, tool_choice="required", parallel_tool_calls=False, **SEEDED)
    (call,) = first.choices[0].message.tool_calls
    assert isinstance(call.function.parsed_arguments, Place)
    history = [*HELLO, first.choices[0].message, {"role": "tool", "tool_call_id": call.id, "content": "Rain"}]
    second = client.chat.completions.create(model="tiny", messages=history, tools=tools, max_tokens=4)
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens - 32
    assert second.usage.prompt_tokens > first.usage.total_tokens


def test_reasoning_text_and_parallel_calls_stream_as_they_are_returned(scripted, connect):
    client = connect(scripted)
    whole = client.chat.completions.create(tools=TOOLS, **SEEDED)
    stream = ChatCompletionStreamState()
    deltas = []
    for chunk in client.chat.completions.create(tools=TOOLS, stream=True, **SEEDED):
        stream.handle_chunk(chunk)
        deltas += [call.function.arguments for call in chunk.choices[0].delta.tool_calls or ()]
    assert deltas == ['{"ci', 'ty": "Os', 'lo"}', "{}"]
    for choice in (whole.choices[0], stream.get_final_completion().choices[0]):
        message = choice.message
        assert (message.reasoning, message.reasoning_content) == ("It may rain.",) * 2
        assert message.content == "Looking it up."
        assert choice.finish_reason == "tool_calls"
        assert [(call.function.name, call.function.arguments) for call in message.tool_calls] == CALLS
    assert whole.usage.completion_tokens_details.reasoning_tokens == 4


def test_one_call_ends_the_output_if_calls_may_not_be_parallel(scripted, connect):
    (choice,) = connect(scripted).chat.completions.create(tools=TOOLS, parallel_tool_calls=False, **SEEDED).choices
    assert [call.function.name for call in choice.message.tool_calls] == ["weather"]
    assert choice.finish_reason == "tool_calls"


def test_a_schema_applies_only_after_the_reasoning(scripted, connect):
    client = connect(scripted)
    message = client.chat.completions.parse(response_format=Place, **SEEDED).choices[0].message
    assert message.reasoning == "It may rain."
    assert type(message.parsed) is Place
    message = client.chat.completions.parse(response_format=Place, reasoning_effort="none", **SEEDED).choices[0].message
    assert not hasattr(message, "reasoning")
    assert type(message.parsed) is Place


def test_responses_stream_typed_events_and_take_their_own_output_back(scripted, api, connect):
    client = connect(scripted)
    # One token of the script holds two markers, and no grammar allows that token.
    tools = [tool | {"strict": False} for tool in FLAT_TOOLS]
    request = {"model": "tiny", "input": "Weather?", "instructions": "Help.", "tools": tools}
    with client.responses.stream(**request) as stream:
        events = list(stream)
        streamed = stream.get_final_response()
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert (
        "".join(e.delta for e in events if e.type == "response.function_call_arguments.delta") == '{"city": "Oslo"}{}'
    )
    for response in (client.responses.create(**request), streamed):
        reasoning, _, *calls = response.output
        assert reasoning.content[0].text == "It may rain."
        assert response.output_text == "Looking it up."
        assert [(call.name, call.arguments) for call in calls] == CALLS
        assert response.status == "completed"

    results = [{"type": "function_call_output", "call_id": call.call_id, "output": "Rain"} for call in calls]
    items = [{"role": "user", "content": "Weather?"}, *client.responses.create(**request).output, *results]
    again = connect(api).responses.create(**request | {"input": items, "max_output_tokens": 16, "temperature": 0})
    nested = [tool | {"function": tool["function"] | {"strict": False}} for tool in TOOLS]
    tool_calls = [{"id": "a", "function": {"name": name, "arguments": arguments}} for name, arguments in CALLS]
    history = [
        {"role": "assistant", "content": "Looking it up.", "tool_calls": tool_calls},
        *[{"role": "tool", "content": "Rain"}] * 2,
    ]
    chat = api.chat(
        [{"role": "system", "content": "Help."}, items[0], *history], tools=nested, max_tokens=16, temperature=0
    )
    assert again.usage.input_tokens == chat["usage"]["prompt_tokens"]
    assert again.output_text == chat["choices"][0]["message"]["content"]
    assert again.status == "incomplete"
    assert again.incomplete_details.reason == "max_output_tokens"


def test_errors_have_their_types(api, connect):
    client = connect(api)
    assert [model.id for model in client.models.list()] == ["tiny", client.models.retrieve("alias").id]
    with pytest.raises(openai.AuthenticationError):
        connect(api, "wrong").models.list()
    with pytest.raises(openai.NotFoundError):
        client.chat.completions.create(model="gpt-4", messages=HELLO)
    with pytest.raises(openai.BadRequestError) as refusal:
        client.chat.completions.create(max_tokens=10**6, stream=True, **SEEDED)
    assert refusal.value.code == "context_length_exceeded"
    with pytest.raises(openai.BadRequestError, match="was not stored"):
        client.responses.create(model="tiny", input="Hi", previous_response_id="resp_1")
    with pytest.raises(openai.LengthFinishReasonError):
        client.chat.completions.parse(response_format=Trip, max_tokens=3, **SEEDED)


def test_a_small_model_that_must_call_does_not_call_for_ever(real_model):
    llm = LLM(real_model, kv_cache_size="16MiB")
    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    params = SamplingParams(temperature=0, max_tokens=120)
    (output,) = llm.chat(question, params, use_tqdm=False, tools=TOOLS[:1], tool_choice="required")[0].outputs
    assert [(call.name, call.arguments) for call in output.tool_calls] == CALLS[:1]
    assert output.text == ""
