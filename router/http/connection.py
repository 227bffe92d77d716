"""Bounds what a connection can cost the router before, between and after its requests. uvicorn itself does not."""

import asyncio
import logging
from functools import partial
from typing import Any

import httptools
import orjson
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol, RequestResponseCycle

from common_engine.support.errors import RequestError
from router.api.openai.protocol import error_body
from router.clock import RunningClock, Timer
from router.http.request_io import WRITE_BYTES

log = logging.getLogger("baton.requests")

MAX_HEAD_BYTES = 64 << 10
MAX_HEADERS = 256
# A client has this long to send a request's head, or the rest of a body that was refused.
HEAD_SECONDS = 15
# This is longer than the idle time of common proxies, so that they are the ones to close a connection.
KEEP_ALIVE_SECONDS = 620
# Under this key a request's scope has a function, which the application calls when it takes over the request's memory.
ON_HANDLED = "baton.on_handled"
# Under this key it has `_try_write_chunk` for its response.
TRY_WRITE_CHUNK = "baton.try_write_chunk"

# Each chunk of a chunked body costs the event loop as much as many kilobytes do, so their number is limited.
_FREE_CHUNKS = 4096
_BYTES_PER_FURTHER_CHUNK = 64
_DISCARD_PAUSE_SECONDS = 0.02
_MAX_IDLE_BYTES = 48 << 20
_BYTES_PER_CONNECTION = 6 << 10

_HEAD_TOO_LARGE = f"The headers are above the limit of {MAX_HEADERS} lines and {MAX_HEAD_BYTES >> 10} KiB."


class IdleConnections:
    """The connections with no request being handled. The oldest are closed when they hold too much together."""

    def __init__(self) -> None:
        self._sizes: dict[asyncio.BaseTransport, int] = {}
        self._total = 0

    def update(self, transport: asyncio.BaseTransport, buffered_bytes: int = 0) -> None:
        self.discard(transport)
        self._sizes[transport] = _BYTES_PER_CONNECTION + buffered_bytes
        self._total += self._sizes[transport]
        while self._total > _MAX_IDLE_BYTES:
            oldest = next(iter(self._sizes))
            self.discard(oldest)
            oldest.close()

    def discard(self, transport: asyncio.BaseTransport) -> None:
        self._total -= self._sizes.pop(transport, 0)


class _Pipelined(Exception):
    """A request began before the response to the last one was complete."""


def _try_write_chunk(cycle: RequestResponseCycle, data: bytes) -> bool:
    """Writes part of a chunked response with no coroutine, or returns False and sends nothing if that would block."""
    if cycle.flow.write_paused or cycle.disconnected or cycle.response_complete or not cycle.chunked_encoding:
        return False
    if data:  # An empty chunk would end the response.
        cycle.transport.write(b"%x\r\n%b\r\n" % (len(data), data))
    return True


