"""Predicts what each way of serving a request would cost, and picks one. It does no I/O and reads no clock."""

import math
import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import attrgetter
from typing import Generic, Literal, NamedTuple, TypeVar

from common_engine.protocol.block_keys import Tier
from common_engine.scheduler.token_budget import TPOT_SHARE
from router.config import PlacementMode
from router.placement.node_view import NodeView, TenantLoad
from router.placement.prefix_index import ANY_TIER, EVENTUALLY, StoreIndex

N = TypeVar("N", bound=NodeView)

# Only this many of each pool's least loaded nodes, the one with the longest prefix and one with
# the adapter, are weighed in full.
_CANDIDATES = 3
# A prompt's turn comes this many times its own work after its arrival, so short ones pass long ones.
_PATIENCE = 4
_NEGLIGIBLE_SECONDS = 0.05
# A second of computing also delays requests that have yet to come.
_WORK_WEIGHT = 3
# And the longer a queue, the more of them come before it has cleared.
_QUEUE_WEIGHT = 2
# The fixed cost of one call between two processes, such as a request for KV blocks. The simulator charges it too.
KV_TRANSFER_CALL_SECONDS = 0.003
# Even if its model says that another sequence costs a node nothing, the emptier node is the better.
_LEAST_SLOWDOWN_SECONDS = 1e-6
# A load also puts out an adapter that later requests may want, however quick it is.
_EVICTION_SECONDS = 0.1
# Routers that see the same loads must not all pick the same node.
_JITTER = 0.1


@dataclass(frozen=True, kw_only=True)
class PlacementRequest:
    tokens: int  # that need KV before the first new one
    keys: Callable[[NodeView], Sequence[int]]
    answer_tokens: float  # expected of each choice
    choices: int = 1
    priority: int = 0
    adapter: str = ""
    tenant: str = ""
    is_resumed: bool = False
    ttft: float = math.inf
    tpot: float = math.inf
    sets_tpot: bool = False  # its limit is tighter than the operator's
    waited: float = 0  # since it arrived
    mode: PlacementMode = "auto"
    uses_caches: bool = True
    # The placer sets the rest.
    caution: float = 1  # the share of `ttft` to plan with
    usable_share: float = 1  # of each limit, beyond which it would be refused
    yields: bool = False  # it is among the first to be refused
    has_low_priority: bool = False  # its tenant has lately sent a more urgent one
    tenant_load: TenantLoad | None = None  # only while several tenants share the nodes

    @property
    def time_left(self) -> float:
        return math.inf if self.is_resumed else max(self.ttft * self.caution - self.waited, 1e-6)

    def tail_start(self, block_size: int) -> int:
        """Only the whole blocks before its last token can come from elsewhere."""
        return (self.tokens - 1) // block_size * block_size


class PrefillEstimate(NamedTuple, Generic[N]):
    """One node's part in getting a prompt's KV."""

    node: N
    source: Literal["own", "peer", "store"]
    cached_tokens: int
    work: float
    turn: float  # from now
    seconds: float
    harm: float
    breaks_a_promise: bool


class Placement(NamedTuple, Generic[N]):
    decode: N
    computing: PrefillEstimate[N]
    peer: tuple[N, int] | None  # with the number of leading blocks that it holds
    ttft: float
    tpot: float
    cost: float  # the seconds that it adds to all requests' latencies, its own included
    strain: float  # the largest share of any SLO that it takes; above 1, one is missed
    reason: str = ""  # why it was chosen

    @property
    def prefill(self) -> N | None:
        return None if self.computing.node is self.decode else self.computing.node

    @property
    def kind(self) -> str:
        return "remote" if self.prefill else {"own": "local"}.get(self.computing.source, self.computing.source)


