"""What one key's heaviest legal loads do to a router's memory, and to another key's stream."""

import argparse
import asyncio
import collections
import contextlib
import multiprocessing
import shlex
import tempfile
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import psutil
import uvloop

from benchmarks.heavy_loads import LOADS, Client
from common_engine.support.resources import allow_many_connections
from tests.support.cluster import Api, Cluster
from tests.support.models import save_tiny_model

_HEAVY_KEY = "heavy"
_OTHER_KEY = "other"


class _Bystander(threading.Thread):
    """A client with the other key. It streams one completion after another, and measures its latencies."""

    def __init__(self, url: str) -> None:
        super().__init__()
        self.longest_itl = 0.0
        self.longest_ttft = 0.0
        self.should_stop = False
        self.has_finished = False
        self._api = Api(url, {"authorization": f"Bearer {_OTHER_KEY}"})

    def run(self) -> None:
        with self._api.http:
            while not self.should_stop:
                self._stream()
        self.has_finished = True

    def _stream(self) -> None:
        last = time.monotonic()
        with self._api.stream(prompt="Hello", max_tokens=500, ignore_eos=True) as response:
            for index, event in enumerate(response.events):
                assert event == "[DONE]" or "error" not in event, event
                now = time.monotonic()
                if index == 0:
                    self.longest_ttft = max(self.longest_ttft, now - last)
                else:
                    self.longest_itl = max(self.longest_itl, now - last)
                last = now
                if self.should_stop:
                    return


async def _apply(names: list[str], port: int, scale: int, seconds: float) -> collections.Counter[str]:
    """Runs the loads, and disconnects the clients that still wait after `seconds`."""
    client = Client(port, _HEAVY_KEY)
    loads = [asyncio.ensure_future(LOADS[name](client, scale)) for name in names]
    if loads:
        await asyncio.wait(loads, timeout=seconds)
    for load in loads:
        load.cancel()
    for result in await asyncio.gather(*loads, return_exceptions=True):
        if isinstance(result, Exception):
            raise result
    return client.outcomes


def _apply_in_process(names: list[str], port: int, scale: int, seconds: float) -> collections.Counter[str]:
    return uvloop.run(_apply(names, port, scale, seconds))


def _resident_bytes(router: psutil.Process) -> int:
    total = 0
    for process in (router, *router.children()):
        with contextlib.suppress(psutil.NoSuchProcess):
            total += process.memory_info().rss
    return total


def measure(api: Api, router: psutil.Process, names: list[str], scale: int, seconds: float) -> str:
    """Returns a row of the table. The loads have a process of their own, so that they do not delay the bystander."""
    bystander = _Bystander(api.url)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
        executor.submit(allow_many_connections).result()
        bystander.start()
        started = time.monotonic()
        applying = executor.submit(_apply_in_process, names, int(api.url.rpartition(":")[2]), scale, seconds)
        peak = 0
        while not applying.done() or (not names and time.monotonic() < started + 5):
            peak = max(peak, _resident_bytes(router))
            time.sleep(0.05)
        elapsed = time.monotonic() - started
        outcomes = applying.result()
    time.sleep(2)  # Cleaning up after the clients that left could pause the stream too.
    bystander.should_stop = True
    bystander.join()
    assert bystander.has_finished
    api.wait_until_idle(60)
    assert not any(outcome.startswith("5") for outcome in outcomes), outcomes
    name = names[0] if names else "none"
    if len(names) > 1:
        name = "all at once"
    endings = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
    latencies = f"{bystander.longest_itl * 1e3:8.0f} {bystander.longest_ttft * 1e3:7.0f}"
    return f"{name:18} {scale:5} {elapsed:7.1f} {peak >> 20:8} {latencies}  {endings}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--loads", nargs="+", choices=[*LOADS, "all"], default=[*LOADS, "all"])
    parser.add_argument("--scales", nargs="+", type=int, default=[1, 10])
    parser.add_argument("--seconds", type=float, default=30, help="after which the clients of a load leave")
    parser.add_argument("--prefix", default="", help="such as: systemd-run --user --scope -p MemoryMax=1G")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        model = save_tiny_model(Path(name, "model"), max_position_embeddings=8192)
        with Cluster(Path(name), model) as cluster:
            cluster.start("decode", "decode", kv_cache_size="512MiB")
            print("Load               Scale Seconds Peak MiB Pause ms TTFT ms  How the requests ended")
            runs = [(load, scale) for scale in options.scales for load in options.loads]
            for load, scale in [("none", 0), *runs]:
                # A router keeps memory that it has used, so each run gets a new one.
                api = cluster.router(prefix=shlex.split(options.prefix), api_key=[_HEAVY_KEY, _OTHER_KEY])
                api.http.headers["authorization"] = f"Bearer {_OTHER_KEY}"
                api.wait_for_nodes("decode")
                names = {"none": [], "all": list(LOADS)}.get(load, [load])
                router = cluster.processes["router"]
                print(measure(api, psutil.Process(router.pid), names, scale, options.seconds), flush=True)
                router.close()


if __name__ == "__main__":
    main()
