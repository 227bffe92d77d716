"""Divides the nodes that run with `--role auto` between the prefill and the decode pool, by their load.

Such a node can do both kinds of work at any time, so its role only says what a router sends it. Each router works the
roles out for itself. They all use the nodes' own reports and the same order of nodes, so they agree without a leader.

It does no I/O and reads no clock, so the simulator runs it too.
"""

import math
from collections.abc import Sequence

from router.config import PlacementMode
from router.placement.node_view import NodeView, batch_seconds, largest_batch

# The prefill demand is a moving average over about this long, which evens out bursts.
_AVERAGE_SECONDS = 4.0
# Prompts that are queued count as demand that is to be met within this long.
_CATCH_UP_SECONDS = 10.0
# The roles change only when the prefill pool is this many nodes from its ideal size, so that they do not flap.
_TOLERANCE = 0.75
# Below this utilisation, the ratio of the two demands is mostly noise.
_MIN_UTILIZATION = 0.05


class RoleBalancer:
    """Gives each pool the share of the nodes that it has of the demand. A demand is counted in fully busy ranks."""

    def __init__(self, tpot: float, mode: PlacementMode) -> None:
        self._mode = mode
        self._tpot = tpot
        self._prefill_demand = 0.0
        self._prefill_totals: dict[NodeView, float] = {}
        self._updated_at = -math.inf

    def update(self, decode_nodes: Sequence[NodeView], prefill_nodes: Sequence[NodeView], now: float) -> None:
        """Sets `auto_role` on the nodes that are in both lists. Those that come first are the first to prefill."""
        groups = _groups_of([node for node in decode_nodes if node.auto_role])
        if not groups:
            return
        fixed_prefill_nodes = [node for node in prefill_nodes if not node.auto_role]
        nodes = [*decode_nodes, *fixed_prefill_nodes]
        self._measure_prefill(nodes, now)
        prefill_demand = self._prefill_demand + sum(map(_queued_demand, nodes))
        demand = prefill_demand + sum(map(self._decode_demand, decode_nodes))
        num_prefill = sum(group[0].auto_role == "prefill" for group in groups)
        if demand >= _MIN_UTILIZATION * len(nodes):
            ideal_num_ranks = len(nodes) * prefill_demand / demand - len(fixed_prefill_nodes)
            ideal = max(ideal_num_ranks / len(groups[0]), 0)
            if abs(ideal - num_prefill) > _TOLERANCE:
                num_prefill = round(ideal)
        if self._mode != "auto":
            num_prefill = max(num_prefill, 1) if self._mode == "remote" else 0
        if all(node.auto_role for node in decode_nodes):
            num_prefill = min(num_prefill, len(groups) - 1)
        for index, group in enumerate(groups):
            for node in group:
                node.auto_role = "prefill" if index < num_prefill else "decode"

    def _measure_prefill(self, nodes: list[NodeView], now: float) -> None:
        totals = {node: node.load.report.total_prefill_seconds / node.pp_size for node in nodes}
        num_new_seconds = sum(total - self._prefill_totals.get(node, total) for node, total in totals.items())
        decay = math.exp((self._updated_at - now) / _AVERAGE_SECONDS)
        self._prefill_demand = decay * self._prefill_demand + num_new_seconds / _AVERAGE_SECONDS
        self._prefill_totals = totals
        self._updated_at = now

    def _decode_demand(self, node: NodeView) -> float:
        """Returns the rate at which its sequences would take tokens, as a share of the highest that meets the SLO."""
        report = node.load.report
        if not report.sequences:
            return 0
        mean_context = report.context / report.sequences
        max_size = largest_batch(node, mean_context, self._tpot)
        step_seconds = batch_seconds(node, min(report.sequences, max_size), mean_context)
        return report.sequences / max_size * batch_seconds(node, max_size, mean_context) / max(step_seconds, 1e-9)


def _queued_demand(node: NodeView) -> float:
    return sum(entry.seconds for entry in node.load.report.queue) / node.pp_size / _CATCH_UP_SECONDS


def _groups_of(nodes: list[NodeView]) -> list[list[NodeView]]:
    """Data-parallel ranks step together, so they change their role together."""
    groups: list[list[NodeView]] = []
    seen: set[NodeView] = set()
    for node in nodes:
        if node not in seen:
            groups.append([node, *node.dp_peers])
            seen.update(groups[-1])
    return groups
