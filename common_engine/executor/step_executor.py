"""Feeds steps to a runner, several at a time, and keeps a request's failure its own."""

import collections
import logging
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

from common_engine.sampling.metadata import SamplingMetadata, build_sampling_metadata
from common_engine.sampling.outputs import SamplerOutput, parse_sampler_output
from common_engine.scheduler.output import Chunk, ChunkOutput
from common_engine.support.errors import EngineLost, RequestError, first_line
from common_engine.worker.input_batch import InputBatch, build_input_batch

log = logging.getLogger("baton.engine")


class Runner(Protocol):
    """The model, in this process or in workers. It may only queue what it is told, and does it in order."""

    def forward(self, inputs: InputBatch) -> None: ...

    def draw(self, orders: SamplingMetadata) -> Callable[[], SamplerOutput]:
        """From the last `forward`. The result waits for the outcome."""

    def settle(self) -> None:
        """After an error. Raises EngineLost if no further step can run."""


@dataclass
class _Step:
    chunks: list[Chunk]
    is_started: bool = False
    results: Callable[[], list[ChunkOutput]] | None = None


class StepExecutor:
    """A step that follows another starts at once, on tokens that are still on the device.

    Only its draws are held back until the step before is committed, as penalties and grammars need those tokens.
    """

    def __init__(self, runner: Runner, vocab_size: int) -> None:
        self._runner, self._vocab_size = runner, vocab_size
        self._steps: collections.deque[_Step] = collections.deque()

    def submit(self, chunks: list[Chunk]) -> None:
        self._steps.append(_Step(chunks))
        try:
            self._launch()
        except EngineLost:
            raise
        except Exception as error:
            log.warning(f"A step could not start ({first_line(error)}), and will be tried again.")

    def collect(self) -> list[ChunkOutput]:
        try:
            self._launch()
            assert self._steps[0].results
            results = self._steps[0].results()
        except Exception as error:
            self._recover(error)
            log.warning("A step failed. Its chunks are tried one by one, to find the one at fault.", exc_info=True)
            results = [self._run_alone(chunk) for chunk in self._steps[0].chunks]
        # A draft can overflow, and spoil the tokens before it. Then its answer goes on without.
        return [
            self._run_alone(chunk.without_drafts()) if result.error and chunk.drafts else result
            for chunk, result in zip(self._steps.popleft().chunks, results, strict=True)
        ]

    def discard(self) -> None:
        self._steps.clear()

    def _launch(self) -> None:
        before: list[Chunk] = []
        for step in self._steps:
            if not step.is_started:
                self._runner.forward(build_input_batch(step.chunks, before))
                step.is_started = True
            if not step.results and not (before and any(chunk.follows for chunk in step.chunks)):
                step.results = self._draw(step.chunks)
            before = step.chunks

    def _draw(self, chunks: list[Chunk]) -> Callable[[], list[ChunkOutput]]:
        orders, errors = build_sampling_metadata(chunks, self._vocab_size)
        outcome = self._runner.draw(orders)
        return lambda: parse_sampler_output(chunks, orders, errors, outcome())

    def _recover(self, error: Exception) -> None:
        if isinstance(error, EngineLost):
            raise error
        self._runner.settle()
        for step in self._steps:
            step.is_started, step.results = False, None

    def _run_alone(self, chunk: Chunk) -> ChunkOutput:
        """A chunk can be computed again with the same result."""
        try:
            self._runner.forward(build_input_batch([chunk], []))
            return self._draw([chunk])()[0]
        except Exception as error:
            self._recover(error)
            log.exception("A request failed.")
            return ChunkOutput(
                error=RequestError(f"The engine failed on this request: {first_line(error)}", status=500)
            )
