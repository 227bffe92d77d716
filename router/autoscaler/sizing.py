"""How many nodes of each pool a load needs, by their cost models and the SLO."""

import bisect
import math
from collections.abc import Mapping
from typing import NamedTuple

from common_engine.protocol.membership import Role
from common_engine.scheduler.token_budget import TPOT_SHARE
from router.metrics.offered_load import OfferedLoad
from router.placement.node_view import NodeCosts
from router.slo import Slo

# The rest of a node's time is left for bursts.
_BUSY_SHARE = 0.8
_LATE_SHARE = 0.05


class Need(NamedTuple):
    nodes: int  # within the bounds
    reason: str


def size_pools(
    load: OfferedLoad, costs: Mapping[Role, NodeCosts], slo: Slo, bounds: Mapping[Role, range]
) -> dict[Role, Need]:
    """Decode nodes compute the prompts for which the prefill pool, at its largest, has no time."""
    if not (load.prompts and load.answers):
        return {role: Need(allowed[0], "there are no requests") for role, allowed in bounds.items()}
    answering, batch = _answering_nodes(load, costs["decode"], slo.tpot)
    remote, local = (_prompt_seconds(load, costs[role]) for role in ("prefill", "decode"))
    ttft = slo.ttft(round((load.cached_tokens + load.uncached_tokens) / load.prompts))
    reading = _queueing_nodes(load.prompts, remote, ttft)

    def decoders(prefillers: int) -> int:
        left_over = load.prompts * local * max(1 - prefillers / reading, 0)
        return math.ceil((answering + left_over) / _BUSY_SHARE)

    prefill = _within(reading, bounds["prefill"])
    reason = f"{load.prompts:.3g} prompts a second, of {remote * 1e3:.0f} ms each, need {reading}"
    if 0 in bounds["prefill"] and reading == 1 and decoders(0) <= max(decoders(1), bounds["decode"][0]):
        prefill, reason = 0, f"the decode nodes have time for {load.prompts:.3g} prompts a second"
    work = f"{load.answer_tokens:.0f} tokens a second, in steps of up to {batch},"
    work += " and the prompts that are left to them," if prefill < reading else ""
    decode = decoders(prefill)
    return {
        "prefill": Need(prefill, reason),
        "decode": Need(_within(decode, bounds["decode"]), f"{work} need {decode}"),
    }


def _within(nodes: int, allowed: range) -> int:
    return min(max(nodes, allowed[0]), allowed[-1])


def _prompt_seconds(load: OfferedLoad, costs: NodeCosts) -> float:
    start, end = load.cached_tokens / load.prompts, (load.cached_tokens + load.uncached_tokens) / load.prompts
    return costs.step_time.prompt_seconds(round(start), round(end), costs.capacity.max_num_batched_tokens)


def _answering_nodes(load: OfferedLoad, costs: NodeCosts, tpot: float) -> tuple[float, int]:
    """At the largest batch that fits and keeps the TPOT, which it also returns."""
    context = (load.cached_tokens + load.uncached_tokens) / load.prompts + load.answer_tokens / load.answers / 2
    capacity = costs.capacity

    def step(batch: int) -> float:
        return costs.step_time.seconds(batch, batch, 0, batch * context)

    most = min(capacity.max_num_seqs, int(capacity.blocks * capacity.block_size / context))
    batch = max(bisect.bisect(range(1, most + 1), TPOT_SHARE * tpot, key=step), 1)
    return load.answer_tokens * step(batch) / batch, batch


def _queueing_nodes(rate: float, seconds: float, ttft: float) -> int:
    """The fewest at which few prompts wait too long, by Erlang's formula for one queue with random arrivals."""
    busy = rate * seconds
    if not busy:
        return 1
    # No number of nodes helps a prompt that is too slow by itself.
    patience = max(ttft - seconds, seconds / 10)
    nodes, blocked = 0, 1.0
    while True:
        nodes += 1
        blocked = busy * blocked / (nodes + busy * blocked)
        if busy <= _BUSY_SHARE * nodes:
            waiting = blocked / (1 - busy / nodes * (1 - blocked))
            if waiting * math.exp(-(nodes - busy) * patience / seconds) <= _LATE_SHARE:
                return nodes
