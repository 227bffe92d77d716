"""Gets a media item's embeddings from the encoder cache, from another node or from this node's encoder, in that order.

It also serves them to other nodes. They move through a connector of their own, under a lease, just as KV blocks do.
"""

import asyncio
import contextlib
import logging
import weakref
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc

from common_engine.config import EncoderCacheSettings
from common_engine.kv_cache.encoder_cache import EncoderCache
from common_engine.media_encoder.interface import MediaEncoder
from common_engine.node.cache_log import CacheLog
from common_engine.node.encoder_runner import EncoderRunner
from common_engine.node.engine_client import EngineClient
from common_engine.node.service import Service
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.block_keys import Tier
from common_engine.protocol.media import Embeddings, MediaItem, embeddings_key
from common_engine.protocol.membership import ClusterToken
from common_engine.protocol.rpc import credentials, describe, is_invalid_request, open_channel
from common_engine.protocol.wire import decode_media_item, encode_media_item
from common_engine.support.errors import RequestError
from kv_store.connectors.interface import STALL_SECONDS, KVConnector, Pull, TransferError
from kv_store.threads import run_to_completion
from kv_store.transfer.consumer import read_update, write_command

log = logging.getLogger("baton.media")

# Keep-alives find a dead node. This only bounds the wait behind another node's queue.
_ENCODE_SECONDS = 300.0


