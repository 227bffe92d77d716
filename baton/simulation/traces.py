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
_REQUIRED_COLUMNS = {"time", "prompt", "output"}
_MAX_TOKENS = 1 << 24
# These match numbers with thousands separators, such as 1,200 and 1.200,5.
_GROUPED = re.compile(r"[1-9]\d{0,2}(?:[.,' \xa0\u202f\u2019]\d{3})+")
_GROUPED_WITH_FRACTION = re.compile(r"([1-9]\d{0,2}([.,' \xa0\u202f\u2019])\d{3}(?:\2\d{3})*)(?!\2)[.,](\d+)")
_MINUTES = re.compile(r"(\d{1,2}):(\d{2}[.,]\d+)")
_DAY_SECONDS = 86_400


class _Row(NamedTuple):
    location: str
    format: str
    time: Any  # This stays as it was written, because only all the rows together show how to parse it.
    prompt_tokens: int
    output_tokens: int
    segments: tuple[int, ...]


def read_trace(path: Path) -> list[Arrival]:
    return parse_trace(path, read_text(path))


def parse_trace(path: Path, text: str) -> list[Arrival]:
    """`text` is the content of `path`, which error messages name."""
    rows = list(_rows(_records(path, text)))
    if len(rows) < 2:
        raise StartupError(f"{path} has fewer than two requests.")
    times = _parse_times(rows)
    start = min(times)
    load = [
        Arrival(seconds - start, row.prompt_tokens, row.output_tokens, row.segments)
        for row, seconds in zip(rows, times, strict=True)
    ]
    return sorted(load, key=lambda arrival: arrival.seconds)


def _records(path: Path, text: str) -> Iterator[Record]:
    records = json_records(path, text) if is_json(text) else table_records(path, text, _is_header)
    if records is None:
        raise StartupError(
            f"{path} has no header that Baton knows. Beside the timestamp it needs input_length and output_length, "
            "ContextTokens and GeneratedTokens, or Request tokens and Response tokens."
        )
    return records


@functools.lru_cache
def _normalize_name(name: str) -> str:
    return re.sub("[^a-z]", "", name.lower())


def _is_header(cells: list[str]) -> bool:
    return {_COLUMNS.get(_normalize_name(cell)) for cell in cells} >= _REQUIRED_COLUMNS


def _rows(records: Iterable[Record]) -> Iterator[_Row]:
    for location, raw_fields in records:
        names = {_normalize_name(name): value for name, value in raw_fields.items()}
        fields = {_COLUMNS[name]: value for name, value in names.items() if name in _COLUMNS}
        missing = _REQUIRED_COLUMNS - fields.keys()
        if missing:
            raise StartupError(f"{location}: it has no {min(missing)} field.")
        format = next(format for name, format in _FORMATS.items() if name in names)
        output_tokens = _parse_count(location, "output", fields["output"], minimum=0)
        # BurstGPT records a request that failed with no response tokens, and often with no request tokens either.
        if format == "burstgpt" and not (
            output_tokens and _parse_count(location, "prompt", fields["prompt"], minimum=0)
        ):
            continue
        prompt_tokens = _parse_count(location, "prompt", fields["prompt"], minimum=1)
        segments = _parse_hash_ids(location, fields.get("segments"))
        yield _Row(location, format, fields["time"], prompt_tokens, max(output_tokens, 1), segments)


def _parse_number(value: Any, *, whole: bool) -> float:
    """Returns NaN if the value is no number. If `whole` is set, a mark before three digits separates thousands."""
    text = str(value).strip().lstrip("'")
    grouped = _GROUPED_WITH_FRACTION.fullmatch(text)
    if isinstance(value, str) and grouped:
        text = re.sub(r"\D", "", grouped[1]) + "." + grouped[3]
    elif isinstance(value, str) and whole and _GROUPED.fullmatch(text):
        text = re.sub(r"\D", "", text)
    with contextlib.suppress(ValueError):
        return float(text.replace(",", "."))
    return math.nan


