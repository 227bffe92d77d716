"""Fills the blocks that a sequence lacks: from swap, a peer's cache, the store and a prefill node, in that order."""

import asyncio
import dataclasses
import logging
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field
from typing import Any

from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import Event, Fetch, Recall, Token
from common_engine.protocol.request import Request
from common_engine.protocol.rpc import describe
from common_engine.protocol.wire import encode_request
from kv_store.transfer.consumer import KVConsumer
from kv_store.transfer.fetch_progress import FetchProgress
from kv_store.transfer.tiers import CacheTiers
from kv_store.transfer.timing import BlockTime, FetchTimes, copy_seconds

log = logging.getLogger("baton.kv")

# When a node dies, its streams all arrive at once. They take turns, so the first resume soonest.
_CACHE_READS_AT_ONCE = 8
_REST_SECONDS = 5.0
# Until they are measured, transfers are taken to cost this many bare copies.
_PEER_COPIES, _STORE_COPIES = 10, 30


@dataclass
class _Sources:
    """A node that fails is struck off, so it costs a request one failure at most."""

    request: Request
    peers: list[pb.Peer]
    prefill_address: str
    times: FetchTimes = field(default_factory=FetchTimes)
    tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)  # by choice


class KVFetcher(Service):
    _engine: EngineClient
    _address: str
    _store_time: BlockTime

    def __init__(self, tiers: CacheTiers, borrower: KVConsumer, connector_name: str) -> None:
        self._tiers = tiers
        self._borrower = borrower
        self._connector_name = connector_name
        self._requests: dict[int, _Sources] = {}
        self._peer_turns, self._store_turns = (asyncio.Semaphore(_CACHE_READS_AT_ONCE) for _ in range(2))
        self._resting: dict[str, float] = {}  # peers that have just failed, with the time of their next chance
        self._load = pb.Load()

    async def start(self, engine: EngineClient, address: str) -> None:
        self._engine, self._address = engine, address
        copy = copy_seconds(engine.engine.memory)
        self._borrower.block_time, self._store_time = BlockTime(_PEER_COPIES * copy), BlockTime(_STORE_COPIES * copy)

    def expect(self, request_id: int, request: Request, peers: list[pb.Peer], prefill_address: str = "") -> bool:
        """Returns whether there is anywhere to fetch from. `cancel` must follow."""
        others = [peer for peer in peers if peer.address != self._address]
        self._requests[request_id] = _Sources(request, others, prefill_address)
        return bool(others or prefill_address or self._tiers.swap is not None or self._tiers.store)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        """Of one choice, or of the whole request for good."""
        if sources := (self._requests.pop if choice is None else self._requests.get)(request_id, None):
            for task in (task for own, task in sources.tasks.items() if choice in (None, own)):
                task.cancel()

    def timed(self, token: Token) -> Token:
        """A first token, with the wait that the scheduler saw split into queueing and moving KV."""
        times = self._requests[token.request_id].times
        queue = max(token.queue_seconds - times.total, 0) + times.queued_at_prefill
        return dataclasses.replace(token, queue_seconds=queue, transfer_seconds=max(times.total - times.at_prefill, 0))

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, Recall):
                self.cancel(event.request_id, event.choice)
            elif isinstance(event, Fetch):
                self._begin(event)

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        status.load.MergeFrom(self._load)
        status.capacity.peer_block_seconds = self._borrower.block_time.seconds
        status.capacity.store_block_seconds = self._store_time.seconds

    async def close(self) -> None:
        await self._borrower.close()

    def _begin(self, fetch: Fetch) -> None:
        sources = self._requests.get(fetch.request_id)
        progress = FetchProgress(self._engine, fetch, self._load, sources.times if sources else FetchTimes())
        if sources:
            task = sources.tasks[progress.fetch.choice] = asyncio.create_task(self._fill(progress, sources))
            task.add_done_callback(lambda _: progress.finish())  # even if it is cancelled before it starts
        else:
            progress.finish()

    async def _fill(self, progress: FetchProgress, sources: _Sources) -> None:
        begun = time.monotonic()
        await self._tiers.fill_from_swap(progress)
        for peer in sources.peers.copy():
            # A prefill node offers what it has cached anyway, though only after the prompts ahead of this one.
            is_covered = peer.address == sources.prefill_address and not sources.request.resumed
            if peer.blocks > progress.position and not (progress.over or is_covered):
                await self._from_peer(progress, sources, peer)
        if self._tiers.store and not progress.over:
            async with self._store_turns:
                landed, asked_at = progress.landed, time.monotonic()
                await self._attempt("the store", self._tiers.fill_from_store(progress))
                self._store_time.add(progress.landed - landed, time.monotonic() - asked_at)
        if sources.prefill_address and not progress.over:
            await self._from_prefill(progress, sources)
        progress.times.total += time.monotonic() - begun

    async def _from_peer(self, progress: FetchProgress, sources: _Sources, peer: pb.Peer) -> None:
        async with self._peer_turns:
            self._resting = {address: until for address, until in self._resting.items() if until > time.monotonic()}
            if peer.address in self._resting:
                return
            work = self._borrower.from_cache(peer.address, self._lease_start(keys=progress.keys), progress)
            if not await self._attempt(f"the node at {peer.address}", work):
                self._resting[peer.address] = time.monotonic() + _REST_SECONDS
                sources.peers = [other for other in sources.peers if other is not peer]

    async def _from_prefill(self, progress: FetchProgress, sources: _Sources) -> None:
        address, request = sources.prefill_address, sources.request
        prompt = Request(
            progress.fetch.tokens,
            None,
            request.priority,
            request.cache_salt,
            resumed=request.resumed,
            adapter=request.adapter,
            hints=request.hints.for_prefill_node(progress.fetch.waited),
        )
        # The prefill node needs the leading blocks too, and can read them from here.
        peers = [pb.Peer(address=self._address, blocks=progress.position), *sources.peers]
        work = self._borrower.from_prefill(
            address, self._lease_start(request=encode_request(prompt), peers=peers), progress
        )
        if not await self._attempt(f"the prefill node at {address}", work):
            sources.prefill_address = ""

    def _lease_start(self, **fields: Any) -> pb.LeaseStart:
        return pb.LeaseStart(fingerprint=self._engine.engine.fingerprint, connector=self._connector_name, **fields)

    async def _attempt(self, source: str, work: Awaitable[None]) -> bool:
        try:
            await work
        except Exception as error:
            self._load.kv_fetch_failures += 1
            log.warning(f"Cannot get KV from {source}, and going on without it: {describe(error)}")
            return False
        return True
