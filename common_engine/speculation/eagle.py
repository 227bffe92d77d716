"""Drafts with an EAGLE head, which goes from a position's hidden state and the next token to the next hidden state.

It sees only positions that were computed on this node, and counts them from the first of those.
"""

from dataclasses import dataclass, field

import numpy as np

from common_engine.engine import Executor
from common_engine.kernels.interface import Norm
from common_engine.scheduler.output import Chunk, ChunkOutput, HiddenStates
from common_engine.speculation.stepped import SteppedDrafter

# The most hidden states that are kept for it: a prompt's last ones, or those of an answer that is not drafted for.
_WINDOW = 256


@dataclass(slots=True)
class _Window:
    first: int = 0  # the position that is its 0
    computed: int = 0
    waiting: list[HiddenStates] = field(default_factory=list)  # a row for each position after those


class EagleDrafter(SteppedDrafter):
    def __init__(self, executor: Executor, block_size: int, context: int, step_tokens: int, norm: Norm) -> None:
        """The model's hidden states go through its last `norm`. The head's own guesses do not."""
        super().__init__(executor, block_size, context, step_tokens)
        self._scales, self._epsilon = norm.weight.cpu().numpy(), norm.epsilon

    def features_wanted(self, chunk: Chunk) -> int:
        return min(len(chunk.tokens), max(chunk.start + len(chunk.tokens) - len(chunk.trail.tokens) + _WINDOW, 0))

    def observe(self, chunk: Chunk, result: ChunkOutput) -> None:
        assert result.features is not None
        window, start = chunk.trail.state_of(_Window), chunk.start + len(chunk.tokens) - chunk.features
        if start != window.first + window.computed + len(window.waiting):
            window.first, window.computed, window.waiting = start, 0, []
        window.waiting += list(result.features[: chunk.features - chunk.drafts + len(result.after_drafts)].copy())
        if (excess := len(window.waiting) - _WINDOW) > 0:
            window.first, window.computed = window.first + window.computed + excess, 0
            del window.waiting[:excess]

    def _pending(self, answer: Chunk) -> int:
        window = answer.trail.state_of(_Window)
        return len(window.waiting) if window.first + window.computed + len(window.waiting) == answer.start else 0

    def _take(self, answer: Chunk, count: int) -> Chunk:
        window = answer.trail.state_of(_Window)
        start, hidden, after = window.computed, np.stack(window.waiting[:count]), window.first + window.computed + 1
        hidden *= self._scales / np.sqrt(np.square(hidden).mean(1, keepdims=True) + self._epsilon)
        window.computed += count
        del window.waiting[:count]
        # Blocks before these may be shared with a sequence whose window begins elsewhere.
        blocks = answer.blocks[window.first // self._block_size :]
        tokens = answer.trail.tokens[after : after + count]
        return Chunk(answer.sequence, tokens, start, blocks, features=int(not window.waiting), hidden=hidden)
