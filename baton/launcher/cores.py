"""Divides this machine's cores among the nodes of `baton up`, and keeps each node on one NUMA node."""

from collections.abc import Sequence
from typing import NamedTuple


class NodeCores(NamedTuple):
    threads: int  # The node always has this many.
    cpus: list[int] | None  # Its affinity, or None to leave that alone. Linux puts its memory beside these.
    # With --shared-cores, the nodes of a group lend each other their idle cores. A node with None lends none.
    group: int | None


def plan_cores(num_nodes: int, num_cores: int, numa_cpus: Sequence[list[int]]) -> list[NodeCores]:
    """`num_cores` is what the affinity and the quota allow, and `numa_cpus` has the allowed CPUs of each NUMA node."""
    if len(numa_cpus) < 2:
        return [NodeCores(threads, None, 0) for threads in share_cores(num_cores, num_nodes)]
    group_cpus = sorted(numa_cpus, key=len, reverse=True)[:num_nodes]
    if num_cores <= len(group_cpus[0]):
        group_cpus = group_cpus[:1]
    num_cpus = sum(map(len, group_cpus))
    # Groups do not see each other, so together they could borrow more than a quota allows.
    may_borrow = len(group_cpus) == 1 or num_cpus <= num_cores
    plan: dict[int, NodeCores] = {}
    for group, cpus in enumerate(group_cpus):
        members = range(group, num_nodes, len(group_cpus))
        num_group_cores = min(len(cpus), num_cores * len(cpus) // num_cpus)
        for member, threads in zip(members, share_cores(num_group_cores, len(members)), strict=True):
            plan[member] = NodeCores(threads, cpus, group if may_borrow else None)
    return [plan[member] for member in range(num_nodes)]


def share_cores(num_cores: int, num_nodes: int) -> list[int]:
    """Divides the cores as evenly as possible. Every node gets at least one."""
    return [max(1, (num_cores + index) // num_nodes) for index in range(num_nodes)]
