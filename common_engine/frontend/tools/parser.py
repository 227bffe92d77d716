"""Reads a run of tool calls in a model's format. Whatever the format, their arguments come out as JSON."""

import json
import re
from collections.abc import Callable

from common_engine.frontend.output.message import PartKind
from common_engine.frontend.tools.arguments import ParameterReader
from common_engine.frontend.tools.definitions import TOOL_NAME, ToolUse
from common_engine.frontend.tools.incoming_text import SPACE, IncomingText, Reading
from common_engine.frontend.tools.literals import LiteralReader, MalformedError, parse_literal
from common_engine.frontend.tools.markup import elements

_NAME = re.compile(TOOL_NAME.replace("{1,", "{0,"))
_ARGUMENTS_KEYS = ("arguments", "parameters")


class _Call:
    """What was sent cannot be taken back, so a call is held until it is whole, unless it is to be streamed.

    Some clients run a call as soon as its arguments parse. So a streamed call gets its last brace only once it is
    whole, and the arguments of one that breaks off are never valid JSON.
    """

    def __init__(self, emit: Callable[[PartKind, str], None], is_streamed: bool) -> None:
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
        """Sends what is left of a call that is whole."""
        self._send("".join(self._unsent))

    def _send(self, arguments: str) -> None:
        if not self.is_sent:
            self._emit("call", self.name)
        self.is_sent = True
        self._emit("arguments", arguments)


class ToolCallParser:
    def __init__(
        self, text: IncomingText, use: ToolUse, emit: Callable[[PartKind, str], None], *, streams: bool
    ) -> None:
        self.has_whole_call = False  # It is false again if a call that was partly sent breaks off.
        self._text = text
        self._use = use
        self._format = use.format
        self._emit = emit
        # Under a grammar, a call can only be cut short, and is returned as far as it got.
        self._streams = streams or use.guided
        self._literals = LiteralReader(text)

    def read(self, openings: list[str]) -> Reading[tuple[int, str]]:
        """Reads the calls that start here. Returns their number, and the text of a malformed call that follows them."""
        count = 0
        while True:
            call = _Call(self._emit, self._streams)
            recording: list[str] = []
            self._text.recording = recording
            try:
                is_call = yield from self._read_call(call, openings, is_first=count == 0)
            except MalformedError:
                self.has_whole_call &= not call.is_sent
                if call.is_sent and (self._use.guided or self._text.is_cut_short):
                    return count, ""
                return count, "".join(recording)
            finally:
                self._text.recording = None
            if not is_call:
                break
            call.finish()
            count += 1
            self.has_whole_call = True
            if not self._use.parallel:
                return count, ""
            openings = self._separators()
        if count:
            yield from self._read_closing()
        return count, ""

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
        run = text.seen(start, (yield from text.run_end(_NAME, start)))
        for name_end in self._format.name_ends:
            # The markup after a name can start with a character that names have too, as in `weather:0`.
            name = run.rpartition(name_end[0])[0] if name_end[:1] in (":", ".", "-") else run
            if not name or not (takes_any_name or name in self._use.tools):
                continue
            end = yield from text.markup_end(name_end, start + len(name))
            if end is not None and (yield from self._read_arguments(call, name, end)):
                return True
        return False

    def _read_arguments(self, call: _Call, name: str, offset: int) -> Reading[bool]:
        """Returns false, having taken nothing, if no arguments start at the offset."""
        text = self._text
        if self._format.parameters:
            tool = self._use.tools.get(name)
            reader = ParameterReader(text, self._format, tool.parameters if tool else {}, guided=self._use.guided)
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
        """The keys may come in any order, and the calls in a list whether or not the format has one."""
        text = self._text
        lead = (opening.rpartition("{")[0] if "{" in opening else opening).rstrip().removesuffix("[")
        start = yield from text.markup_end(lead)
        if start is None:
            return False
        start = (yield from text.markup_end("[", start)) or start
        if not (start := (yield from text.markup_end("{", start))):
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
        """Returns whether the arguments were among them."""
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
                if not (takes_any_name or name in self._use.tools):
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
        arguments = parse_literal(value) if value and isinstance(value, str) else value or {}
        if not isinstance(arguments, dict):
            raise MalformedError
        call.add_arguments(json.dumps(arguments, ensure_ascii=False).encode(errors="backslashreplace").decode())

    def _read_value(self) -> Reading[object]:
        written: list[str] = []
        yield from self._literals.value(written.append)
        return parse_literal("".join(written))
