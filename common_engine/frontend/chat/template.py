"""A model's chat template, and the changes that fit a conversation to it.

transformers chooses and renders the template. OpenAI's API allows conversations that many templates reject or render
only in part, so those are rewritten until nothing is lost. Any other conversation is left as it is.
"""

import hashlib
import inspect
import itertools
import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import charset_normalizer
import jinja2

from common_engine.frontend.chat.known_formats import HERMES
from common_engine.frontend.chat.messages import IMAGE_MARK, TEXT_PARTS, Message
from common_engine.frontend.json_limits import checked_json
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.frontend.tools.definitions import MAX_TOOLS_CHARACTERS
from common_engine.frontend.tools.formats import ToolFormat
from common_engine.support.errors import RequestError, StartupError, first_line

_SYSTEM_ROLES = ("system", "developer")
_SHORT_ID = re.compile(r"[a-zA-Z0-9]{9}")
# This goes between a tool's result and the user's next message, for a template that demands an assistant's there.
_ACKNOWLEDGEMENT = "OK."


class ChatTemplate:
    """One Jinja template, which the tokeniser's `apply_chat_template` renders."""

    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.tokenizer = tokenizer
        self.source = source
        try:
            tokenizer.pretrained.apply_chat_template([{"role": "user"}], chat_template=source, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The chat template has an error on line {error.lineno}: {error.message}") from None
        except Exception:  # The template compiles, and is free to reject this incomplete conversation.
            pass

    def render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        """`options` are the keyword arguments of `apply_chat_template`, which include the template's variables."""
        return str(self._apply(messages, {**options, "tokenize": False}))

    def encode(self, messages: list[Message], options: Mapping[str, Any]) -> list[int]:
        return list(self._apply(messages, {**options, "return_dict": False}))

    def try_render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        """Returns the prompt, or '' if the template rejects the conversation."""
        try:
            return self.render(messages, options)
        except RequestError:
            return ""

    def _apply(self, messages: list[Message], options: Mapping[str, Any]) -> Any:
        try:
            return self._call(messages, options)
        except Exception as error:
            reason = first_line(error)[:300]
            raise RequestError(f"The model's chat template refused the messages: {reason}", "messages") from None

    def _call(self, messages: list[Message], options: Mapping[str, Any]) -> Any:
        return self.tokenizer.pretrained.apply_chat_template(messages, chat_template=self.source, **options)


def load_templates(tokenizer: Tokenizer, override: str | None) -> tuple[ChatTemplate, ChatTemplate] | None:
    """Returns the templates for chats without and with tools. `override` is a template, its file or its name."""
    pretrained = tokenizer.pretrained
    names = pretrained.chat_template if isinstance(pretrained.chat_template, dict) else {}
    if override is not None and override not in names and "{{" not in override and "{%" not in override:
        override = read_template_file(Path(override).expanduser())
    try:
        plain = pretrained.get_chat_template(override, tools=None)
        with_tools = pretrained.get_chat_template(override, tools=[])
    except ValueError:  # The model has no template, or none that is its default.
        return None
    return ChatTemplate(tokenizer, plain), ChatTemplate(tokenizer, with_tools)


def reserved_variables(tokenizer: Tokenizer) -> set[str]:
    """Returns the names that would change what `apply_chat_template` does, rather than reach the template."""
    parameters = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
    return {"messages", *parameters} - {"documents", "kwargs"}


def read_template_file(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read the chat template {path}: {error.strerror}. Check --chat-template.") from None
    # Guessing a legacy encoding could silently change the prompt. The threshold is off, as Jinja is no natural text.
    decoded = charset_normalizer.from_bytes(data, cp_isolation=["utf_8", "utf_16"], threshold=math.inf).best()
    if decoded is None:
        raise StartupError(f"Cannot read the chat template {path}: it is not UTF-8. Check --chat-template.")
    source = str(decoded)
    if "messages" not in source:
        raise StartupError(f"The chat template {path} makes no use of `messages`. Check --chat-template.")
    return source


@dataclass(frozen=True, kw_only=True)
class TemplateTraits:
    """What a template can render. The defaults leave a conversation unchanged."""

    # The content of these roles must be a list of parts.
    roles_with_parts: frozenset[str] = frozenset()
    # The template can join a list of parts itself.
    reads_parts: bool = False
    # The template takes no system message, one at the start, several at the start, or any number anywhere.
    system_messages: Literal["none", "first", "leading", "anywhere"] = "anywhere"
    has_developer_role: bool = True
    # Consecutive messages must have different roles.
    alternates: bool = False
    # The prompt shows the tools' definitions, earlier calls and their results.
    shows_tools: bool = False
    shows_calls: bool = True
    shows_results: bool = True
    # A message may hold only one call.
    one_call_each: bool = False
    # A call's arguments must be JSON text, and not an object.
    arguments_as_text: bool = False
    # Mistral's ids are nine letters and digits. Kimi's hold the function's name, which is shown nowhere else.
    call_ids: Literal["any", "short", "named"] = "any"


def fit_messages(messages: list[Message], traits: TemplateTraits, format: ToolFormat = HERMES) -> list[Message]:
    """Rewrites a conversation so that a template with these traits renders all of it."""
    messages = _fit_system_messages(messages, traits)
    if traits.call_ids != "any":
        messages = _with_new_ids(messages, traits.call_ids)
    if traits.one_call_each:
        messages = _one_call_each(messages)
    if not traits.shows_calls:
        messages = [_with_calls_in_content(message, format) for message in messages]
    if not traits.shows_results:
        messages = _with_results_from_user(messages)
    if traits.alternates:
        messages = _merge_neighbours(messages)
    return [_in_template_form(message, traits) for message in messages]


def describe_tools(messages: list[Message], tools: list[Any], format: ToolFormat, default_system: str) -> list[Message]:
    """Adds Baton's own tool prompt, for a template that ignores tools. The template's default system prompt stays."""
    listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    example = format.write([("function name", {"argument name": "value"})]).strip()
    prompt = (
        f"You can call these functions:\n<tools>\n{listed}\n</tools>\n\n"
        f"To call one, reply with nothing but:\n{example}\n"
        "Never guess a result. You will be told it. Then answer the user in plain words."
    )
    if messages[0]["role"] in _SYSTEM_ROLES:
        return [_merged([messages[0], {"content": prompt}]), *messages[1:]]
    return [_merged([{"role": "system", "content": default_system}, {"content": prompt}]), *messages]


def conventional_messages(messages: list[Message]) -> list[Message]:
    """Returns the conversation in the form that the strictest templates demand, for a template that rejected it."""
    names: dict[str, str] = {}
    fitted: list[Message] = []
    for message in _merge_neighbours(messages):
        previous = fitted[-1]["role"] if fitted else "system"
        if message["role"] == "assistant" and previous in _SYSTEM_ROLES:
            fitted.append({"role": "user", "content": ""})
        elif message["role"] == "user" and previous == "tool":
            fitted.append({"role": "assistant", "content": _ACKNOWLEDGEMENT})
        if "tool_calls" in message:
            names |= {call["id"]: call["function"]["name"] for call in message["tool_calls"]}
            message = _conventional_calls(message)
        elif message["role"] == "tool":
            message = {"name": names.get(message.get("tool_call_id", ""), ""), **message}
        fitted.append(message)
    return fitted


def conventional_tools(tools: list[Any]) -> list[Any]:
    """Returns the tools with the optional fields that some templates take for granted."""
    filled = []
    for tool in tools:
        function = {key: value for key, value in tool["function"].items() if value is not None}
        parameters = {"type": "object", "properties": {}, "required": [], **function.get("parameters", {})}
        if isinstance(parameters["properties"], dict):
            parameters["properties"] = {
                key: schema | {"description": schema.get("description", "")} if isinstance(schema, dict) else {}
                for key, schema in parameters["properties"].items()
            }
        function |= {"description": function.get("description", ""), "parameters": parameters}
        filled.append({"type": "function", "function": function})
    return filled


def _conventional_calls(message: Message) -> Message:
    """Some templates take either content or reasoning beside a call, and most take only an object as arguments."""
    calls = []
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"]
        wrapped = arguments if isinstance(arguments, dict) else {"arguments": arguments}
        calls.append(call | {"function": call["function"] | {"arguments": wrapped}})
    left_out = ("reasoning", "reasoning_content", "thinking") if message["content"] else ()
    return {key: value for key, value in message.items() if key not in left_out} | {"tool_calls": calls}


def _merged(messages: list[Message]) -> Message:
    if len(messages) == 1:
        return messages[0]
    merged = {key: value for message in reversed(messages) for key, value in message.items() if key != TEXT_PARTS}
    merged["content"] = "\n\n".join(message["content"] for message in messages if message["content"])
    if "tool_calls" in merged:
        merged["tool_calls"] = [call for message in messages for call in message.get("tool_calls", ())]
    return merged


def _merge_neighbours(messages: list[Message]) -> list[Message]:
    merged = []
    for role, group in itertools.groupby(messages, lambda message: message["role"]):
        neighbours = list(group)
        if role in ("user", "assistant"):
            merged.append(_merged(neighbours))
        else:
            merged += neighbours
    return merged


def _fit_system_messages(messages: list[Message], traits: TemplateTraits) -> list[Message]:
    if not traits.has_developer_role:
        messages = [each | {"role": "system"} if each["role"] == "developer" else each for each in messages]
    system = [message for message in messages if message["role"] in _SYSTEM_ROLES]
    others = [message for message in messages if message["role"] not in _SYSTEM_ROLES]
    if traits.system_messages == "anywhere" or not system:
        return messages
    if traits.system_messages == "leading":
        return system + others
    if traits.system_messages == "first":
        return [_merged(system), *others]
    # The template has no system role, so the system messages become the start of the first user message.
    if others and others[0]["role"] == "user":
        system.append(others.pop(0))
    return [_merged(system) | {"role": "user"}, *others]


def _with_new_ids(messages: list[Message], kind: str) -> list[Message]:
    def shortened(call_id: str) -> str:
        digest = hashlib.sha256(call_id.encode(errors="replace")).hexdigest()
        return call_id if _SHORT_ID.fullmatch(call_id) else digest[:9]

    numbers = itertools.count()
    new_ids: dict[str, str] = {}
    fitted = []
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                named = f"functions.{call['function']['name']}:{next(numbers)}"
                new_ids[call["id"]] = named if kind == "named" else shortened(call["id"])
                calls.append(call | {"id": new_ids[call["id"]]})
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool":
            old_id = message.get("tool_call_id", "")
            message = message | {"tool_call_id": new_ids.get(old_id) or shortened(old_id)}
        fitted.append(message)
    return fitted


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Gives each call a message of its own, just before its result."""
    fitted: list[Message] = []
    waiting: dict[str, list[Message]] = {}  # These are the calls that have no result yet, by their ids.
    for message in messages:
        if message["role"] == "tool":
            callers = waiting.get(message.get("tool_call_id", ""))
            if callers:
                fitted.append(callers.pop(0))
            elif waiting:
                fitted += waiting.pop(next(iter(waiting)))
            fitted.append(message)
            continue
        fitted += [caller for callers in waiting.values() for caller in callers]
        waiting = {}
        for number, call in enumerate(message.get("tool_calls", ())):
            caller = {"role": "assistant", "content": ""} if number else message
            waiting.setdefault(call["id"], []).append(caller | {"tool_calls": [call]})
        if not waiting:
            fitted.append(message)
    return fitted + [caller for callers in waiting.values() for caller in callers]


def _with_calls_in_content(message: Message, format: ToolFormat) -> Message:
    if "tool_calls" not in message:
        return message
    calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]]
    for _, arguments in calls:
        checked_json(arguments, "messages", MAX_TOOLS_CHARACTERS)
    content = "\n".join(filter(None, (message["content"], format.write(calls))))
    rest = {key: value for key, value in message.items() if key not in ("tool_calls", TEXT_PARTS)}
    return rest | {"content": content}


def _with_results_from_user(messages: list[Message]) -> list[Message]:
    fitted: list[Message] = []
    for is_result, group in itertools.groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"The function returned: {message['content']}" for message in group)
            fitted.append({"role": "user", "content": "\n".join(results)})
        else:
            fitted += group
    return fitted


def _in_template_form(message: Message, traits: TemplateTraits) -> Message:
    message = dict(message)
    texts = message.pop(TEXT_PARTS, None)
    needs_parts = message["role"] in traits.roles_with_parts and isinstance(message["content"], str)
    if isinstance(message["content"], str) and IMAGE_MARK in message["content"]:
        pieces = texts or filter(None, re.split(f"({IMAGE_MARK})", message["content"]))
        message["content"] = [
            {"type": "image"} if each == IMAGE_MARK else {"type": "text", "text": each} for each in pieces
        ]
    elif needs_parts or (texts and traits.reads_parts and message["role"] == "user"):
        message["content"] = [{"type": "text", "text": text} for text in texts or [message["content"]]]
    if traits.arguments_as_text and "tool_calls" in message:
        message["tool_calls"] = list(map(with_arguments_as_text, message["tool_calls"]))
    return message


def with_arguments_as_text(call: dict[str, Any]) -> dict[str, Any]:
    arguments = call["function"]["arguments"]
    text = arguments if isinstance(arguments, str) else checked_json(arguments, "messages", MAX_TOOLS_CHARACTERS)
    return call | {"function": call["function"] | {"arguments": text}}
