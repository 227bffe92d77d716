"""Measures, on a real local cluster, how well the router and the simulator predict, and goodput under overload."""

import asyncio
import contextlib
import json
import random
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from baton.bench.client import connect
from baton.bench.config import ServeSettings
from baton.results import RequestResult
from baton.simulation.config import SimulateSettings
from baton.simulation.costs import costs_by_role
from baton.simulation.load import Arrival, at_rate, synthetic_load
from baton.simulation.search import find_capacity
from baton.simulation.setup import Setup
from baton.simulation.world import simulate
from common_engine.config import DEFAULT_MODEL
from common_engine.scheduler.step_time import StepWork
from router.slo import Slo
from tests.support.cluster import Process, baton_up

SLO = Slo(base_ttft=2, tpot=0.1)
WARM_UP_SECONDS = 20
SECONDS = 60
_POLL_SECONDS = 2
_TYPICAL_STEPS = {"prefill": StepWork(128, 0, 128 * 64, 0), "decode": StepWork(8, 4, 0, 640)}


def load_at(rate: float, seconds: float) -> list[Arrival]:
    rng = random.Random(0)
    load = at_rate(synthetic_load(round(rate * seconds), 1, 1, seed=0), rate)
    return [Arrival(arrival.seconds, rng.randint(32, 256), rng.randint(16, 48)) for arrival in load]


@contextlib.contextmanager
def fresh_cluster() -> Iterator[tuple[Process, str]]:
    """Each run gets a new cluster, because a router learns from its load and the simulated one has no history."""
    flags = {"slo_ttft_ms": SLO.base_ttft * 1e3, "slo_tpot_ms": SLO.tpot * 1e3, "log_format": "json"}
    with (
        tempfile.TemporaryDirectory() as folder,
        baton_up(Path(folder), DEFAULT_MODEL, kv_cache_size="1GiB", **flags) as (launcher, api),
    ):
        yield launcher, api.url


def setup_of(url: str) -> Setup:
    return Setup(costs=costs_by_role(SimulateSettings(costs=url)), slo=SLO, prefill=1, decode=1)


async def play(launcher: Process, url: str, load: list[Arrival]) -> tuple[list[RequestResult], list[Setup], str]:
    """Sends the load. Returns the replies and, from the end of the warm-up on, samples of the costs and the log."""
    async with connect(ServeSettings(url=url)) as client:
        playing = asyncio.create_task(client.run_open_loop(load))
        await asyncio.sleep(WARM_UP_SECONDS)
        warm_up_log_length = len(launcher.log)
        setups: list[Setup] = []
        while not setups or not playing.done():
            setups.append(await asyncio.to_thread(setup_of, url))
            await asyncio.wait([playing], timeout=_POLL_SECONDS)
        return playing.result(), setups, launcher.log[warm_up_log_length:]


def median_setup(setups: list[Setup]) -> Setup:
    """Returns a setup with each node's costs from the sample in which it ran at its median speed."""
    costs = {}
    for role, work in _TYPICAL_STEPS.items():
        samples = sorted((setup.costs[role] for setup in setups), key=lambda sample: sample.step_time.seconds(*work))
        costs[role] = samples[len(samples) // 2]
    return Setup(costs=costs, slo=SLO, prefill=1, decode=1)


def measure(rate: float) -> None:
    load = load_at(rate, WARM_UP_SECONDS + SECONDS)
    with fresh_cluster() as (launcher, url):
        replies, setups, log = asyncio.run(play(launcher, url, load))
    assert all(not reply.failure or reply.failure.startswith("status 429") for reply in replies), "a request failed"
    first = sum(1 for arrival in load if arrival.seconds < WARM_UP_SECONDS)
    served = [reply for reply in replies[first:] if not reply.failure]
    num_good = sum(1 for reply in served if reply.meets(SLO))
    lines = [line for line in map(json.loads, log.splitlines()) if "decode_ms" in line]
    error = statistics.median(abs(line["predicted_ttft_ms"] / (line["ms"] - line["decode_ms"]) - 1) for line in lines)
    print(f"  {len(served) / len(load[first:]):.0%} admitted, of which {num_good / len(served):.0%} met the SLO")
    print(f"  goodput {num_good / SECONDS:.2f} a second; median error of the predicted TTFT {error:.0%}")
    with_run_costs = simulate(median_setup(setups), load)[first:]
    with_warm_up_costs = simulate(setups[0], load)[first:]
    for name in ("ttft", "tpot"):
        real = statistics.median(getattr(reply, name) for reply in served)
        during = statistics.median(getattr(result, name) for result in with_run_costs if result.tpot)
        before = statistics.median(getattr(result, name) for result in with_warm_up_costs if result.tpot)
        print(
            f"  median {name} {real * 1e3:.0f} ms; simulated {during / real - 1:+.0%} with the run's costs, "
            f"{before / real - 1:+.0%} with the warm-up's"
        )


def main() -> None:
    with fresh_cluster() as (launcher, url):
        _, setups, _ = asyncio.run(play(launcher, url, load_at(2, WARM_UP_SECONDS)))
    capacity = find_capacity(median_setup(setups), load_at(1, 500), 1)
    print(f"Simulated capacity: {capacity:.2f} requests a second")
    for share in map(float, sys.argv[1:] or (0.5, 1, 3)):
        print(f"At {share} times:", flush=True)
        measure(share * capacity)


if __name__ == "__main__":
    main()
