"""Brings chat messages into the plain form that templates expect."""

import contextlib
from collections.abc import Mapping
from typing import Any

from common_engine.frontend.json_limits import parse_json
from common_engine.support.errors import RequestError, brief

MAX_MESSAGES = 10_000
MAX_NAME_LENGTH = 256
Message = dict[str, Any]
# If a message's content came as a list, this key holds the texts of its parts, for templates that join them.
TEXT_PARTS = "text_parts"
_ROLES = ("system", "developer", "user", "assistant", "tool")


def plain_messages(messages: Any) -> list[Message]:
    """Content becomes a string, and a call's arguments an object."""
    if not (messages and isinstance(messages, list | tuple)):
        raise RequestError("messages must be a list, and not empty.", "messages")
    if len(messages) > MAX_MESSAGES:
        raise RequestError(f"There are more than the limit of {MAX_MESSAGES} messages.", "messages")
    plain = [plain_message(message, f"messages[{index}]") for index, message in enumerate(messages)]
    for message, given in zip(plain, messages, strict=True):
        if isinstance(given.get("content"), list):
            message[TEXT_PARTS] = [_part_text(part, "messages") for part in given["content"]]
    return plain


def plain_message(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and content.", where)
    if (role := message.get("role")) not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}, not {brief(role)}.", f"{where}.role")
    plain = {key: value for key, value in message.items() if value is not None and key != TEXT_PARTS}
    for key in plain.keys() & {"audio", "function_call"}:
        raise RequestError(f"{where}.{key} is not supported.", f"{where}.{key}")
    calls = plain.pop("tool_calls", None)
    if role == "assistant":
        plain.setdefault("content", plain.get("refusal", ""))
        if calls:
            plain["tool_calls"] = _calls(calls, f"{where}.tool_calls")
        if reasoning := plain.get("reasoning") or plain.get("reasoning_content"):
            plain["reasoning"] = plain["reasoning_content"] = reasoning  # templates know one name or the other
    if not isinstance(plain.get("tool_call_id", ""), str):
        raise RequestError(f"{where}.tool_call_id must be a string.", f"{where}.tool_call_id")
    return plain | {"content": plain_text(plain.get("content"), f"{where}.content")}


def plain_text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of text parts.", where)
    return "\n".join(_part_text(part, where) for part in content)


def _part_text(part: Any, where: str) -> str:
    if isinstance(part, str):
        return part
    kind = part.get("type") if isinstance(part, Mapping) else None
    if kind not in ("text", "input_text", "output_text", "reasoning_text", "refusal"):
        raise RequestError(f"{where} has a part of type {brief(kind)}. Only text parts are supported.", where)
    if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
        raise RequestError(f"{where} has a part with no text.", where)
    return text


def _calls(calls: Any, where: str) -> list[dict[str, Any]]:
    if not isinstance(calls, list):
        raise RequestError(f"{where} must be a list.", where)
    plain = []
    for index, call in enumerate(calls):
        function = call.get("function") if isinstance(call, Mapping) else None
        if not (isinstance(function, Mapping) and isinstance(function.get("name"), str)):
            raise RequestError(f"{where}[{index}] must be a call of a function, with its name.", f"{where}[{index}]")
        if len(function["name"]) > MAX_NAME_LENGTH:  # Some templates repeat it for every result.
            raise RequestError(f"{where}[{index}] has a name above {MAX_NAME_LENGTH} characters.", f"{where}[{index}]")
        arguments = function.get("arguments") or {}
        if isinstance(arguments, str):
            # Arguments that a model botched come back too, with the error that they caused.
            with contextlib.suppress(RequestError):
                arguments = parse_json(arguments, where)
        function = {"name": function["name"], "arguments": arguments}
        plain.append({"id": str(call.get("id") or ""), "type": "function", "function": function})
    return plain
