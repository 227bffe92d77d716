"""Checks what a router sends against OpenAI's published schema, whose file OPENAI_OPENAPI_JSON names."""

import functools
import json
import os
from pathlib import Path

import jsonschema

SCHEMA_FILE = os.environ.get("OPENAI_OPENAPI_JSON")
_BY_OBJECT = {
    "chat.completion": "CreateChatCompletionResponse",
    "chat.completion.chunk": "CreateChatCompletionStreamResponse",
    "text_completion": "CreateCompletionResponse",
    "response": "Response",
    "list": "ListModelsResponse",
    "model": "Model",
}


def _translate_nullable(node):
    """Rewrites the `nullable` keyword of OpenAPI 3.0, which JSON Schema does not know."""
    if isinstance(node, list):
        return [_translate_nullable(item) for item in node]
    if not isinstance(node, dict):
        return node
    translated = {key: _translate_nullable(value) for key, value in node.items()}
    return {"anyOf": [translated, {"type": "null"}]} if node.get("nullable") is True else translated


@functools.cache
def _components():
    return _translate_nullable(json.loads(Path(SCHEMA_FILE).read_bytes())["components"])


@functools.cache
def _event_schemas():
    names = (option["$ref"].rpartition("/")[2] for option in _components()["schemas"]["ResponseStreamEvent"]["anyOf"])
    return {_components()["schemas"][name]["properties"]["type"]["enum"][0]: name for name in names}


def _without_openais_own_nulls(body, streamed):
    """OpenAI's own service sends null in these places, though its schema does not allow it."""
    body = json.loads(json.dumps(body))
    if streamed and body.get("usage", {}) is None:
        del body["usage"]
    if body.get("object") != "text_completion":
        return body
    for choice in body["choices"]:
        if streamed and not choice["finish_reason"]:
            choice["finish_reason"] = "stop"
        if choice["logprobs"] and choice["logprobs"]["token_logprobs"][:1] == [None]:
            del choice["logprobs"]["token_logprobs"][0]
            del choice["logprobs"]["top_logprobs"][0]
    return body


def validate(body, *, streamed=False):
    if "sequence_number" in body:
        name = _event_schemas()[body["type"]]
    else:
        name = _BY_OBJECT[body["object"]] if "object" in body else "ErrorResponse"
    schema = {"$ref": f"#/components/schemas/{name}", "components": _components()}
    jsonschema.Draft202012Validator(schema).validate(_without_openais_own_nulls(body, streamed))
