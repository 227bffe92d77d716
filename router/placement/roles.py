"""Divides the nodes that run with `--role auto` between the prefill and the decode pool, by their load.

Such a node can do both kinds of work at any time, so its role only says what a router sends it. Each router works the
roles out for itself, from the nodes' reports and the requests that it has shed. All take the nodes in the same order,
so they need no leader. Where two disagree, one node gets both kinds of work until the router with the larger prefill
pool gives way.

A demand is the number of data-parallel ranks that the work would keep fully busy. This module does no I/O and reads no
clock, so the simulator runs it too.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from common_engine.scheduler.step_time import StepWork
from common_engine.scheduler.token_budget import TPOT_SHARE
from router.config import PlacementMode
from router.placement.node_costs import batch_seconds, largest_batch
from router.placement.node_view import NodeView
from router.placement.rate_estimator import RateEstimator

# The demands are moving averages over about this long, which evens out bursts.
_AVERAGE_SECONDS = 4.0
# Prompts that are queued count as demand that is to be met within this long.
_CATCH_UP_SECONDS = 10.0
# The roles change only when the prefill pool is this many nodes from its ideal size, so that they do not flap.
_TOLERANCE = 0.75
# Decode nodes prefill slowly under a tight TPOT SLO. So the first prefill node is worth having for a small share of its
# time, and it stays until half of that is left.
_FIRST_NODE_SHARE = 0.2
# Where prompts take no more than this many times as long on a decode node, its pool is kept below this utilisation.
_MAX_QUICK_SLOWDOWN = 2
_MAX_DECODE_UTILIZATION = 0.7
# Below this utilisation, the ratio of the two demands is mostly noise.
_MIN_UTILIZATION = 0.02


class _Totals(NamedTuple):
    prefill_seconds: float
    num_output_tokens: float

    @classmethod
    def of(cls, node: NodeView) -> "_Totals":
        """Shed requests count as demand, because a pool that is too small would otherwise look only fully used."""
        load = node.load
        return cls(
            load.report.total_prefill_seconds + load.shed_prefill_seconds,
            load.report.total_output_tokens + load.shed_output_tokens,
        )


class RoleBalancer:
    """Gives each pool the share of the nodes that it has of the demand."""

    def __init__(self, tpot: float, mode: PlacementMode) -> None:
        self.set_policy(tpot, mode)
        self._prefill_rate = RateEstimator(_AVERAGE_SECONDS)
        self._decode_rate = RateEstimator(_AVERAGE_SECONDS)
        self._totals: dict[NodeView, _Totals] = {}

    def set_policy(self, tpot: float, mode: PlacementMode) -> None:
        self._tpot = TPOT_SHARE * tpot
        self._mode = mode

    def update(self, decode_nodes: Sequence[NodeView], prefill_nodes: Sequence[NodeView], now: float) -> None:
        """Sets `auto_role` on the nodes that are in both lists. Those that come first are the first to prefill."""
        groups = _groups_of([node for node in decode_nodes if node.auto_role])
        if not groups:
            return
        fixed_prefill_nodes = [node for node in prefill_nodes if not node.auto_role]
        num_prefill = self._size_for_load(groups, decode_nodes, fixed_prefill_nodes, now)
        if self._mode == "local":
            num_prefill = 0
        elif self._mode == "remote":
            num_prefill = max(num_prefill, 1)
        has_fixed_decode_node = any(node.auto_role is None for node in decode_nodes)
        if not has_fixed_decode_node:
            num_prefill = min(num_prefill, len(groups) - 1)
        for index, group in enumerate(groups):
            for node in group:
                node.auto_role = "prefill" if index < num_prefill else "decode"

    def _size_for_load(
        self,
        groups: list[list[NodeView]],
        decode_nodes: Sequence[NodeView],
        fixed_prefill_nodes: list[NodeView],
        now: float,
    ) -> int:
        """Returns how many of the groups should prefill."""
        nodes = [*decode_nodes, *fixed_prefill_nodes]
        prefill_pool = [group for group in groups if group[0].auto_role == "prefill"]
        prefill_demand, decode_demand = self._measure_demands(nodes, now)
        demand = prefill_demand + decode_demand
        if demand < _MIN_UTILIZATION * len(nodes):
            return len(prefill_pool)
        group_size = len(groups[0])
        ideal_size = (len(nodes) * prefill_demand / demand - len(fixed_prefill_nodes)) / group_size
        # Several sizes may be near enough to the ideal. Starting from the one that another router still decodes by
        # makes all routers settle on the same.
        agreed_size = sum(not any(node.load.is_shared for node in group) for group in prefill_pool)
        size = _next_pool_size(agreed_size, ideal_size)
        if self._mode == "auto" and self._prefills_quickly_beside_decodes(decode_nodes[-1]):
            # A prefill node then gains little, while a full decode pool sheds at once. So decode's needs come first.
            num_left = len(decode_nodes) - decode_demand / _MAX_DECODE_UTILIZATION
            size = min(size, max(math.floor(num_left / group_size), 0))
        num_spare = math.floor((len(decode_nodes) - decode_demand) / group_size)
        return min(size, _max_pool_size(prefill_pool, num_spare))

    def _measure_demands(self, nodes: list[NodeView], now: float) -> tuple[float, float]:
        """Returns the demand for prefill, and that for decode."""
        prefill_seconds = 0.0
        decode_seconds = 0.0
        queued_seconds = 0.0
        occupancy = 0.0
        totals = {node: _Totals.of(node) for node in nodes}
        for node, total in totals.items():
            last = self._totals.get(node, total)
            prefill_seconds += (total.prefill_seconds - last.prefill_seconds) / node.pp_size
            batch_size, step_seconds = self._full_batch(node)
            decode_seconds += (total.num_output_tokens - last.num_output_tokens) * step_seconds / batch_size
            occupancy += node.load.report.sequences / batch_size
            queued_seconds += node.load.report.queued_seconds / node.pp_size
        self._totals = totals
        prefill_demand = self._prefill_rate.count(prefill_seconds, now) + queued_seconds / _CATCH_UP_SECONDS
        # The sequences show a rise in the demand before their tokens do.
        return prefill_demand, max(self._decode_rate.count(decode_seconds, now), occupancy)

    def _prefills_quickly_beside_decodes(self, node: NodeView) -> bool:
        """Whether the chunks that fit in the TPOT SLO are nearly as efficient as those of the whole token budget."""
        model = node.step_time
        token_budget = node.capacity.max_num_batched_tokens
        chunk_size = int(min(model.tokens_within(self._tpot, StepWork(1, 1), position=0), token_budget))
        in_chunks = model.prefill_seconds(0, token_budget, max(chunk_size, 1))
        return in_chunks <= _MAX_QUICK_SLOWDOWN * node.prefill_seconds(0, token_budget)

    def _full_batch(self, node: NodeView) -> tuple[int, float]:
        """Returns the size and the step time of the largest batch that fits and meets the TPOT SLO."""
        report = node.load.report
        mean_context = max(report.context, 1) / max(report.sequences, 1)
        batch_size = largest_batch(node, mean_context, self._tpot)
        return batch_size, batch_seconds(node, batch_size, mean_context)


def nodes_to_drain(prefill_nodes: Sequence[NodeView]) -> list[NodeView]:
    """Returns the nodes that have joined the prefill pool, and still decode streams of this router.

    Such a node must keep its chunks small to meet the TPOT SLO. The one with the fewest streams comes first, because it
    reaches its full speed soonest.
    """
    with_streams = [node for node in prefill_nodes if node.auto_role == "prefill" and node.load.num_own_sequences]
    return sorted(with_streams, key=lambda node: node.num_sequences_in_step)


def _max_pool_size(prefill_pool: list[list[NodeView]], num_spare: int) -> int:
    """The prefill pool takes only nodes that decode can spare, and grows again only once its own have no streams."""
    has_streams = any(node.load.report.sequences for group in prefill_pool for node in group)
    return max(len(prefill_pool), 0 if has_streams else num_spare, 1)


def _next_pool_size(size: int, ideal: float) -> int:
    if ideal < _FIRST_NODE_SHARE / 2:
        return 0
    if size == 0 and ideal < _FIRST_NODE_SHARE:
        return 0
    if size > 0 and abs(ideal - size) <= _TOLERANCE:
        return size
    return max(round(ideal), 1)


def _groups_of(nodes: list[NodeView]) -> list[list[NodeView]]:
    """Data-parallel ranks step together, so they change their role together."""
    groups: list[list[NodeView]] = []
    seen: set[NodeView] = set()
    for node in nodes:
        if node not in seen:
            groups.append([node, *node.dp_peers])
            seen.update(groups[-1])
    return groups
