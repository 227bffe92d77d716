"""Reads a value that a model writes, and passes it on as valid JSON while it arrives.

It reads JSON and Python's literals, and forgives the slips that leave the meaning clear: a raw line
break, a pair of unescaped quotes or an unknown escape in a string, a key with no quotes, and a trailing comma.
"""

import json
import re
from typing import Any

from common_engine.frontend.json_limits import MAX_NESTING
from common_engine.frontend.tools.incoming_text import IncomingText, Reading, Sink

_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORD = re.compile(r"[\w.+$@-]*")
_PLAIN = re.compile(r"""[^"'\\]*""")
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]{0,4}")
_AFTER_STRING = ("", ",", ":", ")", "]", "}")  # A quote before any other character is a part of the string.


class MalformedError(Exception):
    """The text began as a call or a value, and cannot be read as one."""


def escaped(text: str) -> str:
    """The text as it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def parse_literal(source: str) -> Any:
    """Raises `MalformedError` unless the whole text is one value."""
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
        """The separator goes out only once a key is seen, so that a streamed call starts only with a real argument."""
        text = self._text
        yield from text.skip()
        if (yield from text.character()) in ('"', "'") or (self._raw_quote and (yield from text.has(self._raw_quote))):
            sink(separator)
            yield from self._string(sink, is_nested=True)
        elif (word := (yield from self._word())) and (yield from text.markup_end(":")):
            sink(f'{separator}"{word}"')
        else:
            raise MalformedError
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
        parts = [self._text.take_run(_WORD)]
        while (character := (yield from self._text.character())) and _WORD.fullmatch(character):
            parts.append(self._text.take_run(_WORD))
        return "".join(parts)

    def _string(self, sink: Sink, *, is_nested: bool) -> Reading[bool]:
        """Returns whether a string came next."""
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