class BoundedConnection(HttpToolsProtocol):
    def __init__(self, *args: Any, idle_connections: IdleConnections, clock: RunningClock, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._idle_connections = idle_connections
        self._clock = clock
        # This counts from the end of the last head or part of a body, so it also bounds trailers.
        self._head_bytes = 0
        self._num_chunks_left: float = _FREE_CHUNKS
        self._is_message_complete = True
        self._is_handled = False
        self._ignores_input = False
        self._deadline_timer: Timer | None = None

    @property
    def _is_responding(self) -> bool:
        return self.cycle is not None and not self.cycle.response_complete

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        # Writing resumes as soon as the client has read a little, which tells a slow client from a stalled one.
        transport.set_write_buffer_limits(high=2 * WRITE_BYTES, low=2 * WRITE_BYTES)
        self._idle_connections.update(transport)
        self._start_deadline()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._idle_connections.discard(self.transport)
        self._clear_deadline()
        self._drop_unread_body()

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        if not self._is_responding:
            self._start_deadline()
        if not self._is_responding and not self._is_message_complete and len(data) > MAX_HEAD_BYTES:
            # This is a refused body. Dropping many of them at full speed would hold up the streams.
            self.flow.pause_reading()
            self.loop.call_later(_DISCARD_PAUSE_SECONDS, self.flow.resume_reading)
        while data and not self._ignores_input:
            room = MAX_HEAD_BYTES - self._head_bytes
            self._parse(data[:room])
            data = data[room:]
        if not self._is_handled:
            self._mark_idle()

    def _mark_idle(self) -> None:
        header_bytes = sum(len(name) + len(value) for name, value in self.headers or ())
        body_bytes = len(self.cycle.body) if self.cycle else 0
        self._idle_connections.update(self.transport, self._head_bytes + header_bytes + body_bytes)

    def _on_handled(self) -> None:
        self._is_handled = True
        self._idle_connections.discard(self.transport)

    def _parse(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError as error:
            if isinstance(error.__context__, _Pipelined):
                # The client sends its other requests again on a new connection, as HTTP requires of it.
                self._ignores_input = True
                self.cycle.keep_alive = False
            elif isinstance(error.__context__, RequestError):
                self._refuse(error.__context__)
            else:
                self._refuse(RequestError("The request is not valid HTTP.", code="invalid_http"))
        if self._head_bytes >= MAX_HEAD_BYTES and not self._ignores_input:
            self._refuse(RequestError(_HEAD_TOO_LARGE, status=431, code="headers_too_large"))

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java offers an upgrade to HTTP/2. The parser then skips the body, so it parses again without the offer."""
        method = self.parser.get_method()
        headers = [name + b": " + value for name, value in self.headers if name != b"upgrade"]
        if len(headers) == len(self.headers):
            self._refuse(RequestError("The router is not a proxy.", status=405))
            return
        self.parser = httptools.HttpRequestParser(self)
        self._head_bytes = 0
        self._parse(b"\r\n".join([b"%s %s HTTP/1.1" % (method, self.url), *headers, b"", rest]))

    def on_message_begin(self) -> None:
        if self._is_responding:
            raise _Pipelined
        self._is_message_complete = False
        self._num_chunks_left = _FREE_CHUNKS
        self._start_deadline()
        super().on_message_begin()

    def on_header(self, name: bytes, value: bytes) -> None:
        if len(self.headers) >= MAX_HEADERS:
            raise RequestError(_HEAD_TOO_LARGE, status=431, code="headers_too_large")
        super().on_header(name, value)

    def on_headers_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        self.scope[ON_HANDLED] = self._on_handled  # type: ignore[literal-required]
        super().on_headers_complete()
        # The request's task has been created, but does not start until this returns.
        self.scope[TRY_WRITE_CHUNK] = partial(_try_write_chunk, self.cycle)  # type: ignore[literal-required]
        self._head_bytes = 0
        self._clear_deadline()

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        self._num_chunks_left += len(body) / _BYTES_PER_FURTHER_CHUNK - 1
        if self._num_chunks_left < 0:
            raise RequestError("The body comes in too many small chunks.", code="too_many_chunks")
        super().on_body(body)

    def on_message_complete(self) -> None:
        if self.parser.should_upgrade():
            return
        super().on_message_complete()
        self._head_bytes = 0
        self._is_message_complete = True
        if not self._is_responding and not self.transport.is_closing():
            # This was the rest of a refused body, so the connection may now be kept for another request.
            self._clear_deadline()
            self._keep_alive()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._drop_unread_body()
        self._is_handled = False
        if not self.transport.is_closing():
            self._mark_idle()
            if not self._is_message_complete:
                self._start_deadline()

    def _drop_unread_body(self) -> None:
        """uvicorn would keep the body for as long as the request's task or the connection lives."""
        if self.cycle:
            self.cycle.body = type(self.cycle.body)()

    def _keep_alive(self) -> None:
        self._unset_keepalive_if_required()
        self.timeout_keep_alive_task = self.loop.call_later(self.timeout_keep_alive, self.timeout_keep_alive_handler)

    def _refuse(self, error: RequestError) -> None:
        self._ignores_input = True
        log.info("request", extra={"fields": {"route": "-", "status": error.status, "error": error.code}})
        if self._is_responding:
            self.transport.close()
            return
        body = orjson.dumps(error_body(error))
        headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nconnection: close\r\n\r\n"
        self.transport.write(STATUS_LINE[error.status] + headers.encode() + body)
        # Closing with unread input would reset the connection, and the client could lose the response.
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self._start_deadline()

    def _start_deadline(self) -> None:
        if self._deadline_timer is None:
            self._deadline_timer = Timer(self._clock, HEAD_SECONDS, self.transport.close)

    def _clear_deadline(self) -> None:
        if self._deadline_timer is not None:
            self._deadline_timer.cancel()
            self._deadline_timer = None
