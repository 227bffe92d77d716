"""A small model of how long a node's step takes. The scheduler, the router and the simulator all predict with it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from common_engine.scheduler.output import Chunk


class StepWork(NamedTuple):
    """What a step computes."""

    num_tokens: int = 0
    num_sampled: int = 0
    # Attention in prefill is bound by arithmetic, so it costs by the pairs of a query and a key.
    num_pairs: float = 0
    # Attention in decode is bound by memory bandwidth, so it costs by the tokens whose KV is read.
    num_context_tokens: float = 0

    @classmethod
    def of(cls, chunks: Iterable[Chunk]) -> "StepWork":
        num_tokens = 0
        num_sampled = 0
        num_pairs = 0.0
        num_context_tokens = 0
        for chunk in chunks:
            length = len(chunk.token_ids)
            num_tokens += length
            num_sampled += chunk.num_sampled_tokens
            if length == 1 + chunk.num_draft_tokens:
                num_context_tokens += chunk.start
                num_pairs += chunk.num_draft_tokens * chunk.start
            else:
                num_pairs += length * (chunk.start + length / 2)
        return cls(num_tokens, num_sampled, num_pairs, num_context_tokens)

    def plus(self, other: "StepWork") -> "StepWork":
        return StepWork(
            self.num_tokens + other.num_tokens,
            self.num_sampled + other.num_sampled,
            self.num_pairs + other.num_pairs,
            self.num_context_tokens + other.num_context_tokens,
        )


@dataclass(frozen=True, slots=True)
class StepTime:
    """The coefficients are in seconds. /cluster shows them under these names.

    Up to `knee` tokens a step is bound by reading the weights, so that further tokens cost little.
    """

    base: float = 0
    per_token: float = 0
    per_token_past_knee: float = 0  # on top of `per_token`
    per_draw: float = 0  # for each sampled token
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
        return StepTime(
            base=factor * self.base,
            per_token=factor * self.per_token,
            per_token_past_knee=factor * self.per_token_past_knee,
            per_draw=factor * self.per_draw,
            per_pair=factor * self.per_pair,
            per_context=factor * self.per_context,
            knee=self.knee,
        )

    def seconds(
        self, num_tokens: float, num_sampled: float = 0, num_pairs: float = 0, num_context_tokens: float = 0
    ) -> float:
        """Predicts the time of one step. The arguments are the fields of `StepWork`."""
        matmul_seconds = self.per_token * num_tokens + self.per_token_past_knee * max(num_tokens - self.knee, 0)
        seconds = self.base + matmul_seconds + self.per_draw * num_sampled
        return seconds + self.per_pair * num_pairs + self.per_context * num_context_tokens

    def prefill_seconds(self, start: int, end: int, chunk_size: int) -> float:
        """Predicts the prefill time of the tokens from `start` to `end`, on a node that does nothing else."""
        num_tokens = end - start
        if num_tokens <= 0:
            return 0
        num_steps = math.ceil(num_tokens / chunk_size)
        num_past_knee = max(num_tokens - num_steps * self.knee, 0)
        matmul_seconds = self.per_token * num_tokens + self.per_token_past_knee * num_past_knee
        return num_steps * self.base + matmul_seconds + self.per_pair * num_tokens * (start + end) / 2

    def tokens_within(self, seconds: float, beside: StepWork, position: float) -> float:
        """Returns how many prompt tokens at about this position can join a step that must end within `seconds`."""
        spare_seconds = seconds - self.seconds(*beside)
        cost_below_knee = self.per_token + self.per_pair * position + 1e-12
        num_below_knee = max(self.knee - beside.num_tokens, 0)
        if spare_seconds <= cost_below_knee * num_below_knee:
            return max(spare_seconds / cost_below_knee, 0)
        spare_seconds -= cost_below_knee * num_below_knee
        return num_below_knee + spare_seconds / (cost_below_knee + self.per_token_past_knee)
