"""Parses consecutive tool calls in a model's format. Whatever the format, their arguments come out as JSON."""

import json
import re
from collections.abc import Callable
from typing import Literal

from common_engine.frontend.tools.arguments import LiteralReader, MalformedError, ParameterReader, parse_literal
from common_engine.frontend.tools.definitions import TOOL_NAME, ToolUse
from common_engine.frontend.tools.markup import SPACE, IncomingText, Reading, elements

# The parser emits a call's name as a "call", and then its JSON as one or more "arguments".
Emit = Callable[[Literal["call", "arguments"], str], None]

_NAME = re.compile(TOOL_NAME.replace("{1,", "{0,"))
_ARGUMENTS_KEYS = ("arguments", "parameters")


class _Call:
    """One call as it is parsed. What was sent cannot be taken back, so it is held until complete unless it is streamed.

    Some clients run a call as soon as its arguments parse. So a streamed call gets its last brace only once it is
    complete, and the arguments of one that breaks off are never valid JSON.
    """

    def __init__(self, emit: Emit, is_streamed: bool) -> None:
        self.name = ""
        self.is_sent = False
        self._emit = emit
        self._is_streamed = is_streamed
        self._unsent: list[str] = []

    def add_arguments(self, text: str) -> None:
        self._unsent.append(text)
        if not (self._is_streamed and self.name):
            return
        unsent = "".join(self._unsent)
        # The opening brace alone is no sign yet that arguments follow.
        if self.is_sent or unsent != "{":
            self._send(unsent.removesuffix("}"))
            self._unsent = ["}"] if unsent.endswith("}") else []

    def finish(self) -> None:
        """Sends what is left of a complete call."""
        self._send("".join(self._unsent))

    def _send(self, arguments: str) -> None:
        if not self.is_sent:
            self._emit("call", self.name)
        self.is_sent = True
        self._emit("arguments", arguments)


