"""Times a few steps before a node serves, so that it has a model of itself from its first request."""

import time
from collections.abc import Iterator

from common_engine.engine import Engine
from common_engine.protocol.params import SamplingParams
from common_engine.scheduling.plan import Chunk, Draw
from common_engine.scheduling.step_time import Work

# Steps double in size until one takes this long.
_LONGEST_SECONDS = 0.1
_CONTEXT = 1024
_GREEDY = SamplingParams(temperature=0)


def calibrate(engine: Engine) -> Iterator[tuple[Work, float]]:
    """It writes to blocks that nobody holds and publishes none, so it leaves no trace."""
    config, context = engine.scheduler.config, min(_CONTEXT, engine.limits.context)

    def chunk(start: int, count: int, *, draws: bool = False) -> Chunk:
        blocks = list(range(-(-(start + count) // config.block_size)))
        return Chunk((0, 0), [0] * count, start, blocks, Draw(_GREEDY, 0, [0], 1) if draws else None)

    def timed(chunks: list[Chunk]) -> tuple[Work, float]:
        begun = time.perf_counter()
        engine.executor.execute(chunks)
        return Work.of(chunks), time.perf_counter() - begun

    timed([chunk(0, 1, draws=True)])  # the first step pays for what is set up lazily
    for sequences, position in ((1, 0), (1, context - 1), (4, 0), (4, context - 1)):
        yield timed([chunk(position, 1, draws=True)] * sequences)
    count, most = 8, min(context, config.max_num_batched_tokens)
    while True:
        count = min(2 * count, most)
        yield (step := timed([chunk(0, count)]))
        if step[1] > _LONGEST_SECONDS or count == most:
            break
    yield timed([chunk(context - count, count)])
