"""Writes JSON in parts, so that a reply never has to be in memory whole, however large it is."""

from array import array
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import orjson

# JSON text never holds this byte, so it can stand for a part that is written later.
_HOLE = b"\0"
_HOLE_FRAGMENT = orjson.Fragment(_HOLE)
_SLICE_BYTES = 16 << 10


@dataclass(frozen=True)
class RawJson:
    """Holds text that is JSON already. Unlike orjson's own class for that, it can be pickled."""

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

    text = orjson.dumps(value, default=convert, option=orjson.OPT_PASSTHROUGH_DATACLASS)
    if not iterators:
        yield from _slices(text)
        return
    first, *rest = text.split(_HOLE)
    del text
    yield from _slices(first)
    for items, after in zip(iterators, rest, strict=True):
        yield b"["
        for index, item in enumerate(items):
            if index > 0:
                yield b","
            yield from json_parts(item)
        yield b"]"
        yield from _slices(after)


def server_sent_event(value: Any) -> Iterator[bytes]:
    """Writes the value as the data of one event in an event stream."""
    yield b"data: "
    yield from json_parts(value)
    yield b"\n\n"


def _slices(text: bytes) -> Iterable[bytes]:
    """A long text is given in slices, so that a writer never has to copy it whole."""
    if len(text) <= _SLICE_BYTES:
        return (text,)
    return (text[start : start + _SLICE_BYTES] for start in range(0, len(text), _SLICE_BYTES))
