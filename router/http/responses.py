"""Writes JSON and errors."""

import logging
import traceback

import orjson
from starlette.responses import Response

from common_engine.support.errors import RequestError
from router.api.endpoint import error_body

log = logging.getLogger("baton.router")

# nginx's status for a client that left. It is logged and counted, and never sent.
CLIENT_LEFT = 499


class InternalError(Exception):
    """A fault in another of the router's processes. Its message comes from `describe_failure`."""


def json_response(body: object, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(orjson.dumps(body), status, headers, "application/json")


def error_response(error: RequestError, headers: dict[str, str] | None = None) -> Response:
    retry = {"retry-after": str(error.retry_after)} if error.status in (429, 503) else {}
    return json_response(error_body(error), error.status, (headers or {}) | retry)


def describe_failure(error: Exception) -> str:
    """An exception's message could quote a prompt, so only its place and its type are given."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


def drop_frames(error: BaseException | None) -> None:
    """A traceback keeps its frames, which hold the request's body, in a cycle that reference counting cannot free."""
    while error:
        error.__traceback__ = None
        error = error.__context__


def as_refusal(error: Exception) -> RequestError:
    if isinstance(error, RequestError):
        return error
    description = str(error) if isinstance(error, InternalError) else describe_failure(error)
    log.error(f"A request failed in the router. Traceback:\n{description}")
    return RequestError("The router failed on this request. Its log has the cause.", status=500)
