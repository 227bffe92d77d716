"""A simulated KV fetch: from peers' caches, and then from a prefill node. It uses the engine as `KVFetcher` does."""

from collections.abc import Callable
from functools import partial

from baton.simulation.clock import Clock
from baton.simulation.node import SimulatedNode
from common_engine.kv_cache.spec import BlockAddress
from common_engine.protocol.events import BlocksReady, Event, Fetch
from common_engine.protocol.request import Request
from router.placement.estimates import KV_TRANSFER_CALL_SECONDS

# Simulated requests are numbered from 1, so no request has this id.
_PIN_ID = 0


class Fetching:
    def __init__(self, clock: Clock, node: SimulatedNode, fetch: Fetch) -> None:
        self._clock = clock
        self._node = node
        self._fetch = fetch
        self._kv_cache = node.engine.config.kv_cache
        self._prefix_length = fetch.num_local_blocks  # this counts the blocks that are still on their way
        self._link_free_at = clock.now
        self._prefill_node: SimulatedNode | None = None
        self._prefill_nodes_fetch: Fetching | None = None
        self._has_ended = False

    def run(self, request: Request, peers: list[SimulatedNode], prefill: SimulatedNode | None) -> None:
        for peer in peers:
            # A prefill node offers what it has cached anyway.
            if peer is not prefill:
                self._transfer_up_to(self._length_cached_on(peer), None)
        if prefill and self._prefix_length < len(self._fetch.block_keys):
            self._when_link_is_free(partial(self._ask_prefill_node, prefill, request, [self._node, *peers]))
        else:
            self._when_link_is_free(self.end)

    def end(self) -> None:
        if self._has_ended:
            return
        self._has_ended = True
        if self._prefill_node:
            self._prefill_node.abort(self._fetch.request_id)
            if self._prefill_nodes_fetch:
                self._prefill_nodes_fetch.end()
        self._node.engine.finish_fetch(self._fetch)
        self._node.wake()

    def _ask_prefill_node(self, prefill_node: SimulatedNode, request: Request, peers: list[SimulatedNode]) -> None:
        def on_event(event: Event) -> None:
            if isinstance(event, Fetch):
                self._prefill_nodes_fetch = Fetching(self._clock, prefill_node, event)
                self._prefill_nodes_fetch.run(request, [peer for peer in peers if peer is not prefill_node], None)
            elif isinstance(event, BlocksReady):
                # Where a model has windows, a prefix is of use only with the window at its end, which comes last.
                if event.is_last:
                    length = len(self._fetch.block_keys)
                else:
                    length = len(event.block_ids) // self._kv_cache.num_prefix_groups
                is_usable = event.is_last or not self._kv_cache.window_groups
                self._transfer_up_to(length, event.num_cached_tokens, is_usable=is_usable)
                if event.is_last:
                    self._when_link_is_free(self.end)

        self._prefill_node = prefill_node
        prefill_request = request.for_prefill_node(self._fetch.token_ids, self._fetch.queue_seconds)
        prefill_node.add(self._fetch.request_id, prefill_request, on_event, self._prefix_length)

    def _length_cached_on(self, peer: SimulatedNode) -> int:
        """Returns the length in blocks of the longest prefix that this node could have with the peer's help."""
        kv_cache = self._kv_cache

        def count_cached(addresses: list[BlockAddress]) -> int:
            keys = [kv_cache.key_in_group(self._fetch.block_keys[index], group) for group, index in addresses]
            offer = peer.engine.pin_cached_blocks(_PIN_ID, keys)
            peer.engine.abort_request(_PIN_ID)
            return len(offer.block_ids)

        start = self._prefix_length
        end = (
            start
            + count_cached(kv_cache.prefix_blocks(start, len(self._fetch.block_keys))) // kv_cache.num_prefix_groups
        )
        window = kv_cache.window_blocks(start, end)
        return end if count_cached(window) == len(window) else start

    def _transfer_up_to(self, length: int, num_cached_at_prefill: int | None, *, is_usable: bool = True) -> None:
        if length <= self._prefix_length:
            return
        seconds = (
            KV_TRANSFER_CALL_SECONDS + (length - self._prefix_length) * self._node.costs.capacity.peer_block_seconds
        )
        self._prefix_length = length
        self._link_free_at = max(self._link_free_at, self._clock.now) + seconds
        if is_usable:
            advance = partial(self._node.engine.advance_fetch, self._fetch, length, num_cached_at_prefill)
            self._when_link_is_free(advance)

    def _when_link_is_free(self, action: Callable[[], None]) -> None:
        def run_unless_ended() -> None:
            if not self._has_ended:
                action()

        self._clock.at(max(self._link_free_at, self._clock.now), run_unless_ended)
