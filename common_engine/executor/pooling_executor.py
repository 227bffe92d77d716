"""Runs the steps of a pooling model, which yield a vector for each prompt in place of tokens."""

from collections.abc import Callable

import numpy as np

from common_engine.config.pooler import PoolingMode
from common_engine.executor.step_executor import StepExecutor
from common_engine.scheduler.interface import GrammarMatchers
from common_engine.scheduler.output import Chunk, ChunkOutput
from common_engine.support.errors import RequestError
from common_engine.worker.interface import Runner

_NOT_FINITE = "The model's output is not finite. Its weights may be damaged, or need a wider --dtype."


class PoolingExecutor(StepExecutor):
    def __init__(self, runner: Runner, mode: PoolingMode) -> None:
        super().__init__(runner, vocab_size=0, max_num_seqs=0)
        self._mode = mode

    def _request_outputs(self, chunks: list[Chunk], matchers: GrammarMatchers) -> Callable[[], list[ChunkOutput]]:
        lengths = [len(chunk.pooled_tokens) for chunk in chunks if chunk.pooled_tokens]
        wait_for_vectors = self._runner.pool(lengths, self._mode)

        def wait_for_outputs() -> list[ChunkOutput]:
            vectors = iter(wait_for_vectors()[0])
            return [_output_of(next(vectors)) if chunk.pooled_tokens else ChunkOutput() for chunk in chunks]

        return wait_for_outputs


def _output_of(vector: np.ndarray) -> ChunkOutput:
    if not np.isfinite(vector).all():
        return ChunkOutput(error=RequestError(_NOT_FINITE, status=500))
    return ChunkOutput(pooled=vector)
