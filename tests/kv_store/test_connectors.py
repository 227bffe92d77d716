"""The contract that every connector keeps."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import sys

import pytest
import torch

from common_engine.config import NodeSettings
from common_engine.kernels.selection import select_kernels
from common_engine.kernels.triton.staged_pool import StagedKVCacheBuffer
from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from kv_store.connectors.factory import make_connector
from kv_store.connectors.interface import TransferError
from kv_store.stores.client import StoreClient
from kv_store.stores.factory import open_store

BLOCK_BYTES = 300_000
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux")


class Side:
    def __init__(self, settings, content):
        store = open_store(settings, "test")
        self.connector = make_connector(settings, store and StoreClient(store))
        self.data = memoryview(bytearray(content))
        self.memory = HostKVCacheBuffer(self.data, KVShard(0, 3, 0, 2), BLOCK_BYTES // 6)


async def offer(lease, blocks):
    return await lease.offer(blocks, [bytes([block]) * 32 for block in blocks])


@pytest.fixture(params=["tcp", pytest.param("nixl", marks=needs_linux), "folder", "redis"])
async def sides(request, tmp_path):
    before, name = dict(os.environ), request.param
    store = tmp_path.as_uri() if name == "folder" else request.getfixturevalue("redis").url if name == "redis" else None
    settings = NodeSettings(connector="store" if store else name, store=store)
    both = Side(settings, random.Random(0).randbytes(8 * BLOCK_BYTES)), Side(settings, 8 * BLOCK_BYTES)
    for side in both:
        await side.connector.start(side.memory)
    yield both
    for side in both:
        await side.connector.close()
    for variable in os.environ.keys() - before.keys():
        del os.environ[variable]


async def test_scattered_blocks_arrive_as_they_are_offered(sides):
    source, reader = sides
    with source.connector.lease() as lease, reader.connector.pull() as pull:
        await pull.read(await offer(lease, [5, 1]), 1, [7])
        await pull.read(await offer(lease, [5, 1, 6, 0]), 2, [2, 3])
        assert pull.unsettled is None
    assert reader.memory.read([7, 2, 3]) == source.memory.read([1, 6, 0])
    assert not any(map(any, reader.memory.read([0, 1, 4, 5, 6])))


async def test_leases_run_side_by_side(sides):
    source, reader = sides

    async def move(block):
        with source.connector.lease() as lease, reader.connector.pull() as pull:
            await pull.read(await offer(lease, [block]), 0, [7 - block])

    await asyncio.gather(*map(move, range(8)))
    assert reader.memory.read(range(8))[::-1] == source.memory.read(range(8))


async def test_what_was_not_offered_is_an_error_and_the_next_pull_works(sides):
    source, reader = sides
    with source.connector.lease() as lease:
        ticket = await offer(lease, [1])
        with reader.connector.pull() as pull, pytest.raises(TransferError):
            await pull.read(ticket, 1, [0])
        with reader.connector.pull() as pull:
            await pull.read(ticket, 0, [0])
    assert reader.memory.read([0]) == source.memory.read([1])


@pytest.mark.parametrize("turns", [1, 3, 10])
async def test_a_cancelled_read_writes_nothing_once_it_has_settled(sides, turns):
    source, reader = sides
    with source.connector.lease() as lease:
        with reader.connector.pull() as pull:
            reading = asyncio.create_task(pull.read(await offer(lease, list(range(8))), 0, list(range(8))))
            for _ in range(turns):
                await asyncio.sleep(0)
            reading.cancel()
            await asyncio.wait([reading])
        if pull.unsettled:
            await asyncio.wait([pull.unsettled.ended])
        reader.data[:] = bytes(8 * BLOCK_BYTES)
        await asyncio.sleep(0.1)
    assert reader.data == bytes(8 * BLOCK_BYTES)


@pytest.mark.parametrize("sides", ["tcp"], indirect=True)
async def test_the_tcp_port_serves_only_a_live_leases_secret(sides):
    source, reader = sides
    with source.connector.lease() as ended:
        stale = await offer(ended, [1])
    with source.connector.lease() as lease:
        forged = json.dumps(json.loads(await offer(lease, [1])) | {"secret": "00" * 16}).encode()
        for ticket in (stale, forged):
            with reader.connector.pull() as pull, pytest.raises(TransferError):
                await pull.read(ticket, 0, [0])
    assert not any(reader.data)


@pytest.mark.parametrize("connector", ["tcp", pytest.param("nixl", marks=needs_linux)])
@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ([KVShard(0, 4, 0, 4)], KVShard(1, 2, 2, 2)),
        ([KVShard(0, 2, 0, 4), KVShard(0, 2, 0, 4), KVShard(2, 2, 0, 4)], KVShard(0, 4, 0, 4)),
        ([KVShard(head, 2, layer, 2) for head in (0, 2) for layer in (0, 2)], KVShard(1, 2, 0, 4)),
    ],
    ids=["from a whole node", "from replicas", "from both kinds of split"],
)
async def test_a_reader_takes_its_shard_from_those_that_overlap_it(connector, theirs, ours):
    def content(shard, blocks):
        heads, layers = range(shard.first_head, shard.first_head + shard.heads), range(shard.layers)
        pages = itertools.product(blocks, heads, layers)
        return bytearray(
            b"".join(bytes([block, head, shard.first_layer + layer, 1]) * 256 for block, head, layer in pages)
        )

    kernels, before = select_kernels("triton", "float16", 1), set(os.environ)
    async with contextlib.AsyncExitStack() as cleanup:
        cleanup.callback(lambda: [os.environ.pop(variable) for variable in os.environ.keys() - before])

        async def started(shard, data):
            own = make_connector(NodeSettings(connector=connector), None)
            cleanup.push_async_callback(own.close)
            await own.start(StagedKVCacheBuffer(kernels.device, torch.frombuffer(data, dtype=torch.uint8), shard, 1024))
            return own

        sources = [(await started(shard, content(shard, range(3)))).lease() for shard in theirs]
        tickets = [await offer(cleanup.enter_context(lease), [1, 2, 0]) for lease in sources]
        reader = await started(ours, data := content(ours, [9, 9, 9]))
        with reader.pull() as pull:
            await pull.read(b"".join(tickets), 1, [2, 0])
            assert data == content(ours, [0, 9, 2])
            with pytest.raises(TransferError, match="every head and layer"):
                await pull.read(b"".join(tickets[:-1]), 1, [1])
