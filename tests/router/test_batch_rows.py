import codecs
import io
import json

import pytest

from router.api.interface import InferenceRoute
from router.batches import rows
from router.batches.rows import read_rows
from router.http.app import find_dialects

URL = "/v1/completions"


def line(custom_id="a", **fields):
    # JSON allows U+2028 within a string, where some readers would take it for the end of a line.
    row = {"custom_id": custom_id, "method": "POST", "url": URL, "body": {"prompt": "Grüße\u2028"}} | fields
    return json.dumps(row, ensure_ascii=False)


def read(data):
    return list(read_rows(io.BufferedReader(io.BytesIO(data)), [URL]))


CLEAN = f"{line('a')}\n{line('b')}\n"


@pytest.mark.parametrize(
    "saved",
    [
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n\r\n \t\r\n").encode(),
        CLEAN.strip().encode(),
        CLEAN.replace("\n", "\r").encode(),
        CLEAN.replace("\n", "\r\n").encode("utf-16"),
        line("a").encode("utf-8-sig") + b"\n" + line("b").encode("utf-8-sig"),
    ],
    ids=["BOM, CRLF and blank lines", "no last newline", "CR", "UTF-16", "two files joined"],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(saved):
    assert [row[1:] for row in read(saved)] == [row[1:] for row in read(CLEAN.encode())]
    assert [json.loads(row.body)["prompt"] for row in read(saved)] == ["Grüße\u2028"] * 2


@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        (b'{"custom_id": "x",', "not valid JSON"),
        (b"[" + b"{}," * 300 + b"{}]", "limit of 300 brackets"),
        (b"[1]", "one JSON object"),
        (line("x").replace("\u2028", "").encode("latin-1"), "not UTF-8"),
        (line(5).encode(), "custom_id must be a string"),
        (line("a").encode(), "Line 1 has its custom_id"),
        (line("x", method="GET").encode(), "method must be POST"),
        (line("x", url="/cluster").encode(), "url must be /v1/completions, not '/cluster'"),
        (line("x", url=[]).encode(), "url must be"),
        (line("x", body="hi").encode(), "body must be a JSON object"),
        (line("x", body={"stream": True}).encode(), "cannot be streamed"),
        (line("x" * 2500).encode(), "over 1000 characters long"),
    ],
)
def test_a_bad_row_has_its_line_and_spares_the_others(bad, cause, monkeypatch):
    monkeypatch.setattr(rows, "_MAX_LINE_CHARACTERS", 1000)
    monkeypatch.setattr(rows, "MAX_BRACKETS", 300)
    first, wrong, last = read(line("a").encode() + b"\n\n" + bad + b"\n" + line("b").encode())
    assert (first.error, last.error, last.line) == (None, None, 4)
    assert wrong.line == 3
    assert cause in wrong.error.message


def test_a_batch_may_use_each_json_route_that_runs_a_model():
    routes = [
        route for dialect in find_dialects() for route in dialect.post_routes if isinstance(route, InferenceRoute)
    ]
    assert {route.path for route in routes if route.body_type.content_type == "application/json"} == set(rows.ENDPOINTS)
