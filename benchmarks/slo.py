"""On a real local cluster: how well the router and the simulator predict, and what overload does to goodput."""

import json
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from baton.simulation.config import SimulateSettings
from baton.simulation.costs import costs_by_role
from baton.simulation.load import Arrival, at_rate, synthetic_load
from baton.simulation.search import find_capacity
from baton.simulation.world import Setup, simulate
from common_engine.config import DEFAULT_MODEL
from router.slo import Slo
from tests.support.cluster import Api, Process, baton_up
from tests.support.models import random_prompt

SLO = Slo(base_ttft=2, tpot=0.1)
SECONDS = 60


def load_at(rate: float, seconds: float = SECONDS) -> list[Arrival]:
    chance, load = random.Random(0), at_rate(synthetic_load(round(rate * seconds), 1, 1, seed=0), rate)
    return [Arrival(arrival.seconds, chance.randint(32, 256), chance.randint(16, 48)) for arrival in load]


def play(launcher: Process, api: Api, load: list[Arrival]) -> list[dict[str, float]]:
    """The router's log lines for the requests that it admitted."""
    begun, logged = time.monotonic(), len(launcher.log)
    with ThreadPoolExecutor(64) as pool:
        for arrival in load:
            time.sleep(max(begun + arrival.seconds - time.monotonic(), 0))
            pool.submit(
                api.post, prompt=random_prompt(arrival.prompt_tokens), max_tokens=arrival.output_tokens, ignore_eos=True
            )
    time.sleep(0.5)
    lines = [json.loads(line) for line in launcher.log[logged:].splitlines()]
    assert {line.get("status", 200) for line in lines} <= {200, 429}, "a request failed"
    timed = [line for line in lines if "decode_ms" in line]
    return [
        line
        | {
            "ttft": (line["ms"] - line["decode_ms"]) / 1e3,
            "tpot": line["decode_ms"] / 1e3 / (line["completion_tokens"] - 1),
        }
        for line in timed
    ]


def main() -> None:
    flags = {"slo_ttft_ms": SLO.base_ttft * 1e3, "slo_tpot_ms": SLO.tpot * 1e3, "log_format": "json"}
    with (
        tempfile.TemporaryDirectory() as folder,
        baton_up(Path(folder), DEFAULT_MODEL, kv_cache_size="1GiB", **flags) as up,
    ):
        play(*up, load_at(1.5, 10))
        setup = Setup(costs=costs_by_role(SimulateSettings(costs=up[1].url)), slo=SLO, prefill=1, decode=1)
        capacity = find_capacity(setup, load_at(1, 500), 1)
        print(f"Simulated capacity: {capacity:.2f} requests a second")
        for share in map(float, sys.argv[1:] or (0.7, 1, 3)):
            load = load_at(share * capacity)
            real, simulated = play(*up, load), [outcome for outcome in simulate(setup, load) if outcome.tpot]
            good = sum(line["ttft"] <= SLO.base_ttft and line["tpot"] <= SLO.tpot for line in real)
            error = statistics.median(abs(line["predicted_ttft_ms"] / 1e3 / line["ttft"] - 1) for line in real)
            print(f"At {share} times: {len(real)} of {len(load)} admitted, of which {good / len(real):.0%} met the SLO")
            print(f"  goodput {good / SECONDS:.2f} a second; median error of the predicted TTFT {error:.0%}")
            for name, limit in (("ttft", SLO.base_ttft), ("tpot", SLO.tpot)):
                medians = (
                    statistics.median(line[name] for line in real),
                    statistics.median(getattr(o, name) for o in simulated),
                )
                late = sum(line[name] > limit for line in real)
                print(
                    f"  {late} late; median {name}: {medians[0] * 1e3:.1f} ms real, {medians[1] * 1e3:.1f} ms simulated"
                )


if __name__ == "__main__":
    main()
