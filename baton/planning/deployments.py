"""Combines layouts into deployments of one pool or two, and sizes those by their closed-form estimates."""

import bisect
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from baton.planning.config import MAX_GPUS, PlanSettings
from baton.planning.layouts import Layout
from baton.planning.screening import Estimate, ThroughputEstimator
from baton.simulation.costs import SimulatedCosts

# A larger batch limit costs memory and start-up time, so it must gain more than this share.
_MIN_GAIN = 0.01
# The batch limits are chosen for a pool of this size. They hardly depend on it.
_TYPICAL_POOL_SIZE = 4


class Pool(NamedTuple):
    layout: Layout
    num_nodes: int
    estimate: Estimate

    @property
    def num_gpus(self) -> int:
        return self.num_nodes * self.layout.costs.num_gpus

    @property
    def num_ranks(self) -> int:
        return self.num_nodes * self.layout.costs.dp_size

    def __str__(self) -> str:
        return f"{self.num_nodes} x {self.layout}"


class Deployment(NamedTuple):
    prefill: Pool | None
    decode: Pool

    @property
    def pools(self) -> dict[str, Pool]:
        return {"prefill": self.prefill, "decode": self.decode} if self.prefill else {"decode": self.decode}

    @property
    def num_gpus(self) -> int:
        return sum(pool.num_gpus for pool in self.pools.values())

    @property
    def estimated_rate(self) -> float:
        return min(pool.estimate.rate for pool in self.pools.values())

    @property
    def limit(self) -> str:
        """What keeps it from serving more."""
        role, pool = min(self.pools.items(), key=lambda item: item[1].estimate.rate)
        return f"{pool.estimate.limit} in the {role} pool" if self.prefill else pool.estimate.limit


class PoolOptions:
    """The pools of every size that one layout gives in one role."""

    def __init__(self, layouts: list[Layout], estimate: Callable[[SimulatedCosts, int], Estimate]) -> None:
        """`layouts` differ only in their batch limits, and the smallest of those that is about the best is taken."""
        rates = [estimate(layout.costs, _TYPICAL_POOL_SIZE).rate for layout in layouts]
        self.layout = next(
            each for each, rate in zip(layouts, rates, strict=True) if rate >= (1 - _MIN_GAIN) * max(rates)
        )
        self.of_size = functools.cache(lambda size: Pool(self.layout, size, estimate(self.layout.costs, size)))
        self.gpus_per_node = self.layout.costs.num_gpus

    def within(self, num_gpus: int) -> Pool | None:
        return self.of_size(num_gpus // self.gpus_per_node) if num_gpus >= self.gpus_per_node else None

    def for_rate(self, rate: float) -> Pool | None:
        """Returns the smallest pool that serves the rate, if any does."""
        sizes = range(1, MAX_GPUS // self.gpus_per_node + 1)
        index = bisect.bisect_left(sizes, rate, key=lambda size: self.of_size(size).estimate.rate)
        return self.of_size(sizes[index]) if index < len(sizes) else None


class LayoutPair(NamedTuple):
    """The deployments that have these layouts, at any size and ratio."""

    prefill: PoolOptions | None
    decode: PoolOptions

    def within(self, num_gpus: int) -> Deployment | None:
        """Returns the one that serves the highest rate on at most so many GPUs."""
        if self.prefill is None:
            decode = self.decode.within(num_gpus)
            return decode and Deployment(None, decode)
        prefill = self.prefill

        def with_prefill_nodes(size: int) -> Deployment:
            decode = self.decode.within(num_gpus - size * prefill.gpus_per_node)
            assert decode
            return Deployment(prefill.of_size(size), decode)

        def has_enough_prefill(size: int) -> bool:
            return prefill.of_size(size).estimate.rate >= with_prefill_nodes(size).decode.estimate.rate

        sizes = range(1, (num_gpus - self.decode.gpus_per_node) // prefill.gpus_per_node + 1)
        balance = bisect.bisect_left(sizes, True, key=has_enough_prefill)
        # GPUs that no further decode node fits in go to the prefill pool.
        candidates = map(with_prefill_nodes, sizes[max(balance - 1, 0) : balance + self.decode.gpus_per_node])
        return max(candidates, key=lambda each: (each.estimated_rate, each.num_gpus), default=None)

    def for_rate(self, rate: float) -> Deployment | None:
        """Returns the smallest one that serves the rate."""
        decode = self.decode.for_rate(rate)
        prefill = self.prefill.for_rate(rate) if self.prefill else None
        return Deployment(prefill, decode) if decode and (prefill or not self.prefill) else None


class Goal(NamedTuple):
    """Exactly one of the two is set."""

    num_gpus: int | None
    rate: float | None

    def size(self, pair: LayoutPair) -> Deployment | None:
        deployment = pair.within(self.num_gpus) if self.num_gpus else pair.for_rate(self.rate or 0)
        return deployment if deployment and deployment.estimated_rate else None

    def sort_key(self, deployment: Deployment, rate: float) -> tuple[float, float]:
        """The best deployment has the lowest."""
        return 0 if self.num_gpus else deployment.num_gpus, -rate

    def gpus_counted(self, deployment: Deployment) -> int:
        """GPUs that a deployment leaves idle count against it."""
        return self.num_gpus or deployment.num_gpus


def layout_pairs(layouts: list[Layout], estimator: ThroughputEstimator, settings: PlanSettings) -> Iterator[LayoutPair]:
    variants = [layout.with_batch_limits(settings) for layout in layouts]
    yield from (LayoutPair(None, PoolOptions(each, estimator.aggregated_pool)) for each in variants)
    prefill_options = [PoolOptions(each, estimator.prefill_pool) for each in variants]
    for each in variants:
        decode = PoolOptions(each, estimator.decode_pool)
        for prefill in prefill_options:
            if prefill.layout.costs.can_exchange_kv_with(decode.layout.costs):
                yield LayoutPair(prefill, decode)


def ranked(pairs: Iterator[LayoutPair], goal: Goal) -> list[tuple[LayoutPair, Deployment]]:
    """Returns each pair that can meet the goal, with its deployment for it. The best estimate comes first."""
    sized = [(pair, deployment) for pair in pairs if (deployment := goal.size(pair))]
    return sorted(sized, key=lambda item: goal.sort_key(item[1], item[1].estimated_rate))
