"""The body of a streamed response."""

import asyncio

from starlette.requests import ClientDisconnect
from starlette.types import Send

# A client that takes no bytes for this long, with its buffers full, is cut off.
STALLED_CLIENT_SECONDS = 10.0


class Outlet:
    def __init__(self, send: Send) -> None:
        self._send = send

    async def write(self, data: bytes, *, more: bool = True) -> None:
        try:
            async with asyncio.timeout(STALLED_CLIENT_SECONDS):
                await self._send({"type": "http.response.body", "body": data, "more_body": more})
        except TimeoutError:
            raise ClientDisconnect from None

    def write_at_once(self, data: bytes) -> bool:
        """False if it would have to wait. Then nothing is sent, since uvicorn waits for room before it writes."""
        sending = self._send({"type": "http.response.body", "body": data, "more_body": True}).__await__()
        for _ in sending:
            sending.close()
            return False
        return True
