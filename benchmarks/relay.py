"""How many tokens one router process relays from stand-in nodes to chat streams, and what that does to its memory."""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from benchmarks.mock_node import MockDecodeNode
from common_engine.config import DEFAULT_MODEL, NodeSettings
from common_engine.support.resources import allow_many_connections
from tests.support.cluster import Api, Cluster

_NUM_NODES = 8
_REPORT_SECONDS = 10
_NUM_OUTPUT_TOKENS = 1024
# Every request is counted against these limits, which it never reaches.
_KEYS = "team: {key: key, operator: true, requests-per-minute: 1000000, tokens-per-minute: 1000000000}"
_TOKEN_MARK = b'"delta":{'


class _Readers:
    """These clients only count events, so that they leave the cores to the router."""

    def __init__(self, port: int) -> None:
        self.num_tokens = 0
        self.num_requests = 0
        self._port = port

    async def read_one_after_another(self, first_length: int) -> None:
        length = first_length
        while True:
            await self._read(length)
            length = _NUM_OUTPUT_TOKENS

    async def _read(self, length: int) -> None:
        messages = [{"role": "user", "content": "Tell me a story."}]
        body = json.dumps({"messages": messages, "max_tokens": length, "stream": True})
        headers = f"host: a\r\nauthorization: Bearer key\r\nconnection: close\r\ncontent-length: {len(body)}"
        head = f"POST /v1/chat/completions HTTP/1.1\r\n{headers}"
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(f"{head}\r\n\r\n{body}".encode())
        ending = b""
        num_chunks = 0
        try:
            while data := await reader.read(1 << 16):
                count = (ending[1 - len(_TOKEN_MARK) :] + data).count(_TOKEN_MARK)
                self.num_tokens += count
                num_chunks += count
                ending = ending[-100:] + data
        finally:
            writer.close()
        self.num_tokens -= 1  # The first chunk holds only the role.
        assert num_chunks - 1 == length, ending
        assert b"data: [DONE]" in ending, ending
        self.num_requests += 1


async def measure(cluster: Cluster, settings: NodeSettings, streams: int, rate: float, seconds: int) -> None:
    with tempfile.NamedTemporaryFile("w") as keys_file:
        keys_file.write(_KEYS)
        keys_file.flush()
        api = cluster.router(load_format="dummy", api_keys_file=keys_file.name)
        api.http.headers["authorization"] = "Bearer key"
        await _relay(cluster, api, settings, streams=streams, rate=rate, seconds=seconds)


async def _relay(
    cluster: Cluster, api: Api, settings: NodeSettings, *, streams: int, rate: float, seconds: int
) -> None:
    names = [f"stand-in-{number}" for number in range(_NUM_NODES)]
    router = psutil.Process(cluster.processes["router"].pid)
    readers = _Readers(int(api.url.rpartition(":")[2]))
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(MockDecodeNode(settings, name, streams / rate).run()) for name in names]
        await asyncio.to_thread(api.wait_for_nodes, *names)
        # The first requests differ in length, so that requests finish at an even rate from the start.
        for number in range(streams):
            tasks.append(group.create_task(readers.read_one_after_another(1 + number % _NUM_OUTPUT_TOKENS)))
            await asyncio.sleep(0.002)
        print("Seconds  Tokens/s  Requests/s  Router's CPU  Its memory  CPU per token")
        for report in range(1, seconds // _REPORT_SECONDS + 1):
            started = time.perf_counter()
            readers.num_tokens = 0
            readers.num_requests = 0
            router.cpu_percent()
            await asyncio.sleep(_REPORT_SECONDS)
            period = time.perf_counter() - started
            cpu_percent = router.cpu_percent()
            print(
                f"{report * _REPORT_SECONDS:7} {readers.num_tokens / period:9,.0f} "
                f"{readers.num_requests / period:11.0f} "
                f"{cpu_percent:12.0f}% {router.memory_info().rss / 1e6:8.0f} MB "
                f"{1e4 * cpu_percent * period / max(readers.num_tokens, 1):11.1f} us",
                flush=True,
            )
        for task in tasks:
            task.cancel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--streams", type=int, default=2000)
    parser.add_argument("--rate", type=float, default=21_000, help="tokens a second that the nodes offer")
    parser.add_argument("--seconds", type=int, default=200)
    allow_many_connections()
    with tempfile.TemporaryDirectory() as folder, Cluster(Path(folder), DEFAULT_MODEL) as cluster:
        settings = NodeSettings(directory=Path(folder, "directory").as_uri())
        uvloop.run(measure(cluster, settings, **vars(parser.parse_args())))


if __name__ == "__main__":
    main()