def _parse_count(location: str, name: str, value: Any, minimum: int) -> int:
    count = _parse_number(value, whole=True)
    if not (minimum <= count <= _MAX_TOKENS and count.is_integer()):
        raise StartupError(f"{location}: the {name} length is {brief(value)}, which is no count of tokens.")
    return int(count)


def _parse_hash_ids(location: str, value: Any) -> tuple[int, ...]:
    if not value:
        return ()
    words = map(str, value) if isinstance(value, list) else re.split(r"[\s,;\[\]]+", str(value))
    try:
        return tuple(int(word.removesuffix(".0")) for word in words if word)
    except ValueError:
        raise StartupError(f"{location}: hash_ids is {brief(value)}, which is no list of integers.") from None


def _parse_times(rows: list[_Row]) -> list[float]:
    """Returns each row's time in seconds, from any origin."""
    first = rows[0].time
    if rows[0].format == "mooncake":
        return _parse_each_time(rows, lambda value: _parse_number(value, whole=True) / 1e3)
    if rows[0].format == "burstgpt":
        return _parse_seconds(rows)
    if not math.isnan(_parse_number(first, whole=False)):  # A spreadsheet stores a date as a number of days.
        return _parse_each_time(rows, lambda value: _parse_number(value, whole=False) * _DAY_SECONDS)
    if _MINUTES.fullmatch(str(first)):
        return _restore_hours(_parse_each_time(rows, _parse_minutes_and_seconds))
    times = _parse_dates(rows)
    if len(rows) > 2 * len(set(times)) and all(seconds % 60 == 0 for seconds in times):
        raise StartupError(
            f"{rows[0].location}: the times have lost their seconds. Save them as yyyy-mm-dd hh:mm:ss.000."
        )
    return times


def _parse_each_time(rows: list[_Row], parse: Callable[[Any], float]) -> list[float]:
    times = [parse(row.time) for row in rows]
    for row, seconds in zip(rows, times, strict=True):
        if not math.isfinite(seconds):
            raise StartupError(f"{row.location}: {brief(row.time)} is not a time like those of the other rows.")
    return times


def _parse_seconds(rows: list[_Row]) -> list[float]:
    """1.250 may be a fraction or have a thousands separator. This picks the reading that keeps the rows in order."""
    grouped = _parse_each_time(rows, lambda value: _parse_number(value, whole=True))
    fractions = [_parse_number(row.time, whole=False) for row in rows]
    if all(map(math.isfinite, fractions)) and _count_out_of_order(fractions) <= _count_out_of_order(grouped):
        return fractions
    return grouped


def _count_out_of_order(times: list[float]) -> int:
    return sum(later < earlier for earlier, later in itertools.pairwise(times))


def _parse_minutes_and_seconds(value: Any) -> float:
    match = _MINUTES.fullmatch(str(value))
    return 60 * int(match[1]) + _parse_number(match[2], whole=False) if match else math.nan


def _restore_hours(times: list[float]) -> list[float]:
    """Excel saves a time with a fraction as mm:ss.0, so a jump back by over half an hour means that an hour began."""
    restored = times[:1]
    hours = 0
    for earlier, later in itertools.pairwise(times):
        if later < earlier - 1800:
            hours += 1
        restored.append(later + 3600 * hours)
    return restored


def _parse_dates(rows: list[_Row]) -> list[float]:
    """01/02 may have the day or the month first. This picks the reading under which the trace is shorter."""
    month_first = _parse_each_time(rows, functools.partial(_parse_date, day_first=False))
    day_first = _parse_each_time(rows, functools.partial(_parse_date, day_first=True))
    return min(month_first, day_first, key=lambda times: max(times) - min(times))


def _parse_date(value: Any, *, day_first: bool) -> float:
    with contextlib.suppress(ValueError, OverflowError):
        try:
            moment = datetime.fromisoformat(str(value))
        except ValueError:
            moment = dateutil.parser.parse(str(value), dayfirst=day_first)
        if moment.tzinfo is None:
            moment = moment.replace(tzinfo=UTC)
        return moment.timestamp()
    return math.nan
