"""Times the host's work for a GPU's decode step of Llama-3.1-8B. It needs no GPU, as the launches do nothing.

    python -m benchmarks.host_step

A step is scheduling, building the inputs, the graph's replay, sampling with a repetition penalty, top-k and top-p, and
committing the tokens, with the step timer on as in a node. Each context has about 1,000 tokens.
"""

import random
import statistics
import time
from typing import Any

import torch

from benchmarks import dataless
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.engine import Engine
from common_engine.engine_builder import load_engine
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request
from common_engine.support.garbage_collection import server_thresholds

BATCH_SIZES = (1, 64, 128, 256, 512, 1024)
CONTEXT_LEN = 1000
NUM_STEPS = 96
NUM_RUNS = 9
PARAMS = SamplingParams(seed=1, repetition_penalty=1.1, top_k=50, top_p=0.9, max_tokens=1000, ignore_eos=True)


def stub_torch_launches() -> torch.library.Library:
    """On meta tensors, torch checks these operations in Python, which takes far longer than launching them would."""
    library = torch.library.Library("aten", "IMPL")
    stubs = {
        "new_empty": lambda x, size, dtype=None, **_: torch.empty(size, dtype=dtype or x.dtype, device="meta"),
        "mm.dtype": lambda x, weight, dtype: x.new_empty(len(x), weight.shape[1], dtype=dtype),
        "index_select": lambda x, dim, index: x.new_empty(len(index), *x.shape[1:]),
    }
    stubs |= dict.fromkeys(("clamp_", "index_add_", "index_copy_"), lambda x, *_, **__: x)
    for name, stub in stubs.items():
        library.impl(name, stub, "Meta", allow_override=True)
    return library


def step_seconds(engine: Engine, batch_size: int) -> list[float]:
    rng = random.Random(0)
    engine.reset()
    for request_id in range(batch_size):
        # The lengths differ, so that the sequences fill their blocks in different steps.
        length = CONTEXT_LEN - NUM_STEPS // 2 + rng.randrange(-8, 8)
        engine.add_request(request_id, Request(rng.choices(range(engine.limits.vocab_size), k=length), PARAMS))
    tokens = []
    while len(tokens) < batch_size:
        tokens.clear()
        engine.step(tokens.extend)
    seconds = []
    with server_thresholds():
        for _ in range(NUM_STEPS):
            tokens.clear()
            start = time.perf_counter()
            engine.step(tokens.extend)
            seconds.append(time.perf_counter() - start)
            assert len(tokens) == batch_size
    return seconds


def main(batch_sizes: tuple[int, ...] = BATCH_SIZES, num_runs: int = NUM_RUNS, **settings: Any) -> None:
    dataless.install(launch=lambda *_, **__: None)
    # With graphs for every size, the prompts take no time either.
    settings = {"max_model_len": 4096, "max_cudagraph_capture_size": 8192} | settings
    engine_settings = EngineSettings(model="benchmarks/llama-8b", load_format="dummy", **settings)
    # The stubs last for as long as this reference does.
    _stubs = stub_torch_launches()
    engine = load_engine(engine_settings, Checkpoint.open(engine_settings), owns_process=True, time_steps=True)
    # The batch sizes take turns, so that a slow minute on a shared machine affects them alike.
    runs = [[statistics.mean(step_seconds(engine, size)) for size in batch_sizes] for _ in range(num_runs)]
    print(f"The mean time of a step in ms, over {num_runs} runs\nsequences    best  median   worst")
    for batch_size, seconds in zip(batch_sizes, zip(*runs, strict=True), strict=True):
        figures = (min(seconds), statistics.median(seconds), max(seconds))
        print(f"{batch_size:9}", *(f"{1e3 * figure:7.2f}" for figure in figures))


if __name__ == "__main__":
    main()
