"""Loads that are legal, and as costly to a router as its limits allow. They suit a model with a context of 8,192."""

import asyncio
import collections
import contextlib
import errno
import json
import resource
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

_COMPLETIONS = "/v1/completions"
_CHAT = "/v1/chat/completions"
_HELLO = [{"role": "user", "content": "Hello"}]
_LONG_OUTPUTS = {"prompt": "Hello", "n": 128, "max_tokens": 8000, "ignore_eos": True}
_CLIENT_TIMEOUT_SECONDS = 5

Connection = tuple[asyncio.StreamReader, asyncio.StreamWriter]


class Client:
    """A client with one API key. It counts how its requests end, and keeps none of their replies."""

    def __init__(self, port: int, key: str) -> None:
        self.outcomes: collections.Counter[str] = collections.Counter()
        self._port = port
        self._key = key

    @contextlib.asynccontextmanager
    async def connect(self) -> AsyncIterator[Connection]:
        try:
            reader, writer = await self._open_connection()
            try:
                yield reader, writer
            finally:
                writer.transport.abort()
        except asyncio.CancelledError:
            self.outcomes["left"] += 1
            raise

    async def _open_connection(self) -> Connection:
        while True:
            try:
                return await asyncio.open_connection("127.0.0.1", self._port)
            except OSError as error:
                if error.errno != errno.EMFILE:
                    raise
            # A closed connection keeps its descriptor until a later turn of the event loop.
            await asyncio.sleep(0.05)

    def head(self, path: str, length: int) -> bytes:
        lines = [f"POST {path} HTTP/1.1", "host: router", f"authorization: Bearer {self._key}"]
        return "\r\n".join([*lines, f"content-length: {length}", "", ""]).encode()

    async def post(self, path: str, body: bytes, *, bytes_per_second: float = 0) -> str:
        async with self.connect() as (reader, writer):
            writer.write(self.head(path, len(body)))
            # A router that refuses a body discards it only for a while, and then closes the connection.
            sending = asyncio.create_task(_send(writer, body))
            try:
                return await self.read_reply(reader, bytes_per_second)
            finally:
                sending.cancel()

    async def read_reply(self, reader: asyncio.StreamReader, bytes_per_second: float = 0) -> str:
        try:
            head = await reader.readuntil(b"\r\n\r\n")
            outcome = head.split()[1].decode()
            if b"chunked" in head and b'data: {"error"' in await _read_chunks(reader, bytes_per_second):
                outcome = "error event"
        except (asyncio.IncompleteReadError, ConnectionError):
            outcome = "closed"
        self.outcomes[outcome] += 1
        return outcome

    async def post_many(self, count: int, path: str, **body: Any) -> None:
        data = json.dumps(body, ensure_ascii=False).encode()
        await asyncio.gather(*(self.post(path, data) for _ in range(count)))


async def _send(writer: asyncio.StreamWriter, data: bytes, times: int = 1) -> None:
    with contextlib.suppress(ConnectionError, RuntimeError):  # uvloop raises RuntimeError for a closed connection.
        for _ in range(times):
            for start in range(0, len(data), 1 << 16):
                writer.write(data[start : start + (1 << 16)])
                await writer.drain()
                await asyncio.sleep(0)


async def _read_chunks(reader: asyncio.StreamReader, bytes_per_second: float) -> bytes:
    """Returns the last part of the body."""
    ending = b""
    while not ending.endswith(b"\r\n0\r\n\r\n"):
        data = await reader.read(1 << 12 if bytes_per_second else 1 << 20)
        if not data:
            raise ConnectionResetError
        ending = (ending + data[-1000:])[-1000:]
        if bytes_per_second:
            await asyncio.sleep(len(data) / bytes_per_second)
    return ending


async def _flood(client: Callable[[], Awaitable[None]], count: int) -> None:
    """Runs `count` clients, or as many as this process has descriptors for beside the other loads."""
    # The other loads connect first, since these fill the system's queue of new connections.
    await asyncio.sleep(2)
    count = min(count, resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 2 // 5)
    await asyncio.gather(*(client() for _ in range(count)))


async def echoed_logprobs(client: Client, scale: int) -> None:
    await client.post_many(scale, _COMPLETIONS, prompt=[5] * 8000, echo=True, logprobs=20, n=128, max_tokens=1)


async def chat_logprobs(client: Client, scale: int) -> None:
    fields = {"n": 128, "logprobs": True, "top_logprobs": 20, "max_tokens": 1000, "ignore_eos": True}
    await client.post_many(scale, _CHAT, messages=_HELLO, **fields)


async def long_texts(client: Client, scale: int) -> None:
    await asyncio.gather(*(client.post_many(scale, "/tokenize", prompt=text * 4_000_000) for text in "7好"))


async def many_prompts(client: Client, scale: int) -> None:
    await client.post_many(20 * scale, _COMPLETIONS, prompt=[f"{number:08}" * 1000 for number in range(1024)])


async def many_messages(client: Client, scale: int) -> None:
    await client.post_many(20 * scale, _CHAT, messages=_HELLO * 10_000)


async def endless_headers(client: Client, scale: int) -> None:
    async with client.connect() as (reader, writer):
        writer.write(b"GET /health HTTP/1.1\r\nx-long: ")
        await _send(writer, b"a" * (1 << 20), 300 * scale)
        await client.read_reply(reader)


async def unfinished_bodies(client: Client, scale: int) -> None:
    body = b" " * 15_000_000

    async def send_all_but_one_byte() -> None:
        async with client.connect() as (reader, writer):
            writer.write(client.head(_COMPLETIONS, len(body) + 1))
            await asyncio.gather(_send(writer, body), client.read_reply(reader))

    await asyncio.gather(*(send_all_but_one_byte() for _ in range(80 * scale)))


async def silent_connections(client: Client, scale: int) -> None:
    async def say_nothing() -> None:
        async with client.connect() as (reader, _):
            await client.read_reply(reader)

    await _flood(say_nothing, 1000 * scale)


async def slow_readers(client: Client, scale: int) -> None:
    fields = {"stream": True, "logprobs": 20, "max_tokens": 3000, "ignore_eos": True}
    body = json.dumps({"prompt": "Hello", **fields}).encode()
    await asyncio.gather(*(client.post(_COMPLETIONS, body, bytes_per_second=125e3) for _ in range(scale)))


async def urgent_choices(client: Client, scale: int) -> None:
    await client.post_many(scale, _COMPLETIONS, priority=-1, **_LONG_OUTPUTS)


async def full_queue(client: Client, scale: int) -> None:
    await client.post_many(32 * scale, _COMPLETIONS, **_LONG_OUTPUTS)


async def retry_storm(client: Client, scale: int) -> None:
    """Each client gives up after a few seconds, and tries again until it is served."""
    body = json.dumps({"prompt": "Hello", "max_tokens": 200, "ignore_eos": True}).encode()

    async def keep_trying() -> None:
        while True:
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_CLIENT_TIMEOUT_SECONDS):
                    if await client.post(_COMPLETIONS, body) == "200":
                        return
                await asyncio.sleep(1)

    await _flood(keep_trying, 5000 * scale)


Load = Callable[[Client, int], Awaitable[None]]
LOADS: dict[str, Load] = {
    load.__name__: load
    for load in (
        echoed_logprobs,
        chat_logprobs,
        long_texts,
        many_prompts,
        many_messages,
        endless_headers,
        unfinished_bodies,
        silent_connections,
        slow_readers,
        urgent_choices,
        full_queue,
        retry_storm,
    )
}
