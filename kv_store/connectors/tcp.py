"""Moves blocks over a plain TCP connection, from pool to pool with no copy in between.

The reader sends a lease's secret and a range of block numbers. The source answers with one status
byte and then the blocks. A secret travels only in a gRPC call that carried the cluster token, so
this port serves nobody else.
"""

import asyncio
import contextlib
import json
import secrets
import socket
import struct
from collections.abc import Iterator

from common_engine.engine import BlockMemory
from common_engine.network import listen
from kv_store.connectors.interface import STALL_SECONDS, TransferError

_MAGIC = b"BKV1"
_REQUEST = struct.Struct("<4s16sII")  # magic, secret, first block, count
_GRANTED, _REFUSED = b"\x01", b"\x00"


class _TcpLease:
    def __init__(self, host: str, port: int) -> None:
        self.secret = secrets.token_bytes(16)
        self.blocks: list[int] = []
        self.senders: set[asyncio.Task[None]] = set()
        self._ticket = json.dumps({"host": host, "port": port, "secret": self.secret.hex()}).encode()

    async def offer(self, blocks: list[int], keys: list[bytes]) -> bytes:
        self.blocks = blocks
        return self._ticket


class TcpConnector:
    transport = "tcp"
    _memory: BlockMemory

    def __init__(self, host: str, port: int, advertised_host: str) -> None:
        self._listener = listen(host, port, "--kv-port")
        self._listener.setblocking(False)
        self._address = advertised_host, self._listener.getsockname()[1]
        self._leases: dict[bytes, _TcpLease] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, memory: BlockMemory) -> None:
        self._memory = memory
        self._tasks.add(asyncio.create_task(self._accept(memory)))

    @contextlib.contextmanager
    def lease(self) -> Iterator[_TcpLease]:
        lease = _TcpLease(*self._address)
        self._leases[lease.secret] = lease
        try:
            yield lease
        finally:
            del self._leases[lease.secret]
            # The blocks are about to hold someone else's KV.
            for sender in lease.senders:
                sender.cancel()

    def pull(self) -> contextlib.closing["_TcpPull"]:
        return contextlib.closing(_TcpPull(self._memory))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._listener.close()

    async def _accept(self, memory: BlockMemory) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # out of descriptors, for now
                await asyncio.sleep(0.1)
                continue
            task = asyncio.create_task(self._serve(connection, memory))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket, memory: BlockMemory) -> None:
        loop, request, task = asyncio.get_running_loop(), bytearray(_REQUEST.size), asyncio.current_task()
        assert task
        # A stranger gets little time. A reader may wait for the next chunk until its lease ends.
        patience: float | None = STALL_SECONDS
        with connection, contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                await _receive(connection, memoryview(request), patience)
                magic, secret, first, count = _REQUEST.unpack(request)
                lease = self._leases.get(secret)
                if magic != _MAGIC or lease is None or first + count > len(lease.blocks):
                    return await loop.sock_sendall(connection, _REFUSED)
                lease.senders.add(task)
                patience = None
                await loop.sock_sendall(connection, _GRANTED)
                for block in lease.blocks[first : first + count]:
                    await loop.sock_sendall(connection, memory[block])


class _TcpPull:
    unsettled = None

    def __init__(self, memory: BlockMemory) -> None:
        self._memory = memory
        self._connection: socket.socket | None = None

    async def read(self, ticket: bytes, first: int, into: list[int]) -> None:
        try:
            source = json.loads(ticket)
            connection = self._connection or await self._connect(source["host"], source["port"])
            request = _REQUEST.pack(_MAGIC, bytes.fromhex(source["secret"]), first, len(into))
            await asyncio.get_running_loop().sock_sendall(connection, request)
            status = bytearray(1)
            await _receive(connection, memoryview(status), STALL_SECONDS)
            if status != _GRANTED:
                raise TransferError("the source no longer holds the blocks")
            for block in into:
                await _receive(connection, self._memory[block], STALL_SECONDS)
        except (OSError, ValueError, KeyError) as error:
            raise TransferError(str(error) or "the transfer stalled") from error

    def close(self) -> None:
        if self._connection:
            self._connection.close()

    async def _connect(self, host: str, port: int) -> socket.socket:
        self._connection = connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        async with asyncio.timeout(STALL_SECONDS):
            await asyncio.get_running_loop().sock_connect(connection, (host, port))
        return connection


async def _receive(connection: socket.socket, into: memoryview, seconds: float | None) -> None:
    async with asyncio.timeout(seconds):
        while into:
            count = await asyncio.get_running_loop().sock_recv_into(connection, into)
            if count == 0:
                raise ConnectionResetError("the connection closed in mid-transfer")
            into = into[count:]
