"""Searches for the highest rate that some pools serve, and for the smallest pools that serve a load."""

import dataclasses
import math
from collections.abc import Callable, Iterable

from baton.simulation.load import Arrival, at_rate
from baton.simulation.world import Setup, simulate

# The share of all requests, shed ones included, that must meet their SLO.
TARGET = 0.9
MOST_NODES = 1024
_RATES = 1e-3, 1e6
_PREFILL_SHARES = (0, 1 / 2, 1 / 4, 3 / 4, 1 / 8, 3 / 8, 5 / 8, 7 / 8)


def serves(setup: Setup, load: list[Arrival]) -> bool:
    outcomes = simulate(setup, load, most_misses=(1 - TARGET) * len(load))
    return sum(outcome.met_slo for outcome in outcomes) >= TARGET * len(load)


def attainment(setup: Setup, load: list[Arrival]) -> float:
    return sum(outcome.met_slo for outcome in simulate(setup, load)) / len(load)


def find_capacity(setup: Setup, load: list[Arrival], guess: float, precision: float = 0.02) -> float:
    """Requests a second, which is 0 if even idle pools miss the target, and infinite if no rate does."""
    return highest_rate(lambda rate: attainment(setup, at_rate(load, rate)), guess, precision)


def highest_rate(
    attainment_at: Callable[[float], float], guess: float, precision: float, bounds: tuple[float, float] = _RATES
) -> float:
    """It was seen to meet the target, and a rate at most `precision` higher to miss it.

    Runs are dear, and with shedding the attainment falls smoothly, so each says about where the next should be.
    """
    low, high, rate, boldness = 0.0, math.inf, guess, 3.5
    spare = dict[float, float]()
    while high > low * (1 + precision) and rate not in spare:
        spare[rate] = attainment_at(rate) - TARGET
        low, high = (rate, high) if spare[rate] >= 0 else (low, rate)
        least_step = 1 + 0.99 * precision
        if low and high < math.inf:
            share = min(max(spare[low] / (spare[low] - spare[high]), 0.1), 0.9)
            rate = max(min(low * (high / low) ** share, high / least_step), low * least_step)
        else:
            step = max(math.exp(min(boldness * abs(spare[rate]), 2)), least_step)
            rate, boldness = min(rate * step, bounds[1]) if low else max(rate / step, bounds[0]), boldness * 2
    return low if high < math.inf else high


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
