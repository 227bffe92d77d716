"""A model's chat template, which transformers chooses and renders."""

import inspect
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jinja2

from common_engine.frontend.chat.messages import Message
from common_engine.frontend.tokenizer import Tokenizer
from common_engine.support.errors import RequestError, StartupError, first_line


class ChatTemplate:
    def __init__(self, tokenizer: Tokenizer, source: str) -> None:
        self.tokenizer = tokenizer
        self.source = source
        try:
            tokenizer.pretrained.apply_chat_template([{"role": "user"}], chat_template=source, tokenize=False)
        except jinja2.TemplateSyntaxError as error:
            raise StartupError(f"The chat template has an error on line {error.lineno}: {error.message}") from None
        except Exception:  # It compiles, and may well refuse this conversation.
            pass

    def render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        """`options` are the keyword arguments of `apply_chat_template`, which include the template's variables."""
        return str(self._apply(messages, {**options, "tokenize": False}))

    def encode(self, messages: list[Message], options: Mapping[str, Any]) -> list[int]:
        return list(self._apply(messages, {**options, "return_dict": False}))

    def try_render(self, messages: list[Message], options: Mapping[str, Any]) -> str:
        """The prompt, or nothing if the template refuses the conversation."""
        try:
            return self.render(messages, options)
        except RequestError:
            return ""

    def _apply(self, messages: list[Message], options: Mapping[str, Any]) -> Any:
        try:
            return self.tokenizer.pretrained.apply_chat_template(messages, chat_template=self.source, **options)
        except Exception as error:
            reason = first_line(error)[:300]
            raise RequestError(f"The model's chat template refused the messages: {reason}", "messages") from None


def load_templates(tokenizer: Tokenizer, override: str | None) -> tuple[ChatTemplate, ChatTemplate] | None:
    """The templates for chats without tools and with them. `override` is a template, its file or its name."""
    pretrained = tokenizer.pretrained
    names = pretrained.chat_template if isinstance(pretrained.chat_template, dict) else {}
    if override is not None and override not in names and "{{" not in override and "{%" not in override:
        override = _read(Path(override).expanduser())
    try:
        plain = pretrained.get_chat_template(override, tools=None)
        with_tools = pretrained.get_chat_template(override, tools=[])
    except ValueError:  # The model has no template, or none that is its default.
        return None
    return ChatTemplate(tokenizer, plain), ChatTemplate(tokenizer, with_tools)


def reserved_variables(tokenizer: Tokenizer) -> set[str]:
    """The names that would change what `apply_chat_template` does, rather than reach the template."""
    parameters = inspect.signature(tokenizer.pretrained.apply_chat_template).parameters
    return {"messages", *parameters} - {"documents", "kwargs"}


def _read(path: Path) -> str:
    try:
        data = path.read_bytes()
        source = data.decode("utf-16" if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)) else "utf-8-sig")
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or "it is not UTF-8"
        raise StartupError(f"Cannot read the chat template {path}: {reason}. Check --chat-template.") from None
    if "messages" not in source:
        raise StartupError(f"The chat template {path} makes no use of `messages`. Check --chat-template.")
    return source
