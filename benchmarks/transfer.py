"""How fast each KV connector moves scattered blocks between two processes, compared with a plain socket."""

import asyncio
import mmap
import multiprocessing
import random
import socket
import tempfile
import time
from multiprocessing.connection import Connection
from pathlib import Path

from common_engine.config import NodeSettings
from common_engine.kv_cache.memory import HostKVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from kv_store.connectors.factory import make_connector
from kv_store.connectors.interface import KVConnector
from kv_store.stores.client import StoreClient
from kv_store.stores.interface import open_store

BLOCK_BYTES = 368_640  # This is the size of the default model's blocks.
NUM_CACHE_BLOCKS = 1024
NUM_MOVED_BLOCKS = 512
MOVED_BYTES = NUM_MOVED_BLOCKS * BLOCK_BYTES
NUM_ROUNDS = 7


def fill_byte(block: int) -> int:
    return block % 251


def new_kv_cache() -> tuple[HostKVCacheBuffer, memoryview]:
    data = memoryview(mmap.mmap(-1, NUM_CACHE_BLOCKS * BLOCK_BYTES, mmap.MAP_PRIVATE))
    kv_cache = HostKVCacheBuffer(data, KVShard(0, 1, 0, 1), page_bytes=BLOCK_BYTES)
    for block in range(NUM_CACHE_BLOCKS):
        kv_cache.write([block], [memoryview(bytes([fill_byte(block)]) * BLOCK_BYTES)])
    return kv_cache, data


async def start_connector(settings: NodeSettings, kv_cache: HostKVCacheBuffer) -> KVConnector:
    store = open_store(settings, cluster_name="benchmark")
    connector = make_connector(settings, StoreClient(store) if store else None)
    await connector.start(kv_cache)
    return connector


def run_producer(settings: NodeSettings, pipe: Connection, port: int) -> None:
    """In each round, it sends bytes over the plain socket and then offers blocks, each when the consumer asks."""

    async def serve() -> None:
        kv_cache, data = new_kv_cache()
        connector = await start_connector(settings, kv_cache)
        with socket.create_connection(("127.0.0.1", port)) as plain_socket:
            for _ in range(NUM_ROUNDS):
                await asyncio.to_thread(pipe.recv)
                plain_socket.sendall(data[:MOVED_BYTES])
                block_ids = await asyncio.to_thread(pipe.recv)
                with connector.lease() as lease:
                    ticket = await lease.offer(block_ids, keys=[random.randbytes(32) for _ in block_ids])
                    pipe.send(ticket)
                    await asyncio.to_thread(pipe.recv)
        await connector.close()

    asyncio.run(serve())


def time_plain_socket(plain_socket: socket.socket, pipe: Connection, data: memoryview) -> float:
    started_at = time.perf_counter()
    pipe.send(None)
    num_bytes = plain_socket.recv_into(data, MOVED_BYTES, socket.MSG_WAITALL)
    assert num_bytes == MOVED_BYTES
    return time.perf_counter() - started_at


async def time_connector(connector: KVConnector, pipe: Connection, kv_cache: HostKVCacheBuffer) -> float:
    remote_block_ids = random.sample(range(NUM_CACHE_BLOCKS), NUM_MOVED_BLOCKS)
    local_block_ids = random.sample(range(NUM_CACHE_BLOCKS), NUM_MOVED_BLOCKS)
    started_at = time.perf_counter()
    pipe.send(remote_block_ids)
    with connector.pull() as pull:
        await pull.read(ticket=pipe.recv(), start=0, local_block_ids=local_block_ids)
    seconds = time.perf_counter() - started_at
    pipe.send(None)
    assert [block[-1] for block in kv_cache.read(local_block_ids)] == [fill_byte(block) for block in remote_block_ids]
    return seconds


async def measure(settings: NodeSettings) -> None:
    """Times the plain socket and the connector alternately, and prints the best round of each."""
    kv_cache, data = new_kv_cache()
    context = multiprocessing.get_context("spawn")
    pipe, producer_pipe = context.Pipe()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        producer = context.Process(target=run_producer, args=(settings, producer_pipe, listener.getsockname()[1]))
        producer.start()
        plain_socket, _ = listener.accept()
    connector = await start_connector(settings, kv_cache)
    plain_seconds = []
    connector_seconds = []
    for _ in range(NUM_ROUNDS):
        plain_seconds.append(time_plain_socket(plain_socket, pipe, data))
        connector_seconds.append(await time_connector(connector, pipe, kv_cache))
    rate = MOVED_BYTES / min(connector_seconds) / 1e9
    plain_rate = MOVED_BYTES / min(plain_seconds) / 1e9
    print(f"{connector.transport:<22} {rate:5.2f} GB/s, {rate / plain_rate:4.0%} of a plain socket's {plain_rate:.2f}")
    await connector.close()
    producer.join()


def main() -> None:
    asyncio.run(measure(NodeSettings(connector="tcp")))
    asyncio.run(measure(NodeSettings(connector="nixl")))
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(measure(NodeSettings(connector="store", store=Path(folder).as_uri())))


if __name__ == "__main__":
    main()
