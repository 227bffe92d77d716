"""Reads Mooncake's and Azure's traces, as they are published or as a spreadsheet saves them again."""

import codecs
import contextlib
import csv
import functools
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

import dateutil.parser

from baton.simulation.load import Arrival
from common_engine.errors import StartupError, brief

_COLUMNS = {
    "timestamp": "time",
    "inputlength": "prompt",
    "contexttokens": "prompt",
    "outputlength": "output",
    "generatedtokens": "output",
    "hashids": "segments",
}
_NEEDED = {"time", "prompt", "output"}
_MOST_TOKENS = 1 << 24
_GROUPED = re.compile(r"\d{1,3}(?:[.,' \xa0\u202f]\d{3})+")
_MINUTES = re.compile(r"(\d{1,2}):(\d{2}[.,]\d+)")
_DAY_SECONDS = 86_400


class _Row(NamedTuple):
    where: str
    fields: dict[str, Any]
    is_azure: bool


def read_trace(path: Path) -> list[Arrival]:
    lines = _read_text(path).splitlines()
    is_json = any(line.lstrip().startswith("{") for line in lines[:50])
    rows = list((_json_rows if is_json else _table_rows)(path, lines))
    if len(rows) < 2:
        raise StartupError(f"{path} has fewer than two requests.")
    load = [
        Arrival(seconds, _count(row, "prompt", 1), max(_count(row, "output", 0), 1), _segments(row))
        for row, seconds in zip(rows, _times(rows), strict=True)
    ]
    start = min(arrival.seconds for arrival in load)
    return sorted((arrival._replace(seconds=arrival.seconds - start) for arrival in load), key=lambda a: a.seconds)


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check --trace.") from None
    if data.startswith(b"PK"):
        raise StartupError(f"{path} is a workbook or an archive. Save it as CSV.")
    is_wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return data.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeError:
        return data.decode("cp1252", "replace")


@functools.lru_cache
def _plain(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _row(path: Path, line: int, record: dict[str, Any]) -> _Row:
    fields = {_COLUMNS[_plain(name)]: value for name, value in record.items() if _plain(name) in _COLUMNS}
    if missing := _NEEDED - fields.keys():
        raise StartupError(f"{path}, line {line}: it has no {min(missing)} field.")
    return _Row(f"{path}, line {line}", fields, "contexttokens" in map(_plain, record))


def _json_rows(path: Path, lines: list[str]) -> Iterator[_Row]:
    for number, line in enumerate(lines, 1):
        if line.strip():
            try:
                yield _row(path, number, dict(json.loads(line)))
            except (ValueError, TypeError, RecursionError):
                raise StartupError(f"{path}, line {number}: this is not one JSON object.") from None


def _table_rows(path: Path, lines: list[str]) -> Iterator[_Row]:
    def is_header(cells: list[str]) -> bool:
        return {_COLUMNS.get(_plain(cell)) for cell in cells} >= _NEEDED

    headers = ((at, mark) for at, line in enumerate(lines[:50]) for mark in ",;\t|" if is_header(line.split(mark)))
    start, delimiter = next(headers, (None, ""))
    if start is None:
        raise StartupError(
            f"{path} has no header with TIMESTAMP, ContextTokens and GeneratedTokens, "
            "or with timestamp, input_length and output_length."
        )
    reader = csv.reader(lines[start:], delimiter=delimiter, skipinitialspace=True)
    try:
        names = next(reader)
        for cells in reader:
            if any(cell.strip() for cell in cells[len(names) :]):
                raise csv.Error("it has more cells than the header")
            if any(cell.strip() for cell in cells) and not is_header(cells):
                yield _row(path, start + reader.line_num, dict(zip(names, map(str.strip, cells), strict=False)))
    except csv.Error as error:
        raise StartupError(f"{path}, line {start + reader.line_num}: {error}.") from None


def _number(value: Any, *, whole: bool) -> float:
    """NaN if it is none. In a whole number, a mark before three digits separates thousands."""
    text = str(value).strip().lstrip("'")
    with contextlib.suppress(ValueError):
        return float(re.sub(r"\D", "", text) if whole and _GROUPED.fullmatch(text) else text.replace(",", "."))
    return math.nan


def _count(row: _Row, name: str, least: int) -> int:
    count = _number(row.fields[name], whole=True)
    if not (least <= count <= _MOST_TOKENS and count.is_integer()):
        raise StartupError(f"{row.where}: the {name} length is {brief(row.fields[name])}, which is no count of tokens.")
    return int(count)


def _segments(row: _Row) -> tuple[int, ...]:
    value = row.fields.get("segments") or []
    words = map(str, value) if isinstance(value, list) else re.split(r"[\s,;\[\]]+", str(value))
    try:
        return tuple(int(word.removesuffix(".0")) for word in words if word)
    except ValueError:
        raise StartupError(f"{row.where}: hash_ids is {brief(value)}, which is no list of integers.") from None


def _times(rows: list[_Row]) -> list[float]:
    first = rows[0].fields["time"]
    if not rows[0].is_azure:
        return _each(rows, lambda value: _number(value, whole=isinstance(value, str)) / 1e3)
    if not math.isnan(_number(first, whole=False)):  # a spreadsheet's count of days
        return _each(rows, lambda value: _number(value, whole=False) * _DAY_SECONDS)
    if _MINUTES.fullmatch(str(first)):
        return _unwrapped(_each(rows, _minutes_and_seconds))
    times = _dates(rows)
    if len(rows) > 2 * len(set(times)) and all(seconds % 60 == 0 for seconds in times):
        raise StartupError(f"{rows[0].where}: the times have lost their seconds. Save them as yyyy-mm-dd hh:mm:ss.000.")
    return times


def _each(rows: list[_Row], read: Callable[[Any], float]) -> list[float]:
    times = [read(row.fields["time"]) for row in rows]
    for row, seconds in zip(rows, times, strict=True):
        if not math.isfinite(seconds):
            raise StartupError(f"{row.where}: {brief(row.fields['time'])} is not a time like those of the other rows.")
    return times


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
