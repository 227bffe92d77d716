"""The paged engine that both pools and `LLM` run. One thread drives it."""

import collections
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

from common_engine.executor.lora_loader import LoRALoader
from common_engine.frontend.grammar.matcher import GrammarCompiler
from common_engine.kv_cache.block_pool import KVCacheEvent
from common_engine.kv_cache.memory import BlockMemory
from common_engine.protocol.events import Event
from common_engine.protocol.fingerprint import Fingerprint
from common_engine.protocol.request import Limits
from common_engine.scheduler.output import Chunk, ChunkOutput, SchedulerOutput
from common_engine.scheduler.scheduler import Scheduler

if TYPE_CHECKING:
    from common_engine.executor.step_timer import StepTimer


class Executor(Protocol):
    def submit(self, chunks: list[Chunk]) -> None:
        """Starts a step, and may return before it has ended."""

    def collect(self) -> list[ChunkOutput]:
        """Waits for the oldest step. Its results must be committed before the next call of either method."""

    def discard(self) -> None:
        """Forgets the steps in flight."""


class Workers(Protocol):
    """The processes that run the model."""

    pids: list[int]

    @property
    def cpu_seconds(self) -> float:
        """That other processes have spent on steps."""

    def watch(self) -> None:
        """The start is over, so from now on one that hangs is given up within seconds."""

    def check(self) -> None:
        """Raises EngineLost if one has died or hung."""

    def close(self) -> None: ...


def _ignore(changes: list[KVCacheEvent]) -> None:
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
    grammar_compiler: GrammarCompiler
    workers: Workers
    adapters: LoRALoader
    meter: "StepTimer | None" = None  # it is within `executor`
    _in_flight: collections.deque[SchedulerOutput] = field(default_factory=collections.deque, init=False)

    def step(
        self,
        report: Callable[[list[Event]], None],
        note: Callable[[list[KVCacheEvent]], None] = _ignore,
        now: float = 0,
    ) -> bool:
        """Returns False if nothing can happen until a request is added or aborted, or a fetch or load ends.

        `note` hears of each change to the cache before the block is written again.
        """
        plan = self.scheduler.schedule(now)
        note(self.scheduler.pool.take_changes())
        if plan.events:
            report(plan.events)  # now, so that transfers overlap this step
        if plan.chunks:
            self._in_flight.append(plan)
            self.executor.submit(plan.chunks)
        in_flight = len(self._in_flight)
        if in_flight == self.scheduler.config.steps_in_flight or (in_flight and not plan.chunks):
            events = self.scheduler.commit(self._in_flight.popleft(), self.executor.collect())
            note(self.scheduler.pool.take_changes())
            report(events)
        return bool(in_flight or plan.events)

    def clear(self) -> None:
        """Drops every request, the steps in flight and the cache."""
        self.executor.discard()
        self._in_flight.clear()
        self.scheduler.clear()
