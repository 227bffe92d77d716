"""Reads a value that a model writes, and passes it on as valid JSON while it arrives.

It reads JSON and Python's literals, and forgives the slips that leave the meaning clear: a raw line
break, an unescaped quote or an unknown escape in a string, a key with no quotes, and a trailing comma.
"""

import contextlib
import json
import re
from typing import Any

from common_engine.text.incoming import SPACE, IncomingText, Reading, Sink
from common_engine.text.json_values import MAX_NESTING

_CONSTANTS = {"true": "true", "True": "true", "false": "false", "False": "false", "null": "null", "None": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_WORD = re.compile(r"[\w.+$@-]*")
_PLAIN = re.compile(r"""[^"'\\]*""")
_STRING = re.compile(r'"(?:[^"\\]++|\\.)*+"?')
_HEX_DIGITS = re.compile(r"[0-9a-fA-F]{0,4}")


class MalformedError(Exception):
    """The text is not what its start promised."""


def escaped(text: str) -> str:
    """The text as it stands within a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def closing_of(unfinished: str) -> str:
    """The text that makes a `LiteralReader`'s unfinished output valid JSON."""
    closers = []
    for bracket in re.findall(r"[][{}]", _STRING.sub("", unfinished)):
        if bracket in "{[":
            closers.append("}" if bracket == "{" else "]")
        else:
            closers.pop()
    endings = [value + "".join(reversed(closers)) for value in ("", '"', "null", ": null", '": null')]
    for ending in endings:
        with contextlib.suppress(ValueError):
            json.loads(unfinished + ending)
            return ending
    return endings[0]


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
        """The separator goes out only with a key, so that what was passed on can always be closed."""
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
            yield from self._quoted(text.take(1), sink, is_nested)
        else:
            return False
        sink('"')
        return True

    def _quoted(self, quote: str, sink: Sink, is_nested: bool) -> Reading[None]:
        text = self._text
        while True:
            sink(escaped(text.take_run(_PLAIN)))
            character = yield from text.character()
            if not character:
                raise MalformedError
            if character == "\\":
                sink((yield from self._escape()))
            elif character == quote and ((quote == '"' and not is_nested) or (yield from self._ends_string())):
                text.take(1)
                return
            else:
                sink(escaped(text.take(1)))

    def _ends_string(self) -> Reading[bool]:
        """A quote within a string may be left unescaped, so what follows it decides."""
        following = yield from self._text.character((yield from self._text.run_end(SPACE, 1)))
        return following in ("", ",", ":", ")", "]", "}")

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
