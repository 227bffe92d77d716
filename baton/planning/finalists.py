"""Finds a deployment's capacity in the simulator.

A large cluster would take many minutes to simulate, so a slice of it is simulated, with the same ratio of prefill to
decode ranks and the same step times.
"""

import dataclasses
import functools
import math

from baton.planning.deployments import Deployment, Pool
from baton.simulation.costs import SimulatedCosts, as_pair
from baton.simulation.load import Arrival
from baton.simulation.search import SLO_TARGET, interpolate_capacity, warm_attainment
from baton.simulation.setup import Setup
from common_engine.support.math import cdiv
from router.slo import Slo

MAX_REQUESTS = 4000
_MIN_REQUESTS = 1500
# A slice has about this many sequences at once. It may have up to the second number, to get the pools' ratio right.
_SLICE_SEQUENCES = 500
_MAX_SLICE_SEQUENCES = 1000
_SLICE_RANKS = 16
# The batches must fill before a run says anything, so it has several requests for each of its sequences.
_REQUESTS_PER_SEQUENCE = 4
# A slice's prefill pool is rounded up. Within this ratio of its true share, that makes no difference.
_MAX_ROUNDING = 1.05


def simulated_capacity(deployment: Deployment, load: list[Arrival], slo: Slo) -> float:
    """Returns the highest rate at which the target share of the requests meet the SLO."""
    num_prefill_ranks, num_decode_ranks = _choose_slice(deployment)
    decode, num_decode_nodes = _slice_of(deployment.decode, num_decode_ranks)
    prefill, num_prefill_nodes = _slice_of(deployment.prefill, num_prefill_ranks) if deployment.prefill else (decode, 0)
    setup = Setup(costs=as_pair(prefill, decode), slo=slo, prefill=num_prefill_nodes, decode=num_decode_nodes)
    scale = deployment.decode.num_ranks / num_decode_ranks
    load = _sample(load, num_requests_needed(deployment))
    # The estimate is of the requests that are served, and the rest may be shed.
    guess = deployment.estimated_rate / SLO_TARGET / scale
    capacity = scale * interpolate_capacity(functools.partial(warm_attainment, setup, load), guess)
    if deployment.prefill and num_prefill_ranks * scale > _MAX_ROUNDING * deployment.prefill.num_ranks:
        return min(capacity, deployment.prefill.estimate.rate / SLO_TARGET)
    return capacity


def num_requests_needed(deployment: Deployment) -> int:
    _, num_decode_ranks = _choose_slice(deployment)
    num_sequences = deployment.decode.estimate.num_sequences * num_decode_ranks
    return min(max(round(_REQUESTS_PER_SEQUENCE * num_sequences), _MIN_REQUESTS), MAX_REQUESTS)


def _sample(load: list[Arrival], num_requests: int) -> list[Arrival]:
    """A trace changes as it goes, so its requests are taken from all over it, unless that would lose cache hits."""
    has_prefixes = any(arrival.segments for arrival in load)
    stride = 1 if has_prefixes else max(len(load) // num_requests, 1)
    return load[::stride][:num_requests]


def _choose_slice(deployment: Deployment) -> tuple[int, int]:
    """Returns the numbers of prefill and decode ranks."""
    decode = deployment.decode

    def num_ranks_for(num_sequences: int) -> int:
        return min(max(int(num_sequences / decode.estimate.num_sequences), 2), _SLICE_RANKS, decode.num_ranks)

    min_size = _realizable(decode, num_ranks_for(_SLICE_SEQUENCES))
    prefill = deployment.prefill
    if prefill is None:
        return 0, min_size
    ratio = prefill.num_ranks / decode.num_ranks
    sizes = [_realizable(decode, size) for size in range(min_size, num_ranks_for(_MAX_SLICE_SEQUENCES) + 1)]
    slices = [(_realizable(prefill, math.ceil(size * ratio)), size) for size in sizes or [min_size]]
    return min(slices, key=lambda pair: max(pair[0] / (pair[1] * ratio), _MAX_ROUNDING))


def _realizable(pool: Pool, num_ranks: int) -> int:
    """A slice has a part of one data-parallel group, or whole groups."""
    dp_size = pool.layout.costs.dp_size
    return num_ranks if num_ranks <= dp_size else cdiv(num_ranks, dp_size) * dp_size


def _slice_of(pool: Pool, num_ranks: int) -> tuple[SimulatedCosts, int]:
    """Returns the costs and the number of nodes."""
    dp_size = min(pool.layout.costs.dp_size, num_ranks)
    return dataclasses.replace(pool.layout.costs, dp_size=dp_size), num_ranks // dp_size
