"""The base of the drafters that are models with paged KV, and that draft one token in each forward pass.

A drafter's KV cache has a block for each of the target model's, and it uses the block table of the sequence's first
KV cache group, so it needs no allocator. It samples with the request's own parameters and seed, so it agrees with the
target model wherever their probabilities are alike.
"""

import bisect
import itertools
import time
from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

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


@dataclass(slots=True)
class _Draft:
    """One sequence's drafts, while the rounds run."""

    chunk: Chunk  # of the latest round that was launched
    max_num_tokens: int
    token_ids: list[int] = field(default_factory=list)

    def add(self, output: ChunkOutput) -> None:
        """Nothing is drafted after an error or a stop token, though the next round has been launched by then."""
        if output.error or output.sampled[0].token_id in (self.chunk.sequence.params.stop_token_ids or ()):
            self.max_num_tokens = len(self.token_ids)
        elif len(self.token_ids) < self.max_num_tokens:
            self.token_ids.append(output.sampled[0].token_id)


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
        chunks = self._first_round(requests)
        for group in self._within_token_budget(chunks):
            self._fit.add(StepWork.of(chunks[group]), self._time_step(chunks[group]))

    def propose(self, requests: list[DraftRequest], matchers: GrammarMatchers) -> list[list[int]]:
        pending = [DraftRequest(decode, self._num_pending_tokens(decode)) for decode, _ in requests]
        drafts = [
            _Draft(replace(chunk, samples=True, skips_logprobs=True), request.num_tokens)
            for chunk, request in zip(self._first_round(pending), requests, strict=True)
        ]
        for group in self._within_token_budget([draft.chunk for draft in drafts]):
            self._run_rounds(drafts[group], matchers)
        return [draft.token_ids for draft in drafts]

    def _first_round(self, requests: list[DraftRequest]) -> list[Chunk]:
        """Returns the chunks for the requested number of each sequence's pending tokens."""
        return [self._take_pending_tokens(decode, num_tokens) for decode, num_tokens in requests]

    def _next_chunk(self, chunk: Chunk) -> Chunk:
        """Returns the chunk that computes the draft which `chunk` is about to sample, and samples the one after it."""
        return replace(chunk, token_ids=[0], start=chunk.end, has_placeholder=True, input_hidden_states=None)

    def _mark_draft_computed(self, chunk: Chunk) -> None:
        """Records that a chunk from `_next_chunk` has been launched. The chunk now holds its real token."""

    def _run_rounds(self, drafts: list[_Draft], matchers: GrammarMatchers) -> None:
        """Each round is launched before the previous one has ended, and takes its inputs from it on the device."""
        start = time.monotonic()
        num_rounds = 0
        work = StepWork()
        self._executor.discard()  # an interrupt may have left a step behind
        self._executor.submit([draft.chunk for draft in drafts], matchers)
        while drafts:
            num_rounds += 1
            continuing = [draft for draft in drafts if num_rounds < draft.max_num_tokens]
            for draft in continuing:
                draft.chunk = self._next_chunk(draft.chunk)
            if continuing:
                self._executor.submit([draft.chunk for draft in continuing], matchers)
            step = self._executor.collect()
            work = work.plus(StepWork.of(step.chunks))
            for draft, output in zip(drafts, step.outputs, strict=True):
                draft.add(output)
            for draft in continuing:
                if len(draft.token_ids) == num_rounds:
                    draft.chunk.token_ids = draft.token_ids[-1:]
                    draft.chunk.has_placeholder = False
                    draft.chunk.earlier_drafts = tuple(draft.token_ids)
                    self._mark_draft_computed(draft.chunk)
            drafts = continuing
        # The rounds overlap, so only their mean can be timed.
        self._fit.add(work.mean_of(num_rounds), (time.monotonic() - start) / num_rounds)

    def _time_dummy_step(self, num_tokens: int, end: int) -> TimedStep:
        end = min(end, self._max_model_len)
        num_tokens = min(num_tokens, end, self._max_num_batched_tokens)
        block_table = [0] * cdiv(end, self._block_size)
        chunks = [Chunk(dummy_sequence(), [0] * num_tokens, end - num_tokens, (block_table,), samples=True)]
        # The first step of a size pays for what is set up lazily, so the faster of two counts.
        return StepWork.of(chunks), min(self._time_step(chunks) for _ in range(2))

    def _within_token_budget(self, chunks: list[Chunk]) -> Iterator[slice]:
        """Divides the chunks into as few steps as the token budget allows."""
        start = 0
        while start < len(chunks):
            running_totals = list(itertools.accumulate(len(chunk.token_ids) for chunk in chunks[start:]))
            end = start + bisect.bisect(running_totals, self._max_num_batched_tokens, lo=1)
            yield slice(start, end)
            start = end

    def _time_step(self, chunks: list[Chunk]) -> float:
        start = time.monotonic()
        self._executor.discard()  # an interrupt may have left a step behind
        self._executor.submit(chunks, {})
        self._executor.collect()
        return time.monotonic() - start
