"""The contract that every KV connector keeps."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import sys
from unittest import mock

import pytest
import torch

from common_engine.config import NodeSettings
from common_engine.kernels.selection import select_kernels
from common_engine.kernels.triton.staged_buffer import StagedKVCacheBuffer
from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from kv_store.connectors.factory import make_connector
from kv_store.connectors.interface import TransferError
from kv_store.stores.client import StoreClient
from kv_store.stores.interface import open_store

NUM_BLOCKS = 8
BLOCK_BYTES = 300_000
NIXL = pytest.param("nixl", marks=pytest.mark.skipif(sys.platform != "linux", reason="NIXL is for Linux"))


class Node:
    """A connector and the KV cache that it serves."""

    def __init__(self, settings, content):
        store = open_store(settings, "test")
        self.connector = make_connector(settings, StoreClient(store) if store else None)
        self.data = memoryview(bytearray(content))
        shard = KVShard(0, 3, 0, 2)
        self.kv_cache = HostKVCacheBuffer(self.data, shard, page_bytes=BLOCK_BYTES // shard.num_pages)


async def offer(lease, block_ids):
    return await lease.offer(block_ids, keys=[bytes([block]) * 32 for block in block_ids])


@pytest.fixture(autouse=True)
def restore_environment():
    """The NIXL connector sets UCX's variables, which the processes of later tests would inherit."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(params=["tcp", NIXL, "folder", "redis"])
async def nodes(request, tmp_path):
    """A producer whose KV cache holds random bytes, and a consumer whose KV cache holds zeros."""
    if request.param == "folder":
        settings = NodeSettings(connector="store", store=tmp_path.as_uri())
    elif request.param == "redis":
        settings = NodeSettings(connector="store", store=request.getfixturevalue("redis").url)
    else:
        settings = NodeSettings(connector=request.param)
    producer = Node(settings, random.Random(0).randbytes(NUM_BLOCKS * BLOCK_BYTES))
    consumer = Node(settings, bytes(NUM_BLOCKS * BLOCK_BYTES))
    for node in (producer, consumer):
        await node.connector.start(node.kv_cache)
    yield producer, consumer
    for node in (producer, consumer):
        await node.connector.close()


async def test_scattered_blocks_arrive_as_they_are_offered(nodes):
    producer, consumer = nodes
    with producer.connector.lease() as lease, consumer.connector.pull() as pull:
        await pull.read(await offer(lease, [5, 1]), start=1, local_block_ids=[7])
        await pull.read(await offer(lease, [5, 1, 6, 0]), start=2, local_block_ids=[2, 3])
        assert pull.abandoned is None
    assert consumer.kv_cache.read([7, 2, 3]) == producer.kv_cache.read([1, 6, 0])
    assert not any(map(any, consumer.kv_cache.read([0, 1, 4, 5, 6])))


async def test_transfers_run_concurrently(nodes):
    producer, consumer = nodes
    block_ids = range(NUM_BLOCKS)

    async def transfer(remote_block, local_block):
        with producer.connector.lease() as lease, consumer.connector.pull() as pull:
            await pull.read(await offer(lease, [remote_block]), start=0, local_block_ids=[local_block])

    await asyncio.gather(*map(transfer, block_ids, reversed(block_ids)))
    assert consumer.kv_cache.read(block_ids)[::-1] == producer.kv_cache.read(block_ids)


async def test_reading_a_block_that_was_not_offered_fails_and_the_next_pull_works(nodes):
    producer, consumer = nodes
    with producer.connector.lease() as lease:
        ticket = await offer(lease, [1])
        with consumer.connector.pull() as pull, pytest.raises(TransferError):
            await pull.read(ticket, start=1, local_block_ids=[0])
        with consumer.connector.pull() as pull:
            await pull.read(ticket, start=0, local_block_ids=[0])
    assert consumer.kv_cache.read([0]) == producer.kv_cache.read([1])


