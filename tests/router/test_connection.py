"""A real server with the router's connection rules and short time limits."""

import asyncio
import contextlib
import itertools
import socket
from functools import partial

import pytest
import uvicorn
from starlette.requests import ClientDisconnect, Request

from router.clock import RunningClock
from router.http import connection, request_io
from router.http.connection import KEEP_ALIVE_SECONDS, TRY_WRITE_CHUNK, BoundedConnection, IdleConnections
from router.http.request_io import ResponseWriter

GET = b"GET / HTTP/1.1\r\nhost: a\r\n\r\n"
POST = b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 10\r\n\r\n"
START = {"type": "http.response.start", "status": 200, "headers": []}


@pytest.fixture
async def clock(monkeypatch):
    monkeypatch.setattr(connection, "HEAD_SECONDS", 0.5)
    monkeypatch.setattr(request_io, "STALLED_CLIENT_SECONDS", 1)
    clock = RunningClock()
    running = asyncio.create_task(clock.run())
    yield clock
    running.cancel()


async def respond_at_once(scope, receive, send):
    await send(START)
    await send({"type": "http.response.body", "body": b"done"})


@contextlib.asynccontextmanager
async def serving(clock, app=respond_at_once):
    """Yields a function that opens a connection and sends some bytes."""
    protocol = partial(BoundedConnection, idle_connections=IdleConnections(), clock=clock)
    options = {"lifespan": "off", "log_config": None, "timeout_keep_alive": KEEP_ALIVE_SECONDS, "ws": "none"}
    server = uvicorn.Server(uvicorn.Config(app, port=0, http=protocol, **options))
    server.config.load()
    server.lifespan = server.config.lifespan_class(server.config)
    await server.startup()
    listener = server.servers[0].sockets[0]
    writers = []
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 8 << 10)

    async def connect(data):
        client = socket.socket()
        client.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 8 << 10)
        client.connect(listener.getsockname())
        reader, writer = await asyncio.open_connection(sock=client, limit=4096)
        writers.append(writer)
        writer.write(data)
        return reader, writer

    try:
        async with asyncio.timeout(30):
            yield connect
    finally:
        for writer in writers:
            writer.transport.abort()
        await server.shutdown()


@pytest.mark.parametrize(
    ("head", "status"),
    [
        (b"GET / HTTP/1.1\r\na: " + b"a" * 60_000 + b"\r\nconnection: close\r\n\r\n", 200),
        (b"GET / HTTP/1.1\r\na: " + b"a" * 70_000 + b"\r\n\r\n", 431),
        (b"GET / HTTP/1.1\r\na: " + b"a" * 3_000_000, 431),
        (b"GET /" + b"a" * 70_000, 431),
        (b"GET / HTTP/1.1\r\n" + b"a: b\r\n" * 300 + b"\r\n", 431),
        (b"\x16\x03\x01 a TLS handshake", 400),
    ],
    ids=["long", "too long", "endless", "long path", "many", "not HTTP"],
)
async def test_a_head_is_bounded(clock, head, status):
    async with serving(clock) as connect:
        reader, _ = await connect(head)
        assert (await reader.read()).startswith(b"HTTP/1.1 %d" % status)


@pytest.mark.parametrize("sent", [b"", b"\r\n", GET[:-2], POST + b"12345"], ids=["silent", "blank", "head", "body"])
@pytest.mark.parametrize("is_reused", [False, True])
async def test_a_connection_with_an_unfinished_request_is_closed(clock, sent, is_reused):
    async with serving(clock) as connect:
        reader, writer = await connect(GET if is_reused else b"")
        if is_reused:
            await reader.readuntil(b"0\r\n\r\n")
        # A reused connection is merely idle until the first byte of another request comes.
        writer.write(b"G" if is_reused and not sent else sent)
        assert (b"done" in await reader.read()) == sent.startswith(b"POST")


