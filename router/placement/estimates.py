"""Predicts one candidate placement: its request's TTFT and TPOT, and the latency that it adds to other requests.

A placement is aggregated if the decode node prefills the prompt itself, and disaggregated if a prefill node does. The
predictions follow from prefix cache hits, queueing delay and KV transfer time. All times are in seconds.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Generic, Literal, NamedTuple, TypeVar

from common_engine.scheduler.token_budget import NEARLY_DONE_TOKENS, TPOT_SHARE
from router.config import PlacementMode
from router.placement.encoding import MediaPlacement, estimate_encoding
from router.placement.node_view import NodeView, TenantLoad

NodeT = TypeVar("NodeT", bound=NodeView)
PrefixSource = Literal["own", "peer", "store"]

# The fixed cost of one call between two processes, such as a request for KV blocks. The simulator charges it too.
KV_TRANSFER_CALL_SECONDS = 0.003
# Prompts are ordered by arrival time plus this many times their predicted prefill time, so short ones go first and
# long ones don't starve.
_SORT_DELAY_FACTOR = 4
_NEGLIGIBLE_SECONDS = 0.05
# A second of prefill or transfer counts this many times, because it also delays requests that have yet to arrive.
_WORK_WEIGHT = 3
# A second of queued prefill counts this many times, because more requests arrive before a long queue has cleared.
_QUEUE_WEIGHT = 2
# This makes the emptier node win even if the step-time model says that one more sequence costs nothing.
_MIN_SLOWDOWN_SECONDS = 1e-6
# However quickly an adapter loads, it evicts another that later requests may want.
_ADAPTER_EVICTION_SECONDS = 0.1
# A placement that makes another request miss its SLO ranks as if it just missed its own.
OTHERS_MISS_SLO_RATIO = 1.001


@dataclass(frozen=True, kw_only=True)
class PlacementRequest:
    """What the policy and admission control need to know about one prompt and its choices."""

    num_tokens: int  # These need KV before the first new token: the prompt, and a resumed stream's output so far.
    keys: Callable[[NodeView], Sequence[int]]  # Returns the block keys of those tokens on a node.
    expected_output_tokens: float  # This is for each choice.
    num_choices: int = 1
    priority: int = 0
    adapter: str = ""
    tenant: str = ""
    tenant_weight: float = 1
    is_resumed: bool = False  # It was admitted earlier, so it has no TTFT SLO and is never shed.
    ttft: float = math.inf  # This and `tpot` are its SLOs.
    tpot: float = math.inf
    has_custom_tpot: bool = False  # The client asked for a stricter TPOT SLO than the operator's.
    waited: float = 0  # This is the time since it arrived.
    mode: PlacementMode = "auto"
    uses_caches: bool = True
    media: Sequence[MediaPlacement] = ()
    arrival_rate: float = 0  # This router has lately placed this many sequences a second on each decode node.
    # Admission control sets the remaining fields.
    ttft_scale: float = 1  # Placement may use this share of the TTFT SLO.
    max_slo_ratio: float = 1  # It is shed if its placement's `slo_ratio` is higher than this.
    is_shed_first: bool = False  # It has a low priority, or its tenant uses more than a fair share.
    has_low_priority: bool = False  # Its tenant has recently sent a more urgent request.
    tenant_load: TenantLoad | None = None  # This is set only while several tenants share the nodes.

    @property
    def ttft_budget(self) -> float:
        """The time that is left, from now, until its first token is due."""
        if self.is_resumed:
            return math.inf
        return max(self.ttft * self.ttft_scale - self.waited, 1e-6)

    def ttft_limit(self, compute_seconds: float) -> float:
        """Returns its TTFT budget for a prefill of this length. `ttft_scale` shrinks only the time in the queue."""
        return self.ttft_budget + (1 - self.ttft_scale) * compute_seconds

    def last_block_start(self, block_size: int) -> int:
        """The decode node always computes the tokens from here on, since it needs the last token's logits."""
        return (self.num_tokens - 1) // block_size * block_size


