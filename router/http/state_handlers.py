"""Handles the requests for stored responses, files and batches. Each sees only the state of its own API key."""

import contextlib
import json
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import Field, StringConstraints
from starlette.requests import Request
from starlette.types import Send

from common_engine.support.errors import RequestError, brief
from router.api.interface import Body, Json, UnsupportedFields
from router.api.lazy_json import RawJson
from router.batches.rows import ENDPOINTS
from router.http.handler import Handler
from router.http.request_io import body_parts, check_body_size, stated_length
from router.http.upload import UploadForm
from router.services import Services
from router.state.files import CHUNK_BYTES
from router.state.state import KeyState

MAX_UPLOAD_BYTES = 200 << 20
_UPLOAD_SECONDS = 1800
# No other body of these routes has more than a few ids and some metadata.
_MAX_BODY_BYTES = 64 << 10
_MAX_PAGE_SIZE = 10_000
# A parsed JSON value takes about this much memory beside its text.
_BYTES_PER_JSON_VALUE = 100


class BatchBody(Body):
    unsupported: ClassVar[UnsupportedFields] = {"output_expires_after": ()}

    input_file_id: str
    endpoint: str
    completion_window: Literal["24h"] = "24h"
    metadata: Annotated[dict[str, Annotated[str, StringConstraints(max_length=512)]], Field(max_length=16)] | None = (
        None
    )


class FileForm(Body):
    """This only describes the form in /openapi.json. `UploadForm` parses it."""

    content_type: ClassVar[str] = "multipart/form-data"

    file: bytes
    purpose: Literal["batch"]


class StateRoute(NamedTuple):
    method: str
    path: str
    respond: Callable[["StateHandler"], Awaitable[None]]
    body_type: type[Body] | None = None


class StateHandler(Handler):
    def __init__(self, services: Services, route: StateRoute, request: Request, send: Send) -> None:
        super().__init__(services, request, send)
        self._route = route
        self._id: str = request.path_params.get("id", "")

    @property
    def _state(self) -> KeyState:
        return self._services.state_of(self._tenant)

    async def _read_and_respond(self) -> None:
        """An upload is too large to be read first, so each route reads its own body."""
        await self._respond()

    async def _respond(self) -> None:
        await self._route.respond(self)

    async def retrieve_response(self) -> None:
        if self._request.query_params.get("stream", "false") != "false":
            raise RequestError("A stored response cannot be streamed.", "stream", code="unsupported_parameter")
        response = await self._state.call(self._state.responses.response, self._id)
        self._memory.grow(len(response))
        await self._send_bytes(response)

    async def delete_response(self) -> None:
        await self._state.call(self._state.responses.delete, self._id)
        await self._send_json(lambda: {"id": self._id, "object": "response.deleted", "deleted": True})

    async def list_input_items(self) -> None:
        data = await self._state.call(self._state.responses.input_items, self._id)
        self._memory.grow(len(data) + _BYTES_PER_JSON_VALUE * data.count(b","))
        items = {item["id"]: item for item in await self._in_thread(partial(json.loads, data))}
        # orjson would refuse some values that a request may hold, such as an integer past 64 bits.
        await self._send_page(list(items), lambda item_id: RawJson(json.dumps(items[item_id])), default_size=20)

    async def create_file(self) -> None:
        state = self._state
        check_body_size(stated_length(self._request), MAX_UPLOAD_BYTES)
        self._memory.grow(2 * CHUNK_BYTES)
        await state.call(state.files.remove_orphaned_chunks)
        writer = state.files.writer()
        form = UploadForm(self._request.headers.get("content-type", ""), writer)
        try:
            parts = body_parts(self._request, self._services.clock, MAX_UPLOAD_BYTES, _UPLOAD_SECONDS)
            async with contextlib.aclosing(parts):
                async for part in parts:
                    await state.call(form.feed, part)
            _check_upload(form)
            file = await state.call(writer.finish, form.filename, "batch")
        except Exception:
            with contextlib.suppress(RequestError):
                await state.call(writer.discard)
            raise
        await self._send_json(lambda: file)

    async def list_files(self) -> None:
        files = self._state.files
        purpose = self._request.query_params.get("purpose")

        def describe(file_id: str) -> Json | None:
            file = files.describe(file_id)
            return file if purpose in (None, file["purpose"]) else None

        await self._send_page(await self._state.call(files.ids), describe, default_size=_MAX_PAGE_SIZE)

    async def retrieve_file(self) -> None:
        file = await self._state.call(self._state.files.describe, self._id)
        await self._send_json(lambda: file)

    async def download_file(self) -> None:
        state = self._state
        self._memory.grow(CHUNK_BYTES)
        file = await state.call(state.files.describe, self._id)
        chunks = state.files.chunks(self._id)
        await self._writer.start({"content-type": "application/octet-stream", "content-length": str(file["bytes"])})
        # The client may send its next request once it has the last byte, so nothing is awaited from the store after it.
        remaining = file["bytes"]
        while remaining and (chunk := await state.call(lambda: next(chunks, b""))):
            await self._writer.write_block(chunk)
            remaining -= len(chunk)
        await self._writer.end()
        self._context.status = 200

    async def delete_file(self) -> None:
        await self._state.call(self._state.files.delete, self._id)
        await self._send_json(lambda: {"id": self._id, "object": "file", "deleted": True})

    async def create_batch(self) -> None:
        state = self._state
        body = BatchBody.parse(await self._read_body(_MAX_BODY_BYTES))
        body.check_supported()
        if body.endpoint not in ENDPOINTS:
            raise RequestError(f"endpoint must be one of {', '.join(ENDPOINTS)}.", "endpoint")
        file = await state.call(state.files.describe, body.input_file_id)
        if file["purpose"] != "batch":
            raise RequestError("input_file_id names the output of a batch, and not an uploaded file.", "input_file_id")
        batch = await state.call(state.batches.create, body.input_file_id, body.endpoint, body.metadata)
        self._context.log_fields["batch"] = batch["id"]
        await self._send_json(lambda: batch)

    async def list_batches(self) -> None:
        batches = self._state.batches
        await self._send_page(await self._state.call(batches.ids), batches.describe, default_size=20)

    async def retrieve_batch(self) -> None:
        batch = await self._state.call(self._state.batches.describe, self._id)
        await self._send_json(lambda: batch)

    async def cancel_batch(self) -> None:
        batch = await self._state.call(self._state.batches.cancel, self._id)
        await self._send_json(lambda: batch)

    async def _send_page(self, ids: Sequence[str], describe: Callable[[str], object], default_size: int) -> None:
        """Sends one page of OpenAI's list. `ids` has the oldest first, and `describe` returns None to leave one out."""
        query = self._request.query_params
        size = _read_page_size(query.get("limit", str(default_size)))
        remaining = _ids_after(ids, query.get("after"), query.get("order", "desc"))
        page: dict[str, object] = {}
        for item_id in remaining:
            try:
                item = await self._state.call(describe, item_id)
            except RequestError as error:
                if error.status != 404:  # It was deleted after it had been listed.
                    raise
                continue
            if item is not None:
                page[item_id] = item
            if len(page) > size:
                break
        shown = list(page)[:size]
        listing = {
            "object": "list",
            "data": [page[item_id] for item_id in shown],
            "first_id": shown[0] if shown else None,
            "last_id": shown[-1] if shown else None,
            "has_more": len(page) > size,
        }
        await self._send_json(lambda: listing)


