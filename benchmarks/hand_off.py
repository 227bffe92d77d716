"""With the default model: what disaggregated prefill adds to the TTFT, and how long a failover pauses a stream."""

import itertools
import os
import signal
import statistics
import sys
import tempfile
import time
from pathlib import Path

from common_engine.config import DEFAULT_MODEL
from tests.support.cluster import Api, baton_up
from tests.support.models import random_prompt

NUM_ROUNDS = 3


def ttft_seconds(api: Api, placement: str) -> float:
    started_at = time.perf_counter()
    api.complete(random_prompt(2048), max_tokens=1, placement=placement)
    return time.perf_counter() - started_at


def failover_pause_seconds(api: Api, signum: signal.Signals) -> float:
    """Signals the decode node in the middle of a stream, and returns the stream's longest inter-token latency."""
    api.wait_for_nodes("decode-0", "decode-1", "prefill-0")
    arrival_times = []
    with api.stream(prompt=random_prompt(1000), max_tokens=40, ignore_eos=True, placement="remote") as response:
        pid = api.nodes()[response.headers["x-baton-decode-node"]]["pid"]
        for index, _ in enumerate(response.events):
            arrival_times.append(time.perf_counter())
            if index == 20:
                os.kill(pid, signum)
    if signum == signal.SIGSTOP:
        os.kill(pid, signal.SIGCONT)
    return max(later - earlier for earlier, later in itertools.pairwise(arrival_times))


def report_ttft(api: Api) -> None:
    local_seconds = []
    remote_seconds = []
    for _ in range(NUM_ROUNDS):
        local_seconds.append(ttft_seconds(api, placement="local"))
        remote_seconds.append(ttft_seconds(api, placement="remote"))
    local = min(local_seconds)
    remote = min(remote_seconds)
    print(f"First token: {local:.2f} s local, {remote:.2f} s remote ({remote / local - 1:+.1%})")


def report_failover(api: Api, signum: signal.Signals) -> None:
    pauses = [failover_pause_seconds(api, signum) for _ in range(NUM_ROUNDS)]
    print(f"Pause after {signum.name}: median {statistics.median(pauses):.2f} s, longest {max(pauses):.2f} s")


def main(connector: str) -> None:
    settings = {"connector": connector, "decode": 2, "threads": 1, "kv_cache_size": "512MiB"}
    with tempfile.TemporaryDirectory() as folder, baton_up(Path(folder), DEFAULT_MODEL, **settings) as (_, api):
        report_ttft(api)
        report_failover(api, signal.SIGSTOP)
        report_failover(api, signal.SIGKILL)


if __name__ == "__main__":
    main(connector=sys.argv[1] if len(sys.argv) > 1 else "tcp")
