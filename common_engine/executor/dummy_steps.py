"""Made-up steps, for timing an engine that has no requests. They publish no block, so they leave no trace."""

import time

from common_engine.engine import Engine
from common_engine.kv_cache.memory import in_batches
from common_engine.protocol.params import SamplingParams
from common_engine.scheduler.output import Chunk, SamplingInput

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
    return [Chunk((0, 0), [0], context, blocks, SamplingInput(_GREEDY, 0, [0], 1)) for blocks in tables]


def prompt(engine: Engine, start: int, count: int) -> list[Chunk]:
    return [Chunk((0, 0), [0] * count, start, list(range(-(-(start + count) // engine.scheduler.config.block_size))))]


def clear_blocks(engine: Engine, chunks: list[Chunk]) -> None:
    """Memory that was never written is all one page of zeros, which reads far too fast."""
    size = engine.memory.block_bytes
    for batch in in_batches([block for chunk in chunks for block in chunk.blocks], size):
        engine.memory.write(batch, [memoryview(bytes(size))] * len(batch))


def seconds_per_step(engine: Engine, chunks: list[Chunk], count: int = 1) -> float:
    """Of `count` such steps in a row, queued as the engine would queue them."""
    ahead, begun = min(int(engine.scheduler.config.async_scheduling), count - 1), time.perf_counter()
    for step in range(count + ahead):
        if step < count:
            engine.executor.submit(chunks)
        if step >= ahead:
            engine.executor.collect()
    return (time.perf_counter() - begun) / count
