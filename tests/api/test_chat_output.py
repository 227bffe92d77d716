"""Stop strings and logprobs of a model that thinks, speaks and calls, through the router."""

import openai
import pytest

from tests.support.templates import TOOLS

HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def client(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="none", max_retries=0) as client:
        yield client


def test_logprobs_cover_the_content_alone(client):
    ask = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "temperature": 0, "logprobs": True}
    (choice,) = client.chat.completions.create(**ask).choices
    assert (bool(choice.message.reasoning), len(choice.message.tool_calls)) == (True, 2)
    assert "".join(entry.token for entry in choice.logprobs.content).strip() == choice.message.content
    chunks = [chunk.choices[0] for chunk in client.chat.completions.create(**ask, stream=True)]
    assert [entry for chunk in chunks[1:] for entry in chunk.logprobs.content] == choice.logprobs.content


def test_a_stop_string_within_the_thought_does_not_end_the_answer(client):
    ask = {"model": "tiny", "messages": HELLO, "tools": TOOLS, "temperature": 0}
    plain = client.chat.completions.create(**ask).choices[0].message
    stopped = client.chat.completions.create(**ask, stop=[plain.reasoning]).choices[0].message
    assert (stopped.reasoning, stopped.content) == (plain.reasoning, plain.content)
