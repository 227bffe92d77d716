"""The KV consumer: reads another node's blocks under a lease, one offer while that node computes the next."""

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
from kv_store.connectors.interface import STALL_SECONDS, KVConnector, Pull, TransferError
from kv_store.transfer.fetch_progress import FetchProgress

# Keep-alives find a dead prefill node, and a stuck one says so. This only bounds a queue that never moves.
_PREFILL_SILENCE_SECONDS = 300.0
_MAX_CHANNELS = 256
# In the mean time per block, all earlier transfers together weigh as much as this many new blocks.
_MAX_HISTORY_BLOCKS = 256


class MeanBlockTime:
    """The recent mean time to transfer one block."""

    def __init__(self, initial_seconds: float) -> None:
        self.seconds = initial_seconds
        self._num_blocks = 1

    def add(self, num_blocks: int, seconds: float) -> None:
        if num_blocks:
            self.seconds = (self.seconds * self._num_blocks + seconds) / (self._num_blocks + num_blocks)
            self._num_blocks = min(self._num_blocks + num_blocks, _MAX_HISTORY_BLOCKS)


class KVConsumer:
    def __init__(self, connector: KVConnector, token: ClusterToken) -> None:
        self.block_time = MeanBlockTime(0)
        self._connector = connector
        self._token = token
        self._channels: dict[str, grpc.aio.Channel] = {}  # the least recently used comes first

    async def read_cached(self, address: str, start: pb.LeaseStart, progress: FetchProgress) -> None:
        """Reads the leading missing blocks that a peer has cached."""
        await self._read(address, lambda channel: pb_grpc.BlocksStub(channel).Lend, start, progress)

    async def read_prefilled(self, address: str, start: pb.LeaseStart, progress: FetchProgress) -> None:
        """Has a prefill node compute the prompt, and reads the missing blocks as they fill."""
        await self._read(address, lambda channel: pb_grpc.PrefillStub(channel).Prefill, start, progress)

    async def close(self) -> None:
        await asyncio.gather(*(channel.close() for channel in self._channels.values()))

    async def _read(
        self, address: str, method_of: Callable[[Any], Any], start: pb.LeaseStart, progress: FetchProgress
    ) -> None:
        method = method_of(self._channel(address))
        call = method(metadata=credentials(self._token()))
        with self._connector.pull() as pull:
            try:
                await self._read_offers(call, start, pull, progress)
            except (grpc.aio.AioRpcError, TimeoutError):
                # The channel is dropped, or it would go on dialling a node that is gone.
                self._channels.pop(address, None)
                raise
            finally:
                progress.abandoned = pull.abandoned
                call.cancel()

    def _channel(self, address: str) -> grpc.aio.Channel:
        channel = self._channels.pop(address, None) or open_channel(address)
        self._channels[address] = channel
        if len(self._channels) > _MAX_CHANNELS:
            # A channel closes once its last call has let go of it.
            del self._channels[next(iter(self._channels))]
        return channel

    async def _read_offers(
        self, call: grpc.aio.StreamStreamCall, start: pb.LeaseStart, pull: Pull, progress: FetchProgress
    ) -> None:
        """A block counts as received only once the producer has confirmed that the lease held while it was read."""
        is_prefill = start.HasField("request")
        # A peer's offer starts at the first key that it was sent.
        offset = progress.offset_in_prefill_offer if is_prefill else 0
        block_ids = progress.missing_block_ids
        num_read = 0
        num_confirmed = 0
        offer = pb.Offer()
        called_at = time.monotonic()
        await write_command(call, pb.LeaseCommand(start=start))
        while not offer.last or num_confirmed < num_read:
            async with asyncio.timeout(_PREFILL_SILENCE_SECONDS if is_prefill else STALL_SECONDS):
                update = await read_update(call)
            if update.HasField("blocks_confirmed"):
                num_new = min(update.blocks_confirmed, num_read) - num_confirmed
                num_confirmed += num_new
                if is_prefill:
                    progress.receive(num_new, "prefill", offer.cached_tokens)
                else:
                    progress.receive(num_new, "peer")
                continue
            offer = update.offer
            offered_at = time.monotonic()
            if is_prefill and offer.last:
                progress.times.at_prefill += offered_at - called_at
                progress.times.queued_at_prefill += offer.queue_seconds
            offered_block_ids = block_ids[num_read : max(0, offer.blocks - offset)]
            if offered_block_ids:
                await pull.read(offer.ticket, offset + num_read, offered_block_ids)
                self.block_time.add(len(offered_block_ids), time.monotonic() - offered_at)
                num_read += len(offered_block_ids)
                await write_command(call, pb.LeaseCommand(blocks_read=num_read))


async def read_update(call: grpc.aio.StreamStreamCall) -> pb.LeaseUpdate:
    update = await call.read()
    if not isinstance(update, pb.LeaseUpdate):
        raise TransferError("it ended the lease early")
    return update


async def write_command(
    call: grpc.aio.StreamStreamCall, command: pb.LeaseCommand, seconds: float = STALL_SECONDS
) -> None:
    # If the call has ended, the next read says why.
    with contextlib.suppress(asyncio.InvalidStateError):
        async with asyncio.timeout(seconds):
            await call.write(command)
