"""Predicts which drafts will be accepted, and chooses how many each sequence gets. It reads no clock."""

import itertools
import math
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from common_engine.scheduler.output import SequenceId
from common_engine.scheduler.step_time import StepTime

# Measured rates decay towards this optimistic prior, so that a kind of draft that was given up is tried again.
_PRIOR_RATE = 0.8
_PRIOR_WEIGHT = 3.0
_DECAY_PER_STEP = 0.998
_DECAY_PER_DRAFT = 0.99
# A sequence's own rate changes faster than the node's, as when it moves from prose to a quotation.
_SEQUENCE_PRIOR_WEIGHT = 4.0
_SEQUENCE_DECAY_PER_STEP = 0.9
_MAX_RATE = 0.98
# The step-time model is not exact, so drafts must promise at least this speed-up.
_MIN_SPEEDUP = 1.05


@dataclass(slots=True)
class _KindStats:
    num_accepted: float = 0
    num_tried: float = 0

    @property
    def rate(self) -> float:
        return (self.num_accepted + _PRIOR_RATE * _PRIOR_WEIGHT) / (self.num_tried + _PRIOR_WEIGHT)

    def decay(self, factor: float) -> None:
        self.num_accepted *= factor
        self.num_tried *= factor


@dataclass(slots=True)
class _SequenceStats:
    num_accepted: float = 0
    num_expected: float = 0  # to be accepted, by the node's rates


class AcceptanceModel:
    """It combines the node's acceptance rate for each kind of draft with how each sequence differs from that."""

    def __init__(self) -> None:
        self._kinds = defaultdict[Hashable, _KindStats](_KindStats)
        self._sequences = defaultdict[SequenceId, _SequenceStats](_SequenceStats)

    def advance_step(self) -> None:
        for stats in self._kinds.values():
            stats.decay(_DECAY_PER_STEP)

    def predict(self, sequence_id: SequenceId, kinds: Sequence[Hashable]) -> list[float]:
        """Returns the probability that each draft is accepted, with all before it. It must be called once a step."""
        stats = self._sequences[sequence_id]
        stats.num_accepted *= _SEQUENCE_DECAY_PER_STEP
        stats.num_expected *= _SEQUENCE_DECAY_PER_STEP
        factor = (stats.num_accepted + _SEQUENCE_PRIOR_WEIGHT) / (stats.num_expected + _SEQUENCE_PRIOR_WEIGHT)
        rates = (min(self._kinds[kind].rate * factor, _MAX_RATE) for kind in kinds)
        return list(itertools.accumulate(rates, operator.mul))

    def learn(self, sequence_id: SequenceId, kinds: Sequence[Hashable], num_accepted: int) -> None:
        sequence_stats = self._sequences[sequence_id]
        # The drafts after the first rejected one say nothing.
        for index, kind in enumerate(kinds[: num_accepted + 1]):
            kind_stats = self._kinds[kind]
            sequence_stats.num_expected += kind_stats.rate
            kind_stats.decay(_DECAY_PER_DRAFT)
            kind_stats.num_tried += 1
            if index < num_accepted:
                sequence_stats.num_accepted += 1
                kind_stats.num_accepted += 1

    def forget(self, sequence_id: SequenceId) -> None:
        self._sequences.pop(sequence_id, None)


class Candidate(NamedTuple):
    """A sequence that could get drafts."""

    probabilities: list[float]  # that each draft is accepted, in falling order
    context_len: int
    is_free: bool  # its drafts need no drafter
    max_tpot: float = math.inf  # neither its own drafts nor others' may take its time per token past this


class DraftLengths(NamedTuple):
    lengths: list[int]
    seconds_saved_per_token: float


def is_compute_bound(step_time: StepTime, batch_size: int, num_context_tokens: float) -> bool:
    """Returns whether even a draft that is sure to be accepted would cost about as much as a plain token."""
    plain_seconds = step_time.seconds(batch_size, batch_size, 0, num_context_tokens)
    drafted_seconds = step_time.seconds(2 * batch_size, 2 * batch_size, num_context_tokens, num_context_tokens)
    return drafted_seconds / 2 * _MIN_SPEEDUP >= plain_seconds


def choose_lengths(
    candidates: list[Candidate], target: StepTime, drafter: StepTime, max_num_drafts: int
) -> DraftLengths:
    """Adds the likeliest drafts one by one, and takes the point with the least time per expected token."""
    batch_size = len(candidates)
    num_context_tokens = sum(target.window.effective_context_len(candidate.context_len) for candidate in candidates)
    drafts = [(probability, index) for index, each in enumerate(candidates) for probability in each.probabilities]
    drafts.sort(key=lambda draft: (-draft[0], draft[1]))
    del drafts[max_num_drafts:]
    plain_seconds = target.seconds(batch_size, batch_size, 0, num_context_tokens)
    best_seconds_per_token = plain_seconds / batch_size / _MIN_SPEEDUP
    best_num_drafts = 0
    lengths = [0] * batch_size
    expected_tokens = float(batch_size)
    num_pairs = 0.0
    num_rounds = 0
    drafter_tokens = 0
    drafter_context_tokens = 0
    for num_drafts, (probability, index) in enumerate(drafts, 1):
        candidate = candidates[index]
        lengths[index] += 1
        expected_tokens += probability
        num_pairs += target.window.pairs_per_token(candidate.context_len)
        if not candidate.is_free:
            num_rounds = max(num_rounds, lengths[index])
            drafter_tokens += 1
            drafter_context_tokens += candidate.context_len
        seconds = target.seconds(batch_size + num_drafts, batch_size + num_drafts, num_pairs, num_context_tokens)
        if num_rounds:
            round_size = drafter_tokens / num_rounds
            seconds += num_rounds * drafter.seconds(round_size, round_size, 0, drafter_context_tokens / num_rounds)
        is_faster = seconds / expected_tokens < best_seconds_per_token
        if is_faster and _meets_slos(candidates, lengths, seconds, plain_seconds):
            best_seconds_per_token = seconds / expected_tokens
            best_num_drafts = num_drafts
    for _, index in drafts[best_num_drafts:]:
        lengths[index] -= 1
    return DraftLengths(lengths, plain_seconds / batch_size - best_seconds_per_token if best_num_drafts else 0)


def _meets_slos(candidates: list[Candidate], lengths: list[int], seconds: float, plain_seconds: float) -> bool:
    """A sequence that would miss its SLO anyway must at least not get slower."""
    for candidate, length in zip(candidates, lengths, strict=True):
        if seconds <= candidate.max_tpot:
            continue
        expected_tokens = 1 + sum(candidate.probabilities[:length])
        if seconds / expected_tokens > max(candidate.max_tpot, plain_seconds):
            return False
    return True
