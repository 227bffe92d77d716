"""Stop strings and logprobs of a model that writes reasoning, content and tool calls, through the router."""

import openai
import pytest

from tests.support.templates import TOOLS

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_logprobs_cover_the_content_alone(client):
    request = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "temperature": 0, "logprobs": True}
    (choice,) = client.chat.completions.create(**request).choices
    assert choice.message.reasoning
    assert len(choice.message.tool_calls) == 2
    assert "".join(entry.token for entry in choice.logprobs.content).strip() == choice.message.content
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**request, stream=True)]
    assert [entry for chunk in chunks[1:] for entry in chunk.logprobs.content] == choice.logprobs.content


def test_a_stop_string_within_the_reasoning_does_not_end_the_output(client):
    request = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "temperature": 0}
    plain = client.chat.completions.create(**request).choices[0].message
    stopped = client.chat.completions.create(**request, stop=[plain.reasoning]).choices[0].message
    assert stopped.reasoning == plain.reasoning
    assert stopped.content == plain.content
