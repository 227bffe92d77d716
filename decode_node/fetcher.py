"""Fills a sequence's blocks from a prefill node, pulling each chunk while the next is computed."""

import asyncio
import logging
from functools import partial

import grpc

from common_engine.node.engine_thread import EngineThread
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.events import Fetch
from common_engine.protocol.request import Request
from common_engine.protocol.rpc import credentials, describe, open_channel
from common_engine.protocol.wire import encode_request
from common_engine.scheduling.scheduler import Scheduler
from kv_store.connectors.interface import BlockReader, TransferError

log = logging.getLogger("baton.decode")

# Keep-alives find a dead peer much sooner. This bounds a live one that makes no progress.
_SILENCE_SECONDS = 300.0
_MOST_CHANNELS = 256


class Fetcher:
    def __init__(self, reader: BlockReader, token: str) -> None:
        self.bytes_received = 0
        self.failures = 0
        self._reader = reader
        self._credentials = credentials(token)
        self._channels: dict[str, grpc.aio.Channel] = {}  # the least recently used first

    def start(self, engine: EngineThread, fetch: Fetch, request: Request, address: str) -> asyncio.Task[None]:
        """However the task ends, the engine hears of it, and only once nothing more can be written."""

        def finish(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()):
                self.failures += 1
                log.warning(f"Computing a prompt here, as the prefill node at {address} failed: {describe(error)}")
            engine.send(lambda scheduler: scheduler.finish_fetch(fetch))

        task = asyncio.create_task(self._fetch(engine, fetch, request, address))
        task.add_done_callback(finish)
        return task

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    async def _fetch(self, thread: EngineThread, fetch: Fetch, request: Request, address: str) -> None:
        engine = thread.engine
        tokens = (fetch.first + len(fetch.blocks)) * engine.scheduler.config.block_size
        whole_blocks = Request(request.prompt[:tokens], None, request.priority, request.cache_salt)
        start = pb.PrefillStart(request=encode_request(whole_blocks), fingerprint=engine.fingerprint)
        call = pb_grpc.PrefillStub(self._channel(address)).Prefill(metadata=self._credentials)
        try:
            await _write(call, pb.PrefillCommand(start=start))
            read = confirmed = cached = 0
            async with self._reader.pull(engine.memory) as pull:
                while confirmed < len(fetch.blocks):
                    update = await _read(call)
                    if update.HasField("blocks_confirmed"):
                        confirmed = min(update.blocks_confirmed, read)
                        thread.send(
                            partial(Scheduler.advance_fetch, fetch=fetch, landed=confirmed, cached_at_source=cached)
                        )
                    elif new := fetch.blocks[read : max(0, update.offer.blocks - fetch.first)]:
                        await pull.read(update.offer.ticket, fetch.first + read, new)
                        read += len(new)
                        self.bytes_received += len(new) * engine.memory.block_bytes
                        cached = update.offer.cached_tokens
                        # Had the lease lapsed during the read, the blocks could have been reused under it.
                        await _write(call, pb.PrefillCommand(blocks_read=read))
        finally:
            call.cancel()

    def _channel(self, address: str) -> grpc.aio.Channel:
        channel = self._channels[address] = self._channels.pop(address, None) or open_channel(address)
        if len(self._channels) > _MOST_CHANNELS:
            # A channel closes once its last call has let go of it.
            del self._channels[next(iter(self._channels))]
        return channel


async def _write(call: grpc.aio.StreamStreamCall, command: pb.PrefillCommand) -> None:
    try:
        await call.write(command)
    except asyncio.InvalidStateError:
        raise TransferError(await call.details()) from None


async def _read(call: grpc.aio.StreamStreamCall) -> pb.PrefillUpdate:
    async with asyncio.timeout(_SILENCE_SECONDS):
        update = await call.read()
    if not isinstance(update, pb.PrefillUpdate):
        raise TransferError("it ended the lease early")
    return update
