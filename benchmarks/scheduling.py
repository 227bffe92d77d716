"""What scheduling and committing a step of answers costs, by the number of sequences and the size of the pool."""

import random
import time

from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.scheduler.output import ChunkOutput
from common_engine.scheduler.scheduler import Scheduler, SchedulerConfig

_PROMPT_TOKENS, _STEPS, _ROUNDS = 256, 128, 5


def full_scheduler(blocks: int) -> Scheduler:
    """Every block is cached, so each new one evicts another."""
    scheduler = Scheduler(SchedulerConfig(blocks, 16, 256, 2048, enable_prefix_caching=True, fingerprint=""))
    taken = scheduler.pool.allocate(blocks)
    for block in taken:
        scheduler.pool.publish(block, random.randbytes(32), "computed")
    scheduler.pool.release(taken)
    return scheduler


def step(scheduler: Scheduler) -> int:
    plan = scheduler.schedule()
    tokens = scheduler.commit(plan, [ChunkOutput(1 if chunk.draw else None) for chunk in plan.chunks])
    scheduler.pool.take_changes()
    return len(tokens)


def seconds_per_step(scheduler: Scheduler, sequences: int) -> float:
    for number in range(sequences):
        prompt = random.choices(range(30_000), k=_PROMPT_TOKENS)
        scheduler.add(number, Request(prompt, SamplingParams(max_tokens=1000, seed=0)))
    while step(scheduler) < sequences:
        pass
    begun = time.perf_counter()
    assert sum(step(scheduler) for _ in range(_STEPS)) == _STEPS * sequences
    taken = time.perf_counter() - begun
    for number in range(sequences):
        scheduler.abort(number)
    return taken / _STEPS


def main() -> None:
    for blocks in (10_000, 1_000_000):
        scheduler = full_scheduler(blocks)
        for sequences in (25, 50, 125, 250):
            best = 1e6 * min(seconds_per_step(scheduler, sequences) for _ in range(_ROUNDS))
            print(f"{blocks:9,} blocks, {sequences:3} sequences: {best:4.0f} µs a step, {best / sequences:.1f} each")


if __name__ == "__main__":
    main()
