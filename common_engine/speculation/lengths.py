"""Chooses how many drafts each answer gets, for the most tokens a second. It does no I/O and reads no clock."""

import math
from typing import NamedTuple

from common_engine.scheduler.step_time import StepTime

# The step-time model is not exact, so drafts must promise this much.
_LEAST_GAIN = 1.05


class Candidate(NamedTuple):
    chances: list[float]  # of each draft, falling
    context: int
    is_free: bool  # its drafts need no drafter
    tpot: float = math.inf  # drafts, its own or others', must not take its time per token past this


class Choice(NamedTuple):
    lengths: list[int]
    saving: float  # seconds for each token of every answer


def is_compute_bound(step: StepTime, answers: int, context: int) -> bool:
    """Whether even a draft that is sure to be accepted would cost about as much as a token does without it."""
    plain = step.seconds(answers, answers, 0, context)
    return (step.seconds(2 * answers, 2 * answers, context, context) / 2) * _LEAST_GAIN >= plain


def choose_lengths(candidates: list[Candidate], step: StepTime, drafter: StepTime, most: int) -> Choice:
    """The likeliest drafts are added one by one, and the best point on the way is taken."""
    answers, context = len(candidates), sum(candidate.context for candidate in candidates)
    ranked = sorted((-chance, index) for index, each in enumerate(candidates) for chance in each.chances)[:most]
    plain = step.seconds(answers, answers, 0, context) / answers
    best, best_count, lengths = plain / _LEAST_GAIN, 0, [0] * answers
    tokens, pairs, rounds, drafted, drafted_context = float(answers), 0, 0, 0, 0
    for count, (negated, index) in enumerate(ranked, 1):
        candidate = candidates[index]
        lengths[index] += 1
        tokens, pairs = tokens - negated, pairs + candidate.context
        if not candidate.is_free:
            rounds, drafted, drafted_context = (
                max(rounds, lengths[index]),
                drafted + 1,
                drafted_context + candidate.context,
            )
        seconds = step.seconds(answers + count, answers + count, pairs, context)
        if rounds:
            seconds += rounds * drafter.seconds(drafted / rounds, drafted / rounds, 0, drafted_context / rounds)
        if seconds / tokens < best and _is_in_time(candidates, lengths, seconds, plain * answers):
            best, best_count = seconds / tokens, count
    for _, index in ranked[best_count:]:
        lengths[index] -= 1
    return Choice(lengths, plain - best if best_count else 0)


def _is_in_time(candidates: list[Candidate], lengths: list[int], seconds: float, plain: float) -> bool:
    return all(
        seconds <= each.tpot or seconds / (1 + sum(each.chances[:length])) <= max(each.tpot, plain)
        for each, length in zip(candidates, lengths, strict=True)
    )
