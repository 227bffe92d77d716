"""Moves blocks with NIXL, as one-sided reads of the source's pool: by RDMA, shared memory or TCP, as UCX chooses."""

import asyncio
import base64
import json
import os
from contextlib import AbstractContextManager, nullcontext

from common_engine.engine import BlockMemory
from common_engine.errors import StartupError, first_line
from common_engine.network import is_loopback
from kv_store.connectors.interface import STALL_SECONDS, TransferError, Unsettled
from kv_store.connectors.nixl_agent import NixlAgent, Pool, nixl_package
from kv_store.connectors.ucx_log import UcxLog

# NIXL reports no progress within a transfer, so each is small enough to end well inside the stall time.
_TRANSFER_BYTES = 64 << 20


class _NixlLease:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool._asdict() | {"metadata": base64.b64encode(pool.metadata).decode()}

    async def offer(self, blocks: list[int], keys: list[bytes]) -> bytes:
        return json.dumps({"pool": self._pool, "blocks": blocks}).encode()


class _NixlPull:
    def __init__(self, agent: NixlAgent, block_bytes: int) -> None:
        self.unsettled: Unsettled | None = None
        self._agent = agent
        self._batch = max(1, _TRANSFER_BYTES // block_bytes)

    async def read(self, ticket: bytes, first: int, into: list[int]) -> None:
        offer = json.loads(ticket)
        source = Pool(**offer["pool"] | {"metadata": base64.b64decode(offer["pool"]["metadata"])})
        if len(theirs := offer["blocks"][first : first + len(into)]) < len(into):
            raise TransferError("the source did not offer the blocks")
        for start in range(0, len(into), self._batch):
            await self._transfer(source, theirs[start : start + self._batch], into[start : start + self._batch])

    async def _transfer(self, source: Pool, theirs: list[int], ours: list[int]) -> None:
        ended = asyncio.wrap_future(self._agent.read(source, theirs, ours))
        ended.add_done_callback(lambda _: ended.exception())  # it may fail when nobody waits any more
        try:
            await asyncio.wait([ended], timeout=STALL_SECONDS)
        finally:
            # NIXL cannot cancel: a source that thaws still sends what it was asked for.
            self.unsettled = None if ended.done() else Unsettled(ours, ended)
        if self.unsettled:
            raise TransferError("the transfer stalled")
        ended.result()


class NixlConnector:
    _agent: NixlAgent

    def __init__(self, host: str) -> None:
        nixl_package()
        if is_loopback(host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        os.environ.setdefault("NIXL_LOG_LEVEL", "FATAL")  # its errors reach the log as exceptions
        self._log = UcxLog()
        self._block_bytes = 0

    @property
    def transport(self) -> str:
        self._log.catch_up()
        return f"nixl over {self._log.read_transport}" if self._log.read_transport else "nixl"

    async def start(self, memory: BlockMemory) -> None:
        try:
            self._agent = await asyncio.to_thread(NixlAgent, memory)
        except Exception as error:
            self._log.catch_up()
            raise StartupError(f"NIXL cannot start ({first_line(error)}). Check the UCX_* variables.") from None
        self._block_bytes = memory.block_bytes

    def lease(self) -> AbstractContextManager[_NixlLease]:
        return nullcontext(_NixlLease(self._agent.pool))

    def pull(self) -> AbstractContextManager[_NixlPull]:
        return nullcontext(_NixlPull(self._agent, self._block_bytes))

    async def close(self) -> None:
        if self._block_bytes:
            await asyncio.to_thread(self._agent.stop)
