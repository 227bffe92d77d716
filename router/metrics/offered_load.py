"""The load that is offered to a router, as its metrics count it and the planner reads it."""

from typing import NamedTuple


class OfferedLoad(NamedTuple):
    """Of all requests, shed ones included: totals, or the same for each second."""

    prompts: float = 0
    cached_tokens: float = 0
    uncached_tokens: float = 0
    answers: float = 0
    answer_tokens: float = 0

    def times(self, factor: float) -> "OfferedLoad":
        return OfferedLoad(*(value * factor for value in self))

    def plus(self, other: "OfferedLoad") -> "OfferedLoad":
        return OfferedLoad(*(ours + theirs for ours, theirs in zip(self, other, strict=True)))
