"""How many tokens one router process relays from stand-in nodes to chat streams, and what that does to its memory."""

import argparse
import asyncio
import json
import tempfile
import time
from pathlib import Path

import psutil
import uvloop

from benchmarks.stand_in import StandIn
from common_engine.config import DEFAULT_MODEL, NodeSettings
from common_engine.support.resources import allow_many_connections
from tests.support.cluster import Cluster

_NODES = 8
_REPORT_SECONDS = 10
_ANSWER_TOKENS = 1024
_TOKEN_MARK = b'"delta":{'


class _Readers:
    """They only count events, so that they leave the cores to the router."""

    def __init__(self, port: int) -> None:
        self.tokens = self.answers = 0
        self._port = port

    async def read_one_after_another(self, first_length: int) -> None:
        length = first_length
        while True:
            await self._read(length)
            length = _ANSWER_TOKENS

    async def _read(self, length: int) -> None:
        messages = [{"role": "user", "content": "Tell me a story."}]
        body = json.dumps({"messages": messages, "max_tokens": length, "stream": True})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: a\r\nconnection: close\r\ncontent-length: {len(body)}"
        reader, writer = await asyncio.open_connection("127.0.0.1", self._port)
        writer.write(f"{head}\r\n\r\n{body}".encode())
        ending = b""
        chunks = 0
        try:
            while data := await reader.read(1 << 16):
                count = (ending[1 - len(_TOKEN_MARK) :] + data).count(_TOKEN_MARK)
                self.tokens = self.tokens + count
                chunks = chunks + count
                ending = ending[-100:] + data
        finally:
            writer.close()
        self.tokens -= 1  # the first chunk gives the role
        assert (chunks - 1, b"data: [DONE]" in ending) == (length, True), ending
        self.answers += 1


async def measure(cluster: Cluster, settings: NodeSettings, streams: int, rate: float, seconds: int) -> None:
    api = cluster.router(load_format="dummy")
    names = [f"stand-in-{number}" for number in range(_NODES)]
    router = psutil.Process(cluster.processes["router"].pid)
    readers = _Readers(int(api.url.rpartition(":")[2]))
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(StandIn(settings, name, streams / rate).run()) for name in names]
        await asyncio.to_thread(api.wait_for_nodes, *names)
        for number in range(streams):  # answers end evenly from the start
            tasks.append(group.create_task(readers.read_one_after_another(1 + number % _ANSWER_TOKENS)))
            await asyncio.sleep(0.002)
        print("Seconds  Tokens/s  Requests/s  Router's CPU  Its memory")
        for report in range(1, seconds // _REPORT_SECONDS + 1):
            begun = time.perf_counter()
            readers.tokens = 0
            readers.answers = 0
            router.cpu_percent()
            await asyncio.sleep(_REPORT_SECONDS)
            taken = time.perf_counter() - begun
            print(
                f"{report * _REPORT_SECONDS:7} {readers.tokens / taken:9,.0f} {readers.answers / taken:11.0f} "
                f"{router.cpu_percent():12.0f}% {router.memory_info().rss / 1e6:8.0f} MB",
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
