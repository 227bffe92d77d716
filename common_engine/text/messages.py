"""Brings chat messages into the plain form that templates expect."""

from collections.abc import Mapping, Sequence
from typing import Any

from common_engine.errors import RequestError, brief

_ROLES = ("system", "user", "assistant")


def plain_messages(messages: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    if not messages:
        raise RequestError("messages is empty.", "messages")
    return [_plain(message, f"messages[{index}]") for index, message in enumerate(messages)]


def _plain(message: Mapping[str, Any], where: str) -> dict[str, Any]:
    if not isinstance(message, Mapping):
        raise RequestError(f"{where} must be an object with a role and content.", where)
    if (role := message.get("role")) not in _ROLES:
        raise RequestError(f"{where}.role must be one of {', '.join(_ROLES)}, not {brief(role)}.", f"{where}.role")
    plain = {key: value for key, value in message.items() if value is not None}
    return plain | {"content": _text(message.get("content"), f"{where}.content")}


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list):
        raise RequestError(f"{where} must be a string or a list of text parts.", where)
    for part in content:
        if not isinstance(part, Mapping) or part.get("type") != "text" or not isinstance(part.get("text"), str):
            kind = part.get("type") if isinstance(part, Mapping) else part
            raise RequestError(f"{where} has a part of type {brief(kind)}. Only text parts are supported.", where)
    return "\n".join(part["text"] for part in content)
