"""Copies to and from a GPU overlap with the socket, leave the event loop free, and end before their blocks are reused.

The tests run on the event loop and decide when each copy ends, so a wait for a copy on the loop would fail them.
"""

import asyncio
import contextlib
import json
import random
import socket
import threading
import weakref
from types import SimpleNamespace

import pytest

from common_engine.config import EngineSettings, NodeSettings
from common_engine.distributed.parallel_layout import ParallelLayout
from common_engine.executor.multiproc.worker_service import WorkerService
from common_engine.kv_cache import memory
from common_engine.kv_cache.memory import HostKVCacheBuffer, KVCacheBuffer, PendingWrite
from common_engine.kv_cache.shard import KVShard
from kv_store.connectors import tcp, tcp_copy
from kv_store.connectors.interface import TransferError
from kv_store.stores.client import StoreClient
from kv_store.stores.interface import open_store
from kv_store.transfer.tiers import CacheTiers

SHARD = KVShard(0, 2, 0, 2)
PAGE_BYTES = 1024
BLOCK_BYTES = SHARD.num_pages * PAGE_BYTES
BLOCKS = list(range(6))
BATCH_BYTES = 2 * BLOCK_BYTES
CONTENT = random.Random(0).randbytes(len(BLOCKS) * BLOCK_BYTES)
ZEROS = bytes(len(CONTENT))
KEYS = [bytes([block]) * 32 for block in BLOCKS]
PATIENCE_SECONDS = 20


class Copy:
    """Work that is queued on a GPU. It happens when the test says so."""

    def __init__(self, work):
        self._work = work
        self._done = threading.Event()
        self.is_awaited = False

    def finish(self):
        if not self._done.is_set():
            self._work()
            self._work = None
            self._done.set()

    def wait(self):
        assert threading.current_thread() is not threading.main_thread(), "the event loop waits for the GPU"
        self.is_awaited = True
        assert self._done.wait(PATIENCE_SECONDS)


class Pinned(bytearray):
    """Unlike a plain bytearray, it can be referred to weakly."""


class GatedBuffer(KVCacheBuffer):
    """A KV cache that is reached only through copies, as one on a GPU is."""

    def __init__(self, content):
        super().__init__(SHARD, PAGE_BYTES, address=0, size=len(content), gpu=0)
        self.data = bytearray(content)
        self.copies = []
        self.max_num_pinned = 0
        self._pinned = weakref.WeakValueDictionary()
        self._cache = HostKVCacheBuffer(memoryview(self.data), SHARD, PAGE_BYTES)
        self._is_gated = True
        self._lock = threading.Lock()

    def start_read(self, block_ids, part):
        sources = self._cache.read_views(block_ids, part)
        views = self._pin(sources)
        copy = self._queue(views, sources)
        return lambda: copy.wait() or views

    def prepare_write(self, block_ids, part):
        views = self._pin(self._cache.read_views(block_ids, part))
        return PendingWrite(
            views, lambda count: self._queue(self._cache.read_views(block_ids[:count], part), views).wait
        )

    def open_gate(self):
        """Finishes the queued copies, and every later one at once."""
        with self._lock:
            self._is_gated = False
            for copy in self.copies:
                copy.finish()
        return self

    async def until_waiting_for(self, index):
        await until(lambda: len(self.copies) > index and self.copies[index].is_awaited)

    def _pin(self, like):
        pinned = Pinned(sum(map(len, like)))
        self._pinned[id(pinned)] = pinned
        self.max_num_pinned = max(self.max_num_pinned, len(self._pinned))
        size = len(like[0])
        return [memoryview(pinned)[start : start + size] for start in range(0, len(pinned), size)]

    def _queue(self, destinations, sources):
        def work():
            for destination, source in zip(destinations, sources, strict=False):
                destination[:] = source

        copy = Copy(work)
        with self._lock:
            self.copies.append(copy)
            if not self._is_gated:
                copy.finish()
        return copy


async def until(condition):
    async with asyncio.timeout(PATIENCE_SECONDS):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


async def assert_cancellation_waits_for_the_gpu(task, kv_cache):
    for _ in range(2):
        task.cancel()
        for _ in range(20):
            await asyncio.sleep(0)
        assert not task.done()
    kv_cache.open_gate()
    await asyncio.wait([task])
    assert task.cancelled()


