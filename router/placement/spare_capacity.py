"""Decides when a batch's row may run on a decode node, and when it must yield to live requests.

A node with no live traffic is nearly filled. Beside live traffic, rows may use only part of the TPOT SLO, and of the
time for prefill. The limits for yielding are wider than those for starting, so that a row is not suspended at once.
It does no I/O and reads no clock.
"""

import math
import weakref

from common_engine.protocol.request import LIVE_TRAFFIC_SECONDS
from router.placement.node_view import NodeView

# These are shares of the batch's sequences and of the KV cache.
_MAX_OCCUPANCY_TO_START = 0.75
_MAX_OCCUPANCY = 0.9
# These are shares of the TPOT SLO that a step of decodes may take.
_MAX_TPOT_SHARE_TO_START = 0.5
_MAX_TPOT_SHARE = 0.7
# With no TPOT SLO, this many steps of a lone sequence stand in for one.
_DEFAULT_TPOT_IN_STEPS = 4
# Beside live traffic, the prefill of rows may take this share of a node's time.
_MAX_PREFILL_SHARE = 0.25
# With no live traffic, a node may have this much prefill ahead of it, in rows and in seconds.
_MAX_UNSTARTED_ROWS = 32
_MAX_QUEUED_SECONDS = 1.0


class SpareCapacity:
    def __init__(self, tpot: float) -> None:
        self.tpot = tpot
        self._last_live_request_at = -math.inf
        self._next_row_at = weakref.WeakKeyDictionary[NodeView, float]()

    def note_live_request(self, now: float) -> None:
        """The nodes report live traffic too, from every router, but only when they are next polled."""
        self._last_live_request_at = now

    def note_row(self, node: NodeView, prefill_seconds: float, now: float) -> None:
        self._next_row_at[node] = now + prefill_seconds / _MAX_PREFILL_SHARE

    def has_room(self, node: NodeView, num_sequences: int, num_tokens: int, now: float) -> bool:
        load = node.load
        if self._has_live_traffic(node, now):
            if now < self._next_row_at.get(node, now) or node.has_queued_prompts or load.num_own_unstarted:
                return False
            step_seconds = node.decode_step_seconds(num_sequences, num_sequences * num_tokens)
            if load.num_sequences and step_seconds > _MAX_TPOT_SHARE_TO_START * self._tpot_limit(node):
                return False
        elif load.num_own_unstarted >= _MAX_UNSTARTED_ROWS or load.queued_seconds > _MAX_QUEUED_SECONDS:
            return False
        return not load.num_sequences or _occupancy(node, num_sequences, num_tokens) <= _MAX_OCCUPANCY_TO_START

    def must_yield(self, node: NodeView, now: float) -> bool:
        """Whether one of the node's rows must be suspended."""
        if node.load.num_sequences <= 1 or not self._has_live_traffic(node, now):
            return False
        is_too_slow = node.decode_step_seconds() > _MAX_TPOT_SHARE * self._tpot_limit(node)
        return is_too_slow or _occupancy(node, 0, 0) > _MAX_OCCUPANCY

    def _has_live_traffic(self, node: NodeView, now: float) -> bool:
        if now - self._last_live_request_at < LIVE_TRAFFIC_SECONDS:
            return True
        return any(rank.has_live_traffic for rank in (node, *node.dp_peers))

    def _tpot_limit(self, node: NodeView) -> float:
        limit = min(self.tpot, node.strictest_tpot)
        return limit if limit < math.inf else _DEFAULT_TPOT_IN_STEPS * node.decode_step_seconds(1, share=0)


def _occupancy(node: NodeView, extra_sequences: int, extra_tokens: int) -> float:
    num_sequences = node.load.num_sequences + extra_sequences
    mean_context = (node.load.num_context_tokens + extra_tokens) / num_sequences
    return num_sequences / min(node.capacity.max_num_seqs, node.capacity.num_sequences_that_fit(mean_context))
