"""Times a few steps before a node serves, so that it has a model of itself from its first request."""

from collections.abc import Iterator

from common_engine.engine import Engine
from common_engine.executor import dummy_steps
from common_engine.scheduler.output import Chunk
from common_engine.scheduler.step_time import StepWork

# Steps double in size until one takes this long.
_LONGEST_SECONDS = 0.1
_CONTEXT = 1024


def calibrate(engine: Engine) -> Iterator[tuple[StepWork, float]]:
    context = min(_CONTEXT, engine.limits.context)

    def timed(chunks: list[Chunk]) -> tuple[StepWork, float]:
        dummy_steps.clear_blocks(engine, chunks)
        return StepWork.of(chunks), dummy_steps.seconds_per_step(engine, chunks)

    for sequences, position in ((1, 0), (1, context - 1), (4, 0), (4, context // 4)):
        chunks = dummy_steps.answers(engine, min(sequences, dummy_steps.most_sequences(engine, position)), position)
        timed(chunks)  # the first step of a size pays for what is set up lazily
        yield timed(chunks)
    count, most = 8, min(context, engine.scheduler.config.max_num_batched_tokens)
    while True:
        count = min(2 * count, most)
        yield (step := timed(dummy_steps.prompt(engine, 0, count)))
        if step[1] > _LONGEST_SECONDS or count == most:
            break
    yield timed(dummy_steps.prompt(engine, context - count, count))
