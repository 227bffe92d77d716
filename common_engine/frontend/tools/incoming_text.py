"""Text that arrives in pieces, for a parser that is written as if it had all of it.

The methods are generators, which yield when they need more text. None decides anything until the
text settles it, so the result is the same wherever the pieces were cut. None looks ahead by more
than a fixed number of characters, so parsing takes time linear in the text's length.
"""

import functools
import re
from collections.abc import Callable, Generator
from typing import TypeVar

from common_engine.frontend.tools.markup import CALL_ID, CALL_NUMBER, elements

T = TypeVar("T")
Reading = Generator[None, None, T]  # A step of a parser, which yields to wait for text and returns a T.
Sink = Callable[[str], None]

_LONGEST_SPACE = 256
SPACE = re.compile(rf"\s{{0,{_LONGEST_SPACE}}}")
_VARIABLES = {CALL_ID: re.compile(r"[\w-]{0,64}"), CALL_NUMBER: re.compile(r"\d{0,9}")}


class IncomingText:
    """A parser consumes text with `take`. An `offset` counts characters from the first that has not been taken."""

    def __init__(self) -> None:
        self.ended = False
        self.is_cut_short = False  # A limit such as max_tokens ended the text, and not the model.
        self.taken = 0  # This counts all the characters taken so far.
        self.recording: list[str] | None = None  # While it is a list, all that is taken is added to it.
        self._text = ""
        self._position = 0

    def add(self, text: str) -> None:
        self._text = self._text[self._position :] + text
        self._position = 0

    def take(self, count: int | None = None) -> str:
        end = None if count is None else self._position + count
        taken = self._text[self._position : end]
        self._position += len(taken)
        self.taken += len(taken)
        if self.recording is not None:
            self.recording.append(taken)
        return taken

    def seen(self, start: int, end: int) -> str:
        """The text between two offsets, as far as it has arrived."""
        return self._text[self._position + start : self._position + end]

    def character(self, offset: int = 0) -> Reading[str]:
        """The character at an offset, or nothing if the text ends before it."""
        while not (character := self.seen(offset, offset + 1)) and not self.ended:
            yield
        return character

    def next_visible(self, offset: int = 0) -> Reading[str]:
        """The first character from an offset on that is not whitespace, or nothing if the text ends before one."""
        return (yield from self.character((yield from self.run_end(SPACE, offset))))

    def run_end(self, pattern: re.Pattern[str], offset: int = 0) -> Reading[int]:
        """Where a run of characters ends. The pattern repeats one class, from zero up to a bounded count."""
        while True:
            match = pattern.match(self._text, self._position + offset)
            assert match
            if match.end() < len(self._text) or self.ended:
                return match.end() - self._position
            yield

    def has(self, literal: str, offset: int = 0) -> Reading[bool]:
        """Whether exactly this text stands at an offset."""
        while (seen := self.seen(offset, offset + len(literal))) != literal:
            if self.ended or not literal.startswith(seen):
                return False
            yield
        return True

    def markup_end(self, markup: str, offset: int = 0) -> Reading[int | None]:
        """Where the markup ends if it stands at an offset, with any whitespace before each of its elements."""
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
        if is_next := (yield from self.has(literal)):
            self.take(len(literal))
        return is_next

    def skip(self, characters: str = " \t\r\n") -> Reading[None]:
        while (character := (yield from self.character())) and character in characters:
            self.take(1)

    def take_run(self, pattern: re.Pattern[str]) -> str:
        """Takes as much of a run of characters as has arrived."""
        match = pattern.match(self._text, self._position)
        return self.take(match.end() - self._position) if match else ""

    def until(self, markers: tuple[str, ...], sink: Sink, *, trims: bool = True) -> Reading[str]:
        """Passes on the text before the first of the markers, and returns that marker, if one comes.

        The marker is not taken. With `trims`, neither is the whitespace before it.
        """
        whole, begun = _marker_patterns(markers)
        longest = max(map(len, markers))
        while not (match := whole.search(self._text, self._position)):
            if self.ended:
                sink(self.take())
                return ""
            partial = begun.search(self._text, max(self._position, len(self._text) - longest))
            assert partial
            sink(self._take_before(partial.start(), trims))
            yield
        sink(self._take_before(match.start(), trims))
        return match[0]

    def rest(self, sink: Sink) -> Reading[None]:
        sink(self.take())
        while not self.ended:
            yield
            sink(self.take())

    def _take_before(self, end: int, trims: bool) -> str:
        text = self._text[self._position : end]
        return self.take(max(len(text.rstrip()), len(text) - _LONGEST_SPACE) if trims else len(text))


@functools.lru_cache(256)
def _marker_patterns(markers: tuple[str, ...]) -> tuple[re.Pattern[str], re.Pattern[str]]:
    """One pattern finds a whole marker, and the other the start of one at the end of the text."""
    starts = {marker[:length] for marker in markers for length in range(len(marker))}
    whole = "|".join(map(re.escape, sorted(markers, key=len)))
    return re.compile(whole), re.compile(rf"(?:{'|'.join(map(re.escape, starts))})\Z")
