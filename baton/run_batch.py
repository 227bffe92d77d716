"""`baton run-batch`: runs a file of requests on a private cluster, which lasts only as long as they take.

Each result is appended to a journal beside the output file as soon as it comes, so an interrupted run can be resumed.
"""

import asyncio
import atexit
import json
import secrets
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

import aiohttp

from baton.config import RunBatchSettings, UpSettings
from baton.files import check_file
from baton.launcher.up import run_cluster
from common_engine.support.digests import digest_of, file_digest
from common_engine.support.errors import StartupError
from router.batches.rows import ENDPOINTS, RETRIED_STATUSES, Row, RowError, RowResponse, RowResult, read_rows, result_of

_JOURNAL_VERSION = 1
_PROGRESS_SECONDS = 10
_RETRY_SECONDS = 1
_MAX_ATTEMPTS = 600


def run_batch(settings: RunBatchSettings) -> None:
    assert settings.input_file
    assert settings.output_file
    input_path = Path(settings.input_file).expanduser()
    output_path = Path(settings.output_file).expanduser()
    check_file(settings.output_file, "--output-file")
    if not input_path.is_file():
        raise StartupError(f"--input-file must be a file of JSON lines, and {input_path} is not one.")
    if input_path.resolve() == output_path.resolve():
        raise StartupError("--input-file and --output-file name the same file. Change one of them.")
    journal_path = output_path.with_name(f"{output_path.name}.partial")
    # A signal during the cluster's start ends the process without running `finally` blocks.
    atexit.register(_remove_if_empty, journal_path)
    try:
        num_rows = _count_rows(input_path)
        identity = digest_of([file_digest(input_path), settings.model, settings.revision, settings.lora_modules])
        with journal_path.open("a+b") as file:
            journal = _Journal(file, identity)
            if len(journal) < num_rows:
                _run_rows(settings, input_path, journal, num_rows)
            if len(journal) < num_rows:
                raise StartupError(f"It was stopped after {len(journal)} of {num_rows} rows. Run it again to resume.")
            journal.write_output(output_path)
        journal_path.unlink()
    except OSError as error:
        raise StartupError(f"Cannot use {error.filename or journal_path}: {error.strerror}.") from None
    print(f"Wrote {num_rows} rows to {output_path}, of which {journal.num_failed} failed.")
    if journal.first_failure:
        print(json.loads(journal.first_failure.output)["error"]["message"])


class _Journal:
    """Its first line says which run it belongs to, and each further one is a `RowResult`."""

    def __init__(self, file: BinaryIO, identity: str) -> None:
        self.num_failed = 0
        self.first_failure: RowResult | None = None
        self._file = file
        self._header = json.dumps({"version": _JOURNAL_VERSION, "run": identity}).encode() + b"\n"
        self._offsets: dict[int, int] = {}  # This maps each finished line of the input to its result's position.
        file.seek(0)
        if file.readline() not in (b"", self._header):
            raise StartupError(f"{file.name} has the results of another input or model. Delete it to start again.")
        end = file.tell()
        for data in file:
            if data.endswith(b"\n"):  # Otherwise the run was killed in the middle of this line.
                self._note(RowResult.decode(data), end)
                end += len(data)
        file.truncate(end)
        file.seek(end)

    def __len__(self) -> int:
        return len(self._offsets)

    def __contains__(self, line: int) -> bool:
        return line in self._offsets

    def append(self, result: RowResult) -> None:
        if not self._file.tell():
            self._file.write(self._header)
        offset = self._file.tell()
        self._file.write(result.encode())
        self._file.flush()
        self._note(result, offset)

    def write_output(self, path: Path) -> None:
        """Writes the results in the order of the input."""
        with path.open("wb") as output:
            for _, offset in sorted(self._offsets.items()):
                self._file.seek(offset)
                output.write(RowResult.decode(self._file.readline()).output + b"\n")

    def _note(self, result: RowResult, offset: int) -> None:
        self._offsets[result.line] = offset
        if not result.has_succeeded:
            self.num_failed += 1
            self.first_failure = min(result, self.first_failure or result)


def _remove_if_empty(path: Path) -> None:
    if path.is_file() and not path.stat().st_size:
        path.unlink()


def _count_rows(path: Path) -> int:
    """A file in which no row can run is refused before a model is loaded for it."""
    first_row = None
    num_rows = 0
    has_valid_row = False
    for row in _read_rows(path):
        first_row = first_row or row
        num_rows += 1
        has_valid_row = has_valid_row or row.error is None
    if first_row is None:
        raise StartupError(f"{path} has no rows.")
    if first_row.error and not has_valid_row:
        raise StartupError(f"No row of {path} can be run. Line {first_row.line}: {first_row.error.message}")
    return num_rows


def _read_rows(path: Path) -> Iterator[Row]:
    with path.open("rb") as file:
        yield from read_rows(file, ENDPOINTS)


def _run_rows(settings: RunBatchSettings, input_path: Path, journal: _Journal, num_rows: int) -> None:
    if len(journal):
        print(f"Resuming after {len(journal)} of {num_rows} rows.", file=sys.stderr)
    # The key keeps this machine's other users out.
    key = secrets.token_urlsafe(32)
    cluster_settings = UpSettings(**settings.shared_with(UpSettings), port=0, api_key=[key])
    rows = (row for row in _read_rows(input_path) if row.line not in journal)
    run_cluster(cluster_settings, job=partial(_send_rows, rows, journal, num_rows, key, settings.max_concurrency))


async def _send_rows(
    rows: Iterator[Row], journal: _Journal, num_rows: int, key: str, concurrency: int, url: str
) -> None:
    report_at = time.monotonic() + _PROGRESS_SECONDS

    async def send_one_after_another(session: aiohttp.ClientSession) -> None:
        nonlocal report_at
        for row in rows:
            journal.append(result_of(row, row.error or await _send(session, row)))
            if time.monotonic() >= report_at:
                report_at = time.monotonic() + _PROGRESS_SECONDS
                print(f"{len(journal)} of {num_rows} rows are done.", file=sys.stderr)

    async with aiohttp.ClientSession(
        url,
        headers={"authorization": f"Bearer {key}", "content-type": "application/json"},
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None),
    ) as session:
        senders = [asyncio.create_task(send_one_after_another(session)) for _ in range(concurrency)]
        try:
            await asyncio.gather(*senders)
        finally:
            for sender in senders:
                sender.cancel()


async def _send(session: aiohttp.ClientSession, row: Row) -> RowResponse | RowError:
    """The launcher restarts a router or a node that dies, so a request that met one is sent again."""
    outcome: RowResponse | RowError
    for _ in range(_MAX_ATTEMPTS):
        try:
            async with session.post(row.url, data=row.body) as response:
                outcome = RowResponse(response.status, response.headers["x-request-id"], await response.read())
                if outcome.status not in RETRIED_STATUSES:
                    break
        except aiohttp.ClientError:
            outcome = RowError("server_error", "The router closed the connection on every attempt.")
        await asyncio.sleep(_RETRY_SECONDS)
    return outcome
