"""Simulated capacity of an 8B model on H100s under each placement policy, each at its own best split of the GPUs."""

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
from baton.simulation.traces import read_trace
from baton.simulation.world import Setup
from router.slo import Slo

PRECISION = 0.03
THRESHOLDS = (256, 1024, 4096, 16384)


class Choice(NamedTuple):
    policy: Policy
    prefill: int
    threshold_tokens: int = 0


def climb(score: Callable[[int], float], first: int, options: range) -> int:
    """From `first`, in either direction for as long as it helps."""
    best = first
    for direction in (-options.step, options.step):
        while best + direction in options and score(best + direction) > score(best):
            best += direction
    return best


def compare(attained: Callable[[Choice, float], float], gpus: int, guess: float, has_prefixes: bool) -> None:
    """A policy's settings are ranked by their attainment at one rate, and the best gets a search of its own."""

    stride = max(gpus // 16, 1)

    def report(choice: Choice, rate: float) -> float:
        capacity = highest_rate(functools.partial(attained, choice), rate, PRECISION)
        above = f", above {choice.threshold_tokens} tokens" if choice.policy == "threshold" else ""
        print(f"{choice.policy:<12} {capacity:7.1f} a second, {choice.prefill} + {gpus - choice.prefill} GPUs{above}")
        return capacity

    def best_split(choice: Choice, rate: float) -> Choice:
        splits = range(stride, gpus, stride)
        prefill = climb(lambda count: attained(choice._replace(prefill=count), rate), choice.prefill, splits)
        return choice._replace(prefill=prefill)

    local = report(Choice("local", 0), guess)
    remote = best_split(Choice("remote", gpus // 2), rate := 0.8 * local)
    remote_capacity = report(remote, rate)
    if has_prefixes:
        report(best_split(remote._replace(policy="round-robin"), rate := 0.9 * remote_capacity), rate)

    # A higher threshold leaves less for the prefill nodes, so each has a split of its own.
    rate = max(local, remote_capacity)
    splits = {1: best_split(Choice("threshold", remote.prefill, THRESHOLDS[1]), rate)}

    def at_threshold(index: int) -> float:
        if index not in splits:
            nearest = splits[min(splits, key=lambda other: abs(other - index))]
            splits[index] = best_split(nearest._replace(threshold_tokens=THRESHOLDS[index]), rate)
        return attained(splits[index], rate)

    report(splits[climb(at_threshold, 1, range(len(THRESHOLDS)))], rate)
    # With no prefill node, `auto` is `local`. So this one has at least one.
    report(best_split(Choice("auto", stride), rate), rate)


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
    costs = costs_by_role(SimulateSettings(model="benchmarks/llama-8b", gpu="H100", block_size=options.block_size))
    common = Setup(costs=costs, slo=Slo(options.ttft, 0, options.tpot), prefill=0, decode=options.gpus)
    load = read_trace(options.trace)[: options.requests]

    @functools.cache
    def attained(choice: Choice, rate: float) -> float:
        setup = replace(common, **choice._asdict(), decode=options.gpus - choice.prefill)
        share = attainment(setup, at_rate(load, rate))
        print(f"  {' '.join(map(str, choice))} at {rate:.1f}: {share:.1%}", file=sys.stderr)
        return share

    compare(attained, options.gpus, options.guess, any(arrival.segments for arrival in load))


if __name__ == "__main__":
    main()
