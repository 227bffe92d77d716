"""Keeps a node's step-time model up to date from its own steps, and counts their lengths."""

import bisect
import collections
import time

from common_engine.engine import Engine, Executor
from common_engine.executor.calibration import calibrate
from common_engine.protocol.wire import STEP_SECONDS_EDGES
from common_engine.scheduler.output import Chunk, ChunkOutput
from common_engine.scheduler.step_time import StepTime, StepWork
from common_engine.scheduler.step_time_fit import StepTimeFit

# A shorter gap between two steps is the engine's own bookkeeping, which requests wait for too.
_BUSY_GAP_SECONDS = 0.003


class StepTimer:
    """It stands between the engine and its executor."""

    def __init__(self, engine: Engine) -> None:
        self.counts = [0] * (len(STEP_SECONDS_EDGES) + 1)
        self.total_seconds = 0.0
        self.total_tokens = 0
        self.step_begun: float | None = None
        self._in_flight: collections.deque[tuple[list[Chunk], float]] = collections.deque()
        self._executor: Executor = engine.executor
        self._scheduler = engine.scheduler
        self._fit = StepTimeFit()
        self._ended_at = 0.0
        self._fit.calibrate(calibrate(engine))
        self._scheduler.step_time = self._fit.current()

    @property
    def step_time(self) -> StepTime:
        return self._scheduler.step_time

    def leave_out(self, seconds: float) -> None:
        """So much of the time since the last step went on drafts, which the model of steps must not learn."""
        self.total_seconds += seconds
        self._ended_at += seconds

    def submit(self, chunks: list[Chunk]) -> None:
        self._in_flight.append((chunks, time.monotonic()))
        self.step_begun = self.step_begun or self._in_flight[0][1]
        self._executor.submit(chunks)

    def discard(self) -> None:
        self._executor.discard()
        self._in_flight.clear()
        self.step_begun = None

    def collect(self) -> list[ChunkOutput]:
        asked, results, ended = time.monotonic(), self._executor.collect(), time.monotonic()
        chunks, begun = self._in_flight.popleft()
        work = StepWork.of(chunks)
        # A step that was queued ahead begins when the last one ends. In a pipeline, it has begun at once.
        if self._scheduler.config.async_scheduling:
            begun = max(begun, self._ended_at)
            if self._in_flight and ended - asked < _BUSY_GAP_SECONDS < asked - self._in_flight[0][1]:
                # It may have ended at any time while the next one was being launched.
                ended = min(max(begun + self.step_time.seconds(*work), self._in_flight[0][1]), ended)
        seconds, between, self._ended_at = ended - begun, max(begun - self._ended_at, 0), ended
        self.step_begun = ended if self._in_flight else None
        self.counts[bisect.bisect_left(STEP_SECONDS_EDGES, seconds)] += 1
        self.total_seconds += seconds
        self.total_tokens += work.tokens
        if not any(chunk.scoring for chunk in chunks):  # rare, slow and not in the model
            self._fit.add(work, seconds + (between if between < _BUSY_GAP_SECONDS else 0))
        self._scheduler.step_time = self._fit.current()
        return results
