"""The NIXL connector. The consumer reads the producer's KV cache one-sidedly, over RDMA, shared memory or TCP.

UCX, the library under NIXL, chooses among those.
"""

import asyncio
import base64
import ctypes
import logging
import os
import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

from common_engine.kv_cache.memory import BlockMemory, KVCacheBuffer
from common_engine.kv_cache.shard import KVShard
from common_engine.support.errors import StartupError, first_line
from common_engine.support.network import is_loopback
from kv_store.connectors.interface import STALL_SECONDS, AbandonedTransfer, TransferError
from kv_store.connectors.nixl_agent import MemoryRegion, NixlAgent
from kv_store.connectors.tickets import RemoteShard, decode_ticket, encode_ticket

log = logging.getLogger("baton.nixl")

# NIXL reports no progress within a transfer, so each one is kept small enough to end well within STALL_SECONDS.
_MAX_TRANSFER_BYTES = 64 << 20
# This matches the row for the largest messages in one of UCX's protocol tables: `| 0..inf | zero-copy | cma/memory |`.
_LARGEST_MESSAGES_ROW = re.compile(r"\|\s*\S+\.\.inf\s*\|[^|]*\|\s*(?P<transport>[^|]*?)\s*\|")
# This matches an error in NIXL's log: `E0131 10:51:05.330922 20650 ucx_utils.cpp:674] The message.`
_NIXL_ERROR = re.compile(r"E\d{4} [\d:.]+ +\d+ \S+\] (?P<message>.*)")
_STDERR_FD = 2
_STDERR_LOCK = threading.Lock()


class NixlConnector:
    _kv_cache: KVCacheBuffer

    def __init__(self, host: str) -> None:
        if is_loopback(host):
            os.environ.setdefault("UCX_NET_DEVICES", "lo")
        # NIXL's exceptions carry only a status code. It gives the cause in its log, on standard error.
        os.environ.setdefault("NIXL_LOG_LEVEL", "ERROR")
        self._ucx_log = _UcxLog()
        self._agent: NixlAgent | None = None

    @property
    def transport(self) -> str:
        self._ucx_log.read_new_lines()
        return f"nixl over {self._ucx_log.transport}" if self._ucx_log.transport else "nixl"

    async def start(self, memory: BlockMemory) -> None:
        assert isinstance(memory, KVCacheBuffer)
        self._kv_cache = memory
        self._agent = await asyncio.to_thread(self._start_agent)

    def lease(self) -> AbstractContextManager["_NixlLease"]:
        assert self._agent
        return nullcontext(_NixlLease(self._agent.region, self._kv_cache.shard))

    def pull(self) -> AbstractContextManager["_NixlPull"]:
        assert self._agent
        return nullcontext(_NixlPull(self._agent, self._kv_cache))

    async def close(self) -> None:
        if self._agent:
            await asyncio.to_thread(self._agent.stop)

    def _start_agent(self) -> NixlAgent:
        try:
            with _captured_nixl_errors() as nixl_errors:
                return NixlAgent(self._kv_cache)
        except StartupError:
            raise
        except Exception as error:  # NIXL's errors share no base class.
            # The first error of each library is the cause, and the later ones follow from it.
            causes = [*self._ucx_log.read_new_lines()[:1], *nixl_errors[:1]] or [first_line(error)]
            raise StartupError(
                f"NIXL cannot start ({'; '.join(causes)}). "
                "Check the UCX_* variables and `ulimit -l`, or use --connector tcp."
            ) from None


class _NixlLease:
    def __init__(self, region: MemoryRegion, shard: KVShard) -> None:
        self._shard = shard
        self._region_fields = region._asdict() | {"metadata": base64.b64encode(region.metadata).decode()}

    async def offer(self, block_ids: list[int], keys: list[bytes]) -> bytes:
        return encode_ticket(self._shard, region=self._region_fields, blocks=block_ids)


