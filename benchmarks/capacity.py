"""Simulated capacity of an 8B model on H100s under each placement policy, each with its own best pool sizes."""

import argparse
import functools
import sys
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from baton.simulation.config import Policy, SimulateSettings
from baton.simulation.costs import costs_by_role
from baton.simulation.load import at_rate
from baton.simulation.search import attainment, highest_rate
from baton.simulation.setup import Setup
from baton.simulation.traces import read_trace
from router.slo import Slo

PRECISION = 0.03
THRESHOLDS = (256, 1024, 4096, 16384)
BATCH_LIMITS = {"max_num_seqs": 256, "max_num_batched_tokens": 2048}


class Candidate(NamedTuple):
    policy: Policy
    prefill: int
    threshold_tokens: int = 0


def climb(score: Callable[[int], float], first: int, options: range) -> int:
    """Hill-climbs from `first`, in either direction, and returns the option with the best score."""
    best = first
    for direction in (-options.step, options.step):
        while best + direction in options and score(best + direction) > score(best):
            best += direction
    return best


def compare(
    attainment_at: Callable[[Candidate, float], float], num_gpus: int, guess: float, has_prefixes: bool
) -> None:
    """A policy's settings are ranked by their attainment at one rate, and the best gets a search of its own."""

    stride = max(num_gpus // 16, 1)

    def report(candidate: Candidate, rate: float) -> float:
        capacity = highest_rate(functools.partial(attainment_at, candidate), rate, PRECISION)
        above = f", above {candidate.threshold_tokens} tokens" if candidate.policy == "threshold" else ""
        pools = f"{candidate.prefill} + {num_gpus - candidate.prefill} GPUs"
        print(f"{candidate.policy:<12} {capacity:7.1f} a second, {pools}{above}")
        return capacity

    def best_pool_sizes(candidate: Candidate, rate: float) -> Candidate:
        sizes = range(stride, num_gpus, stride)
        prefill = climb(lambda count: attainment_at(candidate._replace(prefill=count), rate), candidate.prefill, sizes)
        return candidate._replace(prefill=prefill)

    local = report(Candidate("local", 0), guess)
    rate = 0.8 * local
    remote = best_pool_sizes(Candidate("remote", num_gpus // 2), rate)
    remote_capacity = report(remote, rate)
    if has_prefixes:
        rate = 0.9 * remote_capacity
        report(best_pool_sizes(remote._replace(policy="round-robin"), rate), rate)

    # A higher threshold leaves less for the prefill nodes, so each threshold gets its own pool sizes.
    rate = max(local, remote_capacity)
    by_threshold = {1: best_pool_sizes(Candidate("threshold", remote.prefill, THRESHOLDS[1]), rate)}

    def at_threshold(index: int) -> float:
        if index not in by_threshold:
            nearest = by_threshold[min(by_threshold, key=lambda other: abs(other - index))]
            by_threshold[index] = best_pool_sizes(nearest._replace(threshold_tokens=THRESHOLDS[index]), rate)
        return attainment_at(by_threshold[index], rate)

    report(by_threshold[climb(at_threshold, 1, range(len(THRESHOLDS)))], rate)
    # With no prefill node, `auto` is the same as `local`, so it gets at least one.
    report(best_pool_sizes(Candidate("auto", stride), rate), rate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("trace", type=Path)
    parser.add_argument("--requests", type=int)
    parser.add_argument("--gpus", type=int, default=8)
    parser.add_argument("--ttft", type=float, default=3, help="seconds")
    parser.add_argument("--tpot", type=float, default=0.1, help="seconds")
    parser.add_argument("--block-size", type=int, default=256)
    parser.add_argument("--guess", type=float, default=10, help="the rate at which the search begins")
    options = parser.parse_args()
    costs = costs_by_role(
        SimulateSettings(model="benchmarks/llama-8b", gpu="H100", block_size=options.block_size, **BATCH_LIMITS)
    )
    common = Setup(costs=costs, slo=Slo(options.ttft, 0, options.tpot), prefill=0, decode=options.gpus)
    load = read_trace(options.trace)[: options.requests]

    @functools.cache
    def attainment_at(candidate: Candidate, rate: float) -> float:
        setup = replace(common, **candidate._asdict(), decode=options.gpus - candidate.prefill)
        share = attainment(setup, at_rate(load, rate))
        print(f"  {' '.join(map(str, candidate))} at {rate:.1f}: {share:.1%}", file=sys.stderr)
        return share

    compare(attainment_at, options.gpus, options.guess, any(arrival.segments for arrival in load))


if __name__ == "__main__":
    main()
