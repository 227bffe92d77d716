"""Prompt lookup: drafts what followed an earlier occurrence of a sequence's last tokens."""

from collections import defaultdict
from dataclasses import dataclass, field

from common_engine.scheduler.interface import GrammarMatchers
from common_engine.scheduler.output import Chunk, SequenceId
from common_engine.speculation.proposer import DraftEstimate, DraftRequest, Proposer

# N-grams of these two lengths are indexed.
_SHORT_NGRAM = 2
_LONG_NGRAM = 4
# A match of this length predicts as well as any longer one.
_MAX_MATCH_LENGTH = 8
# A long prompt is indexed over several steps, so that no step is much slower than the others.
_TOKENS_INDEXED_PER_STEP = 256


@dataclass(slots=True)
class _NgramIndex:
    ends: dict[int, int] = field(default_factory=dict)  # where each n-gram last ended, by its hash
    next_end: int = _SHORT_NGRAM  # the first end position that is not indexed yet
    distance: int = 0  # how far back the current match lies; it is kept for as long as no other is longer


class NgramProposer(Proposer):
    def __init__(self) -> None:
        self._indexes = defaultdict[SequenceId, _NgramIndex](_NgramIndex)

    def forget(self, sequence_id: SequenceId) -> None:
        self._indexes.pop(sequence_id, None)

    def estimate(self, decode: Chunk, max_num_drafts: int) -> DraftEstimate:
        token_ids = decode.sequence.token_ids
        length = len(token_ids)
        index = self._indexes[decode.sequence.id]
        for end in range(index.next_end, min(length, index.next_end + _TOKENS_INDEXED_PER_STEP)):
            index.ends[_hash(token_ids, end, _SHORT_NGRAM)] = end
            index.ends[_hash(token_ids, end, _LONG_NGRAM)] = end
            index.next_end = end + 1
        distances = [index.distance]
        for size in (_LONG_NGRAM, _SHORT_NGRAM):
            distances.append(length - index.ends.get(_hash(token_ids, length, size), length))
        match_lengths = [_match_length(token_ids, distance) for distance in distances]
        match_length = max(match_lengths)
        index.distance = distances[match_lengths.index(match_length)]
        if match_length < _SHORT_NGRAM:
            return DraftEstimate()
        return DraftEstimate([min(match_length + depth, _MAX_MATCH_LENGTH) for depth in range(max_num_drafts)])

    def propose(self, requests: list[DraftRequest], matchers: GrammarMatchers) -> list[list[int]]:
        drafts = []
        for decode, num_tokens in requests:
            token_ids = decode.sequence.token_ids
            distance = self._indexes[decode.sequence.id].distance
            # A match that is nearer than the drafts are long repeats itself.
            drafts.append([token_ids[depth % distance - distance] for depth in range(num_tokens)])
        return drafts


def _hash(token_ids: list[int], end: int, size: int) -> int:
    return hash(tuple(token_ids[max(end - size, 0) : end]))


def _match_length(token_ids: list[int], distance: int) -> int:
    """Returns how many of the last tokens also stood `distance` positions earlier."""
    if not distance:
        return 0
    max_length = min(_MAX_MATCH_LENGTH, len(token_ids) - distance)
    for length in range(max_length):
        if token_ids[-1 - length] != token_ids[-1 - length - distance]:
            return length
    return max_length
