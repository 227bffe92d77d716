"""Reading a body, and writing JSON and errors."""

import asyncio
import logging
import traceback

import orjson
from starlette.requests import Request
from starlette.responses import Response

from common_engine.errors import RequestError
from router.api.endpoint import error_body

log = logging.getLogger("baton.router")

MAX_BODY_BYTES = 16 << 20
# nginx's status for a client that left. It is logged and counted, and never sent.
CLIENT_LEFT = 499
_BODY_SECONDS = 60.0


async def read_body(request: Request) -> bytes:
    body = bytearray()
    try:
        async with asyncio.timeout(_BODY_SECONDS):
            async for part in request.stream():
                body += part
                if max(len(body), int(request.headers.get("content-length", 0))) > MAX_BODY_BYTES:
                    raise RequestError(f"The body is above the limit of {MAX_BODY_BYTES >> 20} MiB.", status=413)
    except TimeoutError:
        raise RequestError(f"The body did not arrive within {_BODY_SECONDS:.0f} s.", status=408) from None
    return bytes(body)


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


def error_response(error: RequestError, headers: dict[str, str] | None = None) -> Response:
    retry = {"retry-after": str(error.retry_after)} if error.status in (429, 503) else {}
    return json_response(error_body(error), error.status, (headers or {}) | retry)


def as_refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    # An exception's message could quote a prompt, so only its place is logged.
    place = "".join(traceback.format_tb(error.__traceback__))
    log.error(f"A request failed in the router. Traceback:\n{place}{type(error).__name__}")
    return RequestError("The router failed on this request. Its log has the cause.", status=500)