@pytest.mark.parametrize("num_loop_iterations", [1, 3, 10])
async def test_a_cancelled_read_writes_nothing_once_it_has_ended(nodes, num_loop_iterations):
    producer, consumer = nodes
    block_ids = list(range(NUM_BLOCKS))
    zeros = bytes(NUM_BLOCKS * BLOCK_BYTES)
    with producer.connector.lease() as lease:
        with consumer.connector.pull() as pull:
            read = asyncio.create_task(pull.read(await offer(lease, block_ids), start=0, local_block_ids=block_ids))
            for _ in range(num_loop_iterations):
                await asyncio.sleep(0)
            read.cancel()
            await asyncio.wait([read])
        if pull.abandoned:
            await asyncio.wait([pull.abandoned.ended])
        consumer.data[:] = zeros
        await asyncio.sleep(0.1)
    assert consumer.data == zeros


@pytest.mark.parametrize("nodes", ["tcp"], indirect=True)
async def test_the_tcp_port_serves_only_the_secret_of_an_open_lease(nodes):
    producer, consumer = nodes
    with producer.connector.lease() as lease:
        expired_ticket = await offer(lease, [1])
    with producer.connector.lease() as lease:
        fields = json.loads(await offer(lease, [1]))
        wrong_ticket = json.dumps(fields | {"secret": "00" * 16}).encode()
        for ticket in (expired_ticket, wrong_ticket):
            with consumer.connector.pull() as pull, pytest.raises(TransferError):
                await pull.read(ticket, start=0, local_block_ids=[0])
    assert not any(consumer.data)


@pytest.mark.parametrize("nodes", ["redis"], indirect=True)
async def test_a_store_that_is_down_fails_the_transfer_on_both_sides(redis, nodes):
    producer, consumer = nodes
    with producer.connector.lease() as lease, consumer.connector.pull() as pull:
        ticket = await offer(lease, [1])
        redis.kill()
        with pytest.raises(TransferError, match="the store cannot read"):
            await pull.read(ticket, start=0, local_block_ids=[0])
        with pytest.raises(TransferError, match="the store cannot write"):
            await offer(lease, [1, 2])


def labelled_pages(shard, block_labels):
    """A KV cache with pages of 1024 bytes, each of which spells out its block's label, its head and its layer."""
    heads = range(shard.first_slice, shard.first_slice + shard.num_slices)
    layers = range(shard.first_page, shard.first_page + shard.pages_per_slice)
    data = bytearray()
    for label, head, layer in itertools.product(block_labels, heads, layers):
        data += bytes([label, head, layer, 1]) * 256
    return data


@pytest.mark.parametrize("name", ["tcp", NIXL])
@pytest.mark.parametrize(
    ("producer_shards", "consumer_shard"),
    [
        ([KVShard(0, 4, 0, 4)], KVShard(1, 2, 2, 2)),
        ([KVShard(0, 2, 0, 4), KVShard(0, 2, 0, 4), KVShard(2, 2, 0, 4)], KVShard(0, 4, 0, 4)),
        ([KVShard(head, 2, layer, 2) for head in (0, 2) for layer in (0, 2)], KVShard(1, 2, 0, 4)),
    ],
    ids=["from a single worker", "from replicated heads", "from tensor and pipeline parallel workers"],
)
@pytest.mark.usefixtures("quick_interpreter")
@pytest.mark.quick
async def test_a_consumer_reads_its_shard_from_the_workers_that_overlap_it(name, producer_shards, consumer_shard):
    device = select_kernels("triton", "float16", 1).device
    async with contextlib.AsyncExitStack() as cleanup:

        async def start_connector(shard, data):
            connector = make_connector(NodeSettings(connector=name), store=None)
            cleanup.push_async_callback(connector.close)
            await connector.start(StagedKVCacheBuffer(device, torch.frombuffer(data, dtype=torch.uint8), shard, 1024))
            return connector

        tickets = []
        for shard in producer_shards:
            producer = await start_connector(shard, labelled_pages(shard, [0, 1, 2]))
            lease = cleanup.enter_context(producer.lease())
            tickets.append(await offer(lease, [1, 2, 0]))
        data = labelled_pages(consumer_shard, [9, 9, 9])
        consumer = await start_connector(consumer_shard, data)
        with consumer.pull() as pull:
            await pull.read(b"".join(tickets), start=1, local_block_ids=[2, 0])
            assert data == labelled_pages(consumer_shard, [0, 9, 2])
            with pytest.raises(TransferError, match="every head and layer"):
                await pull.read(b"".join(tickets[:-1]), start=1, local_block_ids=[1])
