"""One NIXL agent over the pool, driven by one thread.

It uses NIXL's bindings directly. The wrapper around them has a progress thread that spins on a
whole core, and descriptor lists that travel as pickles.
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

_PACKAGES = ("nixl", "nixl_cu13", "nixl_cu12")
_IDLE_WAKE_MICROSECONDS = 1_000_000
_SHORTEST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.0001, 0.05
_FORGET_SECONDS = 30.0


class Region(NamedTuple):
    """How to reach an agent's pool."""

    agent: str
    metadata: bytes
    address: int
    gpu: int | None


@dataclass
class _Read:
    source: Region
    theirs: list[range]  # of pages
    ours: list[range]
    result: Future[None] = field(default_factory=Future)
    handle: Any = None
    started: float = 0


def nixl_package() -> str:
    for name in _PACKAGES:
        if importlib.util.find_spec(name):
            return name
    raise StartupError("--connector nixl needs NIXL, on Linux. Install Baton with that extra: pip install '.[nixl]'.")


class NixlAgent:
    def __init__(self, memory: KVCacheBuffer) -> None:
        self._nixl = nixl = importlib.import_module(nixl_package())._bindings
        self._page_bytes = memory.page_bytes
        config = nixl.nixlAgentConfig()
        config.useProgThread, config.useListenThread = True, False
        config.pthrDelay, config.syncMode = _IDLE_WAKE_MICROSECONDS, nixl.NIXL_THREAD_SYNC_STRICT
        name = f"baton-{secrets.token_hex(8)}"
        self._agent = nixl.nixlAgent(name, config)
        self._agent.createBackend("UCX", {})
        region = (memory.address, memory.size, memory.gpu or 0, "")
        self._agent.registerMem(nixl.nixlRegDList(self._segment(memory.gpu), [region]), [])
        self.region = Region(name, self._agent.getLocalMD(), memory.address, memory.gpu)
        self._requests: queue.SimpleQueue[_Read | None] = queue.SimpleQueue()
        self._active: list[_Read] = []
        self._known: dict[str, float] = {}  # remote agents, with the time at which each may be forgotten
        self._thread = threading.Thread(target=self._run, name="nixl", daemon=True)
        self._thread.start()

    def read(self, source: Region, theirs: list[range], ours: list[range]) -> Future[None]:
        """The future ends only once nothing more can land, which with a frozen source is never."""
        read = _Read(source, theirs, ours)
        read.result.set_running_or_notify_cancel()
        self._requests.put(read)
        return read.result

    def stop(self) -> None:
        self._requests.put(None)
        self._thread.join(1)

    def _run(self) -> None:
        while True:
            with contextlib.suppress(queue.Empty):
                if (read := self._requests.get(timeout=self._patience())) is None:
                    return
                self._active.append(read)
            self._active = [read for read in self._active if not self._advance(read)]
            self._forget_agents()

    def _patience(self) -> float:
        if not self._active:
            return _FORGET_SECONDS
        age = time.monotonic() - self._active[-1].started
        return min(max(age / 50, _SHORTEST_POLL_SECONDS), _LONGEST_POLL_SECONDS)

    def _advance(self, read: _Read) -> bool:
        """Returns whether it has ended."""
        try:
            status = self._post(read) if read.handle is None else self._agent.getXferStatus(read.handle)
            if status == self._nixl.NIXL_IN_PROG:
                return False
            fault = "" if status == self._nixl.NIXL_SUCCESS else str(status)
        except Exception as error:  # NIXL's errors share no base class
            fault = str(error)
        if read.handle is not None:
            with contextlib.suppress(Exception):
                self._agent.releaseXferReq(read.handle)
        if fault:
            self._known[read.source.agent] = 0  # a broken connection is mended by loading its agent afresh
            read.result.set_exception(TransferError(fault))
        else:
            read.result.set_result(None)
        return True

    def _post(self, read: _Read) -> Any:
        read.started, source = time.monotonic(), read.source
        if source.agent not in self._known:
            self._agent.loadRemoteMD(source.metadata)
        self._known[source.agent] = read.started + _FORGET_SECONDS
        ours, theirs = self._descriptors(self.region, read.ours), self._descriptors(source, read.theirs)
        read.handle = self._agent.createXferReq(self._nixl.NIXL_READ, ours, theirs, source.agent, "", [])
        return self._agent.postXferReq(read.handle, "")

    def _forget_agents(self) -> None:
        now, busy = time.monotonic(), {read.source.agent for read in self._active}
        for agent in [agent for agent, until in self._known.items() if until < now and agent not in busy]:
            del self._known[agent]
            with contextlib.suppress(Exception):  # NIXL may have dropped it already
                self._agent.invalidateRemoteMD(agent)

    def _descriptors(self, region: Region, extents: list[range]) -> Any:
        size = self._page_bytes
        spans = [(region.address + pages.start * size, len(pages) * size, region.gpu or 0) for pages in extents]
        return self._nixl.nixlXferDList(self._segment(region.gpu), spans)

    def _segment(self, gpu: int | None) -> Any:
        return self._nixl.DRAM_SEG if gpu is None else self._nixl.VRAM_SEG
