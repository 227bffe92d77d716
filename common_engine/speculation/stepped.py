"""A drafter that is a model with paged KV, and drafts a token a round.

Its pool has a block for each of the main pool's, and it uses a sequence's own block numbers, so it needs no allocator.
It draws with the request's parameters and noise, so it agrees with the model wherever their odds are alike.
"""

import bisect
import itertools
import time
from abc import abstractmethod
from dataclasses import replace

from common_engine.engine import Executor
from common_engine.protocol.params import SamplingParams
from common_engine.scheduler.output import Chunk, ChunkOutput, SamplingInput
from common_engine.scheduler.step_time import StepTime, StepWork
from common_engine.scheduler.step_time_fit import StepTimeFit
from common_engine.speculation.proposer import DraftEstimate, Proposer

# So many positions go into a first round at no great cost. Any more are a backlog.
_OPENING_TOKENS = 8
_GREEDY = SamplingParams(temperature=0)


class SteppedDrafter(Proposer):
    def __init__(self, executor: Executor, block_size: int, context: int, step_tokens: int) -> None:
        self._executor, self._block_size, self._context, self._step_tokens = executor, block_size, context, step_tokens
        self._fit = StepTimeFit()
        self._fit.calibrate(self._made_up_step(*shape) for shape in ((1, 1), (4, 4), (16, 16), (64, 64), (16, 1024)))

    @property
    def step_time(self) -> StepTime:
        return self._fit.current()

    @abstractmethod
    def _pending(self, answer: Chunk) -> int:
        """The positions that it must compute before it can draft. With 0, it cannot."""

    @abstractmethod
    def _take(self, answer: Chunk, count: int) -> Chunk:
        """The next so many of those."""

    def prospect(self, answer: Chunk, most: int) -> DraftEstimate:
        pending, most = self._pending(answer), min(most, self._context - answer.start)
        kinds = [min(depth, 2) for depth in range(most)] if pending else []
        return DraftEstimate(kinds, pending - 1 if pending > min(_OPENING_TOKENS, self._step_tokens) else 0)

    def catch_up(self, behind: list[tuple[Chunk, int]]) -> None:
        self._run([self._take(answer, count) for answer, count in behind])

    def propose(self, wanted: list[tuple[Chunk, int]]) -> list[list[int]]:
        drafts: list[list[int]] = [[] for _ in wanted]
        going = {
            index: replace(self._take(answer, self._pending(answer)), draw=answer.draw)
            for index, (answer, _) in enumerate(wanted)
        }
        while going:
            for (index, chunk), result in zip(list(going.items()), self._run([*going.values()]), strict=True):
                assert chunk.draw
                del going[index]
                if result.token is not None and result.token not in (chunk.draw.params.stop_token_ids or ()):
                    drafts[index].append(result.token)
                    if len(drafts[index]) < wanted[index][1]:
                        going[index] = self._follow(chunk, result, replace(chunk.draw, drafts=tuple(drafts[index])))
        return drafts

    def _follow(self, chunk: Chunk, result: ChunkOutput, draw: SamplingInput) -> Chunk:
        start = chunk.start + len(chunk.tokens)
        return replace(chunk, tokens=[draw.drafts[-1]], start=start, draw=draw, hidden=result.features)

    def _made_up_step(self, count: int, end: int) -> tuple[StepWork, float]:
        end = min(end, self._context)
        count, blocks = min(count, end, self._step_tokens), [0] * -(-end // self._block_size)
        chunks = [Chunk((0, 0), [0] * count, end - count, blocks, SamplingInput(_GREEDY, 0, [0], 1))]
        # The first step of a size pays for what is set up lazily.
        return StepWork.of(chunks), min(self._timed(chunks)[1] for _ in range(2))

    def _run(self, chunks: list[Chunk]) -> list[ChunkOutput]:
        results: list[ChunkOutput] = []
        while rest := chunks[len(results) :]:
            step = rest[: bisect.bisect(list(itertools.accumulate(len(c.tokens) for c in rest)), self._step_tokens, 1)]
            own, seconds = self._timed(step)
            self._fit.add(StepWork.of(step), seconds)
            results += own
        return results

    def _timed(self, chunks: list[Chunk]) -> tuple[list[ChunkOutput], float]:
        begun = time.monotonic()
        self._executor.discard()  # in case an interrupt has left a step behind
        self._executor.submit([_without_logprobs(chunk) for chunk in chunks])
        return self._executor.collect(), time.monotonic() - begun


def _without_logprobs(chunk: Chunk) -> Chunk:
    return replace(chunk, draw=replace(chunk.draw, is_scored=False)) if chunk.draw else chunk
