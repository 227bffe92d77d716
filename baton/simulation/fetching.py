"""A simulated fetch: from peers' pools, and then from a prefill node."""

from collections.abc import Callable
from functools import partial

from baton.simulation.clock import Clock
from baton.simulation.node import SimulatedNode
from common_engine.protocol.events import BlocksReady, Event, Fetch
from common_engine.protocol.request import Request

_CALL_SECONDS = 0.002


class Fetching:
    def __init__(self, clock: Clock, node: SimulatedNode, fetch: Fetch) -> None:
        self._clock = clock
        self._node = node
        self._fetch = fetch
        self._landed = 0  # counting those on their way
        self._link_free_at = clock.now
        self._prefill: SimulatedNode | None = None
        self._inner: Fetching | None = None
        self._ended = False

    def run(self, request: Request, peers: list[SimulatedNode], prefill: SimulatedNode | None) -> None:
        fetch = self._fetch
        for peer in peers:
            if count := len(peer.scheduler.pool.lookup(fetch.keys[fetch.first + self._landed :])):
                self._move(self._landed + count, None)
        if prefill and self._landed < len(fetch.blocks):
            self._after_link(partial(self._ask, prefill, request, [self._node, *peers]))
        else:
            self._after_link(self.end)

    def end(self) -> None:
        if self._ended:
            return
        self._ended = True
        if self._prefill:
            self._prefill.scheduler.abort(self._fetch.request_id)
            del self._prefill.listeners[self._fetch.request_id]
            if self._inner:
                self._inner.end()
            self._prefill.wake()
        self._node.scheduler.finish_fetch(self._fetch)
        self._node.wake()

    def _ask(self, prefill: SimulatedNode, request: Request, peers: list[SimulatedNode]) -> None:
        def on_event(event: Event) -> None:
            if isinstance(event, Fetch):
                self._inner = Fetching(self._clock, prefill, event)
                self._inner.run(request, [peer for peer in peers if peer is not prefill], None)
            elif isinstance(event, BlocksReady):
                self._move(len(event.blocks) - self._fetch.first, event.cached_tokens)
                if event.last:
                    self._after_link(self.end)

        self._prefill, hints = prefill, request.hints.for_prefill_node(self._fetch.waited)
        prefill.add(self._fetch.request_id, Request(self._fetch.tokens, None, hints=hints), on_event, fetch=True)

    def _move(self, landed: int, cached_tokens: int | None) -> None:
        if landed > self._landed:
            seconds = _CALL_SECONDS + (landed - self._landed) * self._node.capacity.peer_block_seconds
            self._landed, self._link_free_at = landed, max(self._link_free_at, self._clock.now) + seconds
            self._after_link(partial(self._node.scheduler.advance_fetch, self._fetch, landed, cached_tokens))

    def _after_link(self, action: Callable[[], None]) -> None:
        self._clock.at(max(self._link_free_at, self._clock.now), lambda: None if self._ended else action())
