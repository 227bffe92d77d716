"""Drafts what followed an earlier occurrence of a sequence's last tokens."""

from dataclasses import dataclass, field

from common_engine.scheduler.output import Chunk
from common_engine.speculation.proposer import DraftEstimate, Proposer

_SHORT, _LONG = 2, 4  # the lengths that are indexed
# A match of this length is as good a sign as any longer one.
_SURE = 8
# A long prompt is indexed over several steps, so that none takes longer than another.
_INDEXED_PER_STEP = 256


@dataclass(slots=True)
class _Index:
    ends: dict[int, int] = field(default_factory=dict)  # of each n-gram's latest occurrence, by its hash
    indexed: int = _SHORT
    distance: int = 0  # back to the match, which is kept for as long as it holds


class NgramProposer(Proposer):
    def prospect(self, answer: Chunk, most: int) -> DraftEstimate:
        tokens, index = answer.trail.tokens, answer.trail.state_of(_Index)
        length, ends = len(tokens), index.ends
        for end in range(index.indexed, min(length, index.indexed + _INDEXED_PER_STEP)):
            ends[_hash(tokens, end, _SHORT)] = ends[_hash(tokens, end, _LONG)] = end
            index.indexed = end + 1
        found = (length - ends.get(_hash(tokens, length, size), length) for size in (_LONG, _SHORT))
        matches = ((_match(tokens, distance), distance) for distance in (index.distance, *found))
        match, index.distance = max(matches, key=lambda pair: pair[0])
        return DraftEstimate([min(match + depth, _SURE) for depth in range(most)] if match >= _SHORT else ())

    def propose(self, wanted: list[tuple[Chunk, int]]) -> list[list[int]]:
        drafts = []
        for answer, count in wanted:
            tokens, distance = answer.trail.tokens, answer.trail.state_of(_Index).distance
            # A match that is nearer than the drafts are long repeats itself.
            drafts.append([tokens[depth % distance - distance] for depth in range(count)])
        return drafts


def _hash(tokens: list[int], end: int, size: int) -> int:
    return hash(tuple(tokens[max(end - size, 0) : end]))


def _match(tokens: list[int], distance: int) -> int:
    """How many of the last tokens stood `distance` earlier too."""
    most = min(_SURE, len(tokens) - distance) if distance else 0
    return next((back for back in range(most) if tokens[-1 - back] != tokens[-1 - back - distance]), most)
