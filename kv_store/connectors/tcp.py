"""The TCP connector. It sends blocks straight from one KV cache into another, copying only to and from a GPU.

The consumer sends a request with a lease's secret, a range of the offered blocks, and the heads and layers that it
wants of each. The producer replies with one status byte and then those bytes. A secret travels only in a gRPC call
that carried the cluster token, so this port serves nobody outside the cluster.

The event loop handles connections and requests. The blocks themselves move on threads, in `tcp_copy.py`.
"""

import asyncio
import contextlib
import secrets
import socket
import struct
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor

from common_engine.kv_cache.memory import BlockMemory, KVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from common_engine.support.network import listen
from kv_store.connectors.interface import STALL_SECONDS, TransferError
from kv_store.connectors.tcp_copy import BlockReceiver, BlockSender, configure, shut_down
from kv_store.connectors.tickets import RemoteShard, decode_ticket, encode_ticket

_MAGIC = b"BKV1"
# A request holds the magic, the secret, the index of the first block, the number of blocks, and a KVShard.
_REQUEST = struct.Struct("<4s16sII4H")
_GRANTED = b"\x01"
_REFUSED = b"\x00"
# This many threads send, and as many receive. On a GPU, each holds up to two batches of pinned memory.
_NUM_THREADS = 4


class TcpConnector:
    transport = "tcp"
    _kv_cache: KVCacheBuffer

    def __init__(self, host: str, port: int, advertised_host: str) -> None:
        self._listener = listen(host, port, "--kv-port, from which each worker takes one")
        self._listener.setblocking(False)
        self._advertised_host = advertised_host
        self._port = self._listener.getsockname()[1]
        self._leases: dict[bytes, _TcpLease] = {}  # The key is the lease's secret.
        self._tasks: set[asyncio.Task[None]] = set()
        # The pools are separate, or two nodes that send to each other could both have no thread left to receive.
        self._send_threads = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="kv-send")
        self._receive_threads = ThreadPoolExecutor(_NUM_THREADS, thread_name_prefix="kv-receive")

    async def start(self, memory: BlockMemory) -> None:
        assert isinstance(memory, KVCacheBuffer)
        self._kv_cache = memory
        self._tasks.add(asyncio.create_task(self._accept_loop()))

    @contextlib.contextmanager
    def lease(self) -> Iterator["_TcpLease"]:
        lease = _TcpLease(self._kv_cache.shard, self._advertised_host, self._port)
        self._leases[lease.secret] = lease
        try:
            yield lease
        finally:
            del self._leases[lease.secret]
            # The blocks may now be reused for another request, whose KV must not be sent.
            for connection in lease.connections:
                shut_down(connection)

    def pull(self) -> contextlib.closing["_TcpPull"]:
        return contextlib.closing(_TcpPull(self._kv_cache, self._receive_threads))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        self._listener.close()
        self._send_threads.shutdown(wait=False)
        self._receive_threads.shutdown(wait=False)

    async def _accept_loop(self) -> None:
        while True:
            try:
                connection, _ = await asyncio.get_running_loop().sock_accept(self._listener)
            except OSError:
                # The process is out of file descriptors, until some connections close.
                await asyncio.sleep(0.1)
                continue
            task = asyncio.create_task(self._serve(connection))
            self._tasks.add(task)
            task.add_done_callback(self._tasks.discard)

    async def _serve(self, connection: socket.socket) -> None:
        loop = asyncio.get_running_loop()
        request = bytearray(_REQUEST.size)
        # A peer that has shown no secret gets little time. A consumer may wait for the next prefill chunk between
        # its requests, for as long as its lease lasts.
        timeout_seconds: float | None = STALL_SECONDS
        with connection, contextlib.suppress(OSError):
            configure(connection)
            while True:
                await _receive(connection, memoryview(request), timeout_seconds)
                magic, secret, start, num_blocks, *shard_fields = _REQUEST.unpack(request)
                end = start + num_blocks
                lease = self._leases.get(secret)
                part = KVShard(*shard_fields)
                holds_part = self._kv_cache.shard.overlap(part) == part
                if magic != _MAGIC or lease is None or end > len(lease.block_ids) or not holds_part:
                    await loop.sock_sendall(connection, _REFUSED)
                    return
                lease.connections.add(connection)
                timeout_seconds = None
                await loop.sock_sendall(connection, _GRANTED)
                await BlockSender(connection, self._kv_cache, lease.block_ids[start:end], part).run(self._send_threads)


class _TcpLease:
    def __init__(self, shard: KVShard, host: str, port: int) -> None:
        self.secret = secrets.token_bytes(16)
        self.block_ids: list[int] = []
        self.connections: set[socket.socket] = set()
        self._ticket = encode_ticket(shard, host=host, port=port, secret=self.secret.hex())

    async def offer(self, block_ids: list[int], keys: list[bytes]) -> bytes:
        self.block_ids = block_ids
        return self._ticket


class _TcpPull:
    # A read that fails or is cancelled first waits for its thread and for the GPU, so it cannot write later.
    abandoned = None

    def __init__(self, kv_cache: KVCacheBuffer, threads: Executor) -> None:
        self._kv_cache = kv_cache
        self._threads = threads
        self._connections: dict[tuple[str, int], socket.socket] = {}

    async def read(self, ticket: bytes, start: int, local_block_ids: list[int]) -> None:
        try:
            for remote in decode_ticket(ticket, self._kv_cache.shard):
                await self._read_from(remote, start, local_block_ids)
        except (OSError, ValueError, KeyError) as error:
            # A TimeoutError is an OSError with no text.
            raise TransferError(str(error) or "the transfer stalled") from error

    def close(self) -> None:
        for connection in self._connections.values():
            connection.close()

    async def _read_from(self, remote: RemoteShard, start: int, local_block_ids: list[int]) -> None:
        secret = bytes.fromhex(remote.fields["secret"])
        connection = await self._connection_to(remote.fields["host"], remote.fields["port"])
        request = _REQUEST.pack(_MAGIC, secret, start, len(local_block_ids), *remote.part)
        await asyncio.get_running_loop().sock_sendall(connection, request)
        status = bytearray(1)
        await _receive(connection, memoryview(status), STALL_SECONDS)
        if status != _GRANTED:
            raise TransferError("the producer no longer holds the blocks")
        await BlockReceiver(connection, self._kv_cache, local_block_ids, remote.part).run(self._threads)

    async def _connection_to(self, host: str, port: int) -> socket.socket:
        if (host, port) in self._connections:
            return self._connections[host, port]
        connection = socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET)
        # It is recorded first, so that `close` finds it even if connecting fails.
        self._connections[host, port] = connection
        configure(connection)
        async with asyncio.timeout(STALL_SECONDS):
            await asyncio.get_running_loop().sock_connect(connection, (host, port))
        return connection


async def _receive(connection: socket.socket, buffer: memoryview, timeout_seconds: float | None) -> None:
    """Fills the whole buffer."""
    async with asyncio.timeout(timeout_seconds):
        while buffer:
            num_bytes = await asyncio.get_running_loop().sock_recv_into(connection, buffer)
            if num_bytes == 0:
                raise ConnectionResetError("the connection closed in mid-transfer")
            buffer = buffer[num_bytes:]
