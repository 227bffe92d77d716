"""The placement policy: chooses a request's decode node, and the node that prefills its prompt.

It shortlists some nodes and has each candidate predicted. Among the candidates that meet every SLO, it picks the one
that adds the least latency in total.

All times are in seconds. The policy does no I/O and reads no clock, so the simulator runs it too.
"""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from operator import attrgetter

from common_engine.protocol.block_keys import Tier
from router.placement.estimates import (
    OTHERS_MISS_SLO_RATIO,
    NodeT,
    PeerPrefix,
    Placement,
    PlacementRequest,
    PrefillEstimate,
    PrefixHits,
    estimate_prefill,
    placements_on,
)
from router.placement.node_view import NodeView
from router.placement.prefix_index import ANY_TIER, EVENTUALLY, StoreIndex

# In each pool, this many of the least loaded nodes are scored in full.
_NUM_LEAST_LOADED = 3
# Costs vary at random by this share, so that routers which see the same loads do not all pick the same node.
_JITTER = 0.01
# Once a pool is loaded to this share of its limit, a prompt goes to the pool that is further from its own.
_BUSY_LOAD = 0.5
# A node's risk of filling up is taken to grow as this power of its occupancy.
_RISK_EXPONENT = 4


class PlacementPolicy:
    def __init__(self, store: StoreIndex | None = None, seed: int | None = None) -> None:
        self._store = store or StoreIndex()
        self._rng = random.Random(seed)

    def choose(
        self,
        request: PlacementRequest,
        decode_nodes: Sequence[NodeT],
        prefill_nodes: Sequence[NodeT],
        cache_only_nodes: Sequence[NodeT],
        now: float,
    ) -> Placement[NodeT]:
        """Returns the cheapest placement that meets every SLO, or else the one that comes nearest.

        `cache_only_nodes` take no new work, as when they are draining, but can still send a cached prefix.
        """
        candidates: list[Placement[NodeT]] = []
        for group in {node.transfer_group for node in decode_nodes}:
            candidates += self._candidates(
                request,
                decode_nodes=[node for node in decode_nodes if node.transfer_group == group],
                prefill_nodes=[node for node in prefill_nodes if node.transfer_group == group],
                cache_only_nodes=[node for node in cache_only_nodes if node.transfer_group == group],
                now=now,
            )
        has_other_routers = any(candidate.decode.load.is_shared for candidate in candidates)
        jitter = _JITTER if has_other_routers else 1e-9
        max_ratio = request.max_slo_ratio

        def rank(candidate: Placement[NodeT]) -> tuple[float, float]:
            # All candidates that meet their SLOs tie on the first element, so cost decides among them.
            return max(candidate.slo_ratio, max_ratio), candidate.cost * (1 + jitter * self._rng.random())

        best = min(candidates, key=rank)
        if request.mode == "auto" and request.ttft_budget < math.inf:
            in_other_pool = [each for each in candidates if bool(each.prefill) != bool(best.prefill)]
            if in_other_pool:
                best = _balance_pools(request, best, min(in_other_pool, key=rank))
        if best.reason:
            return best
        if request.mode != "auto":
            reason = f"asked_{request.mode}"
        elif best.slo_ratio > max_ratio:
            reason = "nearest_to_slo"
        elif any(other.slo_ratio > max_ratio and other.cost < best.cost for other in candidates):
            reason = "keeps_slo"
        else:
            reason = "cheapest"
        return best._replace(reason=reason)

    def _candidates(
        self,
        request: PlacementRequest,
        *,
        decode_nodes: list[NodeT],
        prefill_nodes: list[NodeT],
        cache_only_nodes: list[NodeT],
        now: float,
    ) -> Iterator[Placement[NodeT]]:
        """Yields the placements that are worth comparing, among nodes that can transfer KV to each other."""
        block_size = decode_nodes[0].capacity.block_size
        last_block_start = request.last_block_start(block_size)
        keys = request.keys(decode_nodes[0])[: last_block_start // block_size] if request.uses_caches else ()
        decode_nodes = self._shortlist(decode_nodes, keys, request.adapter, _rough_decode_load)
        prefill_nodes = self._shortlist(prefill_nodes, keys, request.adapter, attrgetter("load.queued_seconds"))
        peer = _longest_prefix([*decode_nodes, *prefill_nodes, *cache_only_nodes], keys, Tier.POOL.value, by=now)
        hits = PrefixHits(keys, peer, self._store.num_hit_blocks(keys))

        disaggregated: list[PrefillEstimate[NodeT]] = []
        if request.mode != "local" and request.uses_caches:
            for node in prefill_nodes:
                disaggregated += estimate_prefill(node, request, hits, end=last_block_start, now=now)
            # The best prefill node hardly depends on the decode node, so the others are dropped here.
            disaggregated = _cheapest_and_fastest(disaggregated)
        for decode in decode_nodes:
            num_local_blocks = decode.cache.num_hit_blocks(keys)
            if disaggregated and request.mode == "remote":
                estimates = disaggregated
            else:
                estimates = estimate_prefill(decode, request, hits, end=request.num_tokens, now=now)
                # If only the last block is uncached, a prefill node would have nothing to do.
                if num_local_blocks < len(keys):
                    estimates += disaggregated
            yield from placements_on(decode, request, estimates, peer, num_local_blocks, now)

    def _shortlist(
        self, nodes: list[NodeT], keys: Sequence[int], adapter: str, load_of: Callable[[NodeT], float]
    ) -> list[NodeT]:
        """Returns the least loaded nodes, the least loaded with the adapter, and the one with the longest prefix."""
        if len(nodes) <= _NUM_LEAST_LOADED:
            return nodes
        # The list is rotated so that ties do not always fall to the same nodes.
        start = self._rng.randrange(len(nodes))
        nodes = nodes[start:] + nodes[:start]
        by_load = sorted(nodes, key=load_of)
        shortlist = by_load[:_NUM_LEAST_LOADED]
        with_adapter = next((node for node in by_load if node.adapters.holds(adapter)), None)
        if with_adapter and with_adapter not in shortlist:
            shortlist.append(with_adapter)
        longest = _longest_prefix(shortlist + nodes, keys)
        if longest and longest.node not in shortlist:
            shortlist.append(longest.node)
        return shortlist


def _balance_pools(request: PlacementRequest, best: Placement[NodeT], other: Placement[NodeT]) -> Placement[NodeT]:
    """Reconsiders the best placement beside the best in the other pool, once either pool nears its limit.

    The lowest latency is then no guide, because what a request takes from the fuller pool gets later requests shed.
    """
    if other.slo_ratio > request.max_slo_ratio:
        return best if best.prefill else _mark_if_overfull(request, best)
    local, remote = (other, best) if best.prefill else (best, other)
    local_load = max(_decode_load(request, local), _queue_load(request, local))
    remote_load = _queue_load(request, remote)
    chosen = local if local_load < remote_load else remote
    if chosen is best or max(local_load, remote_load) < _BUSY_LOAD:
        return best
    return chosen._replace(reason="spares_pool")


def _mark_if_overfull(request: PlacementRequest, local: Placement[NodeT]) -> Placement[NodeT]:
    """A prefill that would overfill its decode node counts as making others miss their SLO, and so is shed."""
    if _decode_load(request, local) <= 1:
        return local
    return local._replace(slo_ratio=max(local.slo_ratio, OTHERS_MISS_SLO_RATIO))


def _decode_load(request: PlacementRequest, local: Placement[NodeT]) -> float:
    """Returns the decode node's occupancy after this prefill, as a share of what it may be.

    A node that fills up loses the requests that it could have served in that time. So the longer a prefill is, the
    further the node must stay from being full.
    """
    node = local.decode
    seconds = local.prefill_estimate.compute_seconds
    occupancy = node.occupancy_after(seconds, request.arrival_rate, request.expected_output_tokens, request.tpot)
    num_displaced = request.arrival_rate * seconds
    return occupancy * math.pow(max(num_displaced, 1), 1 / _RISK_EXPONENT)


def _queue_load(request: PlacementRequest, placement: Placement[NodeT]) -> float:
    """Returns the prompt's wait as a share of the longest that its TTFT SLO allows."""
    estimate = placement.prefill_estimate
    max_wait = request.ttft_limit(estimate.compute_seconds) - estimate.compute_seconds
    return (estimate.latency - estimate.compute_seconds) / max(max_wait, 1e-6)


def _rough_decode_load(node: NodeView) -> float:
    """Estimates the node's queue plus a hundred decode steps. It runs for every node, so it must stay cheap."""
    load = node.load
    model = node.step_time
    per_sequence = model.per_token + model.per_draw + 1e-6
    step = model.base + load.num_sequences * per_sequence + load.num_context_tokens * model.per_context
    return load.queued_seconds + 100 * (step + model.expert_seconds(load.num_sequences))


def _longest_prefix(
    nodes: list[NodeT], keys: Sequence[int], tiers: int = ANY_TIER, by: float = EVENTUALLY
) -> PeerPrefix[NodeT] | None:
    """Returns the first of the nodes with the longest prefix cache hit, or None if no node has a hit."""
    longest = None
    num_blocks = 0
    for node in nodes:
        if num_blocks == len(keys):
            break
        # One lookup rules out most nodes: a node without the next block cannot have a longer prefix.
        if node.cache.available_at(keys[num_blocks], tiers) > by:
            continue
        num_found = node.cache.num_hit_blocks(keys, tiers, by)
        if num_found > num_blocks:
            longest = PeerPrefix(node, num_found)
            num_blocks = num_found
    return longest


def _cheapest_and_fastest(estimates: list[PrefillEstimate[NodeT]]) -> list[PrefillEstimate[NodeT]]:
    """An estimate that makes another prompt late is considered only if all of them do."""
    if not estimates:
        return []
    eligible = [estimate for estimate in estimates if not estimate.makes_others_late] or estimates
    cheapest = min(eligible, key=lambda estimate: estimate.latency + estimate.interference)
    fastest = min(eligible, key=lambda estimate: estimate.latency)
    return [cheapest] if cheapest is fastest else [cheapest, fastest]
