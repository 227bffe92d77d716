"""Times engines in interleaved rounds, because a shared machine's speed changes within seconds."""

import random
import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

from baton import LLM, SamplingParams

_rng = random.Random(0)


def batch_runner(
    llm: LLM, clients: int, prompt_tokens: int, output_tokens: int, **options: Any
) -> Callable[[], object]:
    """Returns a function that generates one batch. Each call has new random prompts, so the prefix cache never hits."""
    params = SamplingParams(temperature=0, max_tokens=output_tokens, ignore_eos=True)

    def run() -> object:
        prompts = [_rng.choices(range(10, 500), k=prompt_tokens) for _ in range(clients)]
        return llm.generate(prompts, params, use_tqdm=False, **options)

    return run


def median_seconds(runs: Mapping[str, Callable[[], object]], rounds: int) -> dict[str, float]:
    times: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            start = time.perf_counter()
            run()
            times[name].append(time.perf_counter() - start)
    return {name: statistics.median(samples) for name, samples in times.items()}
