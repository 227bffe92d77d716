"""Keeps track of the batches' rows that are running on each node, and suspends them when live requests need it."""

from collections.abc import Callable, Sequence

from router.cluster.remote_node import RemoteNode
from router.placement.estimates import Placement
from router.placement.spare_capacity import SpareCapacity
from router.streams.generation import Stream


class BatchStreams:
    def __init__(self, tpot: float, suspend: Callable[[Stream, RemoteNode], None]) -> None:
        """`suspend` takes a stream off its node, and must `discard` it."""
        self.spare_capacity = SpareCapacity(tpot)
        self._suspend = suspend
        # Each decode node's streams are in the order of their placement.
        self._running: dict[RemoteNode, dict[Stream, Placement[RemoteNode]]] = {}

    def nodes_with_room(self, stream: Stream, nodes: Sequence[RemoteNode], now: float) -> list[RemoteNode]:
        num_choices = len(stream.output_token_ids)
        num_tokens = stream.request.num_prompt_tokens + max(map(len, stream.output_token_ids.values()))
        # A node that is in the prefill pool for now would only have the row moved away again.
        decode_pool = [node for node in nodes if node.auto_role != "prefill"] or nodes
        return [node for node in decode_pool if self.spare_capacity.has_room(node, num_choices, num_tokens, now)]

    def add(self, stream: Stream, placement: Placement[RemoteNode], now: float) -> None:
        self._running.setdefault(placement.decode, {})[stream] = placement
        self.spare_capacity.note_row(placement.decode, placement.prefill_estimate.compute_seconds, now)

    def discard(self, stream: Stream, node: RemoteNode) -> None:
        if stream in self._running.get(node, ()):
            del self._running[node][stream]
            if not self._running[node]:
                del self._running[node]

    def note_live_request(self, now: float) -> None:
        self.spare_capacity.note_live_request(now)
        self.yield_to_live_traffic(now)

    def yield_to_live_traffic(self, now: float) -> None:
        """The newest rows go first, since they have the least to lose."""
        for node in list(self._running):
            while node in self._running and self.spare_capacity.must_yield(node, now):
                self._suspend(next(reversed(self._running[node])), node)

    def preempt_for(self, placement: Placement[RemoteNode]) -> bool:
        """Suspends the rows that would delay a request with this placement. Returns whether there were any."""
        decode_ranks = {placement.decode, *placement.decode.dp_peers}
        in_the_way = [
            (stream, node)
            for node, streams in self._running.items()
            for stream, row_placement in streams.items()
            if node in decode_ranks
            or (not stream.has_output and row_placement.prefill is placement.prefill_estimate.node)
        ]
        for stream, node in in_the_way:
            self._suspend(stream, node)
        return bool(in_the_way)
