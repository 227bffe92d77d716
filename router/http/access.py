"""The middleware that every HTTP request passes: it gives the request an id, checks its API key, and logs it."""

import logging
import re
import secrets
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from common_engine.support.errors import RequestError
from router.api.interface import Dialect
from router.console.paths import STATE_PATH, STATIC_FILES
from router.http.connection import ON_HANDLED, TRY_WRITE_CHUNK
from router.http.errors import CLIENT_LEFT, error_response
from router.keys.api_keys import ANONYMOUS, ApiKey
from router.metrics.model_metrics import ModelMetrics
from router.services import Services

log = logging.getLogger("baton.requests")

OPEN_PATHS = ("/health", "/livez", "/readyz", "/metrics", *STATIC_FILES)
# Each open path is paced as if it were a tenant, and so are all the requests with a wrong key together.
_UNAUTHENTICATED_TENANT = "refused"
# Under this key, the scope of a request that the router makes for a batch has a `BatchRowContext`.
BATCH_ROW = "baton.batch_row"


class BatchRowContext(NamedTuple):
    batch_id: str
    key: ApiKey
    on_placed: Callable[[], None]


@dataclass(kw_only=True)
class RequestContext:
    """What is known of a request besides its body. It is logged, so it holds no prompt, output or secret."""

    id: str
    dialect: Dialect
    # This bypasses the middleware, which only looks at a response's headers.
    try_write_chunk: Callable[[bytes], bool]
    metrics: ModelMetrics
    key: ApiKey = ANONYMOUS
    batch_row: BatchRowContext | None = None
    route: str | None = None
    status: int | None = None  # This says how the request ended, where that may differ from the status that was sent.
    error_code: str | None = None
    log_fields: dict[str, str | int] = field(default_factory=dict)
    arrival_time: float = field(default_factory=time.monotonic)

    @staticmethod
    def of(scope: Scope) -> "RequestContext":
        context: RequestContext = scope["state"]["context"]
        return context

    def record_error(self, error: RequestError) -> None:
        self.status = error.status
        self.error_code = error.code
        if error.code:
            self.log_fields["error"] = error.code
        if error.code and error.status == 429:
            self.log_fields["why"] = error.code
        if error.param:
            self.log_fields["param"] = _printable(error.param)


class AccessMiddleware:
    def __init__(
        self, app: ASGIApp, *, services: Services, dialects_by_path: Mapping[str, Dialect], default_dialect: Dialect
    ) -> None:
        self._app = app
        self._services = services
        self._dialects_by_path = dialects_by_path
        self._default_dialect = default_dialect

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        dialect = self._dialects_by_path.get(scope["path"], self._default_dialect)
        context = RequestContext(
            id=_request_id(headers),
            dialect=dialect,
            try_write_chunk=scope.pop(TRY_WRITE_CHUNK),
            metrics=self._services.metrics.default,
            batch_row=scope.get(BATCH_ROW),
        )
        scope["state"] = {"context": context}
        sent_status = CLIENT_LEFT

        async def send_with_id(message: Message) -> None:
            nonlocal sent_status
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                added = {"x-request-id": context.id} | self._services.rate_limiter.headers(context.key)
                message["headers"] = [*message["headers"], *Headers(added).raw]
                if sent_status >= 400 and "expect" in headers:
                    # The client may now never send the body, and its next request would be read as that body.
                    message["headers"].append((b"connection", b"close"))
            await send(message)

        try:
            app = await self._admit(scope["path"], headers, context)
            scope.pop(ON_HANDLED)()
            await app(scope, receive, send_with_id)
        finally:
            self._record(scope, context, context.status or sent_status)
            # The context refers to the scope through the connection, in a cycle that would outlive the request.
            del scope["state"]

    async def _admit(self, path: str, headers: Headers, context: RequestContext) -> ASGIApp:
        """Waits until the event loop has time for the request, and returns the application that responds to it."""
        pacer = self._services.pacer
        if path in OPEN_PATHS:
            await pacer.wait(path, is_long=path == "/metrics")
            return self._app
        if context.batch_row:
            key: ApiKey | None = context.batch_row.key
            context.log_fields["batch"] = context.batch_row.batch_id
        else:
            key = self._services.keys.authenticate(_read_api_key(headers, context.dialect))
        if key is None:
            await pacer.wait(_UNAUTHENTICATED_TENANT)
            return _refuse_key
        context.key = key
        # Where clients time out, a free place goes to the newest request, which has the most time left.
        is_below_limit = self._services.abandonment.is_below_limit(key.tenant)
        await pacer.wait(key.tenant, is_new=not is_below_limit)
        return self._app

    def _record(self, scope: Scope, context: RequestContext, status: int) -> None:
        route = context.route or getattr(scope.get("route"), "path", "-")
        fields: dict[str, str | int] = {"id": context.id, "route": route}
        if status >= 400 and scope["path"] != route:
            fields["path"] = _printable(scope["path"])
        fields["status"] = status
        if context.key.name:
            fields["key"] = context.key.name
        fields |= context.log_fields
        fields["ms"] = round((time.monotonic() - context.arrival_time) * 1e3)
        is_poll = route in OPEN_PATHS or (route in ("/cluster", STATE_PATH) and status == 200)
        log.log(logging.DEBUG if is_poll else logging.INFO, "request", extra={"fields": fields})
        if not is_poll:
            context.metrics.count_request(status, context.error_code, context.key.name)


def _request_id(headers: Headers) -> str:
    given = headers.get("x-request-id", "")
    return given if re.fullmatch(r"[!-~]{1,200}", given) else secrets.token_hex(16)


def _read_api_key(headers: Headers, dialect: Dialect) -> str:
    """Returns an empty string, which is never a valid key, if the request presents none."""
    for header in dialect.key_headers:
        value = headers.get(header.name, "")
        if header.scheme:
            scheme, _, value = value.partition(" ")
            if scheme.lower() != header.scheme.lower():
                continue
        if value:
            return value.strip()
    return ""


def _printable(text: str) -> str:
    """A client chose this text, so it must not be able to forge a field or a line of the log."""
    return quote(text[:200], safe="/[]", errors="replace")


async def _refuse_key(scope: Scope, receive: Receive, send: Send) -> None:
    context = RequestContext.of(scope)
    message = f"The API key is missing or wrong. Send it as `{context.dialect.key_headers[0].example}`."
    error = RequestError(message, status=401, code="invalid_api_key")
    context.record_error(error)
    await error_response(error, context.dialect, {"www-authenticate": "Bearer"})(scope, receive, send)
