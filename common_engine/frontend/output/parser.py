"""Splits an answer into reasoning, content and tool calls while it is written. What is no call stays content."""

import itertools
from dataclasses import replace
from operator import itemgetter

from common_engine.frontend.output.message import MessageDelta, OutputStructure, PartKind
from common_engine.frontend.tools.incoming_text import SPACE, IncomingText, Reading
from common_engine.frontend.tools.markup import starts_with_tag
from common_engine.frontend.tools.parser import ToolCallParser


def trigger_in_thought(shape: OutputStructure) -> str:
    """The tag with which a model may go from its thought straight to a call."""
    if shape.tool_use is None:
        return ""
    format = shape.tool_use.format
    trigger = format.triggers.get(format.openings[0], "")
    return trigger if starts_with_tag(trigger) else ""


class OutputParser:
    def __init__(self, shape: OutputStructure) -> None:
        self.thinking = shape.thinking == "open"
        self.done = False  # No more of the answer is wanted.
        # Where the content that the last `feed` returned starts and ends in the answer's text.
        self.content_spans: list[tuple[int, int]] = []
        self._shape = shape
        self._text = IncomingText()
        self._parts: list[tuple[PartKind, str]] = []
        use = shape.tool_use
        self._calls = ToolCallParser(self._text, use, self._emit, streams=shape.is_streamed) if use else None
        self._rest_is_content = False
        self._call_start: int | None = None  # It is set while a call is read that would be content if malformed.
        self._reading = self._read_answer()

    @property
    def has_whole_call(self) -> bool:
        """Whether the answer has a call, and the last one that was sent is whole."""
        return bool(self._calls and self._calls.has_whole_call)

    @property
    def parsed_length(self) -> int:
        """No text before this position of the answer can still turn out to be content."""
        return self._text.taken if self._call_start is None else self._call_start

    def feed(self, text: str, *, last: bool = False, cut_short: bool = False) -> list[MessageDelta]:
        """`cut_short` says that a limit ended the answer, and not the model."""
        if self._rest_is_content:  # This is true of most tokens, and a router has few microseconds for each.
            start = self._text.taken
            self._text.taken += len(text)
            self.content_spans = [(start, self._text.taken)] if text else []
            return [MessageDelta("content", text)] if text else []
        self._text.add(text)
        self._text.ended = last
        self._text.is_cut_short = last and cut_short
        self.content_spans = []
        self._parts = []
        next(self._reading, None)
        # Every call has arguments, so no two names are neighbours.
        runs = itertools.groupby(self._parts, itemgetter(0))
        return [MessageDelta(kind, "".join(text for _, text in run)) for kind, run in runs]

    def _emit(self, kind: PartKind, text: str) -> None:
        if text:
            self._parts.append((kind, text))

    def _emit_reasoning(self, text: str) -> None:
        self._emit("reasoning", text)

    def _emit_content(self, text: str) -> None:
        """`text` must be the last that was taken. Where a call is forced, it is a call's start, and is left out."""
        if text and not (self._shape.tool_use and self._shape.tool_use.required):
            self._emit("content", text)
            self.content_spans.append((self._text.taken - len(text), self._text.taken))

    def _read_answer(self) -> Reading[None]:
        text = self._text
        format = self._shape.format
        use = self._shape.tool_use
        if self.thinking or (self._shape.thinking != "over" and (yield from text.accept(format.reasoning_start))):
            self.thinking = True
            yield from self._read_thought()
        triggers = use.format.triggers if use and not self._shape.is_structured else {}
        if format.content_start and (yield from text.accept(format.content_start)):
            yield from text.accept_exactly(format.content_start[len(format.content_start.rstrip()) :])
        elif use and (untriggered := [each for each in use.format.openings if each not in triggers]):
            yield from self._read_calls(untriggered, "")
        markers = () if self._shape.is_structured else (*format.other_markup, *triggers.values())
        while markers and not self.done and (marker := (yield from text.until(markers, self._emit_content))):
            if marker in format.other_markup:
                yield from text.accept(marker)
            else:
                yield from self._read_calls([each for each in triggers if triggers[each] == marker], marker)
        if not self.done:
            self._rest_is_content = not (use and use.required)
            yield from text.rest(self._emit_content)

    def _read_calls(self, openings: list[str], trigger: str) -> Reading[None]:
        text = self._text
        use = self._shape.tool_use
        assert use
        assert self._calls
        start = text.taken
        is_surely_call = use.required or (use.guided and trigger)
        self._call_start = None if is_surely_call else start
        count, malformed = yield from self._calls.read(openings)
        self._call_start = None
        has_sent_call = text.taken - start > len(malformed)
        if use.guided and (has_sent_call or trigger):
            # Under a grammar, what is left is a call that was cut short, or text after the last call.
            self.done = self.has_whole_call and not text.ended
            if not self.done:
                yield from text.rest(lambda _: None)
        elif count and not use.parallel:
            self.done = True
        elif has_sent_call or malformed:
            self._emit_content(malformed)
        elif trigger:
            self._emit_content(text.take((yield from text.run_end(SPACE)) + len(trigger)))

    def _read_thought(self) -> Reading[None]:
        text = self._text
        end = self._shape.format.reasoning_end
        trigger = trigger_in_thought(self._shape)
        yield from text.skip(" \n")
        marker = yield from text.until((end, trigger) if trigger else (end,), self._emit_reasoning)
        if trigger and marker == trigger:
            if self._shape.tool_use and self._shape.tool_use.guided:
                self.thinking = False  # The grammar has made this the start of a call.
                return
            # A thought may draft a call and go on. It is a call only if the answer ends and the thought does not.
            held: list[str] = []
            is_closed = yield from text.until((end,), held.append)
            if not is_closed and not text.is_cut_short:
                self._read_unclosed_thought("".join(held))
            else:
                self._emit_reasoning("".join(held))
        yield from text.accept(end)
        self.thinking = False
        if not self._shape.is_structured:  # A SentencePiece model starts its first word with a space.
            yield from text.accept_exactly(" ")
        yield from text.skip("\n")

    def _read_unclosed_thought(self, text: str) -> None:
        parser = OutputParser(replace(self._shape, thinking="over", is_streamed=False))
        for kind, part in parser.feed(text, last=True):
            self._emit("reasoning" if kind == "content" else kind, part)
        assert self._calls
        self._calls.has_whole_call = parser.has_whole_call
