"""What a chat's answer consists of: reasoning, content and tool calls."""

import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from common_engine.frontend.tools.definitions import ToolUse
from common_engine.frontend.tools.markup import tags

PartKind = Literal["reasoning", "content", "call", "arguments"]


@dataclass(frozen=True)
class OutputFormat:
    """The markup around a model's reasoning and its content."""

    reasoning_start: str = "<think>"
    reasoning_end: str = "</think>"
    content_start: str = ""
    other_markup: tuple[str, ...] = ()  # This is left out of the content wherever it stands.


@dataclass(frozen=True)
class OutputStructure:
    """What the prompt leads the model to write."""

    # open: the prompt has begun a thought. expected: the model may begin one, even under a grammar.
    # tolerated: it is not known to think, but a thought is recognised. over: it cannot come any more.
    thinking: Literal["open", "expected", "tolerated", "over"]
    tool_use: ToolUse | None = None
    format: OutputFormat = OutputFormat()
    is_chat: bool = False
    is_streamed: bool = False  # Then a call's arguments are passed on before the call is known to be whole.
    starts_message: bool = False  # It is false if the answer continues a text.
    is_structured: bool = False  # A grammar holds the content to a schema or a pattern, so all of it is kept.

    @property
    def markers(self) -> tuple[str, ...]:
        """The texts that may be special tokens, and that the parser must see."""
        texts = [self.format.content_start, *self.format.other_markup]
        if self.thinking != "over":
            texts += [self.format.reasoning_start, self.format.reasoning_end]
        markers = tuple(tag for text in texts for tag in tags(text))
        return markers + (self.tool_use.format.markers if self.tool_use else ())


class MessageDelta(NamedTuple):
    """A `call` holds a tool's name, and the `arguments` that follow belong to it."""

    kind: PartKind
    text: str


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass
class ToolCall:
    name: str
    arguments: str = ""  # JSON
    id: str = field(default_factory=new_call_id)


@dataclass(frozen=True)
class AssistantMessage:
    content: str
    reasoning: str
    calls: list[ToolCall]

    @classmethod
    def of(cls, parts: Iterable[MessageDelta]) -> "AssistantMessage":
        texts: dict[PartKind, list[str]] = {"content": [], "reasoning": []}
        calls: list[tuple[str, list[str]]] = []
        for kind, text in parts:
            if kind == "call":
                texts["arguments"] = []
                calls.append((text, texts["arguments"]))
            else:
                texts[kind].append(text)
        joined = [ToolCall(name, "".join(arguments)) for name, arguments in calls]
        return cls("".join(texts["content"]), "".join(texts["reasoning"]), joined)