@pytest.fixture(autouse=True)
def small_batches_and_no_time_limits(monkeypatch):
    monkeypatch.setattr(memory, "BATCH_BYTES", BATCH_BYTES)
    for name in ("_TIME_SLICE_SECONDS", "_IDLE_SECONDS", "STALL_SECONDS"):
        monkeypatch.setattr(tcp_copy, name, PATIENCE_SECONDS)


@pytest.fixture
async def cleanup():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


async def start_connector(cleanup, kv_cache):
    connector = tcp.TcpConnector("127.0.0.1", 0, "127.0.0.1")
    cleanup.push_async_callback(connector.close)
    if isinstance(kv_cache, GatedBuffer):
        cleanup.callback(kv_cache.open_gate)
    await connector.start(kv_cache)
    return connector


async def request_blocks(cleanup, lease, block_ids):
    """Acts as a consumer, in the wire format of every release. Returns its socket once the request is granted."""
    loop = asyncio.get_running_loop()
    fields = json.loads(await lease.offer(block_ids, keys=[]))
    connection = cleanup.enter_context(socket.socket())
    connection.setblocking(False)
    await loop.sock_connect(connection, (fields["host"], fields["port"]))
    numbers = bytes(4) + len(block_ids).to_bytes(4, "little") + bytes([0, 0, 2, 0, 0, 0, 2, 0])
    await loop.sock_sendall(connection, b"BKV1" + bytes.fromhex(fields["secret"]) + numbers)
    assert await receive(connection, 1) == b"\x01"
    return connection


async def receive(connection, num_bytes):
    """Returns fewer bytes only if the connection ends."""
    data = bytearray()
    async with asyncio.timeout(PATIENCE_SECONDS):
        while len(data) < num_bytes and (
            piece := await asyncio.get_running_loop().sock_recv(connection, min(num_bytes - len(data), 1 << 20))
        ):
            data += piece
    return data


async def start_read(cleanup, consumer):
    """Acts as a producer that has granted a read of all the blocks. Returns the task and its own socket."""
    listener = cleanup.enter_context(socket.create_server(("127.0.0.1", 0)))
    listener.setblocking(False)
    ticket = json.dumps({"shard": SHARD, "host": "127.0.0.1", "port": listener.getsockname()[1], "secret": "00" * 16})
    pull = cleanup.enter_context(consumer.pull())
    read = asyncio.create_task(pull.read(ticket.encode(), 0, BLOCKS))
    cleanup.push_async_callback(lambda: asyncio.gather(read, return_exceptions=True))
    connection, _ = await asyncio.get_running_loop().sock_accept(listener)
    cleanup.enter_context(connection)
    connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    assert (await receive(connection, 36)).startswith(b"BKV1")
    connection.sendall(b"\x01")
    return read, connection


async def test_the_producer_gathers_the_next_batch_while_it_sends_this_one(cleanup):
    kv_cache = GatedBuffer(CONTENT)
    producer = await start_connector(cleanup, kv_cache)
    connection = await request_blocks(cleanup, cleanup.enter_context(producer.lease()), BLOCKS)
    for index in range(3):
        await kv_cache.until_waiting_for(index)
        assert len(kv_cache.copies) == index + 1
        kv_cache.copies[index].finish()
        # The next copy was queued before this batch was sent, and the batch arrives although that copy has not ended.
        assert await receive(connection, 1) == CONTENT[index * BATCH_BYTES :][:1]
        assert len(kv_cache.copies) == min(index + 2, 3)
        assert await receive(connection, BATCH_BYTES - 1) == CONTENT[index * BATCH_BYTES :][1:BATCH_BYTES]
    assert kv_cache.max_num_pinned == 2


async def test_the_consumer_receives_the_next_batch_while_it_scatters_this_one(cleanup, monkeypatch):
    sizes = []
    system_call = tcp_copy.BlockReceiver._system_call
    monkeypatch.setattr(
        tcp_copy.BlockReceiver, "_system_call", lambda *arguments: sizes.append(system_call(*arguments)) or sizes[-1]
    )
    kv_cache = GatedBuffer(ZEROS)
    read, connection = await start_read(cleanup, await start_connector(cleanup, kv_cache))
    connection.sendall(CONTENT)
    for index in range(3):
        await kv_cache.until_waiting_for(index)
        assert sizes == [BATCH_BYTES] * min(index + 2, 3)
        assert not read.done()
        kv_cache.copies[index].finish()
    await read
    assert kv_cache.data == CONTENT
    assert kv_cache.max_num_pinned == 2