class PrefillEstimate(NamedTuple, Generic[NodeT]):
    """The prediction for prefilling a prompt on one node, at one position in its queue."""

    node: NodeT
    source: PrefixSource  # The last cached block comes from here.
    num_cached_tokens: int
    compute_seconds: float  # The uncached tokens take this much of the node's time.
    sort_delay: float  # The node sorts the prompt as if it arrived this much later.
    latency: float  # The KV is ready this long from now, after adapter loading, fetching, encoding and computing.
    interference: float  # This is the latency that it adds to other requests.
    makes_others_late: bool  # A queued prompt would miss its TTFT SLO because of it.


class PeerPrefix(NamedTuple, Generic[NodeT]):
    """A node that has the prompt's first `num_blocks` blocks cached, and can send them."""

    node: NodeT
    num_blocks: int


class Placement(NamedTuple, Generic[NodeT]):
    """Where a request runs, with its predicted TTFT and TPOT."""

    decode: NodeT
    prefill_estimate: PrefillEstimate[NodeT]
    peer: PeerPrefix[NodeT] | None
    ttft: float
    tpot: float
    cost: float  # This is the latency that it adds to all requests together, its own included.
    slo_ratio: float  # This is the highest ratio of a predicted latency to its SLO. Above 1, an SLO is missed.
    waits_for_room: bool  # The decode node's batch or KV cache is full.
    reason: str = ""  # The request log shows this as `why`.

    @property
    def prefill(self) -> NodeT | None:
        """The prefill node, or None if the placement is aggregated."""
        node = self.prefill_estimate.node
        return None if node is self.decode else node

    @property
    def kind(self) -> str:
        """Its name in the logs and metrics: `remote`, `local`, `peer` or `store`."""
        if self.prefill:
            return "remote"
        source = self.prefill_estimate.source
        return "local" if source == "own" else source


class PrefixHits(NamedTuple, Generic[NodeT]):
    """A prompt's cacheable blocks, and the longest prefixes of them that a node could fetch."""

    keys: Sequence[int]
    peer: PeerPrefix[NodeT] | None
    num_store_blocks: int


def estimate_prefill(
    node: NodeT, request: PlacementRequest, hits: PrefixHits[NodeT], *, end: int, now: float
) -> list[PrefillEstimate[NodeT]]:
    """Estimates prefilling the first `end` tokens on this node, at the prompt's usual position in the queue.

    If that would make another prompt late, a second estimate puts it as far back as its own TTFT SLO allows.
    """
    block_size = node.capacity.block_size
    load = node.load
    num_local_blocks = node.cache.num_hit_blocks(hits.keys)
    source, num_cached_blocks, fetch_seconds = _estimate_fetch(node, hits, num_local_blocks)
    num_cached_tokens = num_cached_blocks * block_size
    compute_seconds = node.added_prefill_seconds(num_cached_tokens, end)
    # However small its share of a step is, the prompt must wait for the whole step.
    min_seconds = node.prefill_seconds(
        num_cached_tokens, min(end, num_cached_tokens + node.capacity.max_num_batched_tokens)
    )
    if num_local_blocks:
        # The node may still be computing its cached blocks for an earlier request.
        cached_in = node.cache.available_at(hits.keys[num_local_blocks - 1]) - now
        min_seconds = max(min_seconds, cached_in + compute_seconds)
    # A prompt that fetches KV misses the step that starts during the fetch.
    fetch_wait = 0 if source == "own" else fetch_seconds + node.prefill_step_seconds
    usual_delay = 0.0
    if compute_seconds > _NEGLIGIBLE_SECONDS:
        usual_delay = min(_SORT_DELAY_FACTOR * compute_seconds, request.ttft_budget)
    adapter_seconds, adapter_interference = _estimate_adapter_load(node, request)
    embeddings_wait, encode_seconds = estimate_encoding(node, request.media, num_cached_tokens)
    # An encoder shares its node's cores or GPU with the steps.
    encode_interference = encode_seconds * (_WORK_WEIGHT + load.num_sequences)
    # The weights that the decodes read anyway are free for the prompt.
    shared_seconds = node.step_time.base + node.step_time.expert_seconds(load.num_decoding)
    decode_delay = max(node.prefill_seconds(num_cached_tokens, end) - shared_seconds, 0)

    estimates = []
    for sort_delay in (usual_delay, request.ttft_budget):
        queueing = node.estimate_queueing(request.priority, now + sort_delay, compute_seconds, now, request.tenant_load)
        on_later_requests = (compute_seconds + fetch_seconds) * _WORK_WEIGHT
        on_queued_prompts = compute_seconds * queueing.num_overtaken
        on_decodes = decode_delay * node.num_sequences_in_step / node.pp_size
        interference = on_later_requests + on_queued_prompts + load.queued_seconds * _QUEUE_WEIGHT
        interference += on_decodes + adapter_interference + encode_interference
        estimate = PrefillEstimate(
            node=node,
            source=source,
            num_cached_tokens=num_cached_tokens,
            compute_seconds=compute_seconds,
            sort_delay=sort_delay,
            latency=adapter_seconds + fetch_wait + embeddings_wait + max(queueing.seconds, min_seconds),
            interference=interference,
            makes_others_late=queueing.makes_others_late,
        )
        estimates.append(estimate)
        if not queueing.makes_others_late or request.ttft_budget == math.inf:
            break
    return estimates


