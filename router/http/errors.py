"""Turns exceptions into error responses, without letting a prompt into the log."""

import logging
import traceback
from collections.abc import Mapping

import orjson
from starlette.responses import Response

from common_engine.support.errors import RequestError
from router.api.interface import Dialect

log = logging.getLogger("baton.router")

# This is nginx's status for a client that disconnected. It is logged and counted, and never sent.
CLIENT_LEFT = 499


class InternalError(Exception):
    """A failure in another of the router's processes. Its message comes from `describe_failure`."""


def error_response(error: RequestError, dialect: Dialect, headers: Mapping[str, str] | None = None) -> Response:
    headers = dict(headers or {})
    if error.status in (429, 503):
        headers["retry-after"] = str(error.retry_after)
    return Response(orjson.dumps(dialect.error_body(error)), error.status, headers, media_type="application/json")


def as_request_error(error: Exception) -> RequestError:
    """Any other exception is logged, and the client is told only that the router failed."""
    if isinstance(error, RequestError):
        return error
    description = str(error) if isinstance(error, InternalError) else describe_failure(error)
    log.error(f"A request failed in the router. Traceback:\n{description}")
    return RequestError("The router failed on this request. Its log has the cause.", status=500)


def describe_failure(error: Exception) -> str:
    """An exception's message could quote a prompt, so only its traceback and its type are given."""
    return "".join(traceback.format_tb(error.__traceback__)) + type(error).__name__


def drop_frames(error: BaseException | None) -> None:
    """A traceback keeps its frames, which hold the request's body, in a cycle that reference counting cannot free."""
    while error:
        error.__traceback__ = None
        error = error.__context__
