"""A NIXL agent that exposes one process's KV cache and reads from other agents. One thread drives it.

It uses NIXL's bindings directly, because the Python wrapper around them has a progress thread that spins on a whole
core, and sends descriptor lists as pickles.
"""

import contextlib
import importlib
import importlib.util
import queue
import secrets
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from common_engine.kv_cache.memory import KVCacheBuffer
from common_engine.support.errors import StartupError
from kv_store.connectors.interface import TransferError

# NIXL has a build for each major version of CUDA. Any of them moves host memory.
_PACKAGES = ("nixl_cu13", "nixl_cu12")
# NIXL's progress thread sleeps for this long while nothing happens.
_IDLE_WAKE_MICROSECONDS = 1_000_000
_MIN_POLL_SECONDS = 0.0001
_MAX_POLL_SECONDS = 0.05
# A remote agent that has not been read from for this long is dropped, since its node may be gone.
_REMOTE_AGENT_TTL_SECONDS = 30.0


class MemoryRegion(NamedTuple):
    """How to reach an agent's KV cache. The field names are part of the ticket, so they must not change."""

    agent: str
    metadata: bytes
    address: int
    gpu: int | None


@dataclass
class _Read:
    remote: MemoryRegion
    remote_extents: list[range]  # An extent is a range of pages.
    local_extents: list[range]
    result: Future[None] = field(default_factory=Future)
    handle: Any = None  # NIXL provides this when the read is posted.
    started_at: float = 0


def nixl_package() -> str:
    """Returns the name under which NIXL is installed, or raises StartupError."""
    for name in _PACKAGES:
        if importlib.util.find_spec(name):
            return name
    raise StartupError("--connector nixl needs NIXL, on Linux. Install Baton with that extra: pip install '.[nixl]'.")


def nixl_package_for_gpu(cuda_version: str | None) -> str:
    """Returns the build of NIXL for torch's CUDA, or raises StartupError. NIXL uses the runtime that torch loads."""
    if not cuda_version:
        raise StartupError("NIXL cannot move GPU memory, as torch is built without CUDA.")
    major = cuda_version.partition(".")[0]
    if not importlib.util.find_spec(f"nixl_cu{major}"):
        raise StartupError(
            f"--connector nixl needs the NIXL for torch's CUDA {cuda_version}: pip install nixl-cu{major}."
        )
    return f"nixl_cu{major}"


class NixlAgent:
    def __init__(self, kv_cache: KVCacheBuffer) -> None:
        package = nixl_package() if kv_cache.gpu is None else nixl_package_for_gpu(kv_cache.cuda_version)
        # UCX works in the calling thread's CUDA context, and a new thread has none.
        self._select_device = kv_cache.select_device
        self._select_device()
        self._nixl = importlib.import_module(package)._bindings
        self._page_bytes = kv_cache.page_bytes
        config = self._nixl.nixlAgentConfig()
        config.useProgThread = True
        config.useListenThread = False
        config.pthrDelay = _IDLE_WAKE_MICROSECONDS
        config.syncMode = self._nixl.NIXL_THREAD_SYNC_STRICT
        name = f"baton-{secrets.token_hex(8)}"
        self._agent = self._nixl.nixlAgent(name, config)
        self._agent.createBackend("UCX", {})
        descriptor = (kv_cache.address, kv_cache.size, kv_cache.gpu or 0, "")
        self._agent.registerMem(self._nixl.nixlRegDList(self._memory_type(kv_cache.gpu), [descriptor]), [])
        self.region = MemoryRegion(name, self._agent.getLocalMD(), kv_cache.address, kv_cache.gpu)
        self._new_reads: queue.SimpleQueue[_Read | None] = queue.SimpleQueue()
        self._active_reads: list[_Read] = []
        self._remote_agent_expiry: dict[str, float] = {}
        self._thread = threading.Thread(target=self._run, name="nixl", daemon=True)
        self._thread.start()

    def read(self, remote: MemoryRegion, remote_extents: list[range], local_extents: list[range]) -> Future[None]:
        """The future is done only once nothing more can be written. While the producer is frozen, that is never."""
        read = _Read(remote, remote_extents, local_extents)
        read.result.set_running_or_notify_cancel()
        self._new_reads.put(read)
        return read.result

    def stop(self) -> None:
        self._new_reads.put(None)
        self._thread.join(timeout=1)

    def _run(self) -> None:
        self._select_device()
        while True:
            with contextlib.suppress(queue.Empty):
                new_read = self._new_reads.get(timeout=self._poll_seconds())
                if new_read is None:
                    return
                self._active_reads.append(new_read)
            for read in self._active_reads:
                self._poll(read)
            self._active_reads = [read for read in self._active_reads if not read.result.done()]
            self._drop_expired_agents()

    def _poll_seconds(self) -> float:
        """Polling slows down as the newest read ages, which delays it by 2% at most and keeps a stalled one cheap."""
        if not self._active_reads:
            return _REMOTE_AGENT_TTL_SECONDS
        age = time.monotonic() - self._active_reads[-1].started_at
        return min(max(age / 50, _MIN_POLL_SECONDS), _MAX_POLL_SECONDS)

    def _poll(self, read: _Read) -> None:
        """Posts the read if it is new, and sets its result if it has ended."""
        try:
            status = self._post(read) if read.handle is None else self._agent.getXferStatus(read.handle)
            if status == self._nixl.NIXL_IN_PROG:
                return
            failure = None if status == self._nixl.NIXL_SUCCESS else str(status)
        except Exception as error:  # NIXL's errors share no base class.
            failure = str(error)
        if read.handle is not None:
            with contextlib.suppress(Exception):
                self._agent.releaseXferReq(read.handle)
        if failure is None:
            read.result.set_result(None)
        else:
            # Expiring the remote agent makes the next read load it afresh, which mends a broken connection.
            self._remote_agent_expiry[read.remote.agent] = 0
            read.result.set_exception(TransferError(failure))

    def _post(self, read: _Read) -> Any:
        read.started_at = time.monotonic()
        remote = read.remote
        if remote.agent not in self._remote_agent_expiry:
            self._agent.loadRemoteMD(remote.metadata)
        self._remote_agent_expiry[remote.agent] = read.started_at + _REMOTE_AGENT_TTL_SECONDS
        local_list = self._descriptor_list(self.region, read.local_extents)
        remote_list = self._descriptor_list(remote, read.remote_extents)
        read.handle = self._agent.createXferReq(self._nixl.NIXL_READ, local_list, remote_list, remote.agent, "", [])
        return self._agent.postXferReq(read.handle, "")

    def _drop_expired_agents(self) -> None:
        now = time.monotonic()
        agents_in_use = {read.remote.agent for read in self._active_reads}
        for agent, expiry in list(self._remote_agent_expiry.items()):
            if expiry < now and agent not in agents_in_use:
                del self._remote_agent_expiry[agent]
                # NIXL may have dropped the agent already.
                with contextlib.suppress(Exception):
                    self._agent.invalidateRemoteMD(agent)

    def _descriptor_list(self, region: MemoryRegion, extents: list[range]) -> Any:
        descriptors = [
            (region.address + extent.start * self._page_bytes, len(extent) * self._page_bytes, region.gpu or 0)
            for extent in extents
        ]
        return self._nixl.nixlXferDList(self._memory_type(region.gpu), descriptors)

    def _memory_type(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG
