"""Searches for the highest rate that some pools serve, and for the smallest pools that serve a load."""

import dataclasses
from collections.abc import Iterable

from baton.simulation.load import Arrival, at_rate
from baton.simulation.world import Setup, simulate

# The share of all requests, shed ones included, that must meet their SLO.
TARGET = 0.9
MOST_NODES = 1024
_LOWEST_RATE, _HIGHEST_RATE = 1e-3, 1e6
_PREFILL_SHARES = (0, 1 / 2, 1 / 4, 3 / 4, 1 / 8, 3 / 8, 5 / 8, 7 / 8)


def serves(setup: Setup, load: list[Arrival]) -> bool:
    outcomes = simulate(setup, load, most_misses=(1 - TARGET) * len(load))
    return sum(outcome.met_slo for outcome in outcomes) >= TARGET * len(load)


def find_capacity(setup: Setup, load: list[Arrival], guess: float, precision: float = 0.02, stride: float = 2) -> float:
    """Requests a second, or 0 if even the idle pools miss the target."""
    low, high, rate = 0.0, float("inf"), guess
    while high > low * (1 + precision) and _LOWEST_RATE <= rate <= _HIGHEST_RATE:
        low, high = (rate, high) if serves(setup, at_rate(load, rate)) else (low, rate)
        rate = low * stride if high == float("inf") else high / stride if low == 0 else (low * high) ** 0.5
        stride *= stride**0.5
    return low


def find_pools(setup: Setup, load: list[Arrival]) -> Setup | None:
    """The fewest nodes that serve the load. Splits are tried in eighths."""
    too_few, enough, best = 0, None, None
    while enough is None or enough - too_few > 1:
        nodes = max(2 * too_few, 1) if enough is None else (too_few + enough) // 2
        if nodes > MOST_NODES:
            return None
        if found := next((split for split in _splits(setup, nodes) if serves(split, load)), None):
            enough, best = nodes, found
        else:
            too_few = nodes
    return best


def _splits(setup: Setup, nodes: int) -> Iterable[Setup]:
    least, most = int(setup.policy not in ("auto", "local")), 0 if setup.policy == "local" else nodes - 1
    counts = dict.fromkeys(round(share * nodes) for share in _PREFILL_SHARES)
    return (dataclasses.replace(setup, prefill=n, decode=nodes - n) for n in counts if least <= n <= most)
