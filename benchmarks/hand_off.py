"""With the default model: what a hand-off adds to the time to first token, and how long a failover pauses a stream."""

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

ROUNDS = 3


def first_token_seconds(api: Api, placement: str) -> float:
    begun = time.perf_counter()
    api.complete(random_prompt(2048), max_tokens=1, placement=placement)
    return time.perf_counter() - begun


def pause_seconds(api: Api, signum: signal.Signals) -> float:
    api.wait_for_nodes("decode-0", "decode-1", "prefill-0")
    arrivals = []
    with api.stream(prompt=random_prompt(1000), max_tokens=40, ignore_eos=True, placement="remote") as response:
        pid = api.nodes()[response.headers["x-baton-decode-node"]]["pid"]
        for index, _ in enumerate(response.events):
            arrivals.append(time.perf_counter())
            if index == 20:
                os.kill(pid, signum)
    if signum == signal.SIGSTOP:
        os.kill(pid, signal.SIGCONT)
    return max(later - earlier for earlier, later in itertools.pairwise(arrivals))


def main(connector: str) -> None:
    settings = {"connector": connector, "decode": 2, "threads": 1, "kv_cache_size": "512MiB"}
    with tempfile.TemporaryDirectory() as folder, baton_up(Path(folder), DEFAULT_MODEL, **settings) as (_, api):
        rounds = [[first_token_seconds(api, placement) for placement in ("local", "remote")] for _ in range(ROUNDS)]
        local, remote = map(min, zip(*rounds, strict=True))
        print(f"First token: {local:.2f} s local, {remote:.2f} s remote ({remote / local - 1:+.1%})")
        for signum in (signal.SIGSTOP, signal.SIGKILL):
            pauses = [pause_seconds(api, signum) for _ in range(ROUNDS)]
            print(f"Pause after {signum.name}: median {statistics.median(pauses):.2f} s, longest {max(pauses):.2f} s")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "tcp")
