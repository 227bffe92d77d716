"""Made-up steps, for timing an engine that has no requests. They publish no block, so they leave no trace."""

import time

from common_engine.engine import Engine
from common_engine.protocol.params import SamplingParams
from common_engine.scheduling.plan import Chunk, Draw

_GREEDY = SamplingParams(temperature=0)


def most_sequences(engine: Engine, context: int) -> int:
    config = engine.scheduler.config
    return min(
        config.max_num_seqs, config.max_num_batched_tokens, config.num_blocks // (context // config.block_size + 1)
    )


def answers(engine: Engine, batch: int, context: int) -> list[Chunk]:
    """Each has blocks of its own, or the CPU's cache would serve them all."""
    count = context // engine.scheduler.config.block_size + 1
    tables = (list(range(row * count, (row + 1) * count)) for row in range(batch))
    return [Chunk((0, 0), [0], context, blocks, Draw(_GREEDY, 0, [0], 1)) for blocks in tables]


def prompt(engine: Engine, start: int, count: int) -> list[Chunk]:
    return [Chunk((0, 0), [0] * count, start, list(range(-(-(start + count) // engine.scheduler.config.block_size))))]


def time_on_cleared_blocks(engine: Engine, chunks: list[Chunk]) -> float:
    # Memory that was never written is all one page of zeros, which reads far too fast.
    for block in (block for chunk in chunks for block in chunk.blocks):
        engine.memory[block][:] = bytes(engine.memory.block_bytes)
    begun = time.perf_counter()
    engine.executor.execute(chunks)
    return time.perf_counter() - begun
