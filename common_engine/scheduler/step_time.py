"""A small model of how long a node's step takes. The scheduler, the router and the simulator all plan with it."""

import math
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from typing import NamedTuple

from common_engine.scheduler.output import Chunk


class StepWork(NamedTuple):
    """What a step computes."""

    tokens: int = 0
    draws: int = 0
    pairs: float = 0  # of a prompt's token and one that it attends to, which cost arithmetic
    context: float = 0  # the positions that lone tokens attend to, which cost memory reads

    @classmethod
    def of(cls, chunks: Iterable[Chunk]) -> "StepWork":
        tokens = draws = context = 0
        pairs = 0.0
        for chunk in chunks:
            count = len(chunk.tokens)
            tokens += count
            draws += chunk.draw_count
            if count == 1 + chunk.drafts:
                context += chunk.start
                pairs += chunk.drafts * chunk.start
            else:
                pairs += count * (chunk.start + count / 2)
        return cls(tokens, draws, pairs, context)


@dataclass(frozen=True, slots=True)
class StepTime:
    """In seconds. Up to `knee` tokens, a step is bound by reading the weights, and further tokens cost little."""

    base: float = 0
    per_token: float = 0
    per_token_past_knee: float = 0  # on top of `per_token`
    per_draw: float = 0
    per_pair: float = 0
    per_context: float = 0
    knee: float = 0

    @property
    def per_token_in_bulk(self) -> float:
        return self.per_token + self.per_token_past_knee

    @property
    def saturation_tokens(self) -> float:
        """From this size on, a step's arithmetic takes longer than its fixed cost, so batching gains little more."""
        return self.base / max(self.per_token_in_bulk, 1e-9)

    def scaled(self, factor: float) -> "StepTime":
        return StepTime(*(factor * term for term in astuple(self)[:-1]), knee=self.knee)  # type: ignore[misc]

    def seconds(self, tokens: float, draws: float = 0, pairs: float = 0, context: float = 0) -> float:
        products = self.per_token * tokens + self.per_token_past_knee * max(tokens - self.knee, 0)
        return self.base + products + self.per_draw * draws + self.per_pair * pairs + self.per_context * context

    def prompt_seconds(self, start: int, end: int, chunk: int) -> float:
        """For the tokens from `start` to `end`, on a node that does nothing else."""
        count = end - start
        if count <= 0:
            return 0
        steps = math.ceil(count / chunk)
        products = self.per_token * count + self.per_token_past_knee * max(count - steps * self.knee, 0)
        return steps * self.base + products + self.per_pair * count * (start + end) / 2

    def tokens_within(self, seconds: float, beside: StepWork, position: float) -> float:
        """How many prompt tokens at about this position can join a step that must end in time."""
        spare = seconds - self.seconds(*beside)
        cheap, cheap_tokens = self.per_token + self.per_pair * position + 1e-12, max(self.knee - beside.tokens, 0)
        if spare <= cheap * cheap_tokens:
            return max(spare / cheap, 0)
        return cheap_tokens + (spare - cheap * cheap_tokens) / (cheap + self.per_token_past_knee)