class PlacementPolicy:
    def __init__(self, store: StoreIndex | None = None, seed: int | None = None) -> None:
        self._store = store or StoreIndex()
        self._chance = random.Random(seed)

    def plan(
        self, demand: PlacementRequest, decoders: Sequence[N], prefillers: Sequence[N], lenders: Sequence[N], now: float
    ) -> Placement[N]:
        """The cheapest plan that keeps every SLO, or else the one that comes nearest.

        `lenders` are further nodes, which take no work but may have the prefix.
        """
        plans: list[Placement[N]] = []
        for group in {node.exchange_group for node in decoders}:
            own, helpers, peers = (
                [n for n in nodes if n.exchange_group == group] for nodes in (decoders, prefillers, lenders)
            )
            plans += self._plans(demand, own, helpers, peers, now=now)
        jitter = _JITTER if any(plan.decode.ledger.is_shared for plan in plans) else 1e-9
        bound = demand.usable_share
        best = min(plans, key=lambda plan: (max(plan.strain, bound), plan.cost * (1 + jitter * self._chance.random())))
        cheaper_misses = any(plan.strain > bound and plan.cost < best.cost for plan in plans)
        reason = "nearest_to_slo" if best.strain > bound else "keeps_slo" if cheaper_misses else "cheapest"
        return best._replace(reason=reason if demand.mode == "auto" else f"asked_{demand.mode}")

    def _plans(
        self, demand: PlacementRequest, decoders: list[N], prefillers: list[N], lenders: list[N], *, now: float
    ) -> Iterator[Placement[N]]:
        size = decoders[0].capacity.block_size
        tail_start = demand.tail_start(size)
        keys = demand.keys(decoders[0])[: tail_start // size] if demand.uses_caches else ()
        decoders = self._shortlist(decoders, keys, demand.adapter, _rough_load)
        prefillers = self._shortlist(prefillers, keys, demand.adapter, attrgetter("ledger.queued_seconds"))
        lender, lent = _longest_prefix([*decoders, *prefillers, *lenders], keys, Tier.POOL.value, by=now)
        peer = (lender, lent) if lender else None
        stored = self._store.num_hit_blocks(keys)

        def computing(node: N, end: int) -> list[PrefillEstimate[N]]:
            return _ways_to_compute(node, demand, end, keys, lent, stored, now)

        remote: list[PrefillEstimate[N]] = []
        if demand.mode != "local" and demand.uses_caches:
            remote = [way for node in prefillers for way in computing(node, tail_start)]
            # The choice among prefill nodes hardly depends on the decode node.
            remote = _contenders(remote)
        for decode in decoders:
            own = decode.cache.num_hit_blocks(keys)
            if remote and demand.mode == "remote":
                ways = remote
            else:  # if only the tail is left, a prefill node would have nothing to do
                ways = computing(decode, demand.tokens) + (remote if own < len(keys) else [])
            yield from _plans_on(decode, demand, ways, peer, own, now)

    def _shortlist(self, nodes: list[N], keys: Sequence[int], adapter: str, load: Callable[[N], float]) -> list[N]:
        if len(nodes) <= _CANDIDATES:
            return nodes
        start = self._chance.randrange(len(nodes))  # so that ties do not always fall to the same nodes
        nodes = nodes[start:] + nodes[:start]
        by_load = sorted(nodes, key=load)
        lightest = by_load[:_CANDIDATES]
        if (adapted := next((node for node in by_load if node.adapters.holds(adapter)), by_load[0])) not in lightest:
            lightest.append(adapted)
        holder, _ = _longest_prefix(lightest + nodes, keys)
        return lightest if holder is None or holder in lightest else [*lightest, holder]


def _rough_load(node: NodeView) -> float:
    """About the time of a hundred steps and of its queue. It runs for every node, so it is kept cheap."""
    ledger = node.ledger
    model = node.step_time
    per_sequence = model.per_token + model.per_draw + 1e-6
    return ledger.queued_seconds + 100 * (
        model.base + ledger.sequences * per_sequence + ledger.context * model.per_context
    )


def _longest_prefix(
    nodes: list[N], keys: Sequence[int], tiers: int = ANY_TIER, by: float = EVENTUALLY
) -> tuple[N | None, int]:
    best = None
    blocks = 0
    for node in nodes:
        if blocks == len(keys):
            break
        if (
            node.cache.available_at(keys[blocks], tiers) <= by
            and (found := node.cache.num_hit_blocks(keys, tiers, by)) > blocks
        ):
            best = node
            blocks = found
    return best, blocks


def _ways_to_compute(
    node: N, demand: PlacementRequest, end: int, keys: Sequence[int], lent: int, stored: int, now: float
) -> list[PrefillEstimate[N]]:
    """At its natural turn, and, if that would make another prompt late, at the last that its own SLO allows."""
    size = node.capacity.block_size
    capacity = node.capacity
    source: Literal["own", "peer", "store"] = "own"
    blocks = own = node.cache.num_hit_blocks(keys)
    fetch = 0.0
    if lent > own:
        seconds = KV_TRANSFER_CALL_SECONDS + (lent - own) * capacity.peer_block_seconds
        if seconds < node.prompt_seconds(own * size, lent * size) + _NEGLIGIBLE_SECONDS:
            source = "peer"
            blocks = lent
            fetch = seconds
    if stored > blocks:
        source, blocks, fetch = "store", stored, fetch + (stored - blocks) * capacity.store_block_seconds
    work = node.prompt_seconds(blocks * size, end)
    ways = []
    # Its own blocks may still be in the making, for an earlier request.
    soonest = node.cache.available_at(keys[own - 1]) - now + work if own else 0
    natural = min(_PATIENCE * work, demand.time_left) if work > _NEGLIGIBLE_SECONDS else 0
    loading, loading_harm = _loading(node, demand)
    for turn in (natural, demand.time_left):
        wait = node.wait(demand.priority, now + turn, work, now, demand.tenant_load)
        harm = (work + fetch) * _WORK_WEIGHT + work * wait.delayed + node.ledger.queued_seconds * _QUEUE_WEIGHT
        harm += max(work - node.step_time.base, 0) * node.ledger.sequences + loading_harm
        seconds = loading + fetch + max(wait.seconds, soonest)
        ways.append(PrefillEstimate(node, source, blocks * size, work, turn, seconds, harm, wait.breaks_a_promise))
        if not wait.breaks_a_promise or demand.time_left == math.inf:
            break
    return ways


def _loading(node: NodeView, demand: PlacementRequest) -> tuple[float, float]:
    """The wait for its adapter on this node, and the harm of loading it."""
    if node.adapters.holds(demand.adapter):
        return 0, 0
    seconds = node.wait_for_adapter(demand.adapter, demand.answer_tokens)
    return seconds, seconds + _EVICTION_SECONDS


def _contenders(ways: list[PrefillEstimate[N]]) -> list[PrefillEstimate[N]]:
    """The cheapest and the quickest."""
    harmless = [way for way in ways if not way.breaks_a_promise] or ways
    if not harmless:
        return []
    cheapest = min(harmless, key=lambda way: way.seconds + way.harm)
    quickest = min(harmless, key=lambda way: way.seconds)
    return [cheapest] if cheapest is quickest else [cheapest, quickest]


def _plans_on(
    decode: N,
    demand: PlacementRequest,
    ways: list[PrefillEstimate[N]],
    peer: tuple[N, int] | None,
    own: int,
    now: float,
) -> Iterator[Placement[N]]:
    ledger = decode.ledger
    capacity = decode.capacity
    answer = demand.answer_tokens
    context = demand.choices * (demand.tokens + answer / 2)
    share = decode.overlap(answer, now)
    step = decode.step_seconds(share=share)
    tpot = decode.step_seconds(demand.choices, context, share)
    room = decode.wait_for_room(demand.choices, demand.tokens + demand.choices * answer / 2, answer, demand.tenant_load)
    start = room + KV_TRANSFER_CALL_SECONDS + (step / 2 if ledger.sequences else 0)
    answering = answer * (demand.choices * tpot + ledger.sequences * max(tpot - step, _LEAST_SLOWDOWN_SECONDS))
    for way in ways:
        harm = way.harm
        if way.node is decode:
            ttft = start + way.seconds + decode.step_time.per_draw * demand.choices
        else:
            # Blocks move while the next chunk is computed, so of a long prompt only the last chunk's add time.
            moved = demand.tokens // capacity.block_size - own
            exposed = min(moved, (way.cached_tokens + capacity.max_num_batched_tokens) // capacity.block_size)
            hand_off = max(way.seconds + exposed * capacity.peer_block_seconds, moved * capacity.peer_block_seconds)
            tail = decode.step_seconds(demand.tokens - demand.tail_start(capacity.block_size), share=share)
            tail *= math.ceil(tail / (TPOT_SHARE * ledger.tpot)) or 1  # it is cut up to keep the answers' TPOT
            # It may have to sit out a step that is full of another prompt, and then share the next with it.
            crowding = min(ledger.queued_seconds, 1.5 * decode.prompt_seconds(0, capacity.max_num_batched_tokens))
            loading, loading_harm = _loading(decode, demand)
            ttft = start + loading + KV_TRANSFER_CALL_SECONDS + hand_off + tail + min(crowding, 1.5 * ledger.tpot)
            harm += loading_harm + _WORK_WEIGHT * (tail - step + moved * capacity.peer_block_seconds)
        strain = max(ttft / demand.time_left, tpot / min(demand.tpot, ledger.tpot), 1.001 * way.breaks_a_promise)
        lends = peer if peer and peer[1] > own and (way.source != "own" or way.node is not decode) else None
        yield Placement(decode, way, lends, ttft, tpot, ttft + answering + harm, strain)
