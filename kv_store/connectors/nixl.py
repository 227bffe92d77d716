"""Moves blocks with NIXL, as one-sided reads of the source's pool: by RDMA, shared memory or TCP, as UCX chooses."""

import asyncio
import base64
import os
from contextlib import AbstractContextManager, nullcontext

from common_engine.kv_cache.memory import BlockMemory, KVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from common_engine.support.errors import StartupError, first_line
from common_engine.support.network import is_loopback
from kv_store.connectors.interface import STALL_SECONDS, AbandonedTransfer, TransferError
from kv_store.connectors.nixl_agent import NixlAgent, Region
from kv_store.connectors.tickets import Source, read_ticket, write_ticket
from kv_store.connectors.ucx_log import UcxLog

# NIXL reports no progress within a transfer, so each is small enough to end well inside the stall time.
_TRANSFER_BYTES = 64 << 20


class _NixlLease:
    def __init__(self, region: Region, shard: KVShard) -> None:
        self._shard = shard
        self._region = region._asdict() | {"metadata": base64.b64encode(region.metadata).decode()}

    async def offer(self, blocks: list[int], keys: list[bytes]) -> bytes:
        return write_ticket(self._shard, region=self._region, blocks=blocks)


class _NixlPull:
    def __init__(self, agent: NixlAgent, pool: KVCacheBuffer) -> None:
        self.unsettled: AbandonedTransfer | None = None
        self._agent, self._shard = agent, pool.shard
        self._batch = max(1, _TRANSFER_BYTES // pool.block_bytes)

    async def read(self, ticket: bytes, first: int, into: list[int]) -> None:
        for source in read_ticket(ticket, self._shard):
            if len(theirs := source.fields["blocks"][first : first + len(into)]) < len(into):
                raise TransferError("the source did not offer the blocks")
            for start in range(0, len(into), self._batch):
                await self._transfer(source, theirs[start : start + self._batch], into[start : start + self._batch])

    async def _transfer(self, source: Source, theirs: list[int], ours: list[int]) -> None:
        fields, part = source.fields["region"], source.part
        region = Region(**fields | {"metadata": base64.b64decode(fields["metadata"])})
        # NIXL pairs the two lists off, so both must be cut alike.
        by_head = source.shard.layers != self._shard.layers
        extents = source.shard.extents(theirs, part, by_head=by_head), self._shard.extents(ours, part, by_head=by_head)
        ended = asyncio.wrap_future(self._agent.read(region, *extents))
        ended.add_done_callback(lambda _: ended.exception())  # it may fail when nobody waits any more
        try:
            await asyncio.wait([ended], timeout=STALL_SECONDS)
        finally:
            # NIXL cannot cancel: a source that thaws still sends what it was asked for.
            self.unsettled = None if ended.done() else AbandonedTransfer(ours, ended)
        if self.unsettled:
            raise TransferError("the transfer stalled")
        ended.result()


class NixlConnector:
    _agent: NixlAgent

    def __init__(self, host: str) -> None:
        if is_loopback(host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")  # its errors reach the log as exceptions
        self._log = UcxLog()
        self._pool: KVCacheBuffer | None = None

    @property
    def transport(self) -> str:
        self._log.catch_up()
        return f"nixl over {self._log.read_transport}" if self._log.read_transport else "nixl"

    async def start(self, memory: BlockMemory) -> None:
        assert isinstance(memory, KVCacheBuffer)
        try:
            self._agent = await asyncio.to_thread(NixlAgent, memory)
        except Exception as error:
            self._log.catch_up()
            raise StartupError(f"NIXL cannot start ({first_line(error)}). Check the UCX_* variables.") from None
        self._pool = memory

    def lease(self) -> AbstractContextManager[_NixlLease]:
        assert self._pool
        return nullcontext(_NixlLease(self._agent.region, self._pool.shard))

    def pull(self) -> AbstractContextManager[_NixlPull]:
        assert self._pool
        return nullcontext(_NixlPull(self._agent, self._pool))

    async def close(self) -> None:
        if self._pool:
            await asyncio.to_thread(self._agent.stop)
