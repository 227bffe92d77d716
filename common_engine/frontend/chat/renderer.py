"""Turns a chat into a prompt, and works out the structure that the model's output will have."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from common_engine.frontend.chat.format_detection import detect_output_format, detect_tool_format
from common_engine.frontend.chat.messages import IMAGE_MARK, Message, images_of, plain_messages
from common_engine.frontend.chat.probes import Probe, probe_template
from common_engine.frontend.chat.template import (
    ChatTemplate,
    conventional_messages,
    conventional_tools,
    describe_tools,
    fit_messages,
    reserved_variables,
)
from common_engine.frontend.json_limits import checked_json
from common_engine.frontend.output.parser import OutputFormat, OutputStructure, ReasoningState
from common_engine.frontend.tools.definitions import ToolUse, read_tool_use
from common_engine.frontend.tools.markup import elements
from common_engine.support.errors import RequestError

# A template can print a variable once for each message, so this bounds the variables' size times the message count.
MAX_REPEATED_CHARACTERS = 32 << 20
NO_IMAGES = "This model is served for text only, and takes no image. docs/images.md lists the models that do."


@dataclass(frozen=True, kw_only=True)
class Chat:
    """A chat request as the user sent it. It is not yet validated, so any field may have any type."""

    messages: Any
    tools: Any = None
    tool_choice: Any = None
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = None  # The default is the opposite of `continue_final_message`.
    continue_final_message: bool = False
    variables: Mapping[str, Any] | None = None  # These are the request's `chat_template_kwargs`.
    stream: bool = False

    @property
    def images(self) -> tuple[Any, ...]:
        """Returns the images in their order. The messages must have been validated."""
        return tuple(image for message in self.messages for image in images_of(message.get("content")))


@dataclass(frozen=True)
class ChatPrompt:
    text: str  # The text includes its special tokens.
    structure: OutputStructure
    # A model can ask that special tokens within messages be read as plain text. Then only this gives the right ids.
    encode: Callable[[], list[int]] | None = field(default=None, compare=False)
    images: tuple[Any, ...] = ()  # The text has the model's marker for each of these URLs or Pillow images.


class ChatRenderer:
    def __init__(
        self,
        template: ChatTemplate,
        tool_template: ChatTemplate,
        *,
        tool_call_parser: str | None = None,
        reasoning_parser: str | None = None,
    ) -> None:
        """Probes the templates for chats without and with tools, to learn their traits and the model's formats."""
        self._plain = probe_template(template, with_tools=False)
        self._with_tools = probe_template(tool_template, with_tools=True)
        self._output_format, self._is_reasoning_model = detect_output_format(self._with_tools, reasoning_parser)
        self._tool_format = detect_tool_format(self._with_tools, self._output_format, tool_call_parser)
        self._reserved = reserved_variables(template.tokenizer)

    def render(self, chat: Chat, *, takes_images: bool = False) -> ChatPrompt:
        messages = plain_messages(chat.messages)
        images = chat.images
        if images and not takes_images:
            raise RequestError(NO_IMAGES, "messages")
        if sum(message["content"].count(IMAGE_MARK) for message in messages) != len(images):
            raise RequestError("A message is not valid Unicode: it holds half of a surrogate pair.", "messages")
        options = self._options(chat, len(messages))
        tool_use = None
        if chat.tools or chat.tool_choice is not None:
            tool_use = read_tool_use(chat.tools, chat.tool_choice, chat.parallel_tool_calls, self._tool_format)
        probe = self._with_tools if tool_use else self._plain
        continued_text = messages[-1]["content"] if chat.continue_final_message else ""
        if tool_use and probe.traits.shows_tools:
            options["tools"] = chat.tools
        else:
            # A template that always loops over `tools` needs an empty list where others take None.
            options["tools"] = [] if probe.tools == [] else None
            if tool_use:
                messages = describe_tools(messages, chat.tools, self._tool_format, probe.default_system_prompt())
        text, encode = self._render(probe, messages, options)
        structure = self._output_structure(text, continued_text, tool_use, is_streamed=chat.stream)
        return ChatPrompt(text, structure, encode, images)

    def _render(
        self, probe: Probe, messages: list[Message], options: dict[str, Any]
    ) -> tuple[str, Callable[[], list[int]] | None]:
        """Returns a `ChatPrompt`'s text and `encode`. A rejected conversation is retried in a stricter form."""
        template = probe.template
        fitted = fit_messages(messages, probe.traits, self._tool_format)
        try:
            text = template.render(fitted, options)
        except RequestError:
            fitted = fit_messages(conventional_messages(messages), probe.traits, self._tool_format)
            if options["tools"]:
                options = options | {"tools": conventional_tools(options["tools"])}
            text = template.try_render(fitted, options)
            if not text:
                raise
        sanitizes = getattr(template.tokenizer.pretrained, "sanitize_control_tokens", False)
        return text, partial(template.encode, fitted, options) if sanitizes else None

    def _options(self, chat: Chat, num_messages: int) -> dict[str, Any]:
        """Returns the keyword arguments for `apply_chat_template`."""
        variables = dict(chat.variables or {})
        if variables:
            self._check_variables(variables, num_messages)
        if chat.add_generation_prompt and chat.continue_final_message:
            raise RequestError(
                "continue_final_message and add_generation_prompt exclude each other.", "add_generation_prompt"
            )
        return variables | {
            "add_generation_prompt": chat.add_generation_prompt is not False and not chat.continue_final_message,
            "continue_final_message": bool(chat.continue_final_message),
        }

    def _check_variables(self, variables: dict[str, Any], num_messages: int) -> None:
        checked_json(variables, "chat_template_kwargs")
        reserved = variables.keys() & self._reserved
        if reserved:
            raise RequestError(f"chat_template_kwargs cannot set {min(reserved)}.", "chat_template_kwargs")
        repeatable = {name: value for name, value in variables.items() if name != "documents"}
        if len(checked_json(repeatable, "chat_template_kwargs")) * num_messages > MAX_REPEATED_CHARACTERS:
            raise RequestError(
                "The size of chat_template_kwargs times the number of messages is above the limit of "
                f"{MAX_REPEATED_CHARACTERS} characters.",
                "chat_template_kwargs",
            )

    def _output_structure(
        self, prompt: str, continued_text: str, tool_use: ToolUse | None, *, is_streamed: bool
    ) -> OutputStructure:
        """`continued_text` is the text of a final message that the output continues, or '' for a new message."""
        format = self._output_format
        reasoning = self._reasoning_state(prompt.rstrip(), continued_text.strip())
        if reasoning != "open" and (continued_text or prompt.rstrip().endswith(format.content_start.rstrip())):
            # The prompt has already started the content, so the model will not write `content_start`.
            format = OutputFormat(format.reasoning_start, format.reasoning_end, other_markup=format.other_markup)
        return OutputStructure(
            reasoning, tool_use, format, is_chat=True, is_streamed=is_streamed, starts_message=not continued_text
        )

    def _reasoning_state(self, prompt: str, continued_text: str) -> ReasoningState:
        start = self._output_format.reasoning_start
        end = self._output_format.reasoning_end
        if continued_text:
            return "open" if continued_text.startswith(start) and end not in continued_text else "over"
        if prompt.endswith(start):
            return "open"
        # An end marker of several elements, as in Harmony, also stands between any message and the assistant's.
        if prompt.endswith(end) and (len(elements(end)) == 1 or prompt.removesuffix(end).rstrip().endswith(start)):
            return "over"
        return "expected" if self._is_reasoning_model else "tolerated"
