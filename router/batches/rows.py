"""The rows of a batch's input and output, in OpenAI's JSONL formats. `/v1/batches` and `baton run-batch` share them."""

import hashlib
import io
import json
import secrets
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import orjson

from common_engine.support.errors import brief
from router.api.interface import MAX_BRACKETS

# These routes take JSON and run the model.
ENDPOINTS = (
    *("/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/messages", "/v1/embeddings"),
    *("/v1/score", "/score", "/v1/rerank", "/v2/rerank", "/rerank", "/classify"),
)
# After one of these statuses, the same request may succeed later.
RETRIED_STATUSES = (429, 503)
_MAX_LINE_CHARACTERS = 32 << 20
# A line is parsed in the router's own process, where each value takes many times the memory of its text.
_MAX_COMMAS = 1 << 21


class RowError(NamedTuple):
    code: str
    message: str


class Row(NamedTuple):
    line: int
    custom_id: str | None = None
    url: str = ""
    body: bytes = b""
    error: RowError | None = None  # If this is set, the row cannot be run.


class RowResponse(NamedTuple):
    status: int
    request_id: str
    body: bytes


class RowResult(NamedTuple):
    line: int
    has_succeeded: bool
    output: bytes  # This is the row's line in an output file, without its newline.

    def encode(self) -> bytes:
        """Returns the line in which a batch that is still running saves it."""
        return b"%d %d %s\n" % (self.line, self.has_succeeded, self.output)

    @classmethod
    def decode(cls, data: bytes) -> "RowResult":
        line, has_succeeded, output = data.removesuffix(b"\n").split(b" ", 2)
        return cls(int(line), has_succeeded == b"1", output)


def read_rows(file: io.BufferedReader, endpoints: Collection[str]) -> Iterator[Row]:
    """Yields a row for each line that is not blank. A line that is wrong affects no other."""
    first_lines: dict[bytes, int] = {}  # The keys are the digests of the custom ids.
    for number, text in enumerate(_read_lines(file), start=1):
        if text is None:
            yield Row(number, error=RowError("line_too_long", f"It is over {_MAX_LINE_CHARACTERS} characters long."))
        elif text:
            row = _parse_row(number, text, endpoints)
            if row.custom_id is not None:
                first_line = first_lines.setdefault(hashlib.sha256(row.custom_id.encode()).digest(), number)
                if first_line != number:
                    row = row._replace(error=RowError("duplicate_custom_id", f"Line {first_line} has its custom_id."))
            yield row


def result_of(row: Row, outcome: RowResponse | RowError) -> RowResult:
    response = None
    if isinstance(outcome, RowError):
        error: RowError | None = outcome
    else:
        response = {
            "status_code": outcome.status,
            "request_id": outcome.request_id,
            "body": orjson.Fragment(outcome.body),
        }
        error = None if outcome.status == 200 else _error_in(outcome.body)
    output = {
        "id": f"batch_req_{secrets.token_hex(16)}",
        "custom_id": row.custom_id,
        "response": response,
        "error": error and {"code": error.code, "message": f"Line {row.line}: {error.message}", "line": row.line},
    }
    return RowResult(row.line, error is None, orjson.dumps(output))


def _read_lines(file: io.BufferedReader) -> Iterator[str | None]:
    """Yields each line without the space around it, or None for one that is too long."""
    encoding = json.detect_encoding(file.peek(4)[:4])
    # A byte that is not UTF-8 becomes half of a surrogate pair, which then fails its own line.
    errors = "surrogateescape" if encoding.startswith("utf-8") else "replace"
    lines = io.TextIOWrapper(file, encoding=encoding, errors=errors)
    while line := lines.readline(_MAX_LINE_CHARACTERS):
        if len(line) < _MAX_LINE_CHARACTERS or line.endswith("\n"):
            # Files that were joined with `cat` have a byte-order mark at the start of each.
            yield line.removeprefix("\ufeff").strip()
            continue
        while line and not line.endswith("\n"):
            line = lines.readline(_MAX_LINE_CHARACTERS)
        yield None


def _parse_row(number: int, text: str, endpoints: Collection[str]) -> Row:
    if text.count("[") + text.count("{") > MAX_BRACKETS or text.count(",") > _MAX_COMMAS:
        message = f"It is above the limit of {MAX_BRACKETS} brackets and {_MAX_COMMAS} commas."
        return Row(number, error=RowError("line_too_long", message))
    try:
        fields = orjson.loads(text.encode())
    except UnicodeEncodeError:
        return Row(number, error=RowError("invalid_json_line", "It is not UTF-8 text. Save the file as UTF-8."))
    except orjson.JSONDecodeError as error:
        message = f"It is not valid JSON ({error.msg}, at column {error.colno}). Each line must be one whole object."
        return Row(number, error=RowError("invalid_json_line", message))
    if not isinstance(fields, dict):
        return Row(number, error=RowError("invalid_json_line", "It must be one JSON object."))
    custom_id = fields.get("custom_id")
    if not isinstance(custom_id, str):
        return Row(number, error=RowError("invalid_request", "custom_id must be a string."))
    if problem := _find_problem(fields, endpoints):
        return Row(number, custom_id, error=RowError("invalid_request", problem))
    if fields["url"] == "/v1/responses":
        # Otherwise a large batch would push its key's conversations out of the store.
        fields["body"].setdefault("store", False)
    try:
        return Row(number, custom_id, fields["url"], orjson.dumps(fields["body"]))
    except orjson.JSONEncodeError:
        return Row(number, custom_id, error=RowError("invalid_request", "body is nested too deeply."))


def _find_problem(fields: dict[str, Any], endpoints: Collection[str]) -> str | None:
    if fields.get("method", "POST") != "POST":
        return "method must be POST."
    url = fields.get("url")
    if not isinstance(url, str) or url not in endpoints:
        return f"url must be {' or '.join(endpoints)}, not {brief(url)}."
    if not isinstance(fields.get("body"), dict):
        return "body must be a JSON object."
    if fields["body"].get("stream"):
        return "A batch's request cannot be streamed. Remove stream."
    return None


def _error_in(body: bytes) -> RowError:
    """OpenAI's errors have a code and a type, and Anthropic's only a type."""
    error = orjson.loads(body)["error"]
    return RowError(error.get("code") or error["type"], error["message"])
