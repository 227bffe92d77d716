"""How fast each connector moves scattered blocks between two processes, against a plain socket."""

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
from kv_store.connectors.interface import Connector
from kv_store.stores.client import StoreClient
from kv_store.stores.factory import open_store

BLOCK_BYTES = 368_640  # the default model's
POOL_BLOCKS, MOVED_BLOCKS, ROUNDS = 1024, 512, 7


def new_pool() -> tuple[HostKVCacheBuffer, memoryview]:
    data = memoryview(mmap.mmap(-1, POOL_BLOCKS * BLOCK_BYTES, mmap.MAP_PRIVATE))
    pool = HostKVCacheBuffer(data, KVShard(0, 1, 0, 1), BLOCK_BYTES)
    for block in range(POOL_BLOCKS):
        pool.write([block], [memoryview(bytes([block % 251]) * BLOCK_BYTES)])
    return pool, data


async def started(settings: NodeSettings, pool: HostKVCacheBuffer) -> Connector:
    store = open_store(settings, "benchmark")
    connector = make_connector(settings, StoreClient(store) if store else None)
    await connector.start(pool)
    return connector


def source(settings: NodeSettings, pipe: Connection, port: int) -> None:
    async def serve() -> None:
        pool, data = new_pool()
        connector = await started(settings, pool)
        with socket.create_connection(("127.0.0.1", port)) as plain:
            for _ in range(ROUNDS):
                await asyncio.to_thread(pipe.recv)
                plain.sendall(data[: MOVED_BLOCKS * BLOCK_BYTES])
                blocks = await asyncio.to_thread(pipe.recv)
                with connector.lease() as lease:
                    pipe.send(await lease.offer(blocks, [random.randbytes(32) for _ in blocks]))
                    await asyncio.to_thread(pipe.recv)
        await connector.close()

    asyncio.run(serve())


async def measure(settings: NodeSettings) -> None:
    """The two are timed in turn, and each is given its best round."""
    (pool, data), context = new_pool(), multiprocessing.get_context("spawn")
    pipe, theirs = context.Pipe()
    with socket.create_server(("127.0.0.1", 0)) as listener:
        process = context.Process(target=source, args=(settings, theirs, listener.getsockname()[1]))
        process.start()
        plain = listener.accept()[0]
    connector, size, plain_seconds, seconds = await started(settings, pool), MOVED_BLOCKS * BLOCK_BYTES, [], []
    for _ in range(ROUNDS):
        begun = time.perf_counter()
        pipe.send(None)
        assert plain.recv_into(data, size, socket.MSG_WAITALL) == size
        plain_seconds.append(time.perf_counter() - begun)

        blocks, into = (random.sample(range(POOL_BLOCKS), MOVED_BLOCKS) for _ in range(2))
        begun = time.perf_counter()
        pipe.send(blocks)
        with connector.pull() as pull:
            await pull.read(pipe.recv(), 0, into)
        seconds.append(time.perf_counter() - begun)
        pipe.send(None)
        assert [block[-1] for block in pool.read(into)] == [block % 251 for block in blocks]
    rate, plain_rate = size / min(seconds) / 1e9, size / min(plain_seconds) / 1e9
    print(f"{connector.transport:<22} {rate:5.2f} GB/s, {rate / plain_rate:4.0%} of a plain socket's {plain_rate:.2f}")
    await connector.close()
    process.join()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        stored = NodeSettings(connector="store", store=Path(folder).as_uri())
        for settings in (NodeSettings(), NodeSettings(connector="nixl"), stored):
            asyncio.run(measure(settings))
