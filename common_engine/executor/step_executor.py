"""Feeds steps to a model runner, several at a time, and makes sure that one request's failure stays its own."""

import collections
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass

from common_engine.sampling.metadata import (
    SamplingMetadataBuilder,
    parse_sampler_output,
)
from common_engine.scheduler.interface import GrammarMatchers
from common_engine.scheduler.output import Chunk, ChunkOutput, ModelRunnerOutput
from common_engine.support.errors import EngineLost, RequestError, StepInterrupted, first_line
from common_engine.worker.input_batch import BlockTablePacker, build_input_batch
from common_engine.worker.interface import Runner

log = logging.getLogger("baton.engine")

# A step waits through one interruption for each request that fails on another data-parallel rank, or a few more.
_MAX_INTERRUPTIONS = 1000


@dataclass(slots=True)
class _StepInFlight:
    chunks: list[Chunk]
    matchers: GrammarMatchers
    submitted_at: float
    has_run_forward: bool = False
    wait_for_outputs: Callable[[], list[ChunkOutput]] | None = None


class StepExecutor:
    """Under async scheduling a step's forward pass starts at once, on tokens that are still on the device.

    Only its sampling waits for the previous step to commit, because penalties and grammars need those tokens.
    """

    def __init__(self, runner: Runner, vocab_size: int, max_num_seqs: int) -> None:
        self._runner = runner
        self._sampling_metadata = SamplingMetadataBuilder(vocab_size, max_num_seqs)
        self._block_tables = BlockTablePacker()
        self._steps: collections.deque[_StepInFlight] = collections.deque()

    @property
    def num_steps_in_flight(self) -> int:
        return len(self._steps)

    def submit(self, chunks: list[Chunk], matchers: GrammarMatchers) -> None:
        self._steps.append(_StepInFlight(chunks, matchers, time.monotonic()))
        try:
            self._launch()
        except EngineLost:
            raise
        except Exception as error:
            self._sampling_metadata.reset()
            log.warning(f"A step could not start ({first_line(error)}), and will be tried again.")

    def collect(self) -> ModelRunnerOutput:
        awaited_at = time.monotonic()
        step = self._steps[0]
        try:
            outputs = self._despite_interruptions(self._wait_for_oldest)
        except Exception as error:
            self._recover(error)
            log.warning("A step failed. Its chunks are tried one by one, to find the one at fault.", exc_info=True)
            outputs = [self._run_alone(chunk, step.matchers) for chunk in step.chunks]
        self._steps.popleft()
        for index, chunk in enumerate(step.chunks):
            # A draft can overflow and spoil the token before it, so the sequence gets another try without drafts.
            if chunk.num_draft_tokens and outputs[index].error:
                step.chunks[index] = chunk.without_drafts()
                outputs[index] = self._run_alone(step.chunks[index], step.matchers)
        next_submitted_at = self._steps[0].submitted_at if self._steps else None
        return ModelRunnerOutput(
            step.chunks, outputs, step.submitted_at, awaited_at, time.monotonic(), next_submitted_at
        )

    def discard(self) -> None:
        if self._steps:
            self._sampling_metadata.reset()
        self._steps.clear()

    def _wait_for_oldest(self) -> list[ChunkOutput]:
        self._launch()
        wait_for_outputs = self._steps[0].wait_for_outputs
        assert wait_for_outputs
        return wait_for_outputs()

    def _despite_interruptions(self, run: Callable[[], list[ChunkOutput]]) -> list[ChunkOutput]:
        for _ in range(_MAX_INTERRUPTIONS):
            try:
                return run()
            except StepInterrupted as error:
                self._recover(error)
        return run()

    def _launch(self) -> None:
        previous_chunks: list[Chunk] = []
        for step in self._steps:
            if not step.has_run_forward:
                self._runner.forward(build_input_batch(step.chunks, previous_chunks, self._block_tables))
                step.has_run_forward = True
            lacks_tokens = previous_chunks and any(chunk.has_placeholder for chunk in step.chunks)
            if not step.wait_for_outputs and not lacks_tokens:
                step.wait_for_outputs = self._request_outputs(step.chunks, step.matchers)
            previous_chunks = step.chunks

    def _request_outputs(self, chunks: list[Chunk], matchers: GrammarMatchers) -> Callable[[], list[ChunkOutput]]:
        metadata, errors = self._sampling_metadata.build(chunks, matchers)
        wait_for_sampler = self._runner.sample(metadata)
        return lambda: parse_sampler_output(chunks, metadata, errors, wait_for_sampler())

    def _recover(self, error: Exception) -> None:
        if isinstance(error, EngineLost):
            raise error
        self._runner.synchronize()
        self._sampling_metadata.reset()
        for step in self._steps:
            step.has_run_forward = False
            step.wait_for_outputs = None

    def _run_alone(self, chunk: Chunk, matchers: GrammarMatchers) -> ChunkOutput:
        """This is safe because computing a chunk again writes the same KV."""

        def run() -> list[ChunkOutput]:
            self._runner.forward(build_input_batch([chunk], []))
            wait_for_outputs = self._request_outputs([chunk], matchers)
            return wait_for_outputs()

        try:
            return self._despite_interruptions(run)[0]
        except Exception as error:
            self._recover(error)
            log.exception("A request failed.")
            message = f"The engine failed on this request: {first_line(error)}"
            return ChunkOutput(error=RequestError(message, status=500))
