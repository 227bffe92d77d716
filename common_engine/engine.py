"""The paged engine that both pools and `LLM` run. One thread drives it."""

import ctypes
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from common_engine.errors import RequestError, first_line
from common_engine.protocol.events import Event
from common_engine.protocol.fingerprint import Fingerprint
from common_engine.protocol.request import Limits
from common_engine.scheduling.block_pool import CacheChange
from common_engine.scheduling.plan import Chunk, ChunkResult
from common_engine.scheduling.scheduler import Scheduler
from common_engine.text.guide import GuideCompiler

log = logging.getLogger("baton.engine")


class Executor(Protocol):
    def execute(self, chunks: list[Chunk]) -> list[ChunkResult]: ...


@dataclass(frozen=True)
class BlockMemory:
    """The pool's bytes, for connectors to read and fill."""

    data: memoryview
    block_bytes: int
    gpu: int | None = None

    @property
    def address(self) -> int:
        return ctypes.addressof(ctypes.c_char.from_buffer(self.data))

    @property
    def size(self) -> int:
        return len(self.data)

    def __getitem__(self, block: int) -> memoryview:
        return self.data[block * self.block_bytes : (block + 1) * self.block_bytes]


def _ignore(changes: list[CacheChange]) -> None:
    pass


@dataclass(frozen=True)
class Engine:
    """Requests are added to `scheduler`, once they have passed `limits`."""

    scheduler: Scheduler
    executor: Executor
    limits: Limits
    fingerprint: Fingerprint
    memory: BlockMemory
    kernels: str
    guide_compiler: GuideCompiler

    def step(
        self, report: Callable[[list[Event]], None], note: Callable[[list[CacheChange]], None] = _ignore, now: float = 0
    ) -> bool:
        """Returns False if nothing can happen until a request is added or aborted, or a fetch ends.

        `note` hears of each change to the cache before the block is written again.
        """
        plan = self.scheduler.schedule(now)
        note(self.scheduler.pool.take_changes())
        if plan.events:
            report(plan.events)  # now, so that transfers overlap this step
        if plan.chunks:
            events = self.scheduler.commit(plan, self._execute(plan.chunks))
            note(self.scheduler.pool.take_changes())
            report(events)
        return bool(plan.chunks or plan.events)

    def _execute(self, chunks: list[Chunk]) -> list[ChunkResult]:
        try:
            return self.executor.execute(chunks)
        except Exception as error:
            # A chunk can be computed again with the same result, so each is tried alone to find the one at fault.
            if len(chunks) > 1:
                return [self._execute([chunk])[0] for chunk in chunks]
            log.exception("A step failed.")
            return [
                ChunkResult(error=RequestError(f"The engine failed on this request: {first_line(error)}", status=500))
            ]
