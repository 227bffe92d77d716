"""Computes how many nodes each pool needs for a load, from the nodes' step-time models and the SLO.

A node here is what the pool's replicas count, with all its hosts and data-parallel ranks.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from common_engine.protocol.membership import Role
from common_engine.scheduler.token_budget import TPOT_SHARE
from router.autoscaler.load import OfferedLoad
from router.placement.node_costs import NodeCosts, batch_seconds, largest_batch
from router.slo import Slo

# The rest of a node's time is headroom for bursts.
_TARGET_UTILIZATION = 0.8
# At most this share of the prompts may queue for so long that they miss the TTFT SLO.
_MAX_LATE_SHARE = 0.05


class Recommendation(NamedTuple):
    num_nodes: int  # This is within the pool's bounds.
    reason: str


def size_pools(
    load: OfferedLoad, costs: Mapping[Role, NodeCosts], slo: Slo, bounds: Mapping[Role, range]
) -> dict[Role, Recommendation]:
    """Sizes both pools for these rates. Decode nodes prefill what the prefill pool, at its largest, cannot."""
    if not (load.prompts and load.sequences):
        return {role: Recommendation(allowed[0], "there are no requests") for role, allowed in bounds.items()}
    mean_prompt_tokens = (load.cached_tokens + load.uncached_tokens) / load.prompts
    mean_cached_tokens = load.cached_tokens / load.prompts
    busy_decoding, batch_size = _decode_demand(load, mean_prompt_tokens, costs["decode"], slo.tpot)
    remote_seconds = _prefill_seconds(costs["prefill"], start=mean_cached_tokens, end=mean_prompt_tokens)
    local_seconds = _prefill_seconds(costs["decode"], start=mean_cached_tokens, end=mean_prompt_tokens)
    num_at_once = _prefill_nodes_needed(load.prompts, remote_seconds, slo.ttft(round(mean_prompt_tokens)))
    prefill_needed = math.ceil(num_at_once / costs["prefill"].num_steps_at_once)

    def decode_nodes_needed(num_prefill_nodes: int) -> int:
        local_share = max(1 - num_prefill_nodes / prefill_needed, 0)
        busy_prefilling = load.prompts * local_seconds * local_share / costs["decode"].num_steps_at_once
        return math.ceil((busy_decoding + busy_prefilling) / _TARGET_UTILIZATION)

    num_prefill = _clamp(prefill_needed, bounds["prefill"])
    prefill_reason = (
        f"{load.prompts:.3g} prompts a second, of {remote_seconds * 1e3:.0f} ms each, need {prefill_needed}"
    )
    # The last prefill node is dropped if that takes no additional decode node.
    may_be_empty = 0 in bounds["prefill"] and prefill_needed == 1
    if may_be_empty and decode_nodes_needed(0) <= max(decode_nodes_needed(1), bounds["decode"][0]):
        num_prefill = 0
        prefill_reason = f"the decode nodes have time for {load.prompts:.3g} prompts a second"
    decode_needed = decode_nodes_needed(num_prefill)
    decode_work = f"{load.output_tokens:.0f} tokens a second, in batches of up to {batch_size},"
    if num_prefill < prefill_needed:
        decode_work += " and the prompts that are left to them,"
    return {
        "prefill": Recommendation(num_prefill, prefill_reason),
        "decode": Recommendation(_clamp(decode_needed, bounds["decode"]), f"{decode_work} need {decode_needed}"),
    }


def size_total(
    load: OfferedLoad, costs: Mapping[Role, NodeCosts], slo: Slo, bounds: Mapping[Role, range]
) -> dict[Role, Recommendation]:
    """Sizes a cluster whose nodes change their roles by themselves, so that only their total matters.

    The decode pool grows first and shrinks last. So pods start or stop only when that total changes.
    """
    prefill_bounds = bounds["prefill"]
    decode_bounds = bounds["decode"]
    max_total = prefill_bounds[-1] + decode_bounds[-1]
    needed = size_pools(load, costs, slo, {"prefill": range(max_total + 1), "decode": range(1, max_total + 1)})
    total = sum(each.num_nodes for each in needed.values())
    reasons = " and ".join(dict.fromkeys(each.reason for each in needed.values()))
    reason = f"the two roles need {total} together, as {reasons}"
    num_decode = _clamp(total - prefill_bounds[0], decode_bounds)
    return {
        "prefill": Recommendation(_clamp(total - num_decode, prefill_bounds), reason),
        "decode": Recommendation(num_decode, reason),
    }


def _clamp(num_nodes: int, allowed: range) -> int:
    return min(max(num_nodes, allowed[0]), allowed[-1])


def _prefill_seconds(costs: NodeCosts, *, start: float, end: float) -> float:
    return costs.step_time.prefill_seconds(round(start), round(end), costs.capacity.max_num_batched_tokens)


def _decode_demand(load: OfferedLoad, prompt_tokens: float, costs: NodeCosts, tpot: float) -> tuple[float, int]:
    """Returns how many nodes decoding would keep fully busy, and their batch size.

    That is the largest batch which fits on a node and meets the TPOT SLO.
    """
    mean_context = prompt_tokens + load.output_tokens / load.sequences / 2
    batch_size = largest_batch(costs, mean_context, TPOT_SHARE * tpot)
    tokens_per_second = batch_size * costs.dp_size / batch_seconds(costs, batch_size, mean_context)
    return load.output_tokens / tokens_per_second, batch_size


def _prefill_nodes_needed(rate: float, prefill_seconds: float, ttft: float) -> int:
    """Returns the fewest nodes at which few prompts queue past the TTFT SLO, by the Erlang C formula (M/M/c)."""
    erlangs = rate * prefill_seconds
    if not erlangs:
        return 1
    # No number of nodes helps a prompt that misses the SLO by itself, so a short wait is always allowed.
    max_wait = max(ttft - prefill_seconds, prefill_seconds / 10)
    num_nodes = 0
    erlang_b = 1.0
    while True:
        num_nodes += 1
        erlang_b = erlangs * erlang_b / (num_nodes + erlangs * erlang_b)
        if erlangs > _TARGET_UTILIZATION * num_nodes:
            continue
        waiting_share = erlang_b / (1 - erlangs / num_nodes * (1 - erlang_b))
        late_share = waiting_share * math.exp(-(num_nodes - erlangs) * max_wait / prefill_seconds)
        if late_share <= _MAX_LATE_SHARE:
            return num_nodes
