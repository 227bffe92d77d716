"""Dummy steps, for timing an engine that has no requests. They cache no block, so they leave no trace."""

import itertools
import time
from collections.abc import Iterator

from common_engine.kv_cache.memory import BlockMemory, in_batches
from common_engine.scheduler.interface import Executor
from common_engine.scheduler.output import Chunk, dummy_sequence, dummy_state_slots
from common_engine.scheduler.scheduler import SchedulerConfig
from common_engine.scheduler.step_time import StepWork
from common_engine.scheduler.step_timer import TimedStep
from common_engine.support.math import cdiv

# A calibration doubles its prefill steps in size until one takes this long.
_MAX_CALIBRATION_STEP_SECONDS = 0.05
_CALIBRATION_CONTEXT = 1024


class DummySteps:
    def __init__(self, executor: Executor, config: SchedulerConfig, memory: BlockMemory) -> None:
        self._executor = executor
        self._config = config
        self._kv_cache = config.kv_cache
        self._memory = memory

    def max_batch_size(self, context_len: int) -> int:
        num_fitting = self._kv_cache.num_blocks_per_group // cdiv(context_len + 1, self._kv_cache.block_size)
        return min(self._config.max_num_seqs, self._config.max_num_batched_tokens, num_fitting)

    def decode(self, batch_size: int, context_len: int) -> list[Chunk]:
        """Each sequence has blocks of its own, or the CPU's cache would serve them all."""
        block_ids = itertools.count()
        return [self._chunk(context_len, 1, block_ids, samples=True) for _ in range(batch_size)]

    def prefill(self, start: int, num_tokens: int) -> list[Chunk]:
        return [self._chunk(start, num_tokens, itertools.count(), samples=False)]

    def write_blocks(self, chunks: list[Chunk]) -> None:
        """Memory that was never written is all one page of zeros, which reads far too fast."""
        block_bytes = self._memory.block_bytes
        block_ids = [block_id for chunk in chunks for table in chunk.block_tables for block_id in table]
        for batch in in_batches(block_ids, block_bytes):
            self._memory.write(batch, [memoryview(bytes(block_bytes))] * len(batch))

    def seconds_per_step(self, chunks: list[Chunk], num_steps: int = 1) -> float:
        """Times this many such steps in a row, queued as the engine would queue them."""
        max_in_flight = 2 if self._config.async_scheduling else 1
        start = time.perf_counter()
        for _ in range(num_steps):
            self._executor.submit(chunks, {})
            if self._executor.num_steps_in_flight == max_in_flight:
                self._executor.collect()
        while self._executor.num_steps_in_flight:
            self._executor.collect()
        return (time.perf_counter() - start) / num_steps

    def calibrate(self, max_context_len: int) -> Iterator[TimedStep]:
        """Times a few steps before a node serves, so that it has a step-time model from its first request."""
        context_len = min(_CALIBRATION_CONTEXT, max_context_len)
        for batch_size, position in ((1, 0), (1, context_len - 1), (4, 0), (4, context_len // 4)):
            chunks = self.decode(min(batch_size, self.max_batch_size(position)), position)
            self._time(chunks)  # the first step of a size pays for what is set up lazily
            yield self._time(chunks)
        max_num_tokens = min(context_len, self._config.max_num_batched_tokens)
        num_tokens = 8
        while True:
            num_tokens = min(2 * num_tokens, max_num_tokens)
            work, seconds = self._time(self.prefill(0, num_tokens))
            yield work, seconds
            if seconds > _MAX_CALIBRATION_STEP_SECONDS or num_tokens == max_num_tokens:
                break
        yield self._time(self.prefill(context_len - num_tokens, num_tokens))

    def _time(self, chunks: list[Chunk]) -> TimedStep:
        self.write_blocks(chunks)
        return StepWork.of(chunks, self._config.attention_window), self.seconds_per_step(chunks)

    def _chunk(self, start: int, num_tokens: int, block_ids: Iterator[int], *, samples: bool) -> Chunk:
        kv_cache = self._kv_cache
        length = cdiv(start + num_tokens, kv_cache.block_size)
        block_tables = tuple(list(itertools.islice(block_ids, length)) for _ in kv_cache.groups)
        state_slots = dummy_state_slots(block_tables, kv_cache.num_recurrent_groups, kv_cache.block_size)
        return Chunk(dummy_sequence(), [0] * num_tokens, start, block_tables, samples=samples, state_slots=state_slots)