class _NixlPull:
    def __init__(self, agent: NixlAgent, kv_cache: KVCacheBuffer) -> None:
        self.abandoned: AbandonedTransfer | None = None
        self._agent = agent
        self._shard = kv_cache.shard
        self._blocks_per_transfer = max(1, _MAX_TRANSFER_BYTES // kv_cache.block_bytes)

    async def read(self, ticket: bytes, start: int, local_block_ids: list[int]) -> None:
        for remote in decode_ticket(ticket, self._shard):
            remote_block_ids = remote.fields["blocks"][start : start + len(local_block_ids)]
            if len(remote_block_ids) < len(local_block_ids):
                raise TransferError("the producer did not offer the blocks")
            for index in range(0, len(local_block_ids), self._blocks_per_transfer):
                batch = slice(index, index + self._blocks_per_transfer)
                await self._transfer(remote, remote_block_ids[batch], local_block_ids[batch])

    async def _transfer(self, remote: RemoteShard, remote_block_ids: list[int], local_block_ids: list[int]) -> None:
        fields = remote.fields["region"]
        region = MemoryRegion(**fields | {"metadata": base64.b64decode(fields["metadata"])})
        # NIXL pairs the remote and local extents one to one, so both sides must be cut in the same way.
        by_slice = remote.shard.pages_per_slice != self._shard.pages_per_slice
        remote_extents = remote.shard.extents(remote_block_ids, remote.part, by_slice=by_slice)
        local_extents = self._shard.extents(local_block_ids, remote.part, by_slice=by_slice)
        ended = asyncio.wrap_future(self._agent.read(region, remote_extents, local_extents))
        # The transfer may fail after everybody has stopped waiting, and asyncio would log an unretrieved exception.
        ended.add_done_callback(lambda _: ended.exception())
        try:
            await asyncio.wait([ended], timeout=STALL_SECONDS)
        finally:
            # NIXL cannot cancel a read. A frozen producer that resumes still sends what it was asked for.
            self.abandoned = None if ended.done() else AbandonedTransfer(local_block_ids, ended)
        if self.abandoned:
            raise TransferError("the transfer stalled")
        ended.result()


@contextmanager
def _captured_nixl_errors() -> Iterator[list[str]]:
    """Yields a list that has NIXL's errors once the context ends. Standard error is held back until then."""
    errors: list[str] = []
    with _STDERR_LOCK, tempfile.TemporaryFile("r", errors="replace") as captured:
        original_fd = os.dup(_STDERR_FD)
        os.dup2(captured.fileno(), _STDERR_FD)
        try:
            yield errors
        finally:
            os.dup2(original_fd, _STDERR_FD)
            os.close(original_fd)
            captured.seek(0)
            text = captured.read()
            errors += _NIXL_ERROR.findall(text)
            print(text, end="", file=sys.stderr, flush=True)


class _UcxLog:
    """Finds out which transport UCX reads over. UCX tells only its log, so that is sent to a file and parsed here.

    Create it before UCX is loaded. If the user has set UCX_LOG_FILE, that is left alone and nothing is found out.
    """

    def __init__(self) -> None:
        self.transport = ""
        self._in_read_table = False
        self._libc = ctypes.CDLL(None)
        self._file = tempfile.TemporaryFile("r", errors="replace")  # noqa: SIM115
        if "UCX_LOG_FILE" not in os.environ:
            os.environ["UCX_LOG_FILE"] = f"/proc/{os.getpid()}/fd/{self._file.fileno()}"
            os.environ.setdefault("UCX_PROTO_INFO", "y")

    def read_new_lines(self) -> list[str]:
        """Updates `transport`, passes UCX's own warnings and errors on to Baton's log, and returns the errors."""
        errors = []
        # UCX leaves its log in the C library's buffers.
        self._libc.fflush(None)
        for line in self._file.readlines():
            row = _LARGEST_MESSAGES_ROW.search(line)
            if " by ucp_" in line:
                self._in_read_table = "remote memory read" in line
            elif self._in_read_table and row:
                if row["transport"] != self.transport:
                    log.info(f"NIXL reads over {row['transport']}.")
                self.transport = row["transport"]
            elif " UCX " in line:
                message = line.partition(" UCX ")[2].strip()
                log.warning(message)
                if message.startswith("ERROR"):
                    errors.append(message.removeprefix("ERROR").strip())
        return errors
