"""Places a request: chooses its nodes, applies admission control, and reserves its load on those nodes.

The router and the simulator both use it, so it does no I/O and reads no clock.
"""

import dataclasses
import random
from collections.abc import Sequence
from typing import Generic

from common_engine.protocol.request import BACKGROUND_TENANT, SchedulingHints
from common_engine.scheduler.backlog import QueuedPrefill
from router.placement.admission import MAX_SLO_RATIO, Admission, Overloaded
from router.placement.encoding import reserve_encoding
from router.placement.estimates import NodeT, Placement, PlacementRequest
from router.placement.policy import PlacementPolicy
from router.placement.prefix_index import StoreIndex
from router.placement.rate_estimator import RateEstimator

_INITIAL_OUTPUT_TOKENS = 256
_OUTPUT_LENGTH_WINDOW = 100
_ARRIVAL_RATE_SECONDS = 2.0

_MIN_ENFORCED_TPOT_STEPS = 3


class Placer:
    def __init__(self, store: StoreIndex | None = None, seed: int | None = None) -> None:
        self.output_length = OutputLengthEstimator()
        self.policy = PlacementPolicy(store, seed)
        self.admission = Admission()
        self._arrival_rate = RateEstimator(_ARRIVAL_RATE_SECONDS)
        self._rng = random.Random(seed)

    def place(
        self,
        request: PlacementRequest,
        decode_nodes: Sequence[NodeT],
        prefill_nodes: Sequence[NodeT],
        cache_only_nodes: Sequence[NodeT],
        now: float,
    ) -> "LoadReservation[NodeT]":
        """Raises `Overloaded` if the request is shed. `cache_only_nodes` take no work, but can send cached blocks.

        A node that can change its role is in both of the first two lists.
        """
        decode_pool = [node for node in decode_nodes if node.auto_role != "prefill"]
        prefill_pool = [node for node in prefill_nodes if node.auto_role != "decode"]
        if not decode_pool:
            decode_pool = list(decode_nodes)
            prefill_pool = [node for node in prefill_pool if node not in decode_pool]
        # A batch's row has waited for spare capacity, so it needs no admission, and is no part of the live load.
        is_batch_request = request.tenant == BACKGROUND_TENANT
        if not is_batch_request:
            arrival_rate = self._arrival_rate.count(request.num_choices, now)
            request = dataclasses.replace(request, arrival_rate=arrival_rate / len(decode_pool))
            request = self.admission.set_margins(request, len(decode_pool), len(prefill_pool), now)
        placement = self.policy.choose(request, decode_pool, prefill_pool, cache_only_nodes, now)
        if not request.is_resumed and not is_batch_request:
            if placement.slo_ratio > request.max_slo_ratio:
                placement = self._place_on_idle_prefill_node(request, decode_nodes, cache_only_nodes, now) or placement
            self._check_admission(request, placement, len(decode_pool), now)
        return LoadReservation(request, placement, self.admission, reservation_id=self._rng.getrandbits(63), now=now)

    def has_room(self, request: PlacementRequest, decode_nodes: Sequence[NodeT], source: NodeT, now: float) -> bool:
        """Whether a stream could move from `source` to one of these nodes at once, and keep to its TPOT SLO there."""
        placement = self.policy.choose(request, decode_nodes, [], [source], now)
        max_tpot = MAX_SLO_RATIO * min(request.tpot, placement.decode.strictest_tpot)
        return placement.tpot <= max_tpot and not placement.waits_for_room

    def observe_ttft(self, tenant: str, seconds: float, limit: float, now: float) -> None:
        """Reports an admitted request's real TTFT and its SLO, from which admission control adjusts its margin."""
        self.admission.observe_ttft(tenant, seconds, limit, now)

    def _check_admission(
        self, request: PlacementRequest, placement: Placement[NodeT], num_decode_nodes: int, now: float
    ) -> None:
        try:
            self.admission.check(request, placement, num_decode_nodes, now)
        except Overloaded as refusal:
            prefill = placement.prefill_estimate
            if refusal.code == "tpot_slo" or placement.waits_for_room:
                placement.decode.load.shed_output_tokens += request.num_choices * request.expected_output_tokens
            elif prefill.compute_seconds < request.ttft_budget:
                prefill.node.load.shed_prefill_seconds += prefill.compute_seconds
            raise

    def _place_on_idle_prefill_node(
        self, request: PlacementRequest, decode_nodes: Sequence[NodeT], cache_only_nodes: Sequence[NodeT], now: float
    ) -> Placement[NodeT] | None:
        """Returns a placement that meets the SLOs on a node that is in the prefill pool, but can decode too."""
        idle = [node for node in decode_nodes if node.auto_role == "prefill" and not node.has_queued_prompts]
        if not idle:
            return None
        placement = self.policy.choose(request, idle, [], [*decode_nodes, *cache_only_nodes], now)
        return placement._replace(reason="idle_prefill_node") if placement.slo_ratio <= request.max_slo_ratio else None


