"""Estimates whether a draft will be accepted, from how the node's drafts of its kind have fared, and its sequence's."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from common_engine.scheduler.output import DraftState

# What is known fades towards a hopeful guess, so drafts that were given up are tried again now and then.
_GUESS, _GUESS_WEIGHT = 0.8, 3.0
_KEPT_PER_STEP, _KEPT_PER_DRAFT = 0.998, 0.99
# A sequence's own luck changes faster: it moves from prose to a quotation, say.
_LUCK_WEIGHT, _LUCK_KEPT_PER_STEP = 4.0, 0.9
_MOST = 0.98


@dataclass(slots=True)
class _Tally:
    accepted: float = 0
    tried: float = 0

    @property
    def rate(self) -> float:
        return (self.accepted + _GUESS * _GUESS_WEIGHT) / (self.tried + _GUESS_WEIGHT)

    def fade(self, kept: float) -> None:
        self.accepted *= kept
        self.tried *= kept


@dataclass(slots=True)
class _Luck:
    accepted: float = 0
    expected: float = 0


class Acceptance:
    def __init__(self) -> None:
        self._tallies = defaultdict[Hashable, _Tally](_Tally)

    def pass_a_step(self) -> None:
        for tally in self._tallies.values():
            tally.fade(_KEPT_PER_STEP)

    def chances(self, trail: DraftState, kinds: Sequence[Hashable]) -> list[float]:
        """That each draft is accepted, with all before it. It is asked once a step."""
        luck = trail.state_of(_Luck)
        luck.accepted *= _LUCK_KEPT_PER_STEP
        luck.expected *= _LUCK_KEPT_PER_STEP
        factor = (luck.accepted + _LUCK_WEIGHT) / (luck.expected + _LUCK_WEIGHT)
        each = (min(self._tallies[kind].rate * factor, _MOST) for kind in kinds)
        return list(itertools.accumulate(each, operator.mul))

    def learn(self, trail: DraftState, kinds: Sequence[Hashable], accepted: int) -> None:
        """The drafts after the first that was rejected say nothing."""
        luck = trail.state_of(_Luck)
        for depth, kind in enumerate(kinds[: accepted + 1]):
            tally = self._tallies[kind]
            luck.expected += tally.rate
            luck.accepted += depth < accepted
            tally.fade(_KEPT_PER_DRAFT)
            tally.accepted += depth < accepted
            tally.tried += 1
