"""Simulated goodput of `--role auto` and of each fixed ratio, on a load that swings between prefill and decode."""

import argparse
import itertools
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from pathlib import Path

from baton.simulation.costs import as_pair
from baton.simulation.load import Arrival, at_rate, rounded_to_blocks, synthetic_load, with_varied_lengths
from baton.simulation.search import attainment
from baton.simulation.setup import Setup
from benchmarks.capacity import TTFT_SECONDS, TTFT_SECONDS_PER_TOKEN, Pool, pool_costs
from common_engine.support.no_torch import hide_torch
from common_engine.support.resources import usable_cores
from router.slo import Slo

# These are the prompt and output tokens of each phase.
PHASES = ((8000, 50), (500, 1500)) * 2
BLOCK_SIZE = 64


def swinging_load(rate: float, phase_seconds: float) -> list[Arrival]:
    load: list[Arrival] = []
    for index, lengths in enumerate(PHASES):
        phase = at_rate(synthetic_load(round(rate * phase_seconds), *lengths, seed=index), rate)
        load += [arrival._replace(seconds=arrival.seconds + index * phase_seconds) for arrival in phase]
    return rounded_to_blocks(with_varied_lengths(load, range_ratio=0.5, seed=0), BLOCK_SIZE)


def compare(model: Path, pool: Pool, tpot: float, load: list[Arrival]) -> None:
    """The fixed ratios have `--placement auto`, which already moves prompts between the pools."""
    costs = pool_costs(model, pool, BLOCK_SIZE)
    slo = Slo(TTFT_SECONDS, TTFT_SECONDS_PER_TOKEN, tpot)
    one_pool = Setup(costs=as_pair(costs, costs), slo=slo, prefill=0, decode=pool.num_nodes)
    fixed = [replace(one_pool, prefill=size, decode=pool.num_nodes - size) for size in range(pool.num_nodes)]
    with ProcessPoolExecutor(usable_cores()) as processes:
        auto, *shares = processes.map(attainment, [replace(one_pool, role="auto"), *fixed], itertools.repeat(load))
    for setup, share in zip(fixed, shares, strict=True):
        print(f"{setup.prefill} prefill + {setup.decode} decode: {share:.1%} met the SLO")
    print(f"--role auto: {auto:.1%} met the SLO, which is {auto / max(shares):.2f} times the best fixed ratio")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder with a config.json")
    parser.add_argument("--nodes", type=int, default=8)
    parser.add_argument("--tensor-parallel-size", type=int, default=1)
    parser.add_argument("--data-parallel-size", type=int, default=1)
    parser.add_argument("--request-rate", type=float, required=True)
    parser.add_argument("--slo-tpot-ms", type=float, default=30)
    parser.add_argument("--phase-seconds", type=float, default=90)
    options = parser.parse_args()
    hide_torch()
    pool = Pool(options.nodes, tp=options.tensor_parallel_size, dp=options.data_parallel_size, token_budget=4096)
    compare(options.model, pool, options.slo_tpot_ms / 1000, swinging_load(options.request_rate, options.phase_seconds))


if __name__ == "__main__":
    main()
