"""Turns a chat into a prompt, and says what shape its answer will have."""

import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from common_engine.errors import RequestError
from common_engine.text.answer import END_THINK, THINK, AnswerShape
from common_engine.text.chat_template import ChatTemplate
from common_engine.text.json_values import checked_json
from common_engine.text.messages import Message, plain_messages
from common_engine.text.tool_formats import HERMES, format_of
from common_engine.text.tool_prompts import describe_tools, fit_history, spell_out_calls
from common_engine.text.tools import ToolUse, read_tool_use

_PROBE = "batonprobe"
_QUESTION = {"role": "user", "content": "Hello"}
_PROBE_FUNCTION = {"name": _PROBE, "description": "A probe.", "parameters": {"type": "object", "properties": {}}}
_RESERVED_VARIABLES = ("messages", "tools", "add_generation_prompt", "continue_final_message")


@dataclass(frozen=True, kw_only=True)
class Chat:
    """As the user sent it, so any field may have any type."""

    messages: Any
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None  # the default is the opposite of `continue_final_message`
    continue_final_message: bool = False
    variables: Mapping[str, Any] | None = None


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # with its special tokens
    shape: AnswerShape


class ChatRenderer:
    def __init__(self, template: ChatTemplate, tool_template: ChatTemplate, *, has_think_token: bool) -> None:
        """What a template can render is found by trying it."""
        self._template = template
        self._tool_template = tool_template
        shows_tools = _shows_probe(tool_template, [_QUESTION], [{"type": "function", "function": _PROBE_FUNCTION}])
        self._own_format = format_of(tool_template.source) if shows_tools else None
        self._has_system_role = _shows_probe(template, [{"role": "system", "content": _PROBE}, _QUESTION])
        self._has_developer_role = any(f"{quote}developer{quote}" in template.source for quote in "'\"")
        self._thinks = has_think_token or THINK in template.source or END_THINK in template.source

    def render(self, chat: Chat) -> ChatPrompt:
        messages, variables = plain_messages(chat.messages), _variables(chat)
        use = read_tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls, self._own_format or HERMES)
        if not self._has_developer_role:
            messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
        template = self._template
        if self._own_format and (use or self._tool_template is self._template):
            template, messages = self._tool_template, fit_history(messages, self._own_format)
            variables["tools"] = chat.tools if use else None
        else:
            messages = spell_out_calls(messages)
            if use:
                messages = describe_tools(messages, chat.tools, has_system_role=self._has_system_role)
        text = (_render_unfinished if chat.continue_final_message else ChatTemplate.render)(
            template, messages, variables
        )
        return ChatPrompt(text, self._shape(text, messages[-1]["content"] if chat.continue_final_message else "", use))

    def _shape(self, prompt: str, begun: str, use: ToolUse | None) -> AnswerShape:
        if begun.strip():
            return AnswerShape("open" if begun.lstrip().startswith(THINK) and END_THINK not in begun else "over", use)
        ending = prompt.rstrip()
        if ending.endswith((THINK, END_THINK)):
            return AnswerShape("open" if ending.endswith(THINK) else "over", use)
        return AnswerShape("expected" if self._thinks else "tolerated", use)


def _variables(chat: Chat) -> dict[str, Any]:
    variables = dict(chat.variables or {})
    checked_json(variables, "chat_template_kwargs")
    for name in variables.keys() & _RESERVED_VARIABLES:
        raise RequestError(
            f"chat_template_kwargs cannot set {name}. Use the field of that name.", "chat_template_kwargs"
        )
    if chat.add_generation_prompt and chat.continue_final_message:
        raise RequestError(
            "continue_final_message and add_generation_prompt exclude each other.", "add_generation_prompt"
        )
    return variables | {
        "add_generation_prompt": chat.add_generation_prompt is not False and not chat.continue_final_message
    }


def _render_unfinished(template: ChatTemplate, messages: list[Message], variables: Mapping[str, Any]) -> str:
    mark = secrets.token_hex()
    text = template.render([*messages[:-1], messages[-1] | {"content": messages[-1]["content"] + mark}], variables)
    if mark not in text:
        raise RequestError("The chat template does not show the final message.", "continue_final_message")
    return text.partition(mark)[0]


def _shows_probe(template: ChatTemplate, messages: list[Message], tools: list[Any] | None = None) -> bool:
    try:
        return _PROBE in template.render(messages, {"tools": tools, "add_generation_prompt": True})
    except RequestError:
        return False
