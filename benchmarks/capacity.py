"""Simulated capacity of an 8B model on H100s under each placement policy, each at its own best split of the GPUs."""

import argparse
import dataclasses
from pathlib import Path

from baton.simulation.config import SimulateSettings
from baton.simulation.costs import costs_by_role
from baton.simulation.load import Arrival, at_rate
from baton.simulation.search import find_capacity, serves
from baton.simulation.traces import read_trace
from baton.simulation.world import Setup
from router.slo import Slo

PRECISION = 0.02
THRESHOLDS = (1024, 4096, 16384)


class Best:
    """Another setup is searched in full only if it serves more than the best so far."""

    def __init__(self, load: list[Arrival], guess: float) -> None:
        self.rate = 0.0
        self.setup: Setup | None = None
        self._load, self._guess = load, guess

    def beaten_by(self, setup: Setup) -> bool:
        bar = self.rate * (1 + PRECISION)
        if bar and not serves(setup, at_rate(self._load, bar)):
            return False
        rate = find_capacity(setup, self._load, bar * 1.05 or self._guess, PRECISION, stride=1.07)
        self.rate, self.setup = max(rate, bar), setup
        return True

    def climb(self, setup: Setup, first: int, least: int) -> None:
        """From `first` prefill nodes, in each direction for as long as it helps."""
        gpus = setup.prefill + setup.decode
        stride = max(gpus // 16, 1)
        self.beaten_by(dataclasses.replace(setup, prefill=first, decode=gpus - first))
        for direction in (stride, -stride):
            for prefill in range(first + direction, gpus if direction > 0 else least - 1, direction):
                if not self.beaten_by(dataclasses.replace(setup, prefill=prefill, decode=gpus - prefill)):
                    break


def compare(aggregated: Setup, load: list[Arrival], guess: float) -> None:
    def shown(name: str, best: Best) -> Setup:
        assert best.setup
        threshold = f", from {best.setup.threshold_tokens} tokens" if name == "threshold" else ""
        print(
            f"{name:<12} {best.rate:7.1f} a second, {best.setup.prefill} + {best.setup.decode} GPUs{threshold}",
            flush=True,
        )
        return best.setup

    local = Best(load, guess)
    local.beaten_by(dataclasses.replace(aggregated, policy="local"))
    shown("local", local)
    remote = Best(load, local.rate or guess)
    remote.climb(dataclasses.replace(aggregated, policy="remote"), aggregated.decode // 2, 1)
    split = shown("remote", remote).prefill

    threshold, auto, round_robin = (Best(load, remote.rate * share) for share in (1, 1, 0.8))
    for tokens in THRESHOLDS:
        threshold.climb(dataclasses.replace(aggregated, policy="threshold", threshold_tokens=tokens), split, 1)
    shown("threshold", threshold)
    auto.climb(aggregated, split, 0)
    auto.beaten_by(aggregated)
    shown("auto", auto)
    round_robin.climb(dataclasses.replace(aggregated, policy="round-robin"), split, 1)
    shown("round-robin", round_robin)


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
    aggregated = Setup(costs=costs, slo=Slo(options.ttft, 0, options.tpot), prefill=0, decode=options.gpus)
    compare(aggregated, read_trace(options.trace)[: options.requests], options.guess)


if __name__ == "__main__":
    main()
