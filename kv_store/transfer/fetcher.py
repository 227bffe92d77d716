"""Fetches the KV that a sequence lacks: from swap, a peer's cache, the store and a prefill node, in that order.

It then gets the embeddings of any media that this KV does not cover.
"""

import asyncio
import dataclasses
import logging
import math
import time
from collections.abc import Awaitable
from dataclasses import dataclass, field

from common_engine.kv_cache.memory import BlockMemory
from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.events import CancelFetch, EncodeMedia, Event, Fetch, Token
from common_engine.protocol.request import Request
from common_engine.protocol.rpc import describe, is_invalid_request
from common_engine.protocol.wire import encode_request
from common_engine.support.errors import RequestError
from kv_store.transfer.consumer import KVConsumer, MeanBlockTime
from kv_store.transfer.encoder_cache_service import EncoderCacheService
from kv_store.transfer.fetch_progress import FetchProgress, FetchTimes
from kv_store.transfer.producer import transfer_fingerprint
from kv_store.transfer.tiers import CacheTiers

log = logging.getLogger("baton.kv")

# When a node dies, its streams all arrive at once. Only a few read at a time, so that the first ones resume soonest.
_MAX_CONCURRENT_READS = 8
_PEER_BACKOFF_SECONDS = 5.0
# Until transfers have been measured, they are taken to cost this many copies in memory.
_PEER_COST_IN_COPIES = 10
_STORE_COST_IN_COPIES = 30


@dataclass
class _RequestSources:
    """Where a request's KV may be found. A node that fails is removed, so it costs a request one failure at most."""

    request: Request
    peers: list[pb.Peer]
    prefill_address: str
    times: FetchTimes = field(default_factory=FetchTimes)
    tasks: dict[int, asyncio.Task[None]] = field(default_factory=dict)  # by choice
    encodings: dict[int, asyncio.Task[None]] = field(default_factory=dict)  # by choice


