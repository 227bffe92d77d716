"""Parses a model's output into an assistant's message: reasoning, content and tool calls.

The parser works while the output streams. Text that is neither reasoning nor a valid call stays content.
"""

import itertools
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from operator import itemgetter
from typing import Literal, NamedTuple

from common_engine.frontend.tools.definitions import ToolUse
from common_engine.frontend.tools.markup import SPACE, IncomingText, Reading, starts_with_tag, tags
from common_engine.frontend.tools.parser import ToolCallParser

PartKind = Literal["reasoning", "content", "call", "arguments"]
# Whether the output starts with reasoning:
#   open:      The prompt has opened the reasoning, so the output starts inside it.
#   expected:  The model is known to reason and may open it, even under a grammar.
#   tolerated: The model is not known to reason, but reasoning is recognised if it comes.
#   over:      No reasoning can come.
ReasoningState = Literal["open", "expected", "tolerated", "over"]


@dataclass(frozen=True)
class OutputFormat:
    """The markup around a model's reasoning and its content."""

    reasoning_start: str = "<think>"
    reasoning_end: str = "</think>"
    content_start: str = ""
    other_markup: tuple[str, ...] = ()  # This is left out of the content wherever it stands.


@dataclass(frozen=True)
class OutputStructure:
    """What the output of a request may hold, and in which markup. The parser and the grammar both follow it."""

    reasoning: ReasoningState
    tool_use: ToolUse | None = None
    format: OutputFormat = OutputFormat()
    is_chat: bool = False
    # In a stream, a call's arguments are passed on before the call is known to be complete.
    is_streamed: bool = False
    # This is false if the output continues a text, such as a completion's prompt or an unfinished message.
    starts_message: bool = False
    # In a structured output, a grammar constrains the content, so none of it is taken for markup.
    is_structured: bool = False

    @property
    def markers(self) -> tuple[str, ...]:
        """The tags that the parser must see, even if they are special tokens and those are skipped."""
        texts = [self.format.content_start, *self.format.other_markup]
        if self.reasoning != "over":
            texts += [self.format.reasoning_start, self.format.reasoning_end]
        markers = tuple(tag for text in texts for tag in tags(text))
        return markers + (self.tool_use.format.markers if self.tool_use else ())

    @property
    def trigger_in_reasoning(self) -> str:
        """The tag with which a model may go from its reasoning straight to a tool call, or '' if there is none."""
        if self.tool_use is None:
            return ""
        tool_format = self.tool_use.format
        trigger = tool_format.triggers.get(tool_format.openings[0], "")
        return trigger if starts_with_tag(trigger) else ""


class MessageDelta(NamedTuple):
    """A part of a message. The text of a `call` is a tool's name, and the `arguments` that follow belong to it."""

    kind: PartKind
    text: str


def new_call_id() -> str:
    return f"call_{secrets.token_hex(12)}"


@dataclass
class ToolCall:
    name: str
    arguments: str = ""  # The arguments are JSON text.
    id: str = field(default_factory=new_call_id)


@dataclass(frozen=True)
class AssistantMessage:
    content: str
    reasoning: str
    calls: list[ToolCall]

    @classmethod
    def of(cls, parts: Iterable[MessageDelta]) -> "AssistantMessage":
        """Joins deltas into the complete message."""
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


