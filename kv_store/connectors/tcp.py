"""Moves blocks over a plain TCP connection, with no copy in between but to and from a GPU.

The reader sends a lease's secret, a range of block numbers and the part of each that it wants. The source
answers with one status byte and then those parts. A secret travels only in a gRPC call that carried the
cluster token, so this port serves nobody else.
"""

import asyncio
import contextlib
import secrets
import socket
import struct
from collections.abc import Iterator

from common_engine.kv_cache.memory import BlockMemory, KVCacheBuffer, in_batches
from common_engine.kv_cache.shard import KVShard
from common_engine.support.network import listen
from kv_store.connectors.interface import STALL_SECONDS, TransferError
from kv_store.connectors.tickets import read_ticket, write_ticket

_MAGIC = b"BKV1"
_REQUEST = struct.Struct("<4s16sII4H")  # magic, secret, first block, count, part
_GRANTED, _REFUSED = b"\x01", b"\x00"


class _TcpLease:
    def __init__(self, shard: KVShard, host: str, port: int) -> None:
        self.secret = secrets.token_bytes(16)
        self.blocks: list[int] = []
        self.senders: set[asyncio.Task[None]] = set()
        self._ticket = write_ticket(shard, host=host, port=port, secret=self.secret.hex())

    async def offer(self, blocks: list[int], keys: list[bytes]) -> bytes:
        self.blocks = blocks
        return self._ticket


class TcpConnector:
    transport = "tcp"
    _pool: KVCacheBuffer

    def __init__(self, host: str, port: int, advertised_host: str) -> None:
        self._listener = listen(host, port, "--kv-port, from which each worker takes one")
        self._listener.setblocking(False)
        self._address = advertised_host, self._listener.getsockname()[1]
        self._leases: dict[bytes, _TcpLease] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self, memory: BlockMemory) -> None:
        assert isinstance(memory, KVCacheBuffer)
        self._pool = memory
        self._tasks.add(asyncio.create_task(self._accept()))

    @contextlib.contextmanager
    def lease(self) -> Iterator[_TcpLease]:
        lease = _TcpLease(self._pool.shard, *self._address)
        self._leases[lease.secret] = lease
        try:
            yield lease
        finally:
            del self._leases[lease.secret]
            # The blocks are about to hold someone else's KV.
            for sender in lease.senders:
                sender.cancel()

    def pull(self) -> contextlib.closing["_TcpPull"]:
        return contextlib.closing(_TcpPull(self._pool))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._listener.close()

    async def _accept(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:  # out of descriptors, for now
                await asyncio.sleep(0.1)
                continue
            task = asyncio.create_task(self._serve(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        loop, request, task = asyncio.get_running_loop(), bytearray(_REQUEST.size), asyncio.current_task()
        assert task
        # A stranger gets little time. A reader may wait for the next chunk until its lease ends.
        patience: float | None = STALL_SECONDS
        with connection, contextlib.suppress(OSError):
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            while True:
                await _receive(connection, memoryview(request), patience)
                magic, secret, first, count, *wanted = _REQUEST.unpack(request)
                lease, part = self._leases.get(secret), KVShard(*wanted)
                is_held = self._pool.shard.overlap(part) == part
                if magic != _MAGIC or lease is None or first + count > len(lease.blocks) or not is_held:
                    return await loop.sock_sendall(connection, _REFUSED)
                lease.senders.add(task)
                patience = None
                await loop.sock_sendall(connection, _GRANTED)
                for batch in in_batches(lease.blocks[first : first + count], self._pool.block_bytes):
                    for piece in self._pool.pieces(batch, part):
                        await loop.sock_sendall(connection, piece)


class _TcpPull:
    unsettled = None

    def __init__(self, pool: KVCacheBuffer) -> None:
        self._pool = pool
        self._connections: dict[tuple[str, int], socket.socket] = {}

    async def read(self, ticket: bytes, first: int, into: list[int]) -> None:
        try:
            for source in read_ticket(ticket, self._pool.shard):
                address, secret = (source.fields["host"], source.fields["port"]), bytes.fromhex(source.fields["secret"])
                connection = self._connections.get(address) or await self._connect(*address)
                request = _REQUEST.pack(_MAGIC, secret, first, len(into), *source.part)
                await asyncio.get_running_loop().sock_sendall(connection, request)
                await self._take(connection, into, source.part)
        except (OSError, ValueError, KeyError) as error:
            raise TransferError(str(error) or "the transfer stalled") from error

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    async def _take(self, connection: socket.socket, into: list[int], part: KVShard) -> None:
        status = bytearray(1)
        await _receive(connection, memoryview(status), STALL_SECONDS)
        if status != _GRANTED:
            raise TransferError("the source no longer holds the blocks")
        for batch in in_batches(into, self._pool.block_bytes):
            with self._pool.filling(batch, part) as pieces:
                for piece in pieces:
                    await _receive(connection, piece, STALL_SECONDS)

    async def _connect(self, host: str, port: int) -> socket.socket:
        self._connections[host, port] = connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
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
