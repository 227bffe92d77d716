"""Reads one request's body and writes its response, within limits on size, time and memory."""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Coroutine, Iterable, Iterator, Mapping
from functools import partial
from typing import cast

from starlette.requests import ClientDisconnect, Request
from starlette.types import Send

from common_engine.support.errors import RequestError
from common_engine.support.sizes import format_size
from router.clock import RunningClock
from router.fair_queue import LoopPacer
from router.http.memory import Reservation

MAX_BODY_BYTES = 16 << 20
# This is for a router whose model takes images or audio.
MAX_MEDIA_BODY_BYTES = 32 << 20
BODY_SECONDS = 60
STALLED_BODY_SECONDS = 15
# A client that takes no bytes for this long, with its buffers full, is cut off.
STALLED_CLIENT_SECONDS = 20.0
# Each write is this small, so that even a slow client finishes one in time.
WRITE_BYTES = 16 << 10
_BLOCK_BYTES = 64 << 10
# Copying a larger part of a body takes the event loop a while, so such uploads are paced.
_UNPACED_PART_BYTES = 32 << 10


async def read_body(
    request: Request, memory: Reservation, clock: RunningClock, pacer: LoopPacer, tenant: str, max_bytes: int
) -> bytes:
    """A stated length is reserved at once, so a body that would not fit is refused before it is sent."""
    num_reserved_bytes = stated_length(request)
    check_body_size(num_reserved_bytes, max_bytes)
    memory.grow(num_reserved_bytes)
    body = bytearray()
    async with contextlib.aclosing(body_parts(request, clock, max_bytes, BODY_SECONDS)) as parts:
        async for part in parts:
            body += part
            if len(body) > num_reserved_bytes:
                memory.grow(len(body) - num_reserved_bytes)
                num_reserved_bytes = len(body)
            if len(part) > _UNPACED_PART_BYTES:
                await pacer.wait(tenant)
    # The parsers use only what both types offer, and a copy of 16 MiB would pause every stream.
    return cast(bytes, body)


async def body_parts(
    request: Request, clock: RunningClock, max_bytes: int, max_seconds: float
) -> AsyncGenerator[bytes, None]:
    deadline = clock.now() + max_seconds
    num_bytes = 0
    async with contextlib.aclosing(request.stream()) as parts:
        while True:
            try:
                async with clock.timeout(min(STALLED_BODY_SECONDS, deadline - clock.now())):
                    part = await anext(parts)
            except TimeoutError:
                message = f"The body did not arrive within {max_seconds} s, or paused for {STALLED_BODY_SECONDS} s."
                raise RequestError(message, status=408, code="body_timeout") from None
            if not part:
                return
            num_bytes += len(part)
            check_body_size(num_bytes, max_bytes)
            yield part


def stated_length(request: Request) -> int:
    return int(request.headers.get("content-length", "").lstrip("0") or 0)


def check_body_size(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        message = f"The body is above the limit of {format_size(max_bytes)}."
        raise RequestError(message, status=413, code="request_too_large")


async def run_until_disconnect(work: Coroutine[None, None, None], request: Request) -> None:
    """Runs the work, and cancels it if the client disconnects. The request's body must have been read."""

    async def wait_for_disconnect() -> None:
        while (await request.receive())["type"] != "http.disconnect":
            pass

    working = asyncio.create_task(work)
    watching = asyncio.create_task(wait_for_disconnect())
    try:
        await asyncio.wait([working, watching], return_when=asyncio.FIRST_COMPLETED)
        if working.done():
            working.result()
    finally:
        working.cancel()
        watching.cancel()


class ResponseWriter:
    """Writes a response with status 200, no faster than its client reads. It raises `ClientDisconnect` on a stall."""

    def __init__(
        self,
        *,
        send: Send,
        try_write: Callable[[bytes], bool],
        clock: RunningClock,
        in_thread: Callable[[Callable[[], bytes]], Awaitable[bytes]],
    ) -> None:
        """`try_write` sends a part of the body without suspending, or returns False and sends nothing."""
        self.has_started = False
        self.try_write = try_write
        self._send_message = send
        self._clock = clock
        self._in_thread = in_thread

    async def start(self, headers: Mapping[str, str]) -> None:
        self.has_started = True
        encoded = [(name.encode(), value.encode()) for name, value in headers.items()]
        await self._send_message({"type": "http.response.start", "status": 200, "headers": encoded})

    async def write(self, parts: Iterable[bytes]) -> None:
        """The parts may be made lazily. Only the first few are made on the event loop, and the rest in a thread."""
        remaining = iter(parts)
        await self._write_blocks(_join_parts(remaining, WRITE_BYTES), remaining)

    async def end(self) -> None:
        await self._send(b"", has_more=False)

    async def send_chunked(self, headers: Mapping[str, str], parts: Iterator[bytes]) -> None:
        """Sends a whole response as it is made. Only a short one gets a `content-length`."""
        first_block = await self._next_block(parts)
        if len(first_block) < WRITE_BYTES:
            headers = {**headers, "content-length": str(len(first_block))}
        await self.start(headers)
        await self._write_blocks(first_block, parts)
        await self.end()

    async def send_buffered(self, headers: Mapping[str, str], parts: Iterator[bytes], memory: Reservation) -> None:
        """Sends a whole response with a `content-length`, so all of it must first fit in the memory budget."""
        blocks = []
        while block := await self._next_block(parts):
            memory.grow(len(block))
            blocks.append(block)
        await self.start({**headers, "content-length": str(sum(map(len, blocks)))})
        for block in blocks:
            await self.write_block(block)
        await self.end()

    async def write_block(self, block: bytes) -> None:
        for start in range(0, len(block), WRITE_BYTES):
            await self._send(block[start : start + WRITE_BYTES], has_more=True)

    async def _write_blocks(self, block: bytes, remaining: Iterator[bytes]) -> None:
        await self.write_block(block)
        while len(block) >= WRITE_BYTES:
            block = await self._next_block(remaining)
            await self.write_block(block)

    async def _next_block(self, parts: Iterator[bytes]) -> bytes:
        """Joins the next parts in a thread. A block is shorter than `WRITE_BYTES` only if the parts have ended."""
        return await self._in_thread(partial(_join_parts, parts, _BLOCK_BYTES))

    async def _send(self, data: bytes, *, has_more: bool) -> None:
        if has_more and self.try_write(data):
            return
        try:
            async with self._clock.timeout(STALLED_CLIENT_SECONDS):
                await self._send_message({"type": "http.response.body", "body": data, "more_body": has_more})
        except TimeoutError:
            raise ClientDisconnect from None


def _join_parts(parts: Iterator[bytes], min_size: int) -> bytes:
    block = bytearray()
    for part in parts:
        block += part
        if len(block) >= min_size:
            break
    return bytes(block)
