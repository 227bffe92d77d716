"""Reads the records of a `--trace` file, which may be JSON lines, one JSON array or a table."""

import csv
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import charset_normalizer

from common_engine.support.errors import StartupError

# A table's header may come after a title, but no later than this line.
_HEADER_LINES = 50
_JSON_START = re.compile(r"\s*(\[\s*)?(?=\{|\]|$)")
_BETWEEN_RECORDS = re.compile(r"[\s,]*")
_LINE = re.compile(r"[^\r\n]*(?:\r\n|\r|\n)|[^\r\n]+")
# Editors and spreadsheets save these. Given every encoding, charset-normalizer mistakes short UTF-8 files for others.
_ENCODINGS = ["utf_8", "utf_16", "utf_16_le", "utf_16_be", "utf_32", "cp1252"]
_ARCHIVE_SIGNATURES = (b"PK\x03\x04", b"\x1f\x8b", b"\xd0\xcf\x11\xe0", b"PAR1")


class Record(NamedTuple):
    location: str  # Error messages begin with this, which names the file and the line.
    fields: dict[str, Any]


def read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise StartupError(f"Cannot read {path}: {error.strerror}. Check --trace.") from None
    if data.startswith(_ARCHIVE_SIGNATURES):
        raise StartupError(f"{path} is a workbook or an archive. Unpack it, or save it as CSV.")
    # By default it would reject a file that does not look like prose.
    match = charset_normalizer.from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf).best()
    if match is None:
        raise StartupError(f"{path} is not UTF-8, UTF-16 or Windows-1252 text. Save it as UTF-8.")
    return str(match)


def is_json(text: str) -> bool:
    return bool(_JSON_START.match(text)) or any(line.lstrip().startswith("{") for line in _first_lines(text))


def json_records(path: Path, text: str) -> Iterator[Record]:
    """Parses one object at a time, so that the beginning of a large file is cheap and an error can name its line."""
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
        location = f"{path}, line {line}" + (f", item {number}" if is_array else "")
        try:
            fields, end = decoder.raw_decode(text, position)
        except (ValueError, RecursionError) as error:
            cause = getattr(error, "msg", "it is too large").removesuffix(" at")
            raise StartupError(f"{location}: this is not one JSON object ({cause}).") from None
        if not isinstance(fields, dict):
            raise StartupError(f"{location}: this is not one JSON object.")
        yield Record(location, fields)
        separator = _BETWEEN_RECORDS.match(text, end)
        position = separator.end() if separator else end


def table_records(path: Path, text: str, is_header: Callable[[list[str]], bool]) -> Iterator[Record] | None:
    """Returns the rows below the first line that `is_header` accepts, or None if there is no such line."""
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
