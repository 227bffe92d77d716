"""What every HTTP request passes first: it gets an id, shows its API key, and leaves one line in the log."""

import hashlib
import logging
import re
import secrets
import time
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from common_engine.support.errors import RequestError
from router.fair_queue import LoopPacer
from router.http.connection import ON_HANDLED
from router.http.responses import CLIENT_LEFT, error_response
from router.metrics.router_metrics import Metrics
from router.placement.abandonment import AbandonmentLimiter

log = logging.getLogger("baton.requests")

OPEN_PATHS = ("/health", "/livez", "/readyz", "/metrics")
# Each open path takes its turns on the event loop as if it were a tenant, and so do the requests with a wrong key.
_REFUSED_QUEUE = "refused"


@dataclass
class RequestContext:
    """A route finds it in `request.state.visit`. It is logged, so it holds no prompt, answer or key."""

    id: str
    send_body: Send  # the server's own, past the layers that only care for headers
    tenant: str = ""  # goes before each cache salt, so that keys share no KV
    status: int | None = None  # how it ended, if that is not the status that was sent
    details: dict[str, str | int] = field(default_factory=dict)
    error_code: str | None = None
    arrived: float = field(default_factory=time.monotonic)

    def note_refusal(self, error: RequestError) -> None:
        self.status = error.status
        self.error_code = error.code
        if error.code:
            self.details["error"] = error.code
        if error.code and error.status == 429:
            self.details["why"] = error.code
        if error.param:
            self.details["param"] = _printable(error.param)


class Access:
    def __init__(
        self, app: ASGIApp, api_keys: list[str], metrics: Metrics, pacer: LoopPacer, abandonment: AbandonmentLimiter
    ) -> None:
        self._app = app
        self._pacer = pacer
        self._abandonment = abandonment
        self._tenants = {_tenant_of(key) for key in api_keys}
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        sent_status = CLIENT_LEFT
        given_id = headers.get("x-request-id", "")
        visit = RequestContext(given_id if re.fullmatch(r"[!-~]{1,200}", given_id) else secrets.token_hex(16), send)
        scope["state"] = {"visit": visit}

        async def send_with_id(message: Message) -> None:
            nonlocal sent_status
            if message["type"] == "http.response.start":
                sent_status = message["status"]
                message["headers"] = [*message["headers"], (b"x-request-id", visit.id.encode())]
                if sent_status >= 400 and "expect" in headers:
                    # The client may now never send the body, and its next request would be read as that body.
                    message["headers"].append((b"connection", b"close"))
            await send(message)

        try:
            if scope["path"] in OPEN_PATHS:
                app = self._app
                await self._pacer.wait(scope["path"], is_long=scope["path"] == "/metrics")
            elif self._admit(headers, visit):
                app = self._app
                # Where clients time out, a free place goes to the newest, which has the most time left.
                await self._pacer.wait(visit.tenant, is_new=not self._abandonment.has_free_place(visit.tenant))
            else:
                app = _refuse_key
                await self._pacer.wait(_REFUSED_QUEUE)
            scope.pop(ON_HANDLED)()
            await app(scope, receive, send_with_id)
        finally:
            self._record(scope, visit, visit.status or sent_status, time.monotonic() - visit.arrived)
            # The visit refers to the scope through `send`, a cycle that would outlive the request.
            del scope["state"]

    def _admit(self, headers: Headers, visit: RequestContext) -> bool:
        if not self._tenants:
            return True
        scheme, _, key = headers.get("authorization", "").partition(" ")
        # Digests are compared, so the time that it takes says nothing about a key.
        visit.tenant = _tenant_of(key.strip())
        return scheme.lower() == "bearer" and visit.tenant in self._tenants

    def _record(self, scope: Scope, visit: RequestContext, status: int, seconds: float) -> None:
        route = getattr(scope.get("route"), "path", "-")
        is_poll = route in OPEN_PATHS or (route == "/cluster" and status == 200)
        path = {"path": _printable(scope["path"])} if status >= 400 and scope["path"] != route else {}
        fields = {"id": visit.id, "route": route, **path, "status": status, **visit.details, "ms": round(seconds * 1e3)}
        log.log(logging.DEBUG if is_poll else logging.INFO, "request", extra={"fields": fields})
        if not is_poll:
            self._metrics.count_request(status, visit.error_code)


def _printable(text: str) -> str:
    """A client chose this text, so it must not be able to forge a field or a line of the log."""
    return quote(text[:200], safe="/[]", errors="replace")


def _tenant_of(key: str) -> str:
    return hashlib.sha256(b"baton tenant " + key.encode()).hexdigest()


async def _refuse_key(scope: Scope, receive: Receive, send: Send) -> None:
    message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`."
    refusal = RequestError(message, status=401, code="invalid_api_key")
    scope["state"]["visit"].note_refusal(refusal)
    await error_response(refusal, {"www-authenticate": "Bearer"})(scope, receive, send)