class KVFetcher(Service):
    _engine: EngineClient
    _address: str
    _store_block_time: MeanBlockTime

    def __init__(
        self, tiers: CacheTiers, consumer: KVConsumer, connector_name: str, encoder_cache: EncoderCacheService
    ) -> None:
        self._encoder_cache = encoder_cache
        self._tiers = tiers
        self._consumer = consumer
        self._connector_name = connector_name
        self._requests: dict[int, _RequestSources] = {}
        self._peer_reads = asyncio.Semaphore(_MAX_CONCURRENT_READS)
        self._store_reads = asyncio.Semaphore(_MAX_CONCURRENT_READS)
        self._peer_retry_times: dict[str, float] = {}  # of the peers that have just failed
        self._counters = pb.Load()

    async def start(self, engine: EngineClient, address: str) -> None:
        self._engine = engine
        self._address = address
        copy_seconds = await asyncio.to_thread(_time_block_copy, engine.memory)
        self._consumer.block_time = MeanBlockTime(_PEER_COST_IN_COPIES * copy_seconds)
        self._store_block_time = MeanBlockTime(_STORE_COST_IN_COPIES * copy_seconds)

    def add_request(self, request_id: int, request: Request, peers: list[pb.Peer], prefill_address: str = "") -> None:
        """`cancel` must follow."""
        other_peers = [peer for peer in peers if peer.address != self._address]
        self._requests[request_id] = _RequestSources(request, other_peers, prefill_address)

    def max_fetch_blocks(self, request_id: int) -> float:
        """Returns the length in blocks of the longest prefix that the request's sources might have."""
        sources = self._requests[request_id]
        if sources.prefill_address or self._tiers.swap is not None or self._tiers.store:
            return math.inf
        return max((peer.blocks for peer in sources.peers), default=0)

    def cancel(self, request_id: int, choice: int | None = None) -> None:
        """Stops one choice's fetch, or stops them all and forgets the request."""
        sources = self._requests.get(request_id)
        if sources is None:
            return
        if choice is None:
            del self._requests[request_id]
            for task in (*sources.tasks.values(), *sources.encodings.values()):
                task.cancel()
        elif choice in sources.tasks:
            sources.tasks[choice].cancel()

    def with_transfer_times(self, first_token: Token) -> Token:
        """Divides the wait that the scheduler saw into queueing and KV transfer."""
        times = self._requests[first_token.request_id].times
        queue_seconds = max(first_token.queue_seconds - times.total, 0) + times.queued_at_prefill
        transfer_seconds = max(times.total - times.at_prefill, 0)
        return dataclasses.replace(first_token, queue_seconds=queue_seconds, transfer_seconds=transfer_seconds)

    def on_events(self, events: list[Event]) -> None:
        for event in events:
            if isinstance(event, CancelFetch):
                self.cancel(event.request_id, event.choice)
            elif isinstance(event, Fetch):
                self._start_fetch(event)
            elif isinstance(event, EncodeMedia) and (sources := self._requests.get(event.request_id)):
                self._start_encoding(event, sources)

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        status.load.MergeFrom(self._counters)
        # Routers count a prefix's length in blocks, and each of those takes a block from every prefix group.
        num_prefix_groups = self._engine.config.kv_cache.num_prefix_groups
        status.capacity.peer_block_seconds = num_prefix_groups * self._consumer.block_time.seconds
        status.capacity.store_block_seconds = num_prefix_groups * self._store_block_time.seconds

    async def close(self) -> None:
        await self._consumer.close()

    def _start_fetch(self, fetch: Fetch) -> None:
        sources = self._requests.get(fetch.request_id)
        if sources is None:
            self._engine.finish_fetch(fetch)
            return
        progress = FetchProgress(self._engine, fetch, self._counters, sources.times)
        task = asyncio.create_task(self._fetch(progress, sources))
        sources.tasks[fetch.choice] = task
        # A callback runs even if the task is cancelled before it starts.
        task.add_done_callback(lambda _: progress.finish())

    def _start_encoding(self, event: EncodeMedia, sources: _RequestSources) -> None:
        task = asyncio.create_task(self._get_embeddings(event, sources))
        # A sequence that was preempted while it waited asks again.
        if earlier := sources.encodings.get(event.choice):
            earlier.cancel()
        sources.encodings[event.choice] = task

    async def _get_embeddings(self, event: EncodeMedia, sources: _RequestSources) -> None:
        request = sources.request
        addresses = {
            item.digest: address for item, address in zip(request.media, request.hints.media_sources, strict=False)
        }
        tasks = {}
        for item in event.items:
            # A decode node computes the prompt's last block. If that has a part of an item, the prefill node has it.
            candidates = [addresses.get(item.digest, ""), sources.prefill_address]
            tasks[item.digest] = asyncio.create_task(self._encoder_cache.get(item, request.cache_salt, candidates))
        try:
            await asyncio.gather(*tasks.values())
            self._engine.finish_encoding(event, {digest: task.result() for digest, task in tasks.items()})
        except RequestError as error:
            self._engine.finish_encoding(event, error)
        except Exception:
            log.exception("Cannot get a request's embeddings.")
            self._engine.finish_encoding(event, RequestError("The node failed on this request's media.", status=500))
        finally:
            for task in tasks.values():
                task.cancel()

    async def _fetch(self, progress: FetchProgress, sources: _RequestSources) -> None:
        start = time.monotonic()
        await self._from_caches(progress, sources)
        if sources.prefill_address and not progress.is_over:
            await self._from_prefill(progress, sources)
        if progress.usable_length < progress.prefix_length:
            await self._fetch_earlier_windows(progress, sources)
        may_be_stored_ungrouped = self._engine.config.kv_cache.grouping and self._engine.block_layout.is_uniform
        if self._tiers.store and may_be_stored_ungrouped and not progress.abandoned:
            async with self._store_reads:
                await self._attempt("the store", self._tiers.read_ungrouped_from_store(progress))
        progress.times.total += time.monotonic() - start

    async def _fetch_earlier_windows(self, progress: FetchProgress, sources: _RequestSources) -> None:
        """The prefix groups have blocks that lack their window. A peer or a lower tier may have an earlier window."""
        lengths = {peer.blocks for peer in sources.peers}
        lengths.add(await self._tiers.longest_prefix_with_windows(progress))
        for length in sorted(lengths, reverse=True):
            if progress.aim_at_shorter_prefix(length):
                await self._from_caches(progress, sources)

    async def _from_caches(self, progress: FetchProgress, sources: _RequestSources) -> None:
        await self._tiers.read_from_swap(progress)
        for peer in sources.peers.copy():
            # A prefill node offers what it has cached anyway, though only after the prompts that are ahead of this one.
            is_asked_later = peer.address == sources.prefill_address and not sources.request.resumed
            if progress.can_use_peer(peer) and not progress.is_over and not is_asked_later:
                await self._from_peer(progress, sources, peer)
        if self._tiers.store and not progress.is_over:
            async with self._store_reads:
                num_received = progress.num_received
                start = time.monotonic()
                await self._attempt("the store", self._tiers.read_from_store(progress))
                self._store_block_time.add(progress.num_received - num_received, time.monotonic() - start)

    async def _from_peer(self, progress: FetchProgress, sources: _RequestSources, peer: pb.Peer) -> None:
        async with self._peer_reads:
            now = time.monotonic()
            self._peer_retry_times = {address: at for address, at in self._peer_retry_times.items() if at > now}
            if peer.address in self._peer_retry_times:
                return
            start = self._lease_start()
            start.keys.extend(progress.missing_keys)
            read = self._consumer.read_cached(peer.address, start, progress)
            if not await self._attempt(f"the node at {peer.address}", read):
                self._peer_retry_times[peer.address] = time.monotonic() + _PEER_BACKOFF_SECONDS
                sources.peers = [other for other in sources.peers if other is not peer]

    async def _from_prefill(self, progress: FetchProgress, sources: _RequestSources) -> None:
        address = sources.prefill_address
        request = sources.request.for_prefill_node(progress.fetch.token_ids, progress.fetch.queue_seconds)
        start = self._lease_start()
        start.request.CopyFrom(encode_request(request))
        # The prefill node needs the leading blocks too, and can read them from this node.
        start.peers.append(pb.Peer(address=self._address, blocks=progress.usable_length))
        start.peers.extend(sources.peers)
        read = self._consumer.read_prefilled(address, start, progress)
        if not await self._attempt(f"the prefill node at {address}", read):
            sources.prefill_address = ""

    def _lease_start(self) -> pb.LeaseStart:
        return pb.LeaseStart(fingerprint=transfer_fingerprint(self._engine), connector=self._connector_name)

    async def _attempt(self, source: str, read: Awaitable[None]) -> bool:
        """Remote KV is only a cache, so a failure is counted and the missing blocks are computed instead."""
        try:
            await read
        except Exception as error:
            if is_invalid_request(error):
                # The request has a damaged image, which is no fault of the source. Asking for that image's embeddings
                # comes next, and fails the request with the cause.
                return True
            self._counters.kv_fetch_failures += 1
            log.warning(f"Cannot get KV from {source}, and going on without it: {describe(error)}")
            return False
        return True


def _time_block_copy(memory: BlockMemory) -> float:
    timings = []
    for _ in range(3):
        start = time.perf_counter()
        bytes(memory.read([0])[0])
        timings.append(time.perf_counter() - start)
    return min(timings)
