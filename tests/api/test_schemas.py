"""Checks Baton's responses against OpenAI's schema, and fuzzes its routes with Baton's own schema."""

import hypothesis
import jsonschema
import pytest
import schemathesis

from tests.support import openai_schema
from tests.support.templates import CLOCK, TOOLS, WEATHER

needs_schema = pytest.mark.skipif(not openai_schema.SCHEMA_FILE, reason="OPENAI_OPENAPI_JSON is not set")
CHAT = {"path": "/v1/chat/completions", "messages": [{"role": "user", "content": "Hello"}]}
RESPONSE = {"path": "/v1/responses", "input": "Hello"}
USAGE = {"stream_options": {"include_usage": True}}
FLAT_TOOLS = [{"type": "function", **function} for function in (WEATHER, CLOCK)]
FORMAT = {"type": "json_schema", "name": "place", "schema": WEATHER["parameters"]}
CUSTOM = {"type": "custom", "name": "say", "format": {"type": "grammar", "syntax": "regex", "definition": "yes|no"}}
NAMESPACE = {"type": "namespace", "name": "home", "description": "At home.", "tools": [CUSTOM, *FLAT_TOOLS]}
WORKING = {"prompt": "Hello", "input": "Hello", "messages": CHAT["messages"], "tokens": [5]}
REQUESTS = [
    {"prompt": ["Hello", "world"], "n": 2, "max_tokens": 3, "stop": "may", **USAGE},
    {"prompt": "Hello world", "echo": True, "logprobs": 2, "stream_options": {"continuous_usage_stats": True}},
    {"prompt": [5, 6], "echo": True, "logprobs": 0, "max_tokens": 0},
    CHAT | {"n": 2, "logprobs": True, "top_logprobs": 2, "max_tokens": 6, "prompt_logprobs": 1, **USAGE},
    CHAT | {"tools": TOOLS, "return_token_ids": True},
    CHAT | {"tools": TOOLS, "tool_choice": TOOLS[1]},
    RESPONSE | {"tools": FLAT_TOOLS, "top_logprobs": 2, "metadata": {"a": "b"}, "reasoning": {"effort": "low"}},
    RESPONSE | {"tools": FLAT_TOOLS, "tool_choice": {"type": "function", "name": "clock"}},
    RESPONSE | {"tools": FLAT_TOOLS, "max_output_tokens": 10},
    RESPONSE | {"text": {"format": FORMAT}, "instructions": "Help."},
    RESPONSE | {"tools": [NAMESPACE, {"type": "web_search"}], "tool_choice": {"type": "custom", "name": "say"}},
    RESPONSE | {"logit_bias": {2: 100}},
]


@needs_schema
@pytest.mark.parametrize("index", range(len(REQUESTS)))
def test_every_response_and_event_fits_openais_schema(scripted, index):
    response = scripted.post(seed=1, **REQUESTS[index])
    assert response.status_code == 200, response.text
    openai_schema.validate(response.json())
    for event in scripted.events(seed=1, **REQUESTS[index]):
        if event != "[DONE]":
            openai_schema.validate(event, streamed=True)


@needs_schema
def test_models_and_errors_fit_openais_schema_and_the_check_can_fail(scripted):
    for path in ("/v1/models", "/v1/models/tiny", "/v1/models/other"):
        openai_schema.validate(scripted.http.get(path).json())
    with pytest.raises(jsonschema.ValidationError):
        openai_schema.validate(scripted.post(**RESPONSE).json() | {"output": [{"type": "message"}]})


@pytest.mark.parametrize(
    ("path", "field"),
    [
        ("/v1/chat/completions", "messages"),
        ("/v1/completions", "prompt"),
        ("/v1/responses", "input"),
        ("/v1/messages", "messages"),
        ("/tokenize", "prompt"),
        ("/detokenize", "tokens"),
    ],
)
def test_schemathesis_finds_no_server_error(scripted, path, field):
    operation = schemathesis.openapi.from_url(f"{scripted.url}/openapi.json")[path]["POST"]
    statuses = []
    length_field = {"/v1/responses": "max_output_tokens", "/v1/messages": "max_tokens"}.get(
        path, "max_completion_tokens"
    )

    @hypothesis.settings(max_examples=40, phases=[hypothesis.Phase.generate])
    @hypothesis.given(hypothesis.strategies.one_of(*map(operation.as_strategy, schemathesis.GenerationMode)))
    def send(case):
        if isinstance(case.body, dict):
            case.body.pop("model", None)  # Otherwise nearly every case would end as a 404.
            case.body[length_field] = 4
            if len(statuses) % 2:  # Otherwise few cases would reach an engine.
                case.body |= {key: value for key, value in WORKING.items() if key in case.body}
        if len(statuses) == 20:  # This makes sure that one case is valid, whatever the fuzzer generates.
            case.body = {field: WORKING[field], length_field: 4}
            case.media_type = "application/json"
        response = case.call()
        statuses.append(response.status_code)
        assert response.status_code < 500, response.text

    send()
    assert set(statuses) >= {200, 400}