class OutputLengthEstimator:
    """Predicts output lengths by a moving average, since `max_tokens` is usually far above what is generated."""

    def __init__(self) -> None:
        self.mean = float(_INITIAL_OUTPUT_TOKENS)
        self._num_samples = 1

    def estimate(self, at_least: int, at_most: int, num_done: int = 0) -> float:
        """Returns the number of tokens after the first `num_done`. An output that is long already tends to go on."""
        length = max(self.mean, num_done + self.mean / 2, at_least)
        return max(min(length, at_most) - num_done, 1)

    def observe(self, num_tokens: int) -> None:
        self._num_samples = min(self._num_samples + 1, _OUTPUT_LENGTH_WINDOW)
        self.mean += (num_tokens - self.mean) / self._num_samples


class LoadReservation(Generic[NodeT]):
    """Counts a request in its nodes' load and its tenant's usage, from its placement until its last choice ends.

    Later placements thus see the request at once, without waiting for the nodes' next reports.
    """

    def __init__(
        self,
        request: PlacementRequest,
        placement: Placement[NodeT],
        admission: Admission,
        *,
        reservation_id: int,
        now: float,
    ) -> None:
        decode = placement.decode
        prefill = placement.prefill_estimate
        # Other prompts may overtake this one only while that leaves time for all that follows its prefill.
        prefill_budget = MAX_SLO_RATIO * request.ttft_limit(prefill.compute_seconds) - (
            placement.ttft - prefill.latency
        )
        self.placement = placement
        self.num_choices = request.num_choices  # These have not ended yet.
        self.hints = SchedulingHints(
            ttft=prefill_budget,
            tpot=_enforced_tpot(request, placement),
            sort_delay=prefill.sort_delay,
            reservation_id=reservation_id,
            cached_tokens=prefill.num_cached_tokens,
            remote_prefill=placement.prefill is not None,
            tenant=request.tenant,
            tenant_weight=request.tenant_weight,
        )
        self._admission = admission
        self._tenant = request.tenant
        self._num_context_tokens = request.num_choices * request.num_tokens
        self._is_queued = True

        decode.load.add_sequences(request.num_choices, self._num_context_tokens, self.hints.tpot)
        decode.load.add_unstarted(request.num_choices, first_token_at=now + placement.ttft)
        entry = QueuedPrefill(
            priority=request.priority,
            sort_time=now + prefill.sort_delay,
            deadline=now + prefill_budget,
            seconds=prefill.compute_seconds,
            reservation_id=reservation_id,
        )
        prefill.node.load.enqueue(entry)

        # The tenant is charged for the prefill, and for each choice's slot in the batch while it decodes.
        slot_seconds = request.num_choices * request.expected_output_tokens * placement.tpot
        node_seconds = prefill.compute_seconds + slot_seconds / decode.capacity.max_num_seqs
        self._node_seconds_per_choice = node_seconds / request.num_choices
        admission.add_usage(
            request.tenant,
            num_sequences=request.num_choices,
            node_seconds=node_seconds,
            prefill_seconds=prefill.compute_seconds,
        )

        reserve_encoding(prefill.node, request.media, prefill.num_cached_tokens, now)
        decode.adapters.expect(request.adapter, now)
        prefill.node.adapters.expect(request.adapter, now)
        self._keys = request.keys(decode) if request.uses_caches else ()
        self._blocks_due = {decode.cache: now + placement.ttft}
        # In an aggregated placement, this replaces the decode node's entry.
        self._blocks_due[prefill.node.cache] = now + prefill.latency
        for cache, due in self._blocks_due.items():
            cache.expect(self._keys, due)

    @property
    def has_output(self) -> bool:
        return not self._is_queued

    def add_tokens(self, num_tokens: int) -> None:
        """Counts output tokens. The first one shows that the prefill is over."""
        if self._is_queued:
            self._leave_queue()
        self._num_context_tokens += num_tokens
        self.placement.decode.load.add_context(num_tokens)

    def end_choices(self, num_ended: int) -> None:
        """Releases the load of choices that have finished or were aborted."""
        if self._is_queued:
            # The request was aborted before its first token, so its blocks will not be cached.
            for cache, due in self._blocks_due.items():
                cache.retract(self._keys, due)
            self._leave_queue()
        num_tokens = self._num_context_tokens * num_ended // max(self.num_choices, 1)
        self.num_choices -= num_ended
        self._num_context_tokens -= num_tokens
        self.placement.decode.load.add_sequences(-num_ended, -num_tokens, self.hints.tpot)
        node_seconds = num_ended * self._node_seconds_per_choice
        self._admission.add_usage(self._tenant, num_sequences=-num_ended, node_seconds=-node_seconds)

    def _leave_queue(self) -> None:
        self._is_queued = False
        prefill = self.placement.prefill_estimate
        self.placement.decode.load.add_unstarted(-self.num_choices)
        prefill.node.load.dequeue(self.hints.reservation_id)
        self._admission.add_usage(self._tenant, prefill_seconds=-prefill.compute_seconds)


def _enforced_tpot(request: PlacementRequest, placement: Placement[NodeT]) -> float:
    """Returns the TPOT SLO that the decode node protects for this request.

    An SLO close to one step's time would keep all other work off the node. So one that a tenant chose, or that will be
    missed anyway, is loosened to a few steps.
    """
    is_set_by_tenant = bool(request.tenant) and request.has_custom_tpot
    if not is_set_by_tenant and placement.tpot <= request.tpot:
        return request.tpot
    step_alone = placement.decode.decode_step_seconds(1, request.num_tokens, share=0)
    return max(request.tpot, _MIN_ENFORCED_TPOT_STEPS * step_alone)
