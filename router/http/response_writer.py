"""Writes the body of a response, no faster than its client reads."""

from collections.abc import Iterable, Iterator
from functools import partial

from starlette.requests import ClientDisconnect
from starlette.types import Send

from router.clock import RunningClock
from router.http.workers import Workers

# A client that takes no bytes for this long, with its buffers full, is cut off.
STALLED_CLIENT_SECONDS = 20.0
# Each write is this small, so that even a slow client finishes one in time.
WRITE_BYTES = 16 << 10
_BLOCK_BYTES = 64 << 10


class ResponseWriter:
    def __init__(self, send: Send, workers: Workers, clock: RunningClock, tenant: str) -> None:
        self._send = send
        self._workers = workers
        self._clock = clock
        self._tenant = tenant

    async def write(self, parts: Iterable[bytes]) -> None:
        """The parts may be made lazily. Only the first few are made on the event loop, and the rest in a thread."""
        remaining = iter(parts)
        block = _take(remaining, WRITE_BYTES)
        await self.write_block(block)
        while len(block) >= WRITE_BYTES:
            block = await self.next_block(remaining)
            await self.write_block(block)

    async def next_block(self, parts: Iterator[bytes]) -> bytes:
        """Joins the next parts in a thread. A block is shorter than `WRITE_BYTES` only if the parts have ended."""
        return await self._workers.in_thread(self._tenant, partial(_take, parts, _BLOCK_BYTES))

    async def write_block(self, block: bytes) -> None:
        for start in range(0, len(block), WRITE_BYTES):
            await self._send_body(block[start : start + WRITE_BYTES], has_more=True)

    async def end(self) -> None:
        await self._send_body(b"", has_more=False)

    def write_at_once(self, data: bytes, *, has_more: bool = True) -> bool:
        """False if it would have to wait. Then nothing is sent, since uvicorn waits for room before it writes."""
        sending = self._send({"type": "http.response.body", "body": data, "more_body": has_more}).__await__()
        for _ in sending:
            sending.close()
            return False
        return True

    async def _send_body(self, data: bytes, *, has_more: bool) -> None:
        if self.write_at_once(data, has_more=has_more):
            return
        try:
            async with self._clock.timeout(STALLED_CLIENT_SECONDS):
                await self._send({"type": "http.response.body", "body": data, "more_body": has_more})
        except TimeoutError:
            raise ClientDisconnect from None


def _take(parts: Iterator[bytes], size: int) -> bytes:
    block = bytearray()
    for part in parts:
        block += part
        if len(block) >= size:
            break
    return bytes(block)
