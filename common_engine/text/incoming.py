"""Text that arrives in pieces, for a parser that is written as if it had all of it.

The methods are generators, which yield when they need more text. None decides anything until the
text settles it, so the result is the same wherever the pieces were cut.
"""

import re
from collections.abc import Callable, Generator
from typing import TypeVar

T = TypeVar("T")
Reading = Generator[None, None, T]
Sink = Callable[[str], None]


class JsonNesting:
    """How deep in brackets a JSON text is."""

    def __init__(self) -> None:
        self.depth = 0
        self._in_string = self._escaped = False

    def find(self, text: str, depths: tuple[int, ...]) -> int | None:
        """Reads up to the bracket that reaches one of the depths, and returns the position after it."""
        for end, character in enumerate(text, 1):
            if self._in_string:
                self._in_string = self._escaped or character != '"'
                self._escaped = character == "\\" and not self._escaped
            elif character == '"':
                self._in_string = True
            elif character in "{[]}":
                self.depth += 1 if character in "{[" else -1
                if self.depth in depths:
                    return end
        return None


class IncomingText:
    def __init__(self) -> None:
        self.text = ""  # not yet taken
        self.ended = False

    def take(self, count: int | None = None) -> str:
        taken = self.text[:count]
        self.text = self.text[len(taken) :]
        return taken

    def put_back(self, text: str) -> None:
        self.text = text + self.text

    def peek(self, *options: str) -> Reading[int]:
        """Where the option ends that comes next, after any whitespace. 0 if none does."""
        while True:
            rest = self.text.lstrip()
            for option in options:
                if rest.startswith(option):
                    return len(self.text) - len(rest) + len(option)
            if self.ended or not any(option.startswith(rest) for option in options):
                return 0
            yield

    def accept(self, *options: str) -> Reading[str]:
        return self.take((yield from self.peek(*options)))

    def skip(self, characters: str) -> Reading[None]:
        while not self.text.lstrip(characters) and not self.ended:
            self.take()
            yield
        self.text = self.text.lstrip(characters)

    def match(self, pattern: re.Pattern[str], longest: int) -> Reading[re.Match[str] | None]:
        """For a pattern whose match more text cannot change."""
        while not (match := pattern.match(self.text, 0, longest)) and len(self.text) < longest and not self.ended:
            yield
        return match

    def until(self, marker: str, sink: Sink) -> Reading[str]:
        """Passes on the text before the marker. Returns the marker with the whitespace before it, if it comes."""
        while (start := self.text.find(marker)) < 0:
            if self.ended:
                sink(self.take())
                return ""
            held = next(size for size in reversed(range(len(marker))) if self.text.endswith(marker[:size]))
            sink(self.take(len(self.text[: len(self.text) - held].rstrip())))
            yield
        sink(self.take(len(self.text[:start].rstrip())))
        return self.take(self.text.find(marker) + len(marker))

    def json_until(self, nesting: JsonNesting, depths: tuple[int, ...], sink: Sink) -> Reading[None]:
        while (end := nesting.find(self.text, depths)) is None and not self.ended:
            sink(self.take())
            yield
        sink(self.take(end))

    def rest(self, sink: Sink) -> Reading[None]:
        while True:
            sink(self.take())
            yield
