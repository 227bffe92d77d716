"""Fits tools, earlier calls and their results to what a chat template can render."""

import hashlib
import json
from typing import Any

from common_engine.text.json_values import checked_json
from common_engine.text.messages import Message
from common_engine.text.tool_formats import HERMES, LLAMA3, ToolFormat
from common_engine.text.tools import MAX_TOOLS_CHARACTERS

_EXAMPLE = HERMES.write([("function name", '{"argument name": "value"}')])


def describe_tools(messages: list[Message], tools: list[Any], *, has_system_role: bool) -> list[Message]:
    """For a template that knows nothing of tools."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    guide = (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, write:\n{_EXAMPLE}\nYou will be told its result. Then answer the user in plain words."
    )
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{guide}"}, *rest]
    if has_system_role:
        return [{"role": "system", "content": guide}, *messages]
    return [first | {"content": f"{guide}\n\n{first['content']}"}, *rest]


def spell_out_calls(messages: list[Message]) -> list[Message]:
    """For the same templates: calls become the assistant's text, and a run of results one message of the user's."""
    spelt: list[Message] = []
    results: list[str] = []
    for message, following in zip(messages, [*messages[1:], {}], strict=True):
        if message["role"] == "tool":
            results.append(f"The function returned: {message['content']}")
            if following.get("role") != "tool":
                spelt.append({"role": "user", "content": "\n".join(results)})
                results = []
        elif "tool_calls" in message:
            functions = [call["function"] for call in message["tool_calls"]]
            calls = [(f["name"], checked_json(f["arguments"], "messages", MAX_TOOLS_CHARACTERS)) for f in functions]
            text = "\n".join(filter(None, (message["content"], HERMES.write(calls))))
            spelt.append({key: value for key, value in message.items() if key != "tool_calls"} | {"content": text})
        else:
            spelt.append(message)
    return spelt


def fit_history(messages: list[Message], format: ToolFormat) -> list[Message]:
    """For a template that renders calls itself, but refuses some that OpenAI's API allows."""
    if format is LLAMA3:
        return _one_call_each(messages)
    return messages if format is HERMES else [_with_short_ids(message) for message in messages]


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Each call gets a message of its own, just before its result."""
    fitted: list[Message] = []
    waiting: list[Message] = []
    by_id: dict[str, Message] = {}
    for message in [*messages, {"role": None}]:
        if message["role"] == "tool" and (caller := by_id.pop(message.get("tool_call_id", ""), None)):
            fitted += [dict(caller), message]
            caller.clear()
            continue
        fitted += filter(None, waiting)
        waiting = [{"role": "assistant", "content": "", "tool_calls": [call]} for call in message.get("tool_calls", ())]
        waiting[:1] = [message | {"tool_calls": first["tool_calls"]} for first in waiting[:1]]
        by_id = {caller["tool_calls"][0]["id"]: caller for caller in waiting}
        if message["role"] and not waiting:
            fitted.append(message)
    return fitted


def _with_short_ids(message: Message) -> Message:
    """Mistral's templates want ids of nine letters and digits."""

    def shorten(call_id: str) -> str:
        return hashlib.sha256(call_id.encode(errors="replace")).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": shorten(call["id"])} for call in message["tool_calls"]]}
    return (
        message | {"tool_call_id": shorten(message.get("tool_call_id", ""))} if message["role"] == "tool" else message
    )