def _estimate_fetch(node: NodeT, hits: PrefixHits[NodeT], num_local_blocks: int) -> tuple[PrefixSource, int, float]:
    """Returns the source of the node's longest usable prefix, its length in blocks, and the time to fetch it."""
    capacity = node.capacity
    source: PrefixSource = "own"
    num_blocks = num_local_blocks
    seconds = 0.0
    if hits.peer and hits.peer.num_blocks > num_blocks:
        transfer = KV_TRANSFER_CALL_SECONDS + (hits.peer.num_blocks - num_blocks) * capacity.peer_block_seconds
        recompute = node.prefill_seconds(num_blocks * capacity.block_size, hits.peer.num_blocks * capacity.block_size)
        if transfer < recompute + _NEGLIGIBLE_SECONDS:
            source = "peer"
            num_blocks = hits.peer.num_blocks
            seconds = transfer
    if hits.num_store_blocks > num_blocks:
        source = "store"
        seconds += (hits.num_store_blocks - num_blocks) * capacity.store_block_seconds
        num_blocks = hits.num_store_blocks
    return source, num_blocks, seconds


def _estimate_adapter_load(node: NodeView, request: PlacementRequest) -> tuple[float, float]:
    """Returns how long the request waits for its LoRA adapter on this node, and the interference of loading it."""
    if node.adapters.holds(request.adapter):
        return 0, 0
    seconds = node.adapter_load_seconds(request.expected_output_tokens)
    return seconds, seconds + _ADAPTER_EVICTION_SECONDS


