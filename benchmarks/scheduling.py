"""What it costs to schedule a decode step and take its output, by the batch size and the size of the KV cache."""

import random
import time

from common_engine.kv_cache.spec import KVCacheConfig
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.scheduler.output import ChunkOutput, SampledToken
from common_engine.scheduler.scheduler import Scheduler, SchedulerConfig

_NUM_PROMPT_TOKENS = 256
_NUM_STEPS = 128
_NUM_ROUNDS = 5


def full_scheduler(num_blocks: int) -> Scheduler:
    """Every block is cached, so each new one evicts another."""
    kv_cache = KVCacheConfig(num_blocks, block_size=16)
    scheduler = Scheduler(SchedulerConfig(kv_cache=kv_cache, max_num_seqs=256, max_num_batched_tokens=2048))
    block_pool = scheduler.kv_cache.block_pool
    block_ids = block_pool.allocate(num_blocks)
    for block_id in block_ids:
        block_pool.cache_block(block_id, random.randbytes(32), "computed")
    block_pool.release(block_ids)
    return scheduler


def step(scheduler: Scheduler) -> int:
    """Returns the number of output tokens."""
    chunks = scheduler.schedule().chunks
    outputs = [ChunkOutput([SampledToken(1)] if chunk.samples else []) for chunk in chunks]
    tokens = scheduler.update_from_output(chunks, outputs)
    scheduler.kv_cache.block_pool.take_events()
    return len(tokens)


def seconds_per_step(scheduler: Scheduler, batch_size: int) -> float:
    for request_id in range(batch_size):
        prompt = random.choices(range(30_000), k=_NUM_PROMPT_TOKENS)
        scheduler.add_request(request_id, Request(prompt, SamplingParams(max_tokens=1000, seed=0)))
    while step(scheduler) < batch_size:
        pass
    start = time.perf_counter()
    assert sum(step(scheduler) for _ in range(_NUM_STEPS)) == _NUM_STEPS * batch_size
    seconds = time.perf_counter() - start
    for request_id in range(batch_size):
        scheduler.abort_request(request_id)
    return seconds / _NUM_STEPS


def main() -> None:
    for num_blocks in (10_000, 1_000_000):
        scheduler = full_scheduler(num_blocks)
        for batch_size in (25, 50, 125, 250):
            best = 1e6 * min(seconds_per_step(scheduler, batch_size) for _ in range(_NUM_ROUNDS))
            print(
                f"{num_blocks:9,} blocks, {batch_size:3} sequences: {best:4.0f} µs a step, {best / batch_size:.1f} each"
            )


if __name__ == "__main__":
    main()
