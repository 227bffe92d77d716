"""Splits an answer into reasoning, content and tool calls while it is written. What is no call stays content."""

import json
import re
from functools import partial

from common_engine.errors import RequestError
from common_engine.text.answer import END_THINK, THINK, AnswerShape, Part, PartKind
from common_engine.text.incoming import IncomingText, JsonNesting, Reading
from common_engine.text.json_values import checked_json, parse_json
from common_engine.text.tool_formats import PYTHON_TAG
from common_engine.text.tools import TOOL_NAME, ToolUse

_JSON_HEAD = re.compile(
    rf'\s*{{\s*(?:"type"\s*:\s*"function"\s*,\s*)?"name"\s*:\s*"({TOOL_NAME})"\s*,\s*"(?:arguments|parameters)"\s*:\s*{{'
)
_ARGS_HEAD = re.compile(rf"\s*({TOOL_NAME})(?:\[CALL_ID\]\w+)?\[ARGS\]\s*(?={{)")
_LONGEST_ARGS_HEAD = 256


class AnswerParser:
    def __init__(self, shape: AnswerShape) -> None:
        self.thinking = shape.thinking == "open"
        self.has_whole_call = False  # and none that was cut short
        self.done = False  # no more of the answer is wanted
        self._input = IncomingText()
        self._parts: list[Part] = []
        # A forced answer has no text, so what is no call there is one that was cut short.
        self._content = _discard if shape.tool_use and shape.tool_use.required else partial(self._emit, "content")
        self._rest_is_content = False
        self._reading = self._read_answer(shape)

    def feed(self, text: str, *, last: bool = False) -> list[Part]:
        if self._rest_is_content:  # true of most tokens, and a router has few microseconds for each
            return [Part("content", text)] if text else []
        self._input.text += text
        self._input.ended = last
        next(self._reading, None)
        parts, self._parts = self._parts, []
        return parts

    def _emit(self, kind: PartKind, text: str) -> None:
        if text:
            self._parts.append(Part(kind, text))

    def _read_answer(self, shape: AnswerShape) -> Reading[None]:
        text, use = self._input, shape.tool_use
        if self.thinking or (shape.thinking != "over" and (yield from text.accept(THINK))):
            self.thinking = True
            yield from text.skip("\n")
            yield from text.until(END_THINK, partial(self._emit, "reasoning"))
            self.thinking = False
            yield from text.skip("\n")
        if use and use.format.opener:
            while not self.done and (opening := (yield from text.until(use.format.opener, self._content))):
                yield from self._read_calls(use, opening + (yield from text.accept("[")))
        elif use:
            yield from text.accept(PYTHON_TAG)
            yield from self._read_calls(use, "")
        if not self.done:
            self._rest_is_content = self._content is not _discard
            yield from text.rest(self._content)

    def _read_calls(self, use: ToolUse, opening: str) -> Reading[None]:
        text, read_call = self._input, self._read_json_call if use.format.arguments_key else self._read_args_call
        while (no_call := (yield from read_call(use))) is None:
            if not use.parallel:
                self.done = self.has_whole_call
                return
            while (yield from text.accept(",", ";", "]", "</tool_call>")):
                pass
            yield from text.skip(" \t\r\n")
            opening = ""
            if not use.format.arguments_key:
                break
        else:
            if not (use.guided and (opening or self.has_whole_call)):
                self._content(opening + no_call)
                return
        # Under a grammar, what is left is the start of a call that was cut short, or text that it did not follow.
        if use.guided and not (use.format.opener and (yield from text.peek(use.format.opener))):
            self.done = not text.ended
            text.take()

    def _read_args_call(self, use: ToolUse) -> Reading[str | None]:
        """Returns None after a call, and otherwise the text that it took."""
        if not (head := (yield from self._input.match(_ARGS_HEAD, _LONGEST_ARGS_HEAD))):
            return ""
        self._input.take(head.end())
        yield from self._read_arguments(head[1])
        return None

    def _read_json_call(self, use: ToolUse) -> Reading[str | None]:
        """As `_read_args_call`."""
        text, nesting, taken = self._input, JsonNesting(), list[str]()
        brace = yield from text.accept("{")
        may_be_call = brace and (yield from text.peek('"name"', '"type"', '"arguments"', '"parameters"', '"id"'))
        text.put_back(brace)
        if not may_be_call:
            return ""
        yield from text.json_until(nesting, (0, 2), taken.append)
        if (head := _JSON_HEAD.fullmatch("".join(taken))) and _is_tool(use, head[1]):
            text.put_back("{")
            yield from self._read_arguments(head[1])
            nesting.depth = 1
            if (yield from text.peek(",", "}")):
                yield from text.json_until(nesting, (0,), taken.append)
            return None
        # In any other order, the arguments cannot be passed on until the name is known.
        if nesting.depth:
            yield from text.json_until(nesting, (0,), taken.append)
        if not (call := _parse_call(use, "".join(taken))):
            return "".join(taken)
        self._parts += call
        self.has_whole_call = True
        return None

    def _read_arguments(self, name: str) -> Reading[None]:
        nesting = JsonNesting()
        self._emit("call", name)
        yield from self._input.json_until(nesting, (0,), partial(self._emit, "arguments"))
        self.has_whole_call = nesting.depth == 0


def _discard(text: str) -> None:
    pass


def _is_tool(use: ToolUse, name: object) -> bool:
    """With no marker, only a known name tells a call from other JSON. A marked call's caller can correct the model."""
    return isinstance(name, str) and (name in use.tools or bool(use.format.opener and re.fullmatch(TOOL_NAME, name)))


def _parse_call(use: ToolUse, text: str) -> list[Part]:
    try:
        call = parse_json(text, "call")
        arguments = call.get("arguments", call.get("parameters", {}))
        if isinstance(arguments, str):
            arguments = parse_json(arguments, "arguments")
        checked_json(arguments, "arguments")
    except RequestError:
        return []
    if not _is_tool(use, call.get("name")) or not isinstance(arguments, dict):
        return []
    return [Part("call", call["name"]), Part("arguments", json.dumps(arguments, ensure_ascii=False))]
