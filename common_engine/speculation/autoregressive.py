"""The base of the drafters that are models with paged KV, and that draft one token in each forward pass.

A drafter's KV cache has a block for each of the target model's, and it uses the block table of the sequence's first
KV cache group, so it needs no allocator. It samples with the request's own parameters and seed, so it agrees with the
target model wherever their probabilities are alike.
"""

import bisect
import itertools
import time
from abc import abstractmethod
from dataclasses import replace

from common_engine.scheduler.interface import Executor, GrammarMatchers
from common_engine.scheduler.output import Chunk, ChunkOutput, dummy_sequence
from common_engine.scheduler.step_time import StepTime, StepWork
from common_engine.scheduler.step_timer import StepTimeFit, TimedStep
from common_engine.speculation.proposer import DraftEstimate, DraftRequest, Proposer
from common_engine.support.math import cdiv

# A first round can compute this many tokens at no great cost. With more than that to compute, the drafter lags.
_MAX_FIRST_ROUND_TOKENS = 8
# Drafts from this depth on count as one kind when their acceptance is measured.
_DEEPEST_KIND = 2
# Each calibration step computes so many tokens, which end at this position.
_CALIBRATION_STEPS = ((1, 1), (4, 4), (16, 16), (64, 64), (16, 1024))


class AutoregressiveDrafter(Proposer):
    def __init__(self, executor: Executor, block_size: int, max_model_len: int, max_num_batched_tokens: int) -> None:
        self._executor = executor
        self._block_size = block_size
        self._max_model_len = max_model_len
        self._max_num_batched_tokens = max_num_batched_tokens
        self._fit = StepTimeFit()
        self._fit.calibrate(self._time_dummy_step(num_tokens, end) for num_tokens, end in _CALIBRATION_STEPS)

    @property
    def step_time(self) -> StepTime:
        return self._fit.current()

    @abstractmethod
    def _num_pending_tokens(self, decode: Chunk) -> int:
        """Returns how many tokens it must compute to get its first draft, or 0 if it cannot draft."""

    @abstractmethod
    def _take_pending_tokens(self, decode: Chunk, num_tokens: int) -> Chunk:
        """Returns the drafter's chunk for the next pending tokens, and counts them as computed."""

    def estimate(self, decode: Chunk, max_num_drafts: int) -> DraftEstimate:
        num_pending = self._num_pending_tokens(decode)
        if not num_pending:
            return DraftEstimate()
        num_drafts = min(max_num_drafts, self._max_model_len - decode.start)
        kinds = [min(depth, _DEEPEST_KIND) for depth in range(num_drafts)]
        is_lagging = num_pending > min(_MAX_FIRST_ROUND_TOKENS, self._max_num_batched_tokens)
        return DraftEstimate(kinds, num_pending - 1 if is_lagging else 0)

    def catch_up(self, requests: list[DraftRequest]) -> None:
        self._run(self._first_round(requests), {})

    def propose(self, requests: list[DraftRequest], matchers: GrammarMatchers) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in requests]
        first_round = self._first_round(
            [DraftRequest(decode, self._num_pending_tokens(decode)) for decode, _ in requests]
        )
        chunks = {index: replace(chunk, samples=True, skips_logprobs=True) for index, chunk in enumerate(first_round)}
        while chunks:
            outputs = self._run(list(chunks.values()), matchers)
            next_chunks = {}
            for (index, chunk), output in zip(chunks.items(), outputs, strict=True):
                if output.error or output.sampled[0].token_id in (chunk.sequence.params.stop_token_ids or ()):
                    continue
                drafts[index].append(output.sampled[0].token_id)
                if len(drafts[index]) < requests[index].num_tokens:
                    next_chunks[index] = self._next_chunk(chunk, output, drafts[index])
            chunks = next_chunks
        return drafts

    def _first_round(self, requests: list[DraftRequest]) -> list[Chunk]:
        """Returns the chunks for the requested number of each sequence's pending tokens."""
        return [self._take_pending_tokens(decode, num_tokens) for decode, num_tokens in requests]

    def _next_chunk(self, chunk: Chunk, output: ChunkOutput, drafts: list[int]) -> Chunk:
        """Returns the chunk that computes the latest draft, and samples the one after it."""
        return replace(
            chunk,
            token_ids=drafts[-1:],
            start=chunk.end,
            earlier_drafts=tuple(drafts),
            input_hidden_states=output.hidden_states,
        )

    def _time_dummy_step(self, num_tokens: int, end: int) -> TimedStep:
        end = min(end, self._max_model_len)
        num_tokens = min(num_tokens, end, self._max_num_batched_tokens)
        block_table = [0] * cdiv(end, self._block_size)
        chunks = [Chunk(dummy_sequence(), [0] * num_tokens, end - num_tokens, (block_table,), samples=True)]
        # The first step of a size pays for what is set up lazily, so the faster of two counts.
        return StepWork.of(chunks), min(self._run_step(chunks, {})[1] for _ in range(2))

    def _run(self, chunks: list[Chunk], matchers: GrammarMatchers) -> list[ChunkOutput]:
        """Runs the chunks in as few steps as the token budget allows."""
        outputs: list[ChunkOutput] = []
        while len(outputs) < len(chunks):
            remaining = chunks[len(outputs) :]
            running_totals = list(itertools.accumulate(len(chunk.token_ids) for chunk in remaining))
            step = remaining[: bisect.bisect(running_totals, self._max_num_batched_tokens, lo=1)]
            step_outputs, seconds = self._run_step(step, matchers)
            self._fit.add(StepWork.of(step), seconds)
            outputs += step_outputs
        return outputs

    def _run_step(self, chunks: list[Chunk], matchers: GrammarMatchers) -> tuple[list[ChunkOutput], float]:
        start = time.monotonic()
        self._executor.discard()  # an interrupt may have left a step behind
        self._executor.submit(chunks, matchers)
        return self._executor.collect().outputs, time.monotonic() - start