async def test_an_idle_connection_is_kept_for_longer_than_a_proxy_keeps_it(clock):
    assert KEEP_ALIVE_SECONDS > 600  # Google's load balancers keep one for 600 s, and Traefik for 90 s.
    async with serving(clock) as connect:
        reader, writer = await connect(POST)
        await reader.readuntil(b"0\r\n\r\n")
        writer.write(b"1234567890")
        await asyncio.sleep(1)
        writer.write(GET)
        assert b"done" in await reader.readuntil(b"0\r\n\r\n")


async def test_the_oldest_idle_connections_make_room_for_new_ones(clock, monkeypatch):
    monkeypatch.setattr(connection, "_MAX_IDLE_BYTES", 20 << 10)
    async with serving(clock) as connect:
        readers = []
        for _ in range(5):
            readers.append((await connect(GET))[0])
            await readers[-1].readuntil(b"0\r\n\r\n")
        await readers[1].read()
        assert [reader.at_eof() for reader in readers] == [True, True, False, False, False]


async def test_of_pipelined_requests_the_first_is_served_and_the_connection_closes(clock):
    async with serving(clock) as connect:
        reader, _ = await connect(GET * 1000)
        response = await reader.read()
        assert response.count(b"done") == 1
        assert b"connection: close" in response


async def echo_body(scope, receive, send):
    with contextlib.suppress(ClientDisconnect):
        body = await Request(scope, receive).body()
        await send(START)
        await send({"type": "http.response.body", "body": body})


async def test_a_body_is_read_though_its_request_offers_an_upgrade(clock):
    offer = b"connection: upgrade, close\r\nupgrade: h2c\r\n\r\n"
    async with serving(clock, echo_body) as connect:
        reader, _ = await connect(POST[:-2] + offer + b"1234567890")
        assert b"1234567890" in await reader.read()


@pytest.mark.parametrize(("chunks", "is_served"), [(4000, True), (5000, False)])
async def test_tiny_chunks_are_bounded(clock, chunks, is_served):
    head = b"POST / HTTP/1.1\r\ntransfer-encoding: chunked\r\nconnection: close\r\n\r\n"
    async with serving(clock, echo_body) as connect:
        reader, _ = await connect(head + b"1\r\na\r\n" * chunks + b"0\r\n\r\n")
        assert (b"a" * chunks in await reader.read()) == is_served


def response_writer(scope, send, clock):
    return ResponseWriter(send=send, try_write=scope[TRY_WRITE_CHUNK], clock=clock, in_thread=asyncio.to_thread)


@pytest.mark.parametrize("is_reading", [True, False])
async def test_only_a_client_that_makes_no_progress_is_cut_off(clock, is_reading):
    ending = asyncio.Future()

    async def app(scope, receive, send):
        await send(START)
        try:
            await response_writer(scope, send, clock).write_block(b"." * 600_000)
            ending.set_result("sent")
        except ClientDisconnect:
            ending.set_result("cut off")

    async with serving(clock, app) as connect:
        reader, _ = await connect(GET)
        # Reading it all takes three times the time for which a client may stall.
        while is_reading and await reader.read(4096):  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        assert await ending == ("sent" if is_reading else "cut off")


async def test_a_write_that_would_wait_sends_nothing(clock):
    accepted = []
    is_full = asyncio.Event()

    async def app(scope, receive, send):
        await send(START)
        body = response_writer(scope, send, clock)
        for index in itertools.count():
            data = b"<%d>" % index + b"." * 5000
            if not body.try_write(data):
                break
            accepted.append(data)
        is_full.set()
        await body.write([b"<end>"])
        await body.end()

    async with serving(clock, app) as connect:
        reader, _ = await connect(b"GET / HTTP/1.1\r\nhost: a\r\nconnection: close\r\n\r\n")
        await is_full.wait()
        received = await reader.read()
    assert accepted
    assert received.count(b"<") == len(accepted) + 1
    assert accepted[-1] in received
    assert b"<end>" in received
