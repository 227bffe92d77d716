"""Reads Mooncake's, Azure's and BurstGPT's traces, as they are published or as a spreadsheet saves them again."""

import contextlib
import functools
import itertools
import math
import re
from collections.abc import Callable, Iterable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import dateutil.parser

from baton.simulation.load import Arrival
from baton.simulation.trace_files import Record, is_json, json_records, read_text, table_records
from common_engine.support.errors import StartupError, brief

_COLUMNS = {
    "timestamp": "time",
    "inputlength": "prompt",
    "contexttokens": "prompt",
    "requesttokens": "prompt",
    "outputlength": "output",
    "generatedtokens": "output",
    "responsetokens": "output",
    "hashids": "segments",
}
# The name of the prompt's column tells the format, and so the unit of the times.
_FORMATS = {"inputlength": "mooncake", "contexttokens": "azure", "requesttokens": "burstgpt"}
_NEEDED = {"time", "prompt", "output"}
_MOST_TOKENS = 1 << 24
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[.,' \xa0\u202f\u2019]\d{3})+")
_GROUPED_WITH_FRACTION = re.compile(r"([1-9]\d{0,2}([.,' \xa0\u202f\u2019])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)")
_MINUTES = re.compile(r"(\d{1,2}):(\d{2}[.,]\d+)")
_DAY_SECONDS = 86_400


class _Row(NamedTuple):
    where: str
    format: str
    time: Any  # as it was written, since only all the rows together tell how to read it
    prompt_tokens: int
    output_tokens: int
    segments: tuple[int, ...]


def read_trace(path: Path) -> list[Arrival]:
    rows = list(_rows(_records(path)))
    if len(rows) < 2:
        raise StartupError(f"{path} has fewer than two requests.")
    times = _times(rows)
    start = min(times)
    load = [
        Arrival(seconds - start, row.prompt_tokens, row.output_tokens, row.segments)
        for row, seconds in zip(rows, times, strict=True)
    ]
    return sorted(load, key=lambda arrival: arrival.seconds)


def _records(path: Path) -> Iterator[Record]:
    text = read_text(path)
    records = json_records(path, text) if is_json(text) else table_records(path, text, _is_header)
    if records is None:
        raise StartupError(
            f"{path} has no header that Baton knows. Beside the timestamp it needs input_length and output_length, "
            "ContextTokens and GeneratedTokens, or Request tokens and Response tokens."
        )
    return records


@functools.lru_cache
def _plain(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _is_header(cells: list[str]) -> bool:
    return {_COLUMNS.get(_plain(cell)) for cell in cells} >= _NEEDED


def _rows(records: Iterable[Record]) -> Iterator[_Row]:
    for where, given in records:
        names = {_plain(name): value for name, value in given.items()}
        fields = {_COLUMNS[name]: value for name, value in names.items() if name in _COLUMNS}
        if missing := _NEEDED - fields.keys():
            raise StartupError(f"{where}: it has no {min(missing)} field.")
        format = next(format for name, format in _FORMATS.items() if name in names)
        output_tokens = _count(where, "output", fields["output"], 0)
        # BurstGPT records a request that failed with no response tokens, and often with no request tokens either.
        if format == "burstgpt" and not (output_tokens and _count(where, "prompt", fields["prompt"], 0)):
            continue
        prompt_tokens = _count(where, "prompt", fields["prompt"], 1)
        segments = _segments(where, fields.get("segments"))
        yield _Row(where, format, fields["time"], prompt_tokens, max(output_tokens, 1), segments)


def _number(value: Any, *, whole: bool) -> float:
    """NaN if it is none. In a whole number, a mark before three digits separates thousands."""
    text = str(value).strip().lstrip("'")
    if isinstance(value, str) and (grouped := _GROUPED_WITH_FRACTION.fullmatch(text)):
        text = re.sub(r"\D", "", grouped[1]) + "." + grouped[3]
    elif isinstance(value, str) and whole and _GROUPED.fullmatch(text):
        text = re.sub(r"\D", "", text)
    with contextlib.suppress(ValueError):
        return float(text.replace(",", "."))
    return math.nan


def _count(where: str, name: str, value: Any, least: int) -> int:
    count = _number(value, whole=True)
    if not (least <= count <= _MOST_TOKENS and count.is_integer()):
        raise StartupError(f"{where}: the {name} length is {brief(value)}, which is no count of tokens.")
    return int(count)


def _segments(where: str, value: Any) -> tuple[int, ...]:
    if not value:
        return ()
    words = map(str, value) if isinstance(value, list) else re.split(r"[\s,;\[\]]+", str(value))
    try:
        return tuple(int(word.removesuffix(".0")) for word in words if word)
    except ValueError:
        raise StartupError(f"{where}: hash_ids is {brief(value)}, which is no list of integers.") from None


def _times(rows: list[_Row]) -> list[float]:
    first = rows[0].time
    if rows[0].format == "mooncake":
        return _each(rows, lambda value: _number(value, whole=True) / 1e3)
    if rows[0].format == "burstgpt":
        return _seconds(rows)
    if not math.isnan(_number(first, whole=False)):  # a spreadsheet's count of days
        return _each(rows, lambda value: _number(value, whole=False) * _DAY_SECONDS)
    if _MINUTES.fullmatch(str(first)):
        return _unwrapped(_each(rows, _minutes_and_seconds))
    times = _dates(rows)
    if len(rows) > 2 * len(set(times)) and all(seconds % 60 == 0 for seconds in times):
        raise StartupError(f"{rows[0].where}: the times have lost their seconds. Save them as yyyy-mm-dd hh:mm:ss.000.")
    return times


def _each(rows: list[_Row], read: Callable[[Any], float]) -> list[float]:
    times = [read(row.time) for row in rows]
    for row, seconds in zip(rows, times, strict=True):
        if not math.isfinite(seconds):
            raise StartupError(f"{row.where}: {brief(row.time)} is not a time like those of the other rows.")
    return times


def _seconds(rows: list[_Row]) -> list[float]:
    """1.250 may be a fraction or have its thousands marked, and the reading that keeps the rows in order is right."""
    grouped = _each(rows, lambda value: _number(value, whole=True))
    fractions = [_number(row.time, whole=False) for row in rows]
    if all(map(math.isfinite, fractions)) and _steps_back(fractions) <= _steps_back(grouped):
        return fractions
    return grouped


def _steps_back(times: list[float]) -> int:
    return sum(later < earlier for earlier, later in itertools.pairwise(times))


def _minutes_and_seconds(value: Any) -> float:
    match = _MINUTES.fullmatch(str(value))
    return 60 * int(match[1]) + _number(match[2], whole=False) if match else math.nan


def _unwrapped(times: list[float]) -> list[float]:
    """Excel shows a time with a fraction as mm:ss.0, and saves only that."""
    hours = itertools.accumulate((later < earlier - 1800 for earlier, later in itertools.pairwise(times)), initial=0)
    return [seconds + 3600 * hour for seconds, hour in zip(times, hours, strict=True)]


def _dates(rows: list[_Row]) -> list[float]:
    """01/02 may be read in two ways, and the one that keeps the trace together is right."""

    def reader(day_first: bool) -> Callable[[Any], float]:
        def read(value: Any) -> float:
            with contextlib.suppress(ValueError, OverflowError):
                try:
                    moment = datetime.fromisoformat(str(value))
                except ValueError:
                    moment = dateutil.parser.parse(str(value), dayfirst=day_first)
                return (moment if moment.tzinfo else moment.replace(tzinfo=UTC)).timestamp()
            return math.nan

        return read

    return min((_each(rows, reader(day_first)) for day_first in (False, True)), key=lambda t: max(t) - min(t))