STATE_ROUTES = (
    StateRoute("GET", "/v1/responses/{id}", StateHandler.retrieve_response),
    StateRoute("DELETE", "/v1/responses/{id}", StateHandler.delete_response),
    StateRoute("GET", "/v1/responses/{id}/input_items", StateHandler.list_input_items),
    StateRoute("POST", "/v1/files", StateHandler.create_file, FileForm),
    StateRoute("GET", "/v1/files", StateHandler.list_files),
    StateRoute("GET", "/v1/files/{id}", StateHandler.retrieve_file),
    StateRoute("GET", "/v1/files/{id}/content", StateHandler.download_file),
    StateRoute("DELETE", "/v1/files/{id}", StateHandler.delete_file),
    StateRoute("POST", "/v1/batches", StateHandler.create_batch, BatchBody),
    StateRoute("GET", "/v1/batches", StateHandler.list_batches),
    StateRoute("GET", "/v1/batches/{id}", StateHandler.retrieve_batch),
    StateRoute("POST", "/v1/batches/{id}/cancel", StateHandler.cancel_batch),
)


def _check_upload(form: UploadForm) -> None:
    if not form.is_complete:
        raise RequestError("The body ends before its form does.")
    if form.filename is None:
        raise RequestError("The form lacks the field file.", "file")
    if form.fields.get("purpose") != "batch":
        raise RequestError("purpose must be batch, since files are stored for nothing else.", "purpose")
    if any(name.startswith("expires_after") for name in form.fields):
        message = "expires_after is not supported. Delete the file once it is no longer needed."
        raise RequestError(message, "expires_after", code="unsupported_parameter")


def _read_page_size(text: str) -> int:
    with contextlib.suppress(ValueError):
        if 1 <= int(text) <= _MAX_PAGE_SIZE:
            return int(text)
    raise RequestError(f"limit must be a whole number from 1 to {_MAX_PAGE_SIZE}.", "limit")


def _ids_after(ids: Sequence[str], after: str | None, order: str) -> Sequence[str]:
    if order not in ("asc", "desc"):
        raise RequestError("order must be asc or desc.", "order")
    ordered = ids if order == "asc" else ids[::-1]
    if after is None:
        return ordered
    if after not in ordered:
        raise RequestError(f"after names {brief(after)}, which is not in the list.", "after")
    return ordered[ordered.index(after) + 1 :]
