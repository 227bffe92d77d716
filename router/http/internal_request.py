"""Gives a batch's row to the router's own application, so that it is handled exactly like a client's request."""

import asyncio

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message

from router.batches.rows import RowResponse
from router.http.access import BATCH_ROW, BatchRowContext
from router.http.connection import ON_HANDLED, TRY_WRITE_CHUNK


async def post_internally(app: ASGIApp, path: str, body: bytes, batch_row: BatchRowContext) -> RowResponse:
    scope = {
        "type": "http",
        "http_version": "1.1",
        "method": "POST",
        "path": path,
        "query_string": b"",
        "headers": [(b"content-length", str(len(body)).encode())],
        ON_HANDLED: lambda: None,
        TRY_WRITE_CHUNK: lambda data: False,
        BATCH_ROW: batch_row,
    }
    # After the body, `receive` never returns, which is what it does for a client that stays connected.
    incoming = asyncio.Queue[Message]()
    incoming.put_nowait({"type": "http.request", "body": body})
    outgoing: list[Message] = []

    async def send(message: Message) -> None:
        outgoing.append(message)

    await app(scope, incoming.get, send)
    head, *parts = outgoing
    request_id = Headers(raw=head["headers"])["x-request-id"]
    if not parts or parts[-1].get("more_body"):
        error = b'{"error":{"type":"server_error","message":"The router failed on this request."}}'
        return RowResponse(500, request_id, error)
    return RowResponse(head["status"], request_id, b"".join(part["body"] for part in parts))