class ToolCallParser:
    def __init__(self, text: IncomingText, tool_use: ToolUse, emit: Emit, *, is_streamed: bool) -> None:
        self.has_complete_call = False  # It is false again if a call that was partly sent breaks off.
        self._text = text
        self._tool_use = tool_use
        self._format = tool_use.format
        self._emit = emit
        # Under a grammar a call cannot be malformed, only truncated, and is then returned as far as it got.
        self._is_streamed = is_streamed or tool_use.has_grammar
        self._literals = LiteralReader(text)

    def read(self, openings: list[str]) -> Reading[tuple[int, str]]:
        """Reads the calls that start here. Returns their number, and the text of a malformed call that follows them."""
        num_calls = 0
        while True:
            call = _Call(self._emit, self._is_streamed)
            recording: list[str] = []
            self._text.recording = recording
            try:
                is_call = yield from self._read_call(call, openings, is_first=num_calls == 0)
            except MalformedError:
                if call.is_sent:
                    self.has_complete_call = False
                if call.is_sent and (self._tool_use.has_grammar or self._text.is_truncated):
                    return num_calls, ""
                return num_calls, "".join(recording)
            finally:
                self._text.recording = None
            if not is_call:
                break
            call.finish()
            num_calls += 1
            self.has_complete_call = True
            if not self._tool_use.parallel:
                return num_calls, ""
            openings = self._separators()
        if num_calls:
            yield from self._read_closing()
        return num_calls, ""

    def _separators(self) -> list[str]:
        separator = self._format.separator
        if not self._format.json_keys:
            return [] if separator is None else [separator]
        # The brace that ends a call's object has been read with it.
        return [",", ";"] if separator is None else [separator.partition("}")[2], ",", ";", ""]

    def _read_closing(self) -> Reading[None]:
        """Reads the markup after the last call. Models often leave out a part of it."""
        closing = self._format.closing
        if self._format.json_keys:
            closing = "]" + closing.rpartition("}")[2] if closing.count("}") < 2 else closing.partition("}")[2]
        for element in elements(closing):
            yield from self._text.accept(element)
        yield from self._text.skip()

    def _read_call(self, call: _Call, openings: list[str], *, is_first: bool) -> Reading[bool]:
        """Returns false, having taken nothing, if no call starts here."""
        read = self._read_json_call if self._format.json_keys else self._read_named_call
        for opening in openings:
            # After the format's own trigger any name makes a call, so that the caller can correct the model.
            # Elsewhere only the name of a tool tells a call from other text.
            is_marked = opening == self._format.openings[0] or not is_first
            takes_any_name = is_marked and self._format.openings[0] in self._format.triggers
            if (yield from read(call, opening, takes_any_name)):
                return True
        return False

    def _read_named_call(self, call: _Call, opening: str, takes_any_name: bool) -> Reading[bool]:
        text = self._text
        start = yield from text.markup_end(opening)
        if start is None:
            return False
        start = yield from text.run_end(SPACE, start)
        run_end = yield from text.run_end(_NAME, start)
        run = text.seen(start, run_end)
        for name_end in self._format.name_ends:
            # The markup after a name can start with a character that names have too, as in `weather:0`.
            name = run.rpartition(name_end[0])[0] if name_end[:1] in (":", ".", "-") else run
            if not name or not (takes_any_name or name in self._tool_use.tools):
                continue
            end = yield from text.markup_end(name_end, start + len(name))
            if end is not None and (yield from self._read_arguments(call, name, end)):
                return True
        return False

    def _read_arguments(self, call: _Call, name: str, offset: int) -> Reading[bool]:
        """Returns false, having taken nothing, if no arguments start at the offset."""
        text = self._text
        if self._format.parameters:
            tool = self._tool_use.tools.get(name)
            reader = ParameterReader(
                text, self._format, tool.parameters if tool else {}, has_grammar=self._tool_use.has_grammar
            )
            if not (yield from reader.can_follow(offset)):
                return False
            reading = reader.read(call.add_arguments)
        elif (yield from text.markup_end("{", offset)):
            reading = self._literals.value(call.add_arguments)
        else:
            return False
        text.take(offset)
        call.name = name
        yield from reading
        return True

    def _read_json_call(self, call: _Call, opening: str, takes_any_name: bool) -> Reading[bool]:
        """Reads a call that is one JSON object. Its keys may come in any order, and it may be in a list."""
        text = self._text
        lead = (opening.rpartition("{")[0] if "{" in opening else opening).rstrip().removesuffix("[")
        start = yield from text.markup_end(lead)
        if start is None:
            return False
        after_bracket = yield from text.markup_end("[", start)
        if after_bracket is not None:
            start = after_bracket
        start = yield from text.markup_end("{", start)
        if start is None:
            return False
        text.take(start)
        has_arguments = yield from self._read_members(call, takes_any_name)
        is_closed = yield from text.accept("}")
        if not call.name or not (is_closed or (has_arguments and (yield from self._is_at_closing()))):
            raise MalformedError
        if not has_arguments:
            call.add_arguments("{}")
        return True

    def _is_at_closing(self) -> Reading[bool]:
        """Models forget a call's last brace. But if other text stands there, the arguments did not really end."""
        for element in elements(self._format.closing):
            if (yield from self._text.markup_end(element)):
                return True
        return not (yield from self._text.next_visible())

    def _read_members(self, call: _Call, takes_any_name: bool) -> Reading[bool]:
        """Reads the members of a call's JSON object, and returns whether the arguments were among them."""
        assert self._format.json_keys
        name_key, arguments_key = self._format.json_keys
        has_arguments = False
        while True:
            key = yield from self._literals.key()
            if key in (arguments_key, *_ARGUMENTS_KEYS) and not has_arguments:
                yield from self._read_json_arguments(call)
                has_arguments = True
            elif key in (name_key, "name") and not call.name:
                name = yield from self._read_value()
                if not isinstance(name, str) or not re.fullmatch(TOOL_NAME, name):
                    raise MalformedError
                if not (takes_any_name or name in self._tool_use.tools):
                    raise MalformedError
                call.name = name
            elif has_arguments or key in ("type", "id") or f'"{key}"' in self._format.write([("", {})]):
                yield from self._read_value()
            else:
                raise MalformedError
            if not (yield from self._text.accept(",")) or (yield from self._text.markup_end("}")):
                return has_arguments

    def _read_json_arguments(self, call: _Call) -> Reading[None]:
        if (yield from self._text.markup_end("{")):
            yield from self._literals.value(call.add_arguments)
            return
        # Some models write the object as a string, as OpenAI's API does.
        value = yield from self._read_value()
        arguments = value or {}
        if isinstance(arguments, str):
            arguments = parse_literal(arguments)
        if not isinstance(arguments, dict):
            raise MalformedError
        call.add_arguments(json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode())

    def _read_value(self) -> Reading[object]:
        written: list[str] = []
        yield from self._literals.value(written.append)
        return parse_literal("".join(written))
