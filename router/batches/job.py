"""Runs one batch to its end, from wherever an earlier router left it."""

import asyncio
import logging
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Literal

from common_engine.support.errors import RequestError
from router.api.interface import Json
from router.batches.rows import RETRIED_STATUSES, Row, RowError, RowResponse, RowResult, read_rows, result_of
from router.state.files import CHUNK_BYTES
from router.state.state import KeyState

log = logging.getLogger("baton.router")

# It sends a row's request, and calls its second argument once the request has been placed on a node.
SendRow = Callable[[Row, Callable[[], None]], Awaitable[RowResponse]]
EndStatus = Literal["completed", "failed", "expired", "cancelled"]

MAX_ROWS = 50_000
# Only this many rows are tokenised ahead of the nodes' spare capacity, so a batch holds little of the router's memory.
_MAX_WAITING_ROWS = 4
_ROWS_PER_READ = 256
_SAVE_SECONDS = 1.0
_RETRY_SECONDS = 1.0
_MAX_PLACEMENTS = 5
# An upload that will be refused, or another batch that is ending, fills a key's space only for a moment.
_MAX_SECONDS_FULL = 10.0
# A part is written again as it grows, until it is this large. Otherwise a slow batch would make thousands of them.
_FULL_PART_BYTES = 64 << 10
_UNFINISHED = {
    "failed": RowError("batch_failed", "The batch failed before this request ended."),
    "expired": RowError("batch_expired", "The batch expired before this request ended."),
    "cancelled": RowError("batch_cancelled", "The batch was cancelled before this request ended."),
}


