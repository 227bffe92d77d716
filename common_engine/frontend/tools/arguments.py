"""Reads a tool call's arguments as a model writes them, and emits them as valid JSON while they arrive.

`LiteralReader` reads one value in JSON or Python syntax. It repairs the mistakes that leave the meaning clear: a raw
line break, a pair of unescaped quotes or an unknown escape in a string, a key with no quotes, and a trailing comma.
`ParameterReader` reads the formats that write each argument separately.
"""

import functools
import json
import re
from typing import Any

from common_engine.frontend.json_limits import MAX_NESTING
from common_engine.frontend.tools.formats import ParameterFormat, ToolFormat
from common_engine.frontend.tools.markup import SPACE, IncomingText, Reading, Sink, elements
from common_engine.frontend.tools.parameter_types import (
    Schema,
    allowed_types,
    json_type,
    parameter_schemas,
    raw_string,
    unlisted_schema,
)

_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORD = re.compile(r"[\w.+$@-]*")
_PLAIN = re.compile(r"""[^"'\\]*""")
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]{0,4}")
_AFTER_STRING = ("", ",", ":", ")", "]", "}")  # A quote before any other character is a part of the string.


class MalformedError(Exception):
    """The text began as a call or a value, and cannot be read as one."""


def escaped(text: str) -> str:
    """Returns the text as it is written within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def parse_literal(source: str) -> Any:
    """Parses a complete text. Raises `MalformedError` unless all of it is one value."""
    text = IncomingText()
    text.add(source.strip())
    text.ended = True
    written: list[str] = []
    next(LiteralReader(text).value(written.append), None)
    if text.take():
        raise MalformedError
    try:
        return json.loads("".join(written))
    except ValueError:  # Python limits the digits of an integer.
        raise MalformedError from None


class LiteralReader:
    def __init__(self, text: IncomingText, raw_quote: str = "") -> None:
        """`raw_quote` is a tag that stands on both sides of a string in which nothing is escaped."""
        self._text = text
        self._raw_quote = raw_quote

    def value(self, sink: Sink, depth: int = 0) -> Reading[None]:
        """Reads one value, and passes its JSON to `sink`."""
        yield from self._text.skip()
        first = yield from self._text.character()
        if depth > MAX_NESTING:
            raise MalformedError
        if first in ("{", "[", "("):
            yield from self._collection(sink, depth)
        elif not (yield from self._string(sink, is_nested=depth > 0)):
            word = yield from self._word()
            if word not in _CONSTANTS and not _NUMBER.fullmatch(word):
                raise MalformedError
            sink(_CONSTANTS.get(word, word))

    def key(self) -> Reading[str]:
        """Reads an object's key and the colon after it."""
        written: list[str] = []
        yield from self._pass_key("", written.append)
        return str(json.loads("".join(written).removesuffix(": ")))

    def _pass_key(self, separator: str, sink: Sink) -> Reading[None]:
        """Emits a key. The separator waits for it, so that a streamed call starts only with a real argument."""
        text = self._text
        yield from text.skip()
        first = yield from text.character()
        if first in ('"', "'") or (self._raw_quote and (yield from text.has(self._raw_quote))):
            sink(separator)
            yield from self._string(sink, is_nested=True)
        else:
            word = yield from self._word()
            if not word or not (yield from text.markup_end(":")):
                raise MalformedError
            sink(f'{separator}"{word}"')
        if not (yield from text.accept(":")):
            raise MalformedError
        sink(": ")

    def _collection(self, sink: Sink, depth: int) -> Reading[None]:
        text = self._text
        closer = {"{": "}", "[": "]", "(": ")"}[text.take(1)]
        is_object = closer == "}"
        sink("{" if is_object else "[")
        separator = ""
        while not (yield from text.accept(closer)):
            if is_object:
                yield from self._pass_key(separator, sink)
            else:
                sink(separator)
            separator = ", "
            yield from self.value(sink, depth + 1)
            yield from text.skip()
            if not (yield from text.accept(",")) and not (yield from text.has(closer)):
                raise MalformedError
        sink("}" if is_object else "]")

    def _word(self) -> Reading[str]:
        parts = []
        while True:
            parts.append(self._text.take_run(_WORD))
            character = yield from self._text.character()
            if not character or not _WORD.fullmatch(character):
                return "".join(parts)

    def _string(self, sink: Sink, *, is_nested: bool) -> Reading[bool]:
        """Reads a string if one comes next, and returns whether one did."""
        text = self._text
        if self._raw_quote and (yield from text.accept_exactly(self._raw_quote)):
            sink('"')
            if not (yield from text.until((self._raw_quote,), lambda part: sink(escaped(part)), trims=False)):
                raise MalformedError
            text.take(len(self._raw_quote))
        elif (yield from text.character()) in ('"', "'"):
            sink('"')
            yield from self._quoted(sink, is_nested)
        else:
            return False
        sink('"')
        return True

    def _quoted(self, sink: Sink, is_nested: bool) -> Reading[None]:
        text = self._text
        quote = text.take(1)
        if (yield from text.accept_exactly(quote * 2)):
            quote *= 3
        may_hold_its_quote = quote == "'" or (quote == '"' and is_nested)
        # Unescaped double quotes come in pairs, and the second of a pair does not end the string, whatever follows it.
        is_within_pair = False
        while True:
            sink(escaped(text.take_run(_PLAIN)))
            character = yield from text.character()
            if not character:
                raise MalformedError
            if character == "\\":
                sink((yield from self._escape()))
            elif not (yield from text.has(quote)):
                sink(escaped(text.take(1)))
            elif may_hold_its_quote and (is_within_pair or (yield from text.next_visible(1)) not in _AFTER_STRING):
                is_within_pair = quote == '"' and not is_within_pair
                sink(escaped(text.take(1)))
            else:
                text.take(len(quote))
                return

    def _escape(self) -> Reading[str]:
        """Reads an escape sequence, and returns it in JSON's syntax."""
        text = self._text
        letter = yield from text.character(1)
        if letter and letter in '"\\/bfnrt':
            return text.take(2)
        if letter == "'":
            return text.take(2)[1]
        if letter == "u" and (yield from text.run_end(_HEX_DIGITS, 2)) == 6:
            return text.take(6)
        if letter == "x" and (yield from text.run_end(_HEX_DIGITS, 2)) >= 4:
            return "\\u00" + text.take(4)[2:]
        return escaped(text.take(1))


