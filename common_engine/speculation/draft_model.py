"""Drafts with a smaller model of the same vocabulary."""

from dataclasses import dataclass, field

from common_engine.engine import Executor
from common_engine.scheduler.output import Chunk, ChunkOutput, SamplingInput
from common_engine.speculation.stepped import SteppedDrafter


@dataclass(slots=True)
class _Progress:
    computed: int = 0  # of the sequence's tokens
    guesses: list[int] = field(default_factory=list)  # the drafts whose KV follows theirs
    noted: int = 0  # blocks


class DraftModel(SteppedDrafter):
    def __init__(self, executor: Executor, block_size: int, context: int, step_tokens: int) -> None:
        super().__init__(executor, block_size, context, step_tokens)
        self._contents: dict[int, bytes] = {}  # the keys of its whole blocks, so that it too reuses a prefix

    def _pending(self, answer: Chunk) -> int:
        trail, size = answer.trail, self._block_size
        progress, last = trail.state_of(_Progress), len(trail.tokens) - 1
        for guess in progress.guesses:
            if progress.computed == last or trail.tokens[progress.computed] != guess:
                break
            progress.computed += 1
        progress.guesses = []
        for index in range(progress.noted, min(last // size, len(trail.keys))):
            block, key = answer.blocks[index], trail.keys[index]
            if progress.computed < (index + 1) * size and self._contents.get(block) != key:
                break
            self._contents[block], progress.noted = key, index + 1
            progress.computed = max(progress.computed, (index + 1) * size)
        return last + 1 - progress.computed

    def _take(self, answer: Chunk, count: int) -> Chunk:
        progress = answer.trail.state_of(_Progress)
        start, progress.computed = progress.computed, progress.computed + count
        tokens = answer.trail.tokens[start : start + count]
        return self._writing(Chunk(answer.sequence, tokens, start, answer.blocks, trail=answer.trail))

    def _follow(self, chunk: Chunk, result: ChunkOutput, draw: SamplingInput) -> Chunk:
        chunk.trail.state_of(_Progress).guesses.append(draw.drafts[-1])
        return self._writing(super()._follow(chunk, result, draw))

    def _writing(self, chunk: Chunk) -> Chunk:
        first, last = chunk.start // self._block_size, (chunk.start + len(chunk.tokens) - 1) // self._block_size
        for block in chunk.blocks[first : last + 1]:
            self._contents.pop(block, None)
        return chunk
