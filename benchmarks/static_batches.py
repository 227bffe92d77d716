"""Continuous batching on pages against static batches, on requests of mixed lengths and with the same KV memory."""

import argparse
import random
import time
from collections.abc import Callable
from functools import partial

import torch
import transformers

from baton.bench.offline import Driver
from common_engine.config import DEFAULT_MODEL, EngineSettings
from common_engine.support.resources import usable_cores

Lengths = list[tuple[int, int]]
_KV_BYTES = 96 << 20
_LONGEST = 512


def mixed_lengths(count: int) -> Lengths:
    """Log-normal, as in chat: prompts and outputs have a median of 64 tokens, and a long tail."""
    rng = random.Random(0)

    def length() -> int:
        return min(max(round(64 * rng.lognormvariate(0, 1)), 4), _LONGEST)

    return [(length(), length()) for _ in range(count)]


def static_batches(lengths: Lengths, tokens: int) -> list[Lengths]:
    """In order of arrival, each as large as fits once it is padded to its longest prompt and its longest output."""
    batches: list[Lengths] = [[]]
    for request in lengths:
        grown = [*batches[-1], request]
        if len(grown) * sum(map(max, zip(*grown, strict=True))) > tokens:
            batches.append([])
        batches[-1].append(request)
    return batches


def generate(model: transformers.PreTrainedModel, batch: Lengths) -> None:
    widest, longest = map(max, zip(*batch, strict=True))
    mask = torch.tensor([[0] * (widest - prompt) + [1] * prompt for prompt, _ in batch])
    ids = torch.randint(100, 30_000, mask.shape)
    model.generate(ids, attention_mask=mask, do_sample=False, min_new_tokens=longest, max_new_tokens=longest)


def report(name: str, run: Callable[[Lengths], object], batches: list[Lengths]) -> None:
    run([(4, 4)])
    start = time.perf_counter()
    for batch in batches:
        run(batch)
    rate = sum(num_output_tokens for batch in batches for _, num_output_tokens in batch) / (time.perf_counter() - start)
    print(f"{name}: {rate:.1f} output tokens a second", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=64)
    parser.add_argument("--dtype", default="float32", help="for transformers; bfloat16 is slow without AVX512-BF16")
    options = parser.parse_args()
    lengths = mixed_lengths(options.requests)
    driver = Driver(EngineSettings(kv_cache_size=_KV_BYTES), seed=0)
    # The batches have as many tokens as the KV cache holds, though in float32 they take twice the memory.
    batches = static_batches(lengths, driver.engine.limits.kv_cache_tokens)
    print(f"{len(lengths)} requests, or {len(batches)} static batches")
    report("Baton", driver.run, [lengths])
    report("Baton, fed those batches one by one", driver.run, batches)
    torch.set_num_threads(usable_cores())
    model = transformers.AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=options.dtype)
    report(f"transformers in {options.dtype}", partial(generate, model), batches)


if __name__ == "__main__":
    main()