class BatchJob:
    """A `RequestError` with status 503 means that the store is unavailable. A new job then resumes the batch."""

    def __init__(self, state: KeyState, batch_id: str, send_row: SendRow) -> None:
        self._state = state
        self._batches = state.batches
        self._id = batch_id
        self._send_row = send_row
        self._batch: Json = {}
        self._num_rows = 0
        self._outcomes: dict[int, bool] = {}  # For each line that has a result, this says whether it succeeded.
        self._unsaved: list[RowResult] = []
        self._part_id = secrets.token_hex(8)
        self._part = b""
        self._had_room_at = time.monotonic()

    async def run(self) -> None:
        try:
            self._batch = await self._state.call(self._batches.describe, self._id)
        except RequestError as error:
            if error.status != 404:  # A batch that no router has run for days has expired from the store.
                raise
        if self._batch.get("status") in ("validating", "in_progress", "cancelling"):
            await self._run_to_end()
        await self._state.call(self._batches.dequeue, self._id)

    async def _run_to_end(self) -> None:
        async for result in self._saved_results():
            self._outcomes[result.line] = result.has_succeeded
        errors = None
        try:
            await self._count_rows()
            status = await self._run_rows()
        except RequestError as error:
            if error.status == 503:
                raise
            status = "failed"
            errors = {"object": "list", "data": [{"code": error.code, "message": str(error)}]}
        if status != "completed" and self._num_rows:
            await self._fail_unfinished_rows(_UNFINISHED[status])
        await self._save_results()
        fields: Json = {"status": status, f"{status}_at": int(time.time()), "errors": errors}
        file_ids = await self._write_files()
        fields |= {"request_counts": self._counts(), **file_ids}
        if not await self._state.call(self._batches.end, self._id, fields):
            for file_id in file_ids.values():
                await self._state.call(self._state.files.delete, file_id)
            return
        log.info("A batch has ended.", extra={"fields": {"batch": self._id, "status": status, **self._counts()}})

    async def _count_rows(self) -> None:
        self._num_rows = self._batch["request_counts"]["total"]
        if self._num_rows:
            return
        num_rows = 0
        async for _ in self._rows():
            num_rows += 1
            if num_rows > MAX_ROWS:
                raise RequestError(f"The file is above the limit of {MAX_ROWS} rows. Split it.", code="too_many_rows")
        if not num_rows:
            raise RequestError("The file has no rows.", code="empty_file")
        self._num_rows = num_rows

    async def _run_rows(self) -> EndStatus:
        started_at = self._batch.get("in_progress_at") or int(time.time())
        sending = asyncio.create_task(self._send_rows())
        try:
            while not sending.done():
                # Rows go on ending during the save, so the counts are taken first and include only what is saved.
                progress = {"status": "in_progress", "in_progress_at": started_at, "request_counts": self._counts()}
                await self._save_results()
                await self._state.call(self._batches.save_progress, self._id, progress)
                await self._check_room()
                description = await self._state.call(self._batches.describe, self._id)
                if description["status"] == "cancelling":
                    return "cancelled"
                if time.time() >= description["expires_at"]:
                    return "expired"
                await asyncio.wait([sending], timeout=_SAVE_SECONDS)
            sending.result()
            return "completed"
        finally:
            sending.cancel()
            await asyncio.wait([sending])

    async def _check_room(self) -> None:
        try:
            await self._state.call(self._batches.check_room)
        except RequestError as error:
            if error.code != "state_full" or time.monotonic() - self._had_room_at > _MAX_SECONDS_FULL:
                raise
        else:
            self._had_room_at = time.monotonic()

    async def _send_rows(self) -> None:
        pending_slots = asyncio.Semaphore(_MAX_WAITING_ROWS)
        try:
            async with asyncio.TaskGroup() as tasks:
                async for row in self._rows():
                    if row.line in self._outcomes:
                        continue
                    await pending_slots.acquire()
                    tasks.create_task(self._run_row(row, pending_slots))
        except* RequestError as errors:
            raise errors.exceptions[0] from None

    async def _run_row(self, row: Row, pending_slots: asyncio.Semaphore) -> None:
        """The caller has taken a slot. A row waits for a node as long as its batch lasts, but fails on only a few."""
        has_slot = True
        num_placements = 0

        def on_placed() -> None:
            nonlocal has_slot, num_placements
            if has_slot:
                pending_slots.release()
                has_slot = False
                num_placements += 1

        outcome = row.error or await self._send_row(row, on_placed)
        while _may_succeed_later(outcome) and num_placements < _MAX_PLACEMENTS:
            if not has_slot:
                await pending_slots.acquire()
                has_slot = True
            await asyncio.sleep(_RETRY_SECONDS)
            outcome = await self._send_row(row, on_placed)
        if has_slot:
            pending_slots.release()
        self._add_result(result_of(row, outcome))

    async def _fail_unfinished_rows(self, error: RowError) -> None:
        try:
            async for row in self._rows():
                if row.line not in self._outcomes:
                    self._add_result(result_of(row, row.error or error))
        except RequestError as failure:
            if failure.status != 404:  # Without its input file, a batch still keeps the results that it has.
                raise

    async def _rows(self) -> AsyncIterator[Row]:
        rows = read_rows(self._state.files.open(self._batch["input_file_id"]), [self._batch["endpoint"]])
        while group := await self._state.call(_next_rows, rows):
            for row in group:
                yield row

    def _add_result(self, result: RowResult) -> None:
        self._outcomes[result.line] = result.has_succeeded
        self._unsaved.append(result)

    def _counts(self) -> dict[str, int]:
        num_completed = sum(self._outcomes.values())
        return {"total": self._num_rows, "completed": num_completed, "failed": len(self._outcomes) - num_completed}

    async def _save_results(self) -> None:
        unsaved = self._unsaved
        self._unsaved = []
        for number, result in enumerate(unsaved, start=1):
            self._part += result.encode()
            is_full = len(self._part) >= _FULL_PART_BYTES
            if is_full or number == len(unsaved):
                await self._state.call(self._batches.write_part, self._id, self._part_id, self._part)
            if is_full:
                self._part_id = secrets.token_hex(8)
                self._part = b""

    async def _saved_results(self) -> AsyncIterator[RowResult]:
        """A router that was frozen may have saved a row that another has run too, so each is yielded only once."""
        seen_lines = set()
        for name in await self._state.call(self._batches.part_names, self._id):
            part = await self._state.call(self._batches.read_part, name)
            for result in map(RowResult.decode, part.splitlines()):
                if result.line not in seen_lines:
                    seen_lines.add(result.line)
                    yield result

    async def _write_files(self) -> Json:
        """Returns the ids of the output file and the error file. They are written even if the key's limit is full."""
        # Each attempt has ids of its own, so a router that was frozen cannot write into the files of another.
        writers = {kind: self._state.files.writer(is_limited=False) for kind in ("output", "error")}
        async for result in self._saved_results():
            writer = writers["output" if result.has_succeeded else "error"]
            await self._state.call(writer.write, result.output + b"\n")
        ids = {}
        for kind, writer in writers.items():
            if writer.num_bytes:
                file = await self._state.call(writer.finish, f"{self._id}_{kind}.jsonl", "batch_output")
                ids[f"{kind}_file_id"] = file["id"]
        return ids


def _may_succeed_later(outcome: RowResponse | RowError) -> bool:
    return isinstance(outcome, RowResponse) and outcome.status in RETRIED_STATUSES


def _next_rows(rows: Iterator[Row]) -> list[Row]:
    group = []
    num_bytes = 0
    for row in rows:
        group.append(row)
        num_bytes += len(row.body)
        if len(group) == _ROWS_PER_READ or num_bytes >= CHUNK_BYTES:
            break
    return group
