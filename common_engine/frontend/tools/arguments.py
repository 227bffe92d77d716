"""Reads arguments that are written one by one, as in XML or Python, and passes them on as one JSON object."""

import functools
import json
import re
from typing import Any

from common_engine.frontend.tools.formats import ParameterFormat, ToolFormat
from common_engine.frontend.tools.incoming_text import SPACE, IncomingText, Reading, Sink
from common_engine.frontend.tools.literals import LiteralReader, MalformedError, escaped, parse_literal
from common_engine.frontend.tools.markup import elements
from common_engine.frontend.tools.parameter_types import (
    Schema,
    allowed_types,
    json_type,
    parameter_schemas,
    raw_string,
    unlisted_schema,
)


@functools.cache
def _key_pattern(format: ParameterFormat) -> re.Pattern[str]:
    """A key runs up to the markup that starts its value."""
    ends = re.escape(format.value_start.strip()[:1] + format.separator.strip()[:1])
    return re.compile(rf"[^\x00-\x1f<>{ends}]{{0,256}}")


def is_writable_key(key: str, format: ParameterFormat) -> bool:
    return bool(key and key == key.strip() and _key_pattern(format).fullmatch(key))


class ParameterReader:
    def __init__(self, text: IncomingText, format: ToolFormat, schema: Schema, *, guided: bool) -> None:
        assert format.parameters
        self._text = text
        self._format = format.parameters
        self._schema = schema
        self._listed = parameter_schemas(schema)
        self._unlisted = unlisted_schema(schema)
        self._guided = guided
        # A call's arguments end where one of these begins.
        self._call_ends = elements(format.closing)[:1] + elements(format.separator or "")[:1]
        is_tagged = bool(self._format.value_end.strip())
        raw_quote = self._format.string_end if self._format.has_raw_strings and not is_tagged else ""
        self._literals = LiteralReader(text, raw_quote)
        self._read_value = self._read_tagged_value if is_tagged else self._read_literal

    def read(self, sink: Sink) -> Reading[None]:
        sink("{")
        separator = ""
        while not (yield from self.is_call_end()):
            if not (head := (yield from self._parameter_head(0))):
                raise MalformedError
            key, start, end = head
            self._text.take(end)
            sink(f'{separator}"{escaped(key)}": ')
            separator = ", "
            yield from self._read_value(self._listed.get(key, self._unlisted), start, sink)
            yield from self._text.accept(self._format.separator)
        sink("}")

    def is_call_end(self, offset: int = 0) -> Reading[bool]:
        for ending in self._call_ends:
            if (yield from self._text.markup_end(ending, offset)):
                return True
        # In a format with no closing, a call ends with the answer, unless a limit ended that.
        return not (self._call_ends or (yield from self._text.next_visible(offset)) or self._text.is_cut_short)

    def can_follow(self, offset: int) -> Reading[bool]:
        """Whether a parameter or the end of the call stands at an offset."""
        return (yield from self.is_call_end(offset)) or bool((yield from self._parameter_head(offset)))

    def _parameter_head(self, offset: int) -> Reading[tuple[str, str, int] | None]:
        """The key, the markup that starts its value, and the offset after that."""
        text = self._text
        format = self._format
        key_start = yield from text.markup_end(format.key_start, offset)
        if key_start is None:
            return None
        key_start = yield from text.run_end(SPACE, key_start)
        key_end = yield from text.run_end(_key_pattern(format), key_start)
        key = text.seen(key_start, key_end).strip()
        for start in (format.string_start, format.value_start) if format.value_end.strip() else (format.value_start,):
            if key and (end := (yield from text.markup_end(start, key_end))):
                return key, start, end
        return None

    def _read_literal(self, schema: Any, start: str, sink: Sink) -> Reading[None]:
        yield from self._literals.value(sink)

    def _read_tagged_value(self, schema: Any, start: str, sink: Sink) -> Reading[None]:
        format = self._format
        # The whitespace that the template puts around a value is no part of it.
        yield from self._text.accept_exactly(start[len(start.rstrip()) :])
        end = format.string_end if start == format.string_start else format.value_end
        if self._guided and raw_string(schema, self._schema) is None:
            yield from self._literals.value(sink)
            if not (yield from self._text.accept(end)):
                raise MalformedError
            return
        types = allowed_types(schema, self._schema)
        is_marked_string = start == format.string_start != format.value_start
        if types == {"string"} or (is_marked_string and (not types or "string" in types)):
            sink('"')
            yield from self._read_raw(end, lambda part: sink(escaped(part)))
            sink('"')
        else:
            parts: list[str] = []
            yield from self._read_raw(end, parts.append)
            sink(_typed_json("".join(parts), types))

    def _read_raw(self, end: str, sink: Sink) -> Reading[None]:
        """The end tag ends a value only if the call goes on after it. Otherwise it is text within the value."""
        text = self._text
        while marker := (yield from text.until((end.rstrip(), end.strip()), sink, trims=False)):
            after = (yield from text.markup_end(self._format.separator, len(marker))) or len(marker)
            if (yield from self.can_follow(after)) or not (yield from text.next_visible(after)):
                text.take(len(marker))
                return
            sink(text.take(len(marker)))
        raise MalformedError


def _typed_json(raw: str, types: set[str]) -> str:
    """The JSON of a value that was written without quotes, with one of the types that its schema allows."""
    try:
        value = parse_literal(raw.lower() if types == {"boolean"} else raw)
        if "integer" in types and "number" not in types and isinstance(value, float) and value.is_integer():
            value = int(value)
        is_text = isinstance(value, str) or ("string" in types and json_type(value) not in types)
        if not is_text:
            return json.dumps(value, ensure_ascii=False, allow_nan=False).encode(errors="backslashreplace").decode()
    except (MalformedError, ValueError):
        pass
    return f'"{escaped(raw)}"'
