"""Splits the markup of a chat format into its elements, and matches it in text that is still arriving.

An element is a tag, a word or a punctuation mark. Models vary the whitespace between elements, so markup is compared
and matched element by element.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
# A `Reading` is a step of a parser: a generator that yields to wait for more text, and returns a T.
Reading = Generator[None, None, T]
Sink = Callable[[str], None]

# In a format's text, these characters of Unicode's private use area stand for a call's id and for its number.
CALL_ID = "\ue000"
CALL_NUMBER = "\ue001"

_TAG = re.compile(r"""<[^\s<>]+>|</?[^\s<>="']+|\[/?[A-Z][A-Z_ ]*\]|◁/?\w+▷""")
_ELEMENT = re.compile(rf"{_TAG.pattern}|\w+|\S")
_ELEMENT_OR_SPACE = re.compile(rf"{_ELEMENT.pattern}|\s")

_MAX_SPACE_LENGTH = 256
SPACE = re.compile(rf"\s{{0,{_MAX_SPACE_LENGTH}}}")
_VARIABLES = {CALL_ID: re.compile(r"[\w-]{0,64}"), CALL_NUMBER: re.compile(r"\d{0,9}")}


@functools.lru_cache(1024)
def elements(text: str) -> tuple[str, ...]:
    """Returns the elements of a format's text, without the whitespace between them."""
    return tuple(_ELEMENT.findall(text))


def tags(text: str) -> list[str]:
    """Returns the elements such as `<tool_call>`, `<function` and `[TOOL_CALLS]`, which may be tokens of their own."""
    return _TAG.findall(text)


def starts_with_tag(text: str) -> bool:
    return _TAG.match(text.lstrip()) is not None


def common_prefix(first: str, second: str) -> str:
    """Returns the longest common prefix that splits no element."""
    return "".join(_common(_ELEMENT_OR_SPACE.findall(first), _ELEMENT_OR_SPACE.findall(second)))


def common_suffix(first: str, second: str) -> str:
    """Returns the longest common suffix that splits no element."""
    backwards = _common(_ELEMENT_OR_SPACE.findall(first)[::-1], _ELEMENT_OR_SPACE.findall(second)[::-1])
    return "".join(reversed(backwards))


def _common(first: list[str], second: list[str]) -> list[str]:
    common = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        common.append(one)
    return common


class IncomingText:
    """Text that arrives in chunks, for a parser that is written as if it had all of it.

    A parser consumes text with `take`, and an `offset` counts characters from the first that has not been taken.
    The methods that return a `Reading` are generators, which yield when they need more text. None decides anything
    until the text settles it, so the result is the same wherever the chunks were cut. None looks ahead by more than
    a fixed number of characters, so parsing takes time linear in the text's length.
    """

    def __init__(self) -> None:
        self.ended = False
        self.is_truncated = False  # A limit such as max_tokens ended the text, and not the model.
        self.num_taken = 0  # This counts all the characters taken so far.
        self.recording: list[str] | None = None  # While it is a list, all that is taken is added to it.
        self._text = ""
        self._position = 0

    def add(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def take(self, count: int | None = None) -> str:
        """Consumes and returns `count` characters, or all that have arrived."""
        end = None if count is None else self._position + count
        taken = self._text[self._position : end]
        self._position += len(taken)
        self.num_taken += len(taken)
        if self.recording is not None:
            self.recording.append(taken)
        return taken

    def seen(self, start: int, end: int) -> str:
        """Returns the text between two offsets, as far as it has arrived."""
        return self._text[self._position + start : self._position + end]

    def character(self, offset: int = 0) -> Reading[str]:
        """Returns the character at an offset, or '' if the text ends before it."""
        while True:
            character = self.seen(offset, offset + 1)
            if character or self.ended:
                return character
            yield

    def next_visible(self, offset: int = 0) -> Reading[str]:
        """Returns the first character from an offset on that is not whitespace, or '' if the text ends before one."""
        offset = yield from self.run_end(SPACE, offset)
        return (yield from self.character(offset))

    def run_end(self, pattern: re.Pattern[str], offset: int = 0) -> Reading[int]:
        """Returns the offset at which a run ends. The pattern must repeat one class, from zero to a bounded count."""
        while True:
            match = pattern.match(self._text, self._position + offset)
            assert match
            if match.end() < len(self._text) or self.ended:
                return match.end() - self._position
            yield

    def has(self, literal: str, offset: int = 0) -> Reading[bool]:
        """Whether exactly this text stands at an offset."""
        while True:
            seen = self.seen(offset, offset + len(literal))
            if seen == literal:
                return True
            if self.ended or not literal.startswith(seen):
                return False
            yield

    def markup_end(self, markup: str, offset: int = 0) -> Reading[int | None]:
        """Returns the offset after the markup, if it stands at `offset`. Whitespace may precede each element."""
        for element in elements(markup):
            offset = yield from self.run_end(SPACE, offset)
            if element in _VARIABLES:
                offset = yield from self.run_end(_VARIABLES[element], offset)
            elif (yield from self.has(element, offset)):
                offset += len(element)
            else:
                return None
        return offset

    def accept(self, markup: str) -> Reading[bool]:
        """Takes the markup if it comes next."""
        end = yield from self.markup_end(markup)
        self.take(end or 0)
        return bool(end)

    def accept_exactly(self, literal: str) -> Reading[bool]:
        """Takes the literal if it comes next, with no whitespace before it."""
        is_next = yield from self.has(literal)
        if is_next:
            self.take(len(literal))
        return is_next

    def accept_trailing_space(self, markup: str) -> Reading[bool]:
        """Takes the whitespace with which the markup ends, which `accept` leaves."""
        return self.accept_exactly(markup[len(markup.rstrip()) :])

    def skip(self, characters: str = " \t\r\n") -> Reading[None]:
        while True:
            character = yield from self.character()
            if not character or character not in characters:
                return
            self.take(1)

    def take_run(self, pattern: re.Pattern[str]) -> str:
        """Takes as much of a run of characters as has arrived."""
        match = pattern.match(self._text, self._position)
        return self.take(match.end() - self._position) if match else ""

    def until(self, markers: tuple[str, ...], sink: Sink, *, trims: bool = True) -> Reading[str]:
        """Passes the text before the first of the markers to `sink`. Returns that marker, or '' if none comes.

        The marker is not taken. With `trims`, neither is the whitespace before it.
        """
        whole, prefix = _marker_patterns(markers)
        longest = max(map(len, markers))
        while True:
            match = whole.search(self._text, self._position)
            if match:
                sink(self._take_before(match.start(), trims))
                return match[0]
            if self.ended:
                sink(self.take())
                return ""
            partial = prefix.search(self._text, max(self._position, len(self._text) - longest))
            assert partial
            sink(self._take_before(partial.start(), trims))
            yield

    def rest(self, sink: Sink) -> Reading[None]:
        """Passes all the remaining text to `sink` as it arrives."""
        sink(self.take())
        while not self.ended:
            yield
            sink(self.take())

    def _take_before(self, end: int, trims: bool) -> str:
        text = self._text[self._position : end]
        return self.take(max(len(text.rstrip()), len(text) - _MAX_SPACE_LENGTH) if trims else len(text))


@functools.lru_cache(256)
def _marker_patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """Returns one pattern that finds a whole marker, and one that finds the start of a marker at the text's end."""
    starts = {marker[:length] for marker in markers for length in range(len(marker))}
    whole = "|".join(map(re.escape, sorted(markers, key=len)))
    return re.compile(whole), re.compile(rf"(?:{'|'.join(map(re.escape, starts))})\Z")