class EncoderCacheService(Service):
    """It does nothing in a node whose model takes no media."""

    _cache: EncoderCache
    _address: str

    def __init__(
        self,
        settings: EncoderCacheSettings,
        make_connector: Callable[[], KVConnector],
        connector_name: str,
        token: ClusterToken,
        *,
        encodes_for_others: bool,
    ) -> None:
        """With `encodes_for_others`, it loads the encoder at the start. Otherwise it offers only what it has cached."""
        self._settings = settings
        self._make_connector = make_connector
        self._connector_name = connector_name
        self._token = token
        self._encodes_for_others = encodes_for_others
        self._runner: EncoderRunner | None = None
        self._connector: KVConnector | None = None
        self._copy_thread = ThreadPoolExecutor(1, "encoder-cache")
        # The sequences that need an item get it one after the other, and share one copy for as long as any holds it.
        self._locks = weakref.WeakValueDictionary[bytes, asyncio.Lock]()
        self._copies = weakref.WeakValueDictionary[bytes, Embeddings]()
        self._cache_log = CacheLog()
        self._counters = pb.Load()
        self._num_leases = 0

    @property
    def is_idle(self) -> bool:
        return not self.num_queued_items and not self._num_leases

    @property
    def num_queued_items(self) -> int:
        return self._runner.num_items if self._runner else 0

    def check_health(self) -> None:
        if self._runner:
            self._runner.check_health()

    def register(self, server: grpc.aio.Server) -> None:
        pb_grpc.add_EncodeServicer_to_server(self, server)

    async def start(self, engine: EngineClient, address: str) -> None:
        if engine.media_encoder:
            # Until an item has been encoded, the encoder is taken to do arithmetic as fast as the language model.
            seconds_per_token = engine.media_encoder.config.cost_in_tokens * engine.step_time().per_token_in_bulk
            await self.open(engine.media_encoder, address, seconds_per_token)

    async def open(self, encoder: MediaEncoder, address: str, seconds_per_token: float = 0) -> None:
        """This is `start` for a node that has no engine."""
        self._address = address
        self._cache = EncoderCache(self._settings.encoder_cache_bytes(encoder.bytes_per_token), encoder.bytes_per_token)
        self._connector = self._make_connector()
        await self._connector.start(self._cache.memory)
        runner = EncoderRunner(encoder, seconds_per_token, self._store)
        # An encoder without weights takes no memory, so nothing is gained by making the first request wait for it.
        if self._encodes_for_others or not encoder.config.num_params:
            await runner.load()
        self._runner = runner

    def add_status(self, status: pb.NodeStatus, request: pb.StatusRequest) -> None:
        if self._runner is None:
            return
        status.load.MergeFrom(self._counters)
        status.load.media_encoded = self._runner.num_encoded
        status.encoder.identity = self._runner.encoder.identity
        status.encoder.seconds_per_token = self._runner.seconds_per_token
        status.encoder.queued_tokens = self._runner.num_tokens
        if request.HasField("encoder_cache_events_seen"):
            self._cache_log.write_update(status.encoder.cache, request.encoder_cache_events_seen)

    async def close(self) -> None:
        if self._connector:
            await self._connector.close()

    async def get(self, item: MediaItem, cache_salt: str, sources: Sequence[str]) -> Embeddings:
        """`sources` are the addresses of nodes to ask, where "" stands for none. It raises only `RequestError`."""
        assert self._runner
        key = embeddings_key(self._runner.encoder.identity, cache_salt, item)
        async with self._locks.setdefault(key, asyncio.Lock()):
            embeddings = self._copies.get(key)
            if embeddings is None:
                embeddings = await self._obtain(key, item, cache_salt, sources)
                self._copies[key] = embeddings
            else:
                self._counters.media_from_cache += 1
            return embeddings

    async def _obtain(self, key: bytes, item: MediaItem, cache_salt: str, sources: Sequence[str]) -> Embeddings:
        assert self._runner
        with self._holding(self._cache.retain(key, item.num_embeddings)) as block_ids:
            if block_ids:
                self._counters.media_from_cache += 1
                return await self._read(block_ids, item)
        for address in dict.fromkeys(sources):
            if address in ("", self._address) or key in self._runner:
                continue
            try:
                return await self._fetch(address, key, item, cache_salt)
            except (grpc.aio.AioRpcError, asyncio.InvalidStateError, TransferError, TimeoutError) as error:
                if is_invalid_request(error):
                    raise RequestError(describe(error), "messages") from None
                self._counters.media_fetch_failures += 1
                log.warning(
                    f"Cannot get embeddings from the node at {address}, and going on without it: {describe(error)}"
                )
        return await self._runner.encode(key, item, cache_salt)

    async def Encode(self, commands: AsyncIterator[pb.LeaseCommand], context: Any) -> None:
        commands = aiter(commands)
        start = (await anext(commands, pb.LeaseCommand())).start
        self._num_leases += 1
        try:
            await self._serve_lease(start, commands, context)
        except RequestError as error:
            code = grpc.StatusCode.INVALID_ARGUMENT if error.status == 400 else grpc.StatusCode.INTERNAL
            await context.abort(code, str(error))
        except TransferError as error:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(error))
        finally:
            self._num_leases -= 1

    async def _serve_lease(self, start: pb.LeaseStart, commands: AsyncIterator[pb.LeaseCommand], context: Any) -> None:
        if self._runner is None or self._connector is None:
            raise TransferError("it has no encoder, or is still starting")
        if (start.encoder_identity, start.connector) != (self._runner.encoder.identity, self._connector_name):
            raise TransferError("its weights, its dtype or its connector differs")
        item = decode_media_item(start.media_item)
        key = embeddings_key(self._runner.encoder.identity, start.cache_salt, item)
        retained = self._cache.retain(key, item.num_embeddings)
        if retained:
            self._counters.media_from_cache += 1
        elif self._encodes_for_others or key in self._runner:
            await self._runner.encode(key, item, start.cache_salt)
            retained = self._cache.retain(key, item.num_embeddings)
        with self._holding(retained) as block_ids, self._connector.lease() as lease:
            if not block_ids:
                raise TransferError("its encoder cache does not hold them (--encoder-cache-size)")
            ticket = await lease.offer(block_ids, self._cache.block_keys(key, len(block_ids)))
            await context.write(pb.LeaseUpdate(offer=pb.Offer(blocks=len(block_ids), ticket=ticket, last=True)))
            async for command in commands:
                await context.write(pb.LeaseUpdate(blocks_confirmed=command.blocks_read))

    async def _fetch(self, address: str, key: bytes, item: MediaItem, cache_salt: str) -> Embeddings:
        assert self._runner
        assert self._connector
        start = pb.LeaseStart(
            media_item=encode_media_item(item),
            cache_salt=cache_salt,
            encoder_identity=self._runner.encoder.identity,
            connector=self._connector_name,
        )
        async with open_channel(address) as channel:
            call = pb_grpc.EncodeStub(channel).Encode(metadata=credentials(self._token()))
            offer = (await _exchange(call, pb.LeaseCommand(start=start), _ENCODE_SECONDS)).offer
            with self._holding(self._cache.allocate(item.num_embeddings)) as block_ids, self._connector.pull() as pull:
                if not block_ids:
                    raise TransferError("this node's encoder cache has no room for them (--encoder-cache-size)")
                try:
                    await pull.read(offer.ticket, 0, block_ids)
                finally:
                    self._quarantine_abandoned(pull)
                # The bytes count only once the producer has confirmed that the lease held while they were read.
                await _exchange(call, pb.LeaseCommand(blocks_read=len(block_ids)), STALL_SECONDS)
                self._cache.commit(key, block_ids)
                self._counters.media_from_peer += 1
                return await self._read(block_ids, item)

    def _quarantine_abandoned(self, pull: Pull) -> None:
        if abandoned := pull.abandoned:
            self._cache.block_pool.quarantine(abandoned.block_ids)
            abandoned.ended.add_done_callback(lambda _: self._cache.block_pool.end_quarantine(abandoned.block_ids))

    async def _store(self, key: bytes, embeddings: Embeddings) -> None:
        with self._holding(self._cache.allocate(len(embeddings))) as block_ids:
            if block_ids:
                await run_to_completion(self._copy_thread, partial(self._cache.write, block_ids, embeddings))
                self._cache.commit(key, block_ids)

    async def _read(self, block_ids: list[int], item: MediaItem) -> Embeddings:
        return await run_to_completion(self._copy_thread, partial(self._cache.read, block_ids, item.num_embeddings))

    @contextlib.contextmanager
    def _holding(self, block_ids: list[int] | None) -> Iterator[list[int] | None]:
        """Releases retained or allocated blocks at the end, and logs how the cache has changed for the routers."""
        try:
            yield block_ids
        finally:
            self._cache.block_pool.release(block_ids or [])
            for event in self._cache.block_pool.take_events():
                if event.kind != "released":
                    self._cache_log.note(event.key, Tier.POOL, is_present=event.kind != "evicted")


async def _exchange(call: grpc.aio.StreamStreamCall, command: pb.LeaseCommand, seconds: float) -> pb.LeaseUpdate:
    async with asyncio.timeout(seconds):
        await write_command(call, command, seconds)
        return await read_update(call)
