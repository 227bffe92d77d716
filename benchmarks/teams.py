"""What one team's traffic notices of another's flood or batch, on the real model with two routers and Redis."""

import argparse
import contextlib
import itertools
import json
import random
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common_engine.config import DEFAULT_MODEL
from tests.support.batches import as_jsonl, create_batch, openai_client, row
from tests.support.cluster import Api, Cluster, Process, flags
from tests.support.redis_server import RedisServer

TOKENS_PER_MINUTE = 3000
_KEYS = f"live: {{key: live, operator: true}}\nlimited: {{key: limited, tokens-per-minute: {TOKENS_PER_MINUTE}}}\n"
_SLO = {"slo_ttft_ms": 2000, "slo_tpot_ms": 100}
_PROMPT_TOKENS = 42
_OUTPUT_TOKENS = 8
_NUM_SENDERS = 16


def random_prompt(length: int) -> list[int]:
    return random.choices(range(100, 30_000), k=length)


def live_traffic(api: Api, folder: Path, rate: float, seconds: float, label: str) -> None:
    """Runs `baton bench serve`, and prints a row. The arrivals are the same in each run."""
    load = {"request_rate": rate, "num_prompts": round(rate * seconds), "input_len": 128, "output_len": 32}
    report = folder / "report.json"
    settings = {"url": api.url, "api_key": "live", "output_json": report} | load | _SLO
    with contextlib.closing(Process(["bench", "serve", *flags(settings)], folder / "bench.log")) as process:
        assert process.wait(10 * seconds) == 0, process.log
    results = json.loads(report.read_text())
    (totals,) = results["totals"]
    ttft, tpot = results["latencies"][:2]
    latencies = " | ".join(f"{each['p50_ms']:.0f}, {each['p90_ms']:.0f} ms" for each in (ttft, tpot))
    print(f"| {label} | {totals['percent_in_slo']:.1f}% | {latencies} |", flush=True)


@contextlib.contextmanager
def limited_traffic(routers: list[Api], multiple: float) -> Iterator[list[float]]:
    """Offers this multiple of the key's limit, to each router in turn. Yields the times of the served requests."""
    served_at: list[float] = []
    stop = threading.Event()
    interval = 60 * (_PROMPT_TOKENS + _OUTPUT_TOKENS) / (multiple * TOKENS_PER_MINUTE)

    def send(api: Api) -> None:
        body = {"prompt": random_prompt(_PROMPT_TOKENS), "max_tokens": _OUTPUT_TOKENS, "ignore_eos": True}
        if api.post(headers={"authorization": "Bearer limited"}, **body).is_success:
            served_at.append(time.monotonic())

    def offer() -> None:
        for api in itertools.cycle(routers):
            pool.submit(send, api)
            if stop.wait(interval):
                return

    with ThreadPoolExecutor(_NUM_SENDERS) as pool:
        pool.submit(offer)
        try:
            yield served_at
        finally:
            stop.set()


def measure_flood(routers: list[Api], folder: Path, rate: float, seconds: float) -> None:
    with limited_traffic(routers, multiple=0.95):
        live_traffic(routers[0], folder, rate, seconds, "A key that keeps just within its limit")
    with limited_traffic(routers, multiple=20) as served_at:
        start = time.monotonic()
        live_traffic(routers[0], folder, rate, seconds, "That key at 20 times its limit")
        num_minutes = int((time.monotonic() - start) // 60)
    for minute in range(num_minutes):
        num_served = sum(minute <= (moment - start) / 60 < minute + 1 for moment in served_at)
        num_tokens = num_served * (_PROMPT_TOKENS + _OUTPUT_TOKENS)
        print(f"In minute {minute + 1}, the key got {num_tokens} tokens of its {TOKENS_PER_MINUTE}.")


def measure_batch(routers: list[Api], folder: Path, rate: float, seconds: float) -> None:
    live_traffic(routers[0], folder, rate, seconds, "Nothing")
    with openai_client(routers[1], "live") as client:
        rows = (row(number, prompt=random_prompt(64), max_tokens=32) for number in range(1000))
        batch = create_batch(client, as_jsonl(rows))
        live_traffic(routers[0], folder, rate, seconds, "A batch of 1,000 rows")
        counts = client.batches.retrieve(batch.id).request_counts
        client.batches.cancel(batch.id)
    print(f"Meanwhile, the batch finished {counts.completed} rows.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("neighbour", choices=["flood", "batch"])
    parser.add_argument("--rate", type=float, default=2, help="the live requests a second")
    parser.add_argument("--seconds", type=float, default=120, help="the length of each of the two runs")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name, RedisServer() as redis:
        folder = Path(name)
        (folder / "keys.yaml").write_text(_KEYS)
        with Cluster(folder, DEFAULT_MODEL, directory=redis.url, cluster_token="token") as cluster:
            cluster.start("decode", "decode", kv_cache_size="512MiB")
            settings = {"api_keys_file": folder / "keys.yaml", "state_store": redis.url} | _SLO
            routers = [cluster.router(f"router-{number}", **settings) for number in range(2)]
            for api in routers:
                api.http.headers["authorization"] = "Bearer live"
                api.wait_for_nodes("decode")
            print(
                "| Beside the live traffic | Met the SLO | TTFT, p50 and p90 | TPOT, p50 and p90 |\n|---|---|---|---|"
            )
            live_traffic(routers[0], folder, options.rate, 10, "(the warm-up)")
            measure = measure_flood if options.neighbour == "flood" else measure_batch
            measure(routers, folder, options.rate, options.seconds)


if __name__ == "__main__":
    main()
