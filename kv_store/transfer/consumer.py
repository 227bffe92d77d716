"""The reading side of a lease: pulls each offer while the other node computes the next."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from typing import Any

import grpc

from common_engine.protocol import node_pb2 as pb
from common_engine.protocol import node_pb2_grpc as pb_grpc
from common_engine.protocol.membership import ClusterToken
from common_engine.protocol.rpc import credentials, open_channel
from kv_store.connectors.interface import STALL_SECONDS, Connector, Pull, TransferError
from kv_store.transfer.fetch_progress import FetchProgress
from kv_store.transfer.timing import BlockTime

# Keep-alives find a dead prefill node, and a stuck one says so. This bounds a queue that never moves.
_PREFILL_SILENCE_SECONDS = 300.0
_MOST_CHANNELS = 256


class KVConsumer:
    def __init__(self, connector: Connector, token: ClusterToken) -> None:
        self.block_time = BlockTime(0)
        self._connector = connector
        self._token = token
        self._channels: dict[str, grpc.aio.Channel] = {}  # the least recently used first

    async def from_cache(self, address: str, start: pb.LeaseStart, progress: FetchProgress) -> None:
        await self._borrow(address, lambda channel: pb_grpc.BlocksStub(channel).Lend, start, progress)

    async def from_prefill(self, address: str, start: pb.LeaseStart, progress: FetchProgress) -> None:
        await self._borrow(address, lambda channel: pb_grpc.PrefillStub(channel).Prefill, start, progress)

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    async def _borrow(
        self, address: str, method: Callable[[Any], Any], start: pb.LeaseStart, progress: FetchProgress
    ) -> None:
        call = method(self._channel(address))(metadata=credentials(self._token()))
        with self._connector.pull() as pull:
            try:
                await _read_lease(call, start, pull, progress, self.block_time)
            except (grpc.aio.AioRpcError, TimeoutError):
                self._channels.pop(address, None)  # or it would go on dialling a node that is gone
                raise
            finally:
                progress.unsettled = pull.unsettled
                call.cancel()

    def _channel(self, address: str) -> grpc.aio.Channel:
        channel = self._channels[address] = self._channels.pop(address, None) or open_channel(address)
        if len(self._channels) > _MOST_CHANNELS:
            # A channel closes once its last call has let go of it.
            del self._channels[next(iter(self._channels))]
        return channel


async def _read_lease(
    call: grpc.aio.StreamStreamCall, start: pb.LeaseStart, pull: Pull, progress: FetchProgress, block_time: BlockTime
) -> None:
    # A prefill node numbers blocks from the start of the prompt, and a cache from the first key that it was sent.
    computes = start.HasField("request")
    skipped, patience = (progress.position, _PREFILL_SILENCE_SECONDS) if computes else (0, STALL_SECONDS)
    wanted, read, confirmed, offer = progress.blocks, 0, 0, pb.Offer()
    called_at = time.monotonic()
    await _write(call, pb.LeaseCommand(start=start))
    while not offer.last or confirmed < read:
        async with asyncio.timeout(patience):
            update = await call.read()
        if not isinstance(update, pb.LeaseUpdate):
            raise TransferError("it ended the lease early")
        if update.HasField("blocks_confirmed"):
            count = min(update.blocks_confirmed, read) - confirmed
            progress.land(count, "prefill" if computes else "peer", offer.cached_tokens if computes else None)
            confirmed += count
            continue
        offer, offered_at = update.offer, time.monotonic()
        if computes and offer.last:
            progress.times.at_prefill += offered_at - called_at
            progress.times.queued_at_prefill += offer.queue_seconds
        if new := wanted[read : max(0, offer.blocks - skipped)]:
            await pull.read(offer.ticket, skipped + read, new)
            block_time.add(len(new), time.monotonic() - offered_at)
            read += len(new)
            # Had the lease lapsed during the read, the blocks could have been reused under it.
            await _write(call, pb.LeaseCommand(blocks_read=read))


async def _write(call: grpc.aio.StreamStreamCall, command: pb.LeaseCommand) -> None:
    with contextlib.suppress(asyncio.InvalidStateError):  # the call has ended, and the next read says why
        async with asyncio.timeout(STALL_SECONDS):
            await call.write(command)
