"""Searches for the highest request rate that a cluster can serve, and for the smallest cluster that serves a load."""

import dataclasses
import math
from collections.abc import Callable, Iterator

import numpy as np

from baton.simulation.load import Arrival, at_rate
from baton.simulation.setup import Setup
from baton.simulation.world import simulate

# A cluster serves a load if this share of all requests, shed ones included, meets the SLO.
SLO_TARGET = 0.9
MAX_NODES = 1024
_RATE_BOUNDS = (1e-3, 1e6)
# The first requests of a run meet empty batches and caches.
_WARM_UP_SHARE = 0.4
# These limit the search of `interpolate_capacity`.
_MIN_RATE_STEP = 1.1
_MAX_RATE_STEP = 2.5
_MAX_RUNS = 5
_PREFILL_SHARES = (0, 1 / 2, 1 / 4, 3 / 4, 1 / 8, 3 / 8, 5 / 8, 7 / 8)


def serves(setup: Setup, load: list[Arrival]) -> bool:
    results = simulate(setup, load, max_misses=(1 - SLO_TARGET) * len(load))
    good = [result for result in results if result.met_slo]
    return len(good) >= SLO_TARGET * len(load)


def attainment(setup: Setup, load: list[Arrival]) -> float:
    """Returns the share of the requests that meet the SLO."""
    good = [result for result in simulate(setup, load) if result.met_slo]
    return len(good) / len(load)


def warm_attainment(setup: Setup, load: list[Arrival], rate: float) -> float:
    """Returns the share of the requests that meet the SLO at this rate, once the cluster has warmed up."""
    judged = simulate(setup, at_rate(load, rate))[int(_WARM_UP_SHARE * len(load)) :]
    return sum(result.met_slo for result in judged) / len(judged)


def find_capacity(setup: Setup, load: list[Arrival], guess: float, precision: float = 0.02) -> float:
    """Returns requests per second: 0 if even an idle cluster misses the target, and infinity if no rate does."""
    return highest_rate(lambda rate: attainment(setup, at_rate(load, rate)), guess, precision)


def highest_rate(
    attainment_at: Callable[[float], float], guess: float, precision: float, bounds: tuple[float, float] = _RATE_BOUNDS
) -> float:
    """Returns a rate that met the target, while one that is higher by at most the share `precision` missed it.

    Runs are expensive, and with shedding the attainment falls smoothly as the rate rises. So the search interpolates
    where it could bisect.
    """
    min_rate, max_rate = bounds
    min_step = 1 + 0.99 * precision
    passing = 0.0
    failing = math.inf
    surplus: dict[float, float] = {}  # Maps each rate that was tried to its attainment minus the target.
    gain = 3.5
    rate = guess
    while failing > passing * (1 + precision) and rate not in surplus:
        surplus[rate] = attainment_at(rate) - SLO_TARGET
        if surplus[rate] >= 0:
            passing = rate
        else:
            failing = rate
        if passing and failing < math.inf:
            # The capacity is bracketed, so interpolate on a log scale, but stay clear of both ends.
            fraction = min(max(surplus[passing] / (surplus[passing] - surplus[failing]), 0.1), 0.9)
            rate = passing * (failing / passing) ** fraction
            rate = max(min(rate, failing / min_step), passing * min_step)
        else:
            # Until it is bracketed, move by a step that grows with the distance from the target and with each try.
            step = max(math.exp(min(gain * abs(surplus[rate]), 2)), min_step)
            rate = min(rate * step, max_rate) if passing else max(rate / step, min_rate)
            gain *= 2
    return passing if failing < math.inf else math.inf


def interpolate_capacity(attainment_at: Callable[[float], float], guess: float) -> float:
    """Stops at the first two runs on either side of the target. This takes half as many runs as `highest_rate`."""
    passing: tuple[float, float] | None = None  # This and `failing` are a rate and its attainment.
    failing: tuple[float, float] | None = None
    rate = guess
    for _ in range(_MAX_RUNS):
        share = attainment_at(rate)
        # Shedding falls on the costliest requests first, so the attainment changes more slowly than the rate.
        step = min(max(math.exp(3 * abs(share - SLO_TARGET)), _MIN_RATE_STEP), _MAX_RATE_STEP)
        if share >= SLO_TARGET:
            passing = (rate, share)
            rate *= step
        else:
            failing = (rate, share)
            rate /= step
        if passing and failing:
            return float(np.interp(SLO_TARGET, (failing[1], passing[1]), (failing[0], passing[0])))
    return passing[0] if passing else 0


def find_pools(setup: Setup, load: list[Arrival]) -> Setup | None:
    """Returns the setup with the fewest nodes that serves the load, or None if even the most do not."""
    too_few = 0
    enough = None
    best = None
    while enough is None or enough - too_few > 1:
        num_nodes = max(2 * too_few, 1) if enough is None else (too_few + enough) // 2
        if num_nodes > MAX_NODES:
            return None
        found = next((candidate for candidate in _pool_sizes(setup, num_nodes) if serves(candidate, load)), None)
        if found:
            enough = num_nodes
            best = found
        else:
            too_few = num_nodes
    return best


def _pool_sizes(setup: Setup, num_nodes: int) -> Iterator[Setup]:
    """Yields the divisions of these nodes between the two pools, in eighths, that the policy can use."""
    min_prefill = 0 if setup.policy in ("auto", "local") else 1
    max_prefill = 0 if setup.policy == "local" else num_nodes - 1
    for num_prefill in dict.fromkeys(round(share * num_nodes) for share in _PREFILL_SHARES):
        if min_prefill <= num_prefill <= max_prefill:
            yield dataclasses.replace(setup, prefill=num_prefill, decode=num_nodes - num_prefill)
