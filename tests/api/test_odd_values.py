"""Each value in a working request is replaced with odd ones, which reaches deeper than a fuzzer does."""

import json

import pytest

from tests.support.templates import TOOLS, WEATHER

ODD = [None, True, -1, 10**30, 0.5, float("nan"), "", "\0é", [], [[]], [None], {}, {"type": []}]
CALL = {"id": "a", "type": "function", "function": {"name": "clock", "arguments": "{}"}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": "a", "reasoning": "b", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "c"},
]
ITEMS = [
    {"type": "message", "role": "user", "content": "Hi"},
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": "b"}]},
    {"type": "function_call", "call_id": "a", "name": "clock", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "a", "output": "c"},
]
SAMPLING = {
    "temperature": 1,
    "top_k": 1,
    "seed": 1,
    "stop": ["a"],
    "logit_bias": {"1": 1},
    "min_tokens": 0,
    "priority": 0,
}
ALLOWED = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:1]}}
FORMAT = {"type": "json_schema", "name": "a", "schema": {"type": "object"}}
CUSTOM = {"type": "custom", "name": "b", "format": {"type": "grammar", "syntax": "regex", "definition": "c"}}
BODIES = [
    ("/v1/completions", {"prompt": [[5]], "echo": True, "logprobs": 1, "prompt_logprobs": 1, "n": 1, **SAMPLING}),
    ("/v1/completions", {"prompt": "a", "structured_outputs": {"choice": ["a"], "disable_fallback": True}}),
    ("/v1/chat/completions", {"messages": MESSAGES, "tools": TOOLS[:1], "tool_choice": ALLOWED, "echo": True}),
    (
        "/v1/chat/completions",
        {
            "messages": MESSAGES[:1],
            "response_format": {"type": "json_schema", "json_schema": FORMAT},
            "chat_template_kwargs": {"a": 1},
        },
    ),
    (
        "/v1/responses",
        {
            "input": ITEMS,
            "tools": [{"type": "function", **WEATHER}],
            "text": {"format": FORMAT},
            "tool_choice": {"type": "function", "name": "weather"},
        },
    ),
    (
        "/v1/responses",
        {
            "input": [{"type": "custom_tool_call", "name": "b", "namespace": "a", "input": "c"}],
            "tools": [{"type": "namespace", "name": "a", "description": "b", "tools": [CUSTOM]}],
            "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": [{"type": "custom", "name": "b"}]},
        },
    ),
    ("/tokenize", {"messages": MESSAGES[:1], "return_token_strs": True}),
    ("/detokenize", {"tokens": [5]}),
]


def variants(value):
    yield from ODD
    if isinstance(value, dict):
        for key, child in value.items():
            yield {other: kept for other, kept in value.items() if other != key}
            yield from (value | {key: changed} for changed in variants(child))
    elif isinstance(value, list):
        for index, child in enumerate(value):
            yield from ([*value[:index], changed, *value[index + 1 :]] for changed in variants(child))


@pytest.mark.parametrize(("path", "body"), BODIES, ids=[f"{path} {index}" for index, (path, _) in enumerate(BODIES)])
def test_no_value_gives_a_server_error(api, path, body):
    short = {"max_output_tokens" if "responses" in path else "max_tokens": 1}
    assert api.post(path, **body, **short).status_code == 200
    for variant in variants(body):
        sent = json.dumps(variant | short if isinstance(variant, dict) else variant)
        response = api.http.post(path, content=sent)
        assert response.status_code in (200, 400), sent
