"""Writes JSON in parts, so that a reply never has to be in memory whole, however large it is."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import orjson

# JSON text never holds this byte, so it can stand for a part that is written later.
_HOLE = b"\0"
_HOLE_FRAGMENT = orjson.Fragment(_HOLE)


@dataclass(frozen=True)
class RawJson:
    """Text that is JSON already. Unlike orjson's own class for that, it can be pickled."""

    text: str


def json_parts(value: Any) -> Iterator[bytes]:
    """An iterator within the value becomes an array, whose items are made only as they are written."""
    iterators: list[Iterator[Any]] = []

    def convert(unknown: Any) -> Any:
        if isinstance(unknown, array):
            return unknown.tolist()
        if isinstance(unknown, RawJson):
            return orjson.Fragment(unknown.text)
        iterators.append(iter(unknown))
        return _HOLE_FRAGMENT

    text = orjson.dumps(value, convert, orjson.OPT_PASSTHROUGH_DATACLASS)
    if not iterators:
        yield text
        return
    first, *rest = text.split(_HOLE)
    del text
    yield first
    for items, after in zip(iterators, rest, strict=True):
        yield b"["
        for number, item in enumerate(items):
            if number:
                yield b","
            yield from json_parts(item)
        yield b"]" + after
