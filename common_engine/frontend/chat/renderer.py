"""Turns a chat into a prompt, and says what shape its answer will have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal

from common_engine.frontend.chat.format_detection import learn_answer_format, learn_tool_format
from common_engine.frontend.chat.history import conventional_messages, conventional_tools, describe_tools, fit_messages
from common_engine.frontend.chat.messages import Message, plain_messages
from common_engine.frontend.chat.probes import Probe, probe_template
from common_engine.frontend.chat.template import ChatTemplate, reserved_variables
from common_engine.frontend.json_limits import checked_json
from common_engine.frontend.output.message import OutputFormat, OutputStructure
from common_engine.frontend.tools.definitions import ToolUse, read_tool_use
from common_engine.frontend.tools.markup import elements
from common_engine.support.errors import RequestError

# A template can print a variable once for each message, so this bounds their product.
MAX_REPEATED_CHARACTERS = 32 << 20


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
    stream: bool = False


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # with its special tokens
    shape: OutputStructure
    # A model can ask that special tokens within messages be read as plain text. Then only this gives the right ids.
    encode: Callable[[], list[int]] | None = field(default=None, compare=False)


class ChatRenderer:
    def __init__(self, template: ChatTemplate, tool_template: ChatTemplate) -> None:
        """What a template can render, and how its model writes, is found by trying it."""
        self._plain = probe_template(template, with_tools=False)
        self._with_tools = probe_template(tool_template, with_tools=True)
        self._answer_format, self._thinks = learn_answer_format(self._with_tools)
        self._tool_format = learn_tool_format(self._with_tools, self._answer_format)
        self._reserved = reserved_variables(template.tokenizer)

    def render(self, chat: Chat) -> ChatPrompt:
        messages = plain_messages(chat.messages)
        options = self._options(chat, len(messages))
        use = read_tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls, self._tool_format)
        probe = self._with_tools if use else self._plain
        begun = messages[-1]["content"] if chat.continue_final_message else ""
        if use and probe.traits.shows_tools:
            options["tools"] = chat.tools
        else:
            # A template that always loops over `tools` needs an empty list where others take None.
            options["tools"] = [] if probe.tools == [] else None
            if use:
                messages = describe_tools(messages, chat.tools, self._tool_format, probe.default_system_prompt())
        text, encode = self._render(probe, messages, options)
        return ChatPrompt(text, self._shape(text, begun, use, chat.stream), encode)

    def _render(
        self, probe: Probe, messages: list[Message], options: dict[str, Any]
    ) -> tuple[str, Callable[[], list[int]] | None]:
        """Returns a `ChatPrompt`'s text and `encode`. A conversation that is refused is tried in a stricter form."""
        template = probe.template
        fitted = fit_messages(messages, probe.traits, self._tool_format)
        try:
            text = template.render(fitted, options)
        except RequestError:
            fitted = fit_messages(conventional_messages(messages), probe.traits, self._tool_format)
            options = options | {"tools": options["tools"] and conventional_tools(options["tools"])}
            if not (text := template.try_render(fitted, options)):
                raise
        sanitizes = getattr(template.tokenizer.pretrained, "sanitize_control_tokens", False)
        return text, partial(template.encode, fitted, options) if sanitizes else None

    def _options(self, chat: Chat, message_count: int) -> dict[str, Any]:
        variables = dict(chat.variables or {})
        checked_json(variables, "chat_template_kwargs")
        for name in variables.keys() & self._reserved:
            raise RequestError(f"chat_template_kwargs cannot set {name}.", "chat_template_kwargs")
        repeatable = {name: value for name, value in variables.items() if name != "documents"}
        if len(checked_json(repeatable, "chat_template_kwargs")) * message_count > MAX_REPEATED_CHARACTERS:
            raise RequestError(
                "The size of chat_template_kwargs times the number of messages is above the limit of "
                f"{MAX_REPEATED_CHARACTERS} characters.",
                "chat_template_kwargs",
            )
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError(
                "continue_final_message and add_generation_prompt exclude each other.", "add_generation_prompt"
            )
        return variables | {
            "add_generation_prompt": chat.add_generation_prompt is not False and not chat.continue_final_message,
            "continue_final_message": bool(chat.continue_final_message),
        }

    def _shape(self, prompt: str, begun: str, use: ToolUse | None, is_streamed: bool) -> OutputStructure:
        """`begun` is the text of a final message that the answer continues."""
        format = self._answer_format
        thinking = self._thinking(prompt.rstrip(), begun.strip())
        if thinking != "open" and (begun or prompt.rstrip().endswith(format.content_start.rstrip())):
            format = OutputFormat(format.reasoning_start, format.reasoning_end, other_markup=format.other_markup)
        return OutputStructure(thinking, use, format, is_chat=True, is_streamed=is_streamed, starts_message=not begun)

    def _thinking(self, prompt: str, begun: str) -> Literal["open", "expected", "tolerated", "over"]:
        start = self._answer_format.reasoning_start
        end = self._answer_format.reasoning_end
        if begun:
            return "open" if begun.startswith(start) and end not in begun else "over"
        if prompt.endswith(start):
            return "open"
        # An end of several elements, as in Harmony, is also how any turn ends and the assistant's begins.
        if prompt.endswith(end) and (len(elements(end)) == 1 or prompt.removesuffix(end).rstrip().endswith(start)):
            return "over"
        return "expected" if self._thinks else "tolerated"
