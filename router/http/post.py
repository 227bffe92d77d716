"""What every POST route does: it reads a body within the memory budget, and stops working when its client leaves."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Coroutine, Iterator
from functools import partial
from typing import TypeVar, cast

from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from common_engine.support.errors import RequestError
from router.api.endpoint import Json, ServedModel
from router.api.lazy_json import json_parts
from router.http.access import RequestContext
from router.http.memory import Reservation
from router.http.response_writer import WRITE_BYTES, ResponseWriter
from router.http.responses import CLIENT_LEFT, as_refusal, drop_frames, error_response
from router.services import Services

T = TypeVar("T")
Converter = Callable[[bytes, ServedModel, int | None], Json]

MAX_BODY_BYTES = 16 << 20
BODY_SECONDS = 60
STALLED_BODY_SECONDS = 15
# The objects that serve one request take this much: its connection, tasks and bookkeeping.
_BYTES_PER_REQUEST = 20 << 10
# A body can hold a token for each byte, and a prepared token takes four.
_PREPARED_BYTES_PER_BYTE = 4
# Copying larger parts takes the event loop a while, so uploads take turns.
_UNPACED_PART_BYTES = 32 << 10


class PostHandler(Response):
    """It does all its work while it is being sent, so that one `finally` covers every way in which it can end."""

    def __init__(self, services: Services, request: Request) -> None:
        super().__init__()
        self._services = services
        self._request = request
        self._visit: RequestContext = request.state.visit
        self._visit.status = CLIENT_LEFT
        self._tenant = self._visit.tenant
        self._memory = Reservation(services.memory, self._tenant)
        self._outlet = ResponseWriter(self._visit.send_body, services.workers, services.cluster.clock, self._tenant)
        self._body = b""
        self._has_started_response = False

    def _check_admission(self) -> None:
        """Raises a refusal, at no more cost than a few comparisons, if the body is not worth reading."""

    @abstractmethod
    async def _answer(self, send: Send) -> None: ...

    async def _stop_work(self) -> None:
        """Ends whatever `_answer` left running."""

    def _response_headers(self) -> dict[str, str]:
        return {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self._check_admission()
            self._memory.grow(_BYTES_PER_REQUEST + sum(len(name) + len(value) for name, value in scope["headers"]))
            self._body = await self._read_body()
            await _until_disconnect(self._answer(send), receive)
        except ClientDisconnect as error:
            drop_frames(error)
        except Exception as error:
            refusal = as_refusal(error)
            self._visit.note_refusal(refusal)
            drop_frames(error)
            await self._stop_work()
            # If part of a body has been sent, uvicorn closes the connection, which tells the client that it is cut.
            if not self._has_started_response:
                await error_response(refusal, self._response_headers())(scope, receive, send)
        finally:
            await self._stop_work()
            self._memory.close()
            self._body = b""

    async def _read_body(self) -> bytes:
        """A stated length is reserved at once, so a body that would not fit is refused before it is sent."""
        clock = self._services.cluster.clock
        deadline = clock.now() + BODY_SECONDS
        reserved = int(self._request.headers.get("content-length", "").lstrip("0") or 0)
        _check_body_size(reserved)
        self._memory.grow(reserved)
        body = bytearray()
        parts = self._request.stream()
        try:
            while True:
                async with clock.timeout(min(STALLED_BODY_SECONDS, deadline - clock.now())):
                    part = await anext(parts)
                if not part:
                    break
                body += part
                if len(body) > reserved:
                    _check_body_size(len(body))
                    self._memory.grow(len(body) - reserved)
                    reserved = len(body)
                if len(part) > _UNPACED_PART_BYTES:
                    await self._services.pacer.wait(self._tenant)
        except TimeoutError:
            message = f"The body did not arrive within {BODY_SECONDS} s, or paused for {STALLED_BODY_SECONDS} s."
            raise RequestError(message, status=408, code="body_timeout") from None
        finally:
            await parts.aclose()
        # The readers use only what both types offer, and a copy of 16 MiB would pause every stream.
        return cast(bytes, body)

    async def _prepare(self, make_work: Callable[[bytes], Callable[[], T]]) -> T:
        """Runs the work on the body in a worker. The result then takes the body's place in the reservation."""
        size = len(self._body)
        expected = min(size * _PREPARED_BYTES_PER_BYTE, self._memory.budget.total // 4)

        def begin() -> Callable[[], T]:
            # Reserving for the result now means that a lack of memory refuses the request before the work.
            self._memory.grow(expected)
            return make_work(self._body)

        await self._services.pacer.wait(self._tenant)
        result, result_size = await self._services.workers.prepare(self._tenant, self._body, begin)
        self._body = b""
        self._memory.is_prepared = True
        self._memory.shrink(size + expected)
        self._memory.grow(result_size)
        return result

    async def _start_response(self, send: Send, headers: dict[str, str]) -> None:
        encoded = [(name.encode(), value.encode()) for name, value in (headers | self._response_headers()).items()]
        self._has_started_response = True
        await send({"type": "http.response.start", "status": 200, "headers": encoded})

    async def _send_json(self, send: Send, parts: Iterator[bytes]) -> None:
        """A long reply is sent in chunks as it is made, so it has no `content-length`."""
        if self._request.scope["http_version"] == "1.0":
            await self._send_buffered(send, parts)
            return
        block = await self._outlet.next_block(parts)
        is_whole = len(block) < WRITE_BYTES
        length = {"content-length": str(len(block))} if is_whole else {}
        await self._start_response(send, {"content-type": "application/json", **length})
        await self._outlet.write_block(block)
        while len(block) >= WRITE_BYTES:
            block = await self._outlet.next_block(parts)
            await self._outlet.write_block(block)
        await self._outlet.end()
        self._visit.status = 200

    async def _send_buffered(self, send: Send, parts: Iterator[bytes]) -> None:
        """HTTP/1.0, which nginx speaks by default, has no chunks. So the reply must fit in the memory budget."""
        blocks = []
        while block := await self._outlet.next_block(parts):
            self._memory.grow(len(block))
            blocks.append(block)
        length = sum(map(len, blocks))
        await self._start_response(send, {"content-type": "application/json", "content-length": str(length)})
        for block in blocks:
            await self._outlet.write_block(block)
        await self._outlet.end()
        self._visit.status = 200


class Conversion(PostHandler):
    """A request that needs no node."""

    def __init__(self, services: Services, converter: Converter, request: Request) -> None:
        super().__init__(services, request)
        self._converter = converter

    async def _answer(self, send: Send) -> None:
        model = self._services.model.snapshot()
        context = self._services.cluster.context
        reply = await self._prepare(lambda body: partial(_convert, self._converter, body, model, context))
        await self._send_json(send, (reply[start : start + WRITE_BYTES] for start in range(0, len(reply), WRITE_BYTES)))


def _convert(converter: Converter, body: bytes, model: ServedModel, context: int | None) -> bytes:
    return b"".join(json_parts(converter(body, model, context)))


def _check_body_size(size: int) -> None:
    if size > MAX_BODY_BYTES:
        message = f"The body is above the limit of {MAX_BODY_BYTES >> 20} MiB."
        raise RequestError(message, status=413, code="request_too_large")


async def _until_disconnect(work: Coroutine[None, None, None], receive: Receive) -> None:
    async def disconnect() -> None:
        while (await receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    watching = asyncio.create_task(disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        watching.cancel()