async def test_a_batch_that_is_gathered_after_its_lease_has_ended_is_not_sent(cleanup):
    kv_cache = GatedBuffer(CONTENT)
    producer = await start_connector(cleanup, kv_cache)
    with producer.lease() as lease:
        connection = await request_blocks(cleanup, lease, BLOCKS)
        await kv_cache.until_waiting_for(0)
        kv_cache.copies[0].finish()
        await kv_cache.until_waiting_for(1)
    kv_cache.data[:] = ZEROS
    kv_cache.open_gate()
    assert await receive(connection, len(CONTENT)) == CONTENT[:BATCH_BYTES]


async def test_a_send_from_host_memory_stops_in_mid_call_when_its_lease_ends(cleanup):
    # One block is far more than the sockets can buffer.
    block_bytes = 64 << 20
    data = memoryview(bytearray(block_bytes))
    producer = await start_connector(cleanup, HostKVCacheBuffer(data, SHARD, block_bytes // SHARD.num_pages))
    with producer.lease() as lease:
        connection = await request_blocks(cleanup, lease, [0])
        assert await receive(connection, 1) == b"\x00"
    data[:] = b"\xff" * block_bytes
    rest = await receive(connection, block_bytes - 1)
    assert len(rest) < block_bytes - 1
    assert b"\xff" not in rest


async def test_a_cancelled_read_ends_only_after_its_scatter(cleanup):
    kv_cache = GatedBuffer(ZEROS)
    read, connection = await start_read(cleanup, await start_connector(cleanup, kv_cache))
    connection.sendall(CONTENT[:BATCH_BYTES])
    await until(lambda: kv_cache.copies)
    read.cancel()
    # The cancellation interrupts the thread's wait for the second batch.
    await kv_cache.until_waiting_for(0)
    await assert_cancellation_waits_for_the_gpu(read, kv_cache)
    assert len(kv_cache.copies) == 1


async def test_a_failed_read_ends_only_after_its_scatter(cleanup):
    kv_cache = GatedBuffer(ZEROS)
    read, connection = await start_read(cleanup, await start_connector(cleanup, kv_cache))
    connection.sendall(CONTENT[: BATCH_BYTES + 100])
    connection.close()
    await kv_cache.until_waiting_for(0)
    assert not read.done()
    kv_cache.open_gate()
    with pytest.raises(TransferError, match="closed in mid-transfer"):
        await read
    assert kv_cache.data == CONTENT[:BATCH_BYTES] + ZEROS[BATCH_BYTES:]


@pytest.mark.parametrize("is_staged", [False, True])
async def test_copies_resume_in_the_middle_of_a_block(cleanup, monkeypatch, is_staged):
    """Every system call here moves 700 bytes and ends a time slice. The consumer takes two ranges of each block."""
    monkeypatch.setattr(tcp_copy, "_TIME_SLICE_SECONDS", 0)
    for side in (tcp_copy.BlockSender, tcp_copy.BlockReceiver):
        monkeypatch.setattr(
            side, "_system_call", lambda copy, views, call=side._system_call: call(copy, [views[0][:700]])
        )
    source, destination = (
        GatedBuffer(content).open_gate()
        if is_staged
        else HostKVCacheBuffer(memoryview(bytearray(content)), SHARD, 1024)
        for content in (CONTENT, ZEROS)
    )
    producer, consumer = [await start_connector(cleanup, kv_cache) for kv_cache in (source, destination)]
    with producer.lease() as lease, consumer.pull() as pull:
        fields = json.loads(await lease.offer(BLOCKS, keys=[]))
        ticket = "\n".join(json.dumps(fields | {"shard": KVShard(0, 2, page, 1)}) for page in range(2))
        await pull.read(ticket.encode(), 0, BLOCKS)
    assert b"".join(await asyncio.to_thread(destination.read, BLOCKS)) == CONTENT


async def test_stalled_peers_hold_no_thread(cleanup, monkeypatch):
    monkeypatch.setattr(tcp, "_NUM_THREADS", 1)
    monkeypatch.setattr(tcp_copy, "_IDLE_SECONDS", 0.005)
    monkeypatch.setattr(tcp_copy, "_TIME_SLICE_SECONDS", 1000)
    monkeypatch.setattr(tcp_copy, "STALL_SECONDS", 1000)
    monkeypatch.setattr(memory, "BATCH_BYTES", 1 << 20)
    source = GatedBuffer(CONTENT).open_gate()
    destination = GatedBuffer(ZEROS).open_gate()
    producer, consumer = [await start_connector(cleanup, kv_cache) for kv_cache in (source, destination)]
    stalled_reads = []
    for _ in range(2):
        # This asks for far more than the sockets can buffer, and reads none of it.
        await request_blocks(cleanup, cleanup.enter_context(producer.lease()), BLOCKS * 3000)
        read, connection = await start_read(cleanup, consumer)
        connection.sendall(CONTENT[:100])
        stalled_reads.append(read)
    with producer.lease() as lease, consumer.pull() as pull:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await pull.read(await lease.offer(BLOCKS, keys=[]), 0, BLOCKS)
    assert destination.data == CONTENT
    assert not any(read.done() for read in stalled_reads)
    assert source.max_num_pinned == 2


async def test_a_read_fails_if_bytes_trickle_in_but_no_block_arrives(cleanup, monkeypatch):
    monkeypatch.setattr(tcp_copy, "_IDLE_SECONDS", 0.005)
    monkeypatch.setattr(tcp_copy, "STALL_SECONDS", 0.05)
    read, connection = await start_read(cleanup, await start_connector(cleanup, GatedBuffer(ZEROS)))
    with contextlib.suppress(ConnectionError):
        for _ in range(BLOCK_BYTES - 1):
            connection.send(b"x")
            if (await asyncio.wait([read], timeout=0.002))[0]:
                break
        else:
            pytest.fail("each byte put the deadline off")
    with pytest.raises(TransferError, match="stalled"):
        await read


async def test_the_store_copies_off_the_loop_and_a_cancelled_read_waits_for_its_copy(tmp_path):
    client = StoreClient(open_store(NodeSettings(store=tmp_path.as_uri()), "test"))
    await client.ensure(KEYS, BLOCKS, GatedBuffer(CONTENT).open_gate())
    kv_cache = GatedBuffer(ZEROS)

    async def read():
        return [num_blocks async for num_blocks in client.read(KEYS, BLOCKS, kv_cache)]

    task = asyncio.create_task(read())
    await kv_cache.until_waiting_for(0)
    await assert_cancellation_waits_for_the_gpu(task, kv_cache)
    assert await read() == [2, 2, 2]
    assert kv_cache.data == CONTENT


async def test_swap_copies_off_the_loop_and_a_cancelled_read_waits_for_its_copy():
    kv_cache = GatedBuffer(ZEROS)
    tiers = CacheTiers(swap_bytes=len(CONTENT), store=None, store_bytes=0)
    await tiers.start(SimpleNamespace(memory=kv_cache, config=SimpleNamespace(enable_prefix_caching=True)), "")
    for block in BLOCKS:
        tiers.swap.put(KEYS[block], CONTENT[block * BLOCK_BYTES :][:BLOCK_BYTES])
    progress = SimpleNamespace(is_over=False, missing_keys=KEYS, missing_block_ids=BLOCKS, receive=lambda *_: None)
    task = asyncio.create_task(tiers.read_from_swap(progress))
    await kv_cache.until_waiting_for(0)
    await assert_cancellation_waits_for_the_gpu(task, kv_cache)
    await tiers.read_from_swap(progress)
    assert kv_cache.data == CONTENT


async def test_a_worker_copies_blocks_off_its_loop():
    settings = EngineSettings(device="cpu")
    start = SimpleNamespace(worker_config=SimpleNamespace(settings=settings), layout=ParallelLayout())
    service = WorkerService(start, report_failure=print, step_clock=lambda: 0)
    service._kv_cache = kv_cache = GatedBuffer(CONTENT).open_gate()
    await service.write_blocks([0], await service.read_blocks([1]))
    assert kv_cache.data[:BLOCK_BYTES] == CONTENT[BLOCK_BYTES:][:BLOCK_BYTES]
