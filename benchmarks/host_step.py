"""Times the host's work for a GPU's decode step of Llama-3.1-8B. It needs no GPU, as the launches do nothing.

    python -m benchmarks.host_step

A step is scheduling, building the inputs, the graph's replay, sampling with a repetition penalty, top-k and top-p, and
committing the tokens, with the step timer on as in a node. Each context has about 1,000 tokens.
"""

import gc
import random
import statistics
import time
from collections.abc import Hashable
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks import dataless
from common_engine.checkpoint.files import Checkpoint
from common_engine.config import EngineSettings
from common_engine.engine import Engine
from common_engine.engine_builder import load_engine
from common_engine.protocol.params import SamplingParams
from common_engine.protocol.request import Request

BATCH_SIZES = (1, 64, 128, 256, 384)
CONTEXT_LEN = 1000
NUM_STEPS = 96
PARAMS = SamplingParams(seed=1, repetition_penalty=1.1, top_k=50, top_p=0.9, max_tokens=1000, ignore_eos=True)


class StubbedTorch(TorchDispatchMode):
    """Repeats an operation's result when its shapes recur, as working it out takes far longer than a launch would."""

    def __init__(self) -> None:
        super().__init__()
        self._results: dict[Hashable, Any] = {}

    def __torch_dispatch__(self, operation: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        if operation.is_view or not isinstance(args[0], torch.Tensor) or not args[0].is_meta:
            return operation(*args, **kwargs or {})
        shapes = [arg.shape if isinstance(arg, torch.Tensor) else str(arg) for arg in args]
        key = (operation, *shapes)
        if key not in self._results:
            self._results[key] = operation(*args, **kwargs or {})
        return self._results[key]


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
    # A node does the same, in `collect_garbage_when_quiet`.
    gc.freeze()
    seconds = []
    with StubbedTorch():
        for _ in range(NUM_STEPS):
            tokens.clear()
            start = time.perf_counter()
            engine.step(tokens.extend)
            seconds.append(time.perf_counter() - start)
            assert len(tokens) == batch_size
    return seconds


def load() -> Engine:
    dataless.install(launch=lambda *_, **__: None)
    settings = EngineSettings(model="benchmarks/llama-8b", load_format="dummy", max_model_len=4096)
    return load_engine(settings, Checkpoint.open(settings), owns_process=True, time_steps=True)


def main() -> None:
    engine = load()
    print("sequences  median, ms  mean, ms")
    for batch_size in BATCH_SIZES:
        seconds = step_seconds(engine, batch_size)
        print(f"{batch_size:9} {1e3 * statistics.median(seconds):11.2f} {1e3 * statistics.mean(seconds):9.2f}")


if __name__ == "__main__":
    main()
