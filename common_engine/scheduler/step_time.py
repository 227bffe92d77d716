"""A small model of how long a node's step takes. The scheduler, the router and the simulator all predict with it."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import NamedTuple

from common_engine.config.model_size import AttentionCost
from common_engine.protocol import node_pb2 as pb
from common_engine.protocol.wire import fields_of
from common_engine.scheduler.output import Chunk

_TOKEN_PRECISION = 0.02

# Chunks deep in a prompt are made smaller, so that they compute for at most this many times as long as its first.
MAX_STEP_RATIO = 1.25
# A chunk deep in a prompt still gets the token budget divided by this, because each chunk rereads all the KV before it.
MAX_BUDGET_DIVISOR = 8


class AttentionWindow(NamedTuple):
    """Sums up a model's windows and sparse attention: a share of attention's cost stops growing past one size."""

    size: float = 0  # the mean of the layers' windows, in tokens
    share: float = 0  # of the bytes that attention reads, which bound it in decode
    pair_share: float = 0  # of its arithmetic, which bounds it in prefill

    @classmethod
    def of(cls, costs: Sequence[AttentionCost]) -> "AttentionWindow":
        windowed = [cost for cost in costs if cost.window]
        if not windowed:
            return cls()
        windowed_bytes = sum(cost.bytes_per_token for cost in windowed)
        windowed_operations = sum(cost.operations_per_token for cost in windowed)
        return cls(
            size=sum(cost.bytes_per_token * cost.mean_window_tokens for cost in windowed) / windowed_bytes,
            share=windowed_bytes / sum(cost.bytes_per_token for cost in costs),
            pair_share=windowed_operations / sum(cost.operations_per_token for cost in costs),
        )

    def effective_context_len(self, context_len: float) -> float:
        """Returns the length at which a context would cost a decode as much without any window."""
        return context_len - self.share * max(context_len - self.size, 0)

    def total_context_len(self, context_lens: Sequence[int]) -> float:
        """Adds up `effective_context_len`."""
        return sum(map(self.effective_context_len, context_lens) if self.share else context_lens)

    def pairs_per_token(self, position: float) -> float:
        """This is `effective_context_len` for a token in prefill."""
        return position - self.pair_share * max(position - self.size, 0)

    def num_pairs(self, start: float, end: float) -> float:
        """Adds up `pairs_per_token` for the tokens from `start` to `end`."""
        num_behind_window = max(end - self.size, 0) ** 2 - max(start - self.size, 0) ** 2
        return (end**2 - start**2 - self.pair_share * num_behind_window) / 2


NO_WINDOW = AttentionWindow()


class Drafting(NamedTuple):
    """What speculative decoding has lately cost and gained."""

    drafts_per_decode: float
    accepted_per_decode: float
    drafting_seconds: float  # in each step


class StepWork(NamedTuple):
    """What a step computes. Its contexts are counted as `AttentionWindow` says."""

    num_tokens: int = 0
    num_sampled: int = 0
    # Attention in prefill is bound by arithmetic, so it costs by the pairs of a query and a key.
    num_pairs: float = 0
    # Attention in decode is bound by memory bandwidth, so it costs by the tokens whose KV is read.
    num_context_tokens: float = 0

    @classmethod
    def of(cls, chunks: Iterable[Chunk], window: AttentionWindow = NO_WINDOW) -> "StepWork":
        num_tokens = 0
        num_sampled = 0
        num_pairs = 0.0
        decode_contexts = []
        for chunk in chunks:
            length = len(chunk.token_ids)
            num_tokens += length
            num_sampled += chunk.samples
            if length != 1 + chunk.num_draft_tokens:
                num_pairs += window.num_pairs(chunk.start, chunk.start + length)
                continue
            decode_contexts.append(chunk.start)
            if chunk.num_draft_tokens:
                num_sampled += chunk.num_draft_tokens
                num_pairs += chunk.num_draft_tokens * window.pairs_per_token(chunk.start)
        return cls(num_tokens, num_sampled, num_pairs, window.total_context_len(decode_contexts))

    def mean_of(self, num_steps: int) -> "StepWork":
        """Takes this as the total of so many steps, and returns the work of one."""
        return StepWork(
            round(self.num_tokens / num_steps),
            round(self.num_sampled / num_steps),
            self.num_pairs / num_steps,
            self.num_context_tokens / num_steps,
        )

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

    Up to `knee` tokens a step is bound by reading the weights, so that further tokens cost little. Of a mixture of
    experts it reads only those that its tokens choose.
    """

    base: float = 0
    per_token: float = 0
    per_token_past_knee: float = 0  # on top of `per_token`
    per_draw: float = 0  # for each sampled token
    per_pair: float = 0
    per_context: float = 0
    knee: float = 0
    # These three are the model's `AttentionWindow`.
    window_size: float = 0
    window_share: float = 0
    window_pair_share: float = 0
    all_experts: float = 0  # for reading every expert
    expert_share: float = 0  # the share of the experts that one token of each data-parallel rank chooses
    # These are the node's recent `Drafting`, and are 0 without speculative decoding.
    drafts_per_decode: float = 0
    accepted_per_decode: float = 0
    drafting_seconds: float = 0

    @classmethod
    def from_message(cls, message: pb.StepTime) -> "StepTime":
        values = fields_of(message)
        values["base"] -= values.pop("experts_in_base")
        return cls(**values)

    def to_message(self, batch_size: int) -> pb.StepTime:
        """A router of release 0.1.0 has no term for experts, so `base` includes those of the present batch."""
        experts_in_base = self.expert_seconds(max(batch_size, 1))
        message = pb.StepTime(**asdict(self), experts_in_base=experts_in_base)
        message.base += experts_in_base
        return message

    @property
    def window(self) -> AttentionWindow:
        return AttentionWindow(self.window_size, self.window_share, self.window_pair_share)

    @property
    def per_token_in_bulk(self) -> float:
        return self.per_token + self.per_token_past_knee

    @property
    def saturation_tokens(self) -> float:
        """From this size on, a step's arithmetic takes longer than its fixed cost, so batching gains little more."""
        return (self.base + self.all_experts) / max(self.per_token_in_bulk, 1e-9)

    def scaled(self, factor: float) -> "StepTime":
        return replace(
            self,
            base=factor * self.base,
            per_token=factor * self.per_token,
            per_token_past_knee=factor * self.per_token_past_knee,
            per_draw=factor * self.per_draw,
            per_pair=factor * self.per_pair,
            per_context=factor * self.per_context,
            all_experts=factor * self.all_experts,
        )

    def expert_seconds(self, num_tokens: float) -> float:
        """Predicts the time for reading the experts that so many tokens choose."""
        return self.all_experts * (1 - math.pow(1 - self.expert_share, num_tokens))

    def seconds(
        self, num_tokens: float, num_sampled: float = 0, num_pairs: float = 0, num_context_tokens: float = 0
    ) -> float:
        """Predicts the time of one step. The arguments are the fields of `StepWork`."""
        matmul_seconds = self.per_token * num_tokens + self.per_token_past_knee * max(num_tokens - self.knee, 0)
        seconds = self.base + self.expert_seconds(num_tokens) + matmul_seconds + self.per_draw * num_sampled
        return seconds + self.per_pair * num_pairs + self.per_context * num_context_tokens

    def decode_seconds(self, batch_size: float, mean_context_len: float) -> float:
        """Predicts the time of a step with no prefill."""
        return self.seconds(batch_size, batch_size, 0, batch_size * self.window.effective_context_len(mean_context_len))

    def token_seconds(self, batch_size: float, mean_context_len: float) -> float:
        """Predicts the mean time between a sequence's tokens with no prefill. A node drafts only where that gains."""
        plain = self.decode_seconds(batch_size, mean_context_len)
        if not self.accepted_per_decode:
            return plain
        num_drafts = batch_size * self.drafts_per_decode
        num_pairs = num_drafts * self.window.pairs_per_token(mean_context_len)
        context = batch_size * self.window.effective_context_len(mean_context_len)
        verifying = self.seconds(batch_size + num_drafts, batch_size + num_drafts, num_pairs, context)
        return min(plain, (self.drafting_seconds + verifying) / (1 + self.accepted_per_decode))

    def prefill_seconds(self, start: int, end: int, chunk_size: int) -> float:
        """Predicts the prefill time of the tokens from `start` to `end`, on a node that does nothing else."""
        num_tokens = end - start
        if num_tokens <= 0:
            return 0
        num_steps = math.ceil(num_tokens / chunk_size)
        if self.per_pair:
            # The scheduler makes the chunks smaller deep in a prompt.
            num_capped_steps = self.compute_seconds(start, end) / self.max_compute_seconds(chunk_size)
            num_steps = max(num_steps, min(math.ceil(num_capped_steps), MAX_BUDGET_DIVISOR * num_steps))
        num_past_knee = max(num_tokens - num_steps * self.knee, 0)
        matmul_seconds = self.per_token * num_tokens + self.per_token_past_knee * num_past_knee
        read_seconds = num_steps * (self.base + self.expert_seconds(num_tokens / num_steps))
        return read_seconds + matmul_seconds + self.per_pair * self.window.num_pairs(start, end)

    def compute_seconds(self, start: int, end: int) -> float:
        """Predicts what a prompt's tokens from `start` to `end` add to steps that are large already."""
        return self.per_token_in_bulk * (end - start) + self.per_pair * self.window.num_pairs(start, end)

    def max_compute_seconds(self, token_budget: int) -> float:
        """Returns the limit on a step's compute time, to which the chunks deep in a prompt are cut.

        It is at least the step's fixed cost, because smaller chunks would multiply the steps and hardly shorten them.
        """
        fixed_seconds = self.base + self.expert_seconds(token_budget)
        return max(MAX_STEP_RATIO * self.compute_seconds(0, token_budget), fixed_seconds)

    def tokens_within(self, seconds: float, beside: StepWork, position: float) -> float:
        """Returns how many prompt tokens at about this position can join a step that must end within `seconds`."""
        spare_seconds = seconds - self.seconds(*beside)
        most = self._tokens_within_spare(spare_seconds, beside.num_tokens, position)
        if not self.all_experts or not most:
            return most

        def further_expert_seconds(num_tokens: float) -> float:
            return self.expert_seconds(beside.num_tokens + num_tokens) - self.expert_seconds(beside.num_tokens)

        # The new tokens also bring in further experts, for which there is no closed form.
        least = self._tokens_within_spare(spare_seconds - further_expert_seconds(most), beside.num_tokens, position)
        while most - least > max(1, _TOKEN_PRECISION * least):
            middle = (least + most) / 2
            spare_at_middle = spare_seconds - further_expert_seconds(middle)
            if self._tokens_within_spare(spare_at_middle, beside.num_tokens, position) >= middle:
                least = middle
            else:
                most = middle
        return least

    def _tokens_within_spare(self, spare_seconds: float, num_tokens_beside: int, position: float) -> float:
        cost_below_knee = self.per_token + self.per_pair * self.window.pairs_per_token(position) + 1e-12
        num_below_knee = max(self.knee - num_tokens_beside, 0)
        if spare_seconds <= cost_below_knee * num_below_knee:
            return max(spare_seconds / cost_below_knee, 0)
        spare_seconds -= cost_below_knee * num_below_knee
        return num_below_knee + spare_seconds / (cost_below_knee + self.per_token_past_knee)