def placements_on(
    decode: NodeT,
    request: PlacementRequest,
    estimates: list[PrefillEstimate[NodeT]],
    peer: PeerPrefix[NodeT] | None,
    num_local_blocks: int,
    now: float,
) -> Iterator[Placement[NodeT]]:
    """Yields a placement on this decode node for each of the prefill estimates."""
    load = decode.load
    output_tokens = request.expected_output_tokens
    concurrency = decode.concurrent_share(output_tokens, now)
    step = decode.decode_step_seconds(share=concurrency)
    # Contexts are taken at their mean length, which they reach halfway through the output.
    context = request.num_choices * (request.num_tokens + output_tokens / 2)
    tpot = decode.decode_step_seconds(request.num_choices, context, concurrency)
    # The choices share the prompt's blocks, so the KV cache holds the prompt only once.
    kv_tokens = request.num_tokens + request.num_choices * output_tokens / 2
    capacity_wait = decode.seconds_until_room(request.num_choices, kv_tokens, output_tokens, request.tenant_load)
    running_step_wait = step / (2 * decode.pp_size) if decode.num_sequences_in_step else 0
    start_delay = capacity_wait + KV_TRANSFER_CALL_SECONDS + running_step_wait
    slowdown = max(tpot - step, _MIN_SLOWDOWN_SECONDS)
    decode_cost = output_tokens * (request.num_choices * tpot + load.num_sequences * slowdown)
    # The other data-parallel ranks are slowed only if this one becomes the slowest.
    decode_cost += output_tokens * (decode.num_sequences_in_step - load.num_sequences) * (tpot - step)
    tpot_ratio = tpot / min(request.tpot, decode.strictest_tpot)
    if decode.dp_peers and tpot == step:
        # Another rank is slower, so this request does not lengthen the step, and needs only half of the usual margin.
        tpot_ratio *= (1 + request.max_slo_ratio) / 2
    for estimate in estimates:
        interference = estimate.interference
        is_aggregated = estimate.node is decode
        if is_aggregated:
            ttft = start_delay + estimate.latency + decode.step_time.per_draw * request.num_choices
        else:
            num_sent_blocks = request.num_tokens // decode.capacity.block_size - num_local_blocks
            kv_arrival = _seconds_until_kv_arrives(decode, estimate, num_sent_blocks)
            last_block, prefill_wait = _estimate_last_block(decode, request, concurrency)
            adapter_seconds, adapter_interference = _estimate_adapter_load(decode, request)
            ttft = start_delay + adapter_seconds + KV_TRANSFER_CALL_SECONDS + kv_arrival + last_block + prefill_wait
            decode_node_work = last_block - step + num_sent_blocks * decode.capacity.peer_block_seconds
            interference += adapter_interference + _WORK_WEIGHT * decode_node_work
        slo_ratio = max(ttft / request.ttft_limit(estimate.compute_seconds), tpot_ratio)
        if estimate.makes_others_late:
            slo_ratio = max(slo_ratio, OTHERS_MISS_SLO_RATIO)
        peer_has_more = peer is not None and peer.num_blocks > num_local_blocks
        fetches_kv = not is_aggregated or estimate.source != "own"
        yield Placement(
            decode=decode,
            prefill_estimate=estimate,
            peer=peer if peer_has_more and fetches_kv else None,
            ttft=ttft,
            tpot=tpot,
            cost=ttft + decode_cost + interference,
            slo_ratio=slo_ratio,
            waits_for_room=capacity_wait > 0,
        )


def _seconds_until_kv_arrives(decode: NodeView, estimate: PrefillEstimate[NodeT], num_sent_blocks: int) -> float:
    """Blocks are sent while the next chunk is computed, so only cached blocks and one chunk add to the latency."""
    capacity = decode.capacity
    num_exposed_tokens = estimate.num_cached_tokens + capacity.max_num_batched_tokens
    num_exposed_blocks = min(num_sent_blocks, num_exposed_tokens // capacity.block_size)
    if_compute_bound = estimate.latency + num_exposed_blocks * capacity.peer_block_seconds
    if_transfer_bound = num_sent_blocks * capacity.peer_block_seconds
    return max(if_compute_bound, if_transfer_bound)


def _estimate_last_block(decode: NodeView, request: PlacementRequest, concurrency: float) -> tuple[float, float]:
    """Returns the decode node's time to compute a disaggregated prompt's last block, and its wait before that."""
    load = decode.load
    num_tokens = request.num_tokens - request.last_block_start(decode.capacity.block_size)
    seconds = decode.decode_step_seconds(num_tokens, share=concurrency)
    # Chunked prefill spreads a large block over several steps if one step would break a running request's TPOT SLO.
    if num_tokens > NEARLY_DONE_TOKENS:
        seconds *= max(math.ceil(seconds / (TPOT_SHARE * decode.strictest_tpot)), 1)
    # It may wait for half of a step that another prompt fills, and then share the next step with that prompt.
    full_step = decode.prefill_seconds(0, decode.capacity.max_num_batched_tokens)
    return seconds, min(load.queued_seconds, 1.5 * full_step, 1.5 * decode.strictest_tpot)