@functools.cache
def _key_pattern(format: ParameterFormat) -> re.Pattern[str]:
    """Returns the pattern of a key, which runs up to the markup that starts its value."""
    ends = re.escape(format.value_start.strip()[:1] + format.separator.strip()[:1])
    return re.compile(rf"[^\x00-\x1f<>{ends}]{{0,256}}")


def is_writable_key(key: str, format: ParameterFormat) -> bool:
    """Whether the parser would read this key back unchanged from the format."""
    return bool(key and key == key.strip() and _key_pattern(format).fullmatch(key))


class ParameterReader:
    """Reads arguments that are written one by one, as in XML or Python, and emits them as one JSON object."""

    def __init__(self, text: IncomingText, format: ToolFormat, schema: Schema, *, has_grammar: bool) -> None:
        assert format.parameters
        self._text = text
        self._format = format.parameters
        self._schema = schema
        self._listed = parameter_schemas(schema)
        self._unlisted = unlisted_schema(schema)
        self._has_grammar = has_grammar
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
            head = yield from self._parameter_head(0)
            if head is None:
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
        if self._call_ends:
            return False
        # In a format with no closing, a call ends with the output, unless the output was truncated.
        next_character = yield from self._text.next_visible(offset)
        return not next_character and not self._text.is_truncated

    def can_follow(self, offset: int) -> Reading[bool]:
        """Whether a parameter or the end of the call stands at an offset."""
        if (yield from self.is_call_end(offset)):
            return True
        head = yield from self._parameter_head(offset)
        return head is not None

    def _parameter_head(self, offset: int) -> Reading[tuple[str, str, int] | None]:
        """Returns the key, the markup that starts its value and the offset after that, if a parameter starts here."""
        text = self._text
        format = self._format
        key_start = yield from text.markup_end(format.key_start, offset)
        if key_start is None:
            return None
        key_start = yield from text.run_end(SPACE, key_start)
        key_end = yield from text.run_end(_key_pattern(format), key_start)
        key = text.seen(key_start, key_end).strip()
        if not key:
            return None
        starts = (format.string_start, format.value_start) if format.value_end.strip() else (format.value_start,)
        for start in starts:
            end = yield from text.markup_end(start, key_end)
            if end:
                return key, start, end
        return None

    def _read_literal(self, schema: Any, start: str, sink: Sink) -> Reading[None]:
        yield from self._literals.value(sink)

    def _read_tagged_value(self, schema: Any, start: str, sink: Sink) -> Reading[None]:
        format = self._format
        # The whitespace that the template puts around a value is no part of it.
        yield from self._text.accept_trailing_space(start)
        end = format.string_end if start == format.string_start else format.value_end
        if self._has_grammar and raw_string(schema, self._schema) is None:
            yield from self._literals.value(sink)
            if not (yield from self._text.accept(end)):
                raise MalformedError
            return
        types = allowed_types(schema, self._schema)
        is_marked_string = start == format.string_start and start != format.value_start
        if types == {"string"} or (is_marked_string and (not types or "string" in types)):
            sink('"')
            yield from self._read_raw(end, lambda part: sink(escaped(part)))
            sink('"')
        else:
            parts: list[str] = []
            yield from self._read_raw(end, parts.append)
            sink(_typed_json("".join(parts), types))

    def _read_raw(self, end: str, sink: Sink) -> Reading[None]:
        """Reads an unquoted value. Its end tag ends it only if the call goes on after the tag, and else is text."""
        text = self._text
        while True:
            marker = yield from text.until((end.rstrip(), end.strip()), sink, trims=False)
            if not marker:
                raise MalformedError
            after = yield from text.markup_end(self._format.separator, len(marker))
            if after is None:
                after = len(marker)
            if (yield from self.can_follow(after)) or not (yield from text.next_visible(after)):
                text.take(len(marker))
                return
            sink(text.take(len(marker)))


def _typed_json(raw: str, types: set[str]) -> str:
    """Returns the JSON of a value that was written without quotes, with one of the types that its schema allows."""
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