class OutputParser:
    """Splits output text into deltas. The result is the same wherever the text was cut into chunks."""

    def __init__(self, structure: OutputStructure) -> None:
        self.is_reasoning = structure.reasoning == "open"
        # This is set once no more output is wanted, as after the only call that the request allows.
        self.done = False
        # These are the start and end positions, in the output text, of the content that the last `feed` returned.
        self.content_spans: list[tuple[int, int]] = []
        self._structure = structure
        self._text = IncomingText()
        self._parts: list[tuple[PartKind, str]] = []
        tool_use = structure.tool_use
        self._calls = (
            ToolCallParser(self._text, tool_use, self._emit, is_streamed=structure.is_streamed) if tool_use else None
        )
        self._rest_is_content = False
        # This position is set while a call is read whose text would become content if it were malformed.
        self._call_start: int | None = None
        self._reading = self._read_output()

    @property
    def has_complete_call(self) -> bool:
        """Whether the output has a tool call, and the last one that was sent is complete."""
        return bool(self._calls and self._calls.has_complete_call)

    @property
    def parsed_length(self) -> int:
        """No output text before this position can still turn out to be content."""
        return self._text.num_taken if self._call_start is None else self._call_start

    def feed(self, text: str, *, last: bool = False, truncated: bool = False) -> list[MessageDelta]:
        """Parses the next chunk. With `last`, `truncated` says that a limit ended the output, and not the model."""
        # Most tokens take this fast path, since a router has only a few microseconds for each.
        if self._rest_is_content:
            start = self._text.num_taken
            self._text.num_taken += len(text)
            self.content_spans = [(start, self._text.num_taken)] if text else []
            return [MessageDelta("content", text)] if text else []
        self._text.add(text)
        self._text.ended = last
        self._text.is_truncated = last and truncated
        self.content_spans = []
        self._parts = []
        next(self._reading, None)
        # Neighbours of one kind are joined. Every call has arguments, so two calls' names are never neighbours.
        runs = itertools.groupby(self._parts, itemgetter(0))
        return [MessageDelta(kind, "".join(text for _, text in run)) for kind, run in runs]

    def _emit(self, kind: PartKind, text: str) -> None:
        if text:
            self._parts.append((kind, text))

    def _emit_reasoning(self, text: str) -> None:
        self._emit("reasoning", text)

    def _emit_content(self, text: str) -> None:
        """Emits the text that was taken last. If a call is required, the text is a call's start, and is dropped."""
        if text and not (self._structure.tool_use and self._structure.tool_use.required):
            self._emit("content", text)
            self.content_spans.append((self._text.num_taken - len(text), self._text.num_taken))

    def _read_output(self) -> Reading[None]:
        text = self._text
        format = self._structure.format
        tool_use = self._structure.tool_use
        if not self.is_reasoning and self._structure.reasoning != "over":
            self.is_reasoning = yield from text.accept(format.reasoning_start)
        if self.is_reasoning:
            yield from self._read_reasoning()

        triggers = tool_use.format.triggers if tool_use and not self._structure.is_structured else {}
        # A call whose opening has no trigger is recognised only at the start of the content.
        untriggered = [opening for opening in tool_use.format.openings if opening not in triggers] if tool_use else []
        if format.content_start and (yield from text.accept(format.content_start)):
            yield from text.accept_trailing_space(format.content_start)
        elif untriggered:
            yield from self._read_calls(untriggered, trigger="")

        markers = () if self._structure.is_structured else (*format.other_markup, *triggers.values())
        while markers and not self.done:
            marker = yield from text.until(markers, self._emit_content)
            if not marker:
                break
            if marker in format.other_markup:
                yield from text.accept(marker)
            else:
                openings = [opening for opening, trigger in triggers.items() if trigger == marker]
                yield from self._read_calls(openings, trigger=marker)
        if not self.done:
            self._rest_is_content = not (tool_use and tool_use.required)
            yield from text.rest(self._emit_content)

    def _read_calls(self, openings: list[str], trigger: str) -> Reading[None]:
        text = self._text
        tool_use = self._structure.tool_use
        assert tool_use
        assert self._calls
        start = text.num_taken
        is_surely_call = tool_use.required or (tool_use.has_grammar and trigger)
        self._call_start = None if is_surely_call else start
        num_calls, malformed = yield from self._calls.read(openings)
        self._call_start = None
        has_sent_call = text.num_taken - start > len(malformed)
        if tool_use.has_grammar and (has_sent_call or trigger):
            # Under a grammar, what is left is a truncated call, or text after the last call.
            self.done = self.has_complete_call and not text.ended
            if not self.done:
                yield from text.rest(lambda _: None)
        elif num_calls and not tool_use.parallel:
            self.done = True
        elif has_sent_call or malformed:
            self._emit_content(malformed)
        elif trigger:
            # No call followed the trigger, so the trigger is ordinary content.
            num_spaces = yield from text.run_end(SPACE)
            self._emit_content(text.take(num_spaces + len(trigger)))

    def _read_reasoning(self) -> Reading[None]:
        text = self._text
        end = self._structure.format.reasoning_end
        trigger = self._structure.trigger_in_reasoning
        yield from text.skip(" \n")
        marker = yield from text.until((end, trigger) if trigger else (end,), self._emit_reasoning)
        if trigger and marker == trigger:
            if self._structure.tool_use and self._structure.tool_use.has_grammar:
                self.is_reasoning = False  # The grammar has made this the start of a call.
                return
            # Reasoning may sketch a call and go on. It is a real call only if the output ends with the reasoning open.
            held: list[str] = []
            is_closed = yield from text.until((end,), held.append)
            if not is_closed and not text.is_truncated:
                self._read_unclosed_reasoning("".join(held))
            else:
                self._emit_reasoning("".join(held))
        yield from text.accept(end)
        self.is_reasoning = False
        if not self._structure.is_structured:  # A SentencePiece model starts its first word with a space.
            yield from text.accept_exactly(" ")
        yield from text.skip("\n")

    def _read_unclosed_reasoning(self, text: str) -> None:
        """Emits the calls in the text as calls, and the rest of it as reasoning."""
        parser = OutputParser(replace(self._structure, reasoning="over", is_streamed=False))
        for kind, part in parser.feed(text, last=True):
            self._emit("reasoning" if kind == "content" else kind, part)
        assert self._calls
        self._calls.has_complete_call = parser.has_complete_call
