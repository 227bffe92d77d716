"""The content blocks of Anthropic's messages, and their conversion to the messages of a chat."""

import re
from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal, NotRequired

from pydantic import Field
from typing_extensions import TypedDict

from common_engine.frontend.chat.messages import MAX_MESSAGES, MAX_NAME_LENGTH
from router.api.interface import Json
from router.api.openai.protocol import FAIL_FAST

_BY_TYPE = Field(discriminator="type")


class TextBlock(TypedDict):
    type: Literal["text"]
    text: str


class Base64ImageSource(TypedDict):
    type: Literal["base64"]
    media_type: Literal["image/jpeg", "image/png", "image/gif", "image/webp"]
    data: str


class UrlImageSource(TypedDict):
    type: Literal["url"]
    url: str


class ImageBlock(TypedDict):
    type: Literal["image"]
    source: Annotated[Base64ImageSource | UrlImageSource, _BY_TYPE]


class ToolResultBlock(TypedDict):
    type: Literal["tool_result"]
    tool_use_id: str
    content: NotRequired[str | Annotated[list[Annotated[TextBlock | ImageBlock, _BY_TYPE]], FAIL_FAST] | None]
    is_error: NotRequired[bool | None]


class ToolUseBlock(TypedDict):
    type: Literal["tool_use"]
    id: str
    name: Annotated[str, Field(max_length=MAX_NAME_LENGTH)]
    input: dict[str, Any]


class ThinkingBlock(TypedDict):
    type: Literal["thinking"]
    thinking: str


class RedactedThinkingBlock(TypedDict):
    """Only Anthropic's servers can decrypt one, so it is left out of the prompt."""

    type: Literal["redacted_thinking"]


UserBlock = Annotated[TextBlock | ImageBlock | ToolResultBlock, _BY_TYPE]
AssistantBlock = Annotated[TextBlock | ThinkingBlock | RedactedThinkingBlock | ToolUseBlock, _BY_TYPE]
SystemContent = str | Annotated[list[TextBlock], FAIL_FAST]


class UserTurn(TypedDict):
    role: Literal["user"]
    content: str | Annotated[list[UserBlock], FAIL_FAST]


class AssistantTurn(TypedDict):
    role: Literal["assistant"]
    content: str | Annotated[list[AssistantBlock], FAIL_FAST]


class SystemTurn(TypedDict):
    role: Literal["system"]
    content: SystemContent


Turn = Annotated[UserTurn | AssistantTurn | SystemTurn, Field(discriminator="role")]
Turns = Annotated[list[Turn], Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)]

# Some clients begin the system prompt with this line. It differs in each request, so it would defeat the prefix cache.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def to_chat_messages(system: SystemContent | None, turns: Sequence[Turn]) -> list[Json]:
    messages: list[Json] = []
    if system_text := _system_text(system or ""):
        messages.append({"role": "system", "content": system_text})
    for turn in turns:
        if isinstance(turn["content"], str):
            messages.append(dict(turn))
        elif turn["role"] == "system":
            messages.append({"role": "system", "content": _system_text(turn["content"])})
        elif turn["role"] == "assistant":
            messages.append(_assistant_message(turn["content"]))
        else:
            messages += _user_messages(turn["content"])
    return messages


def _system_text(content: SystemContent) -> str:
    text = content if isinstance(content, str) else "\n".join(block["text"] for block in content)
    return _BILLING_LINE.sub("", text)


def _assistant_message(blocks: Sequence[AssistantBlock]) -> Json:
    tool_calls = [
        {"id": block["id"], "function": {"name": block["name"], "arguments": block["input"]}}
        for block in blocks
        if block["type"] == "tool_use"
    ]
    return {
        "role": "assistant",
        "content": "".join(block["text"] for block in blocks if block["type"] == "text"),
        "reasoning": "".join(block["thinking"] for block in blocks if block["type"] == "thinking") or None,
        "tool_calls": tool_calls,
    }


def _user_messages(blocks: Sequence[UserBlock]) -> Iterator[Json]:
    """In a chat, each tool's result is a message of its own, and those come before what the user adds."""
    parts = []
    for block in blocks:
        if block["type"] == "tool_result":
            yield {"role": "tool", "tool_call_id": block["tool_use_id"], "content": _result_parts(block)}
        else:
            parts.append(_content_part(block))
    if parts or not blocks:
        yield {"role": "user", "content": parts}


def _result_parts(result: ToolResultBlock) -> list[Json]:
    content = result.get("content") or ""
    blocks = [TextBlock(type="text", text=content)] if isinstance(content, str) else content
    if result.get("is_error"):
        # Chat templates have no field for this, so the model can only be told in the text.
        blocks = [TextBlock(type="text", text="Error: "), *blocks]
    return [_content_part(block) for block in blocks]


def _content_part(block: TextBlock | ImageBlock) -> Json:
    if block["type"] == "text":
        return {"type": "text", "text": block["text"]}
    source = block["source"]
    url = source["url"] if source["type"] == "url" else f"data:{source['media_type']};base64,{source['data']}"
    return {"type": "image_url", "image_url": {"url": url}}
