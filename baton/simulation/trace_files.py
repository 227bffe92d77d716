"""Reads the records of a `--trace` file, which may be JSON lines, one JSON array or a table."""

import csv
import itertools
import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from common_engine.support.errors import StartupError

# A table's header may come after a title, but no later than this line.
_HEADER_LINES = 50
_JSON_START = re.compile(r"\s*(\[\s*)?(?=\{|\]|$)")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1")


class Record(NamedTuple):
    where: str  # the file and the line, for messages
    fields: dict[str, Any]


def read_text(path: Path, most_bytes: int = -1) -> str:
    try:
        with path.open("rb") as file:
            data = file.read(most_bytes)
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check --trace.") from None
    if data.startswith(_ARCHIVE_SIGNATURES):
        raise StartupError(f"{path} is a workbook or an archive. Unpack it, or save it as CSV.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeError:
        return data.decode("cp1252", "replace")


def is_json(text: str) -> bool:
    return bool(_JSON_START.match(text)) or any(line.lstrip().startswith("{") for line in _first_lines(text))


def json_records(path: Path, text: str) -> Iterator[Record]:
    """Objects are parsed one at a time, so that the beginning of a large file is cheap and a fault names its line."""
    start = _JSON_START.match(text)
    is_array = bool(start and start[1])
    position = start.end() if start else 0
    decoder = json.JSONDecoder()
    line = 1
    counted_to = 0
    for number in itertools.count(1):
        if is_array and text.startswith("]", position) and not text[position + 1 :].strip():
            return
        if position == len(text):
            if is_array:
                raise StartupError(f"{path} ends before its array does, so it may have been cut short.")
            return
        line += text.count("\n", counted_to, position)
        counted_to = position
        where = f"{path}, line {line}" + (f", item {number}" if is_array else "")
        try:
            fields, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too large").removesuffix(" at")
            raise StartupError(f"{where}: this is not one JSON object ({cause}).") from None
        if not isinstance(fields, dict):
            raise StartupError(f"{where}: this is not one JSON object.")
        yield Record(where, fields)
        gap = _BETWEEN_RECORDS.match(text, end)
        position = gap.end() if gap else end


def table_records(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> Iterator[Record] | None:
    """None if it has no header."""
    for start, line in enumerate(_first_lines(text)):
        for delimiter in ",;\t|":
            if is_header(line.split(delimiter)):
                return _rows_below(path, text, start, delimiter)
    return None


def _rows_below(path: Path, text: str, start: int, delimiter: str) -> Iterator[Record]:
    reader = csv.reader(itertools.islice(_lines(text), start, None), delimiter=delimiter, skipinitialspace=True)
    try:
        names = [cell.strip() for cell in next(reader)]
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells[len(names) :]):
                raise csv.Error("it has more cells than the header")
            # Files that were joined repeat their header, perhaps with a byte order mark before it.
            is_repeated_header = cells and cells[0].lstrip("\ufeff").strip('"') == names[0] and cells[1:] == names[1:]
            if any(cells) and not is_repeated_header:
                yield Record(f"{path}, line {start + reader.line_num}", dict(zip(names, cells, strict=False)))
    except csv.Error as error:
        raise StartupError(f"{path}, line {start + reader.line_num}: {error}.") from None


def _lines(text: str) -> Iterator[str]:
    return (match[0] for match in _LINE.finditer(text))


def _first_lines(text: str) -> Iterator[str]:
    return itertools.islice(_lines(text), _HEADER_LINES)
