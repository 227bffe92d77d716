"""What a source of drafts provides. Nothing that it does can change a token: only how many come in a step."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from common_engine.scheduler.output import Chunk, ChunkOutput
from common_engine.scheduler.step_time import StepTime


class DraftEstimate(NamedTuple):
    kinds: Sequence[Hashable] = ()  # of each token that it could draft. Acceptance is measured for each kind.
    backlog: int = 0  # positions to catch up on first


class Proposer(ABC):
    """An answer is a chunk of one token that draws. What it knows of a sequence goes in the chunk's trail."""

    @property
    def step_time(self) -> StepTime:
        """Of one round, which drafts a token for each of some sequences."""
        return StepTime()

    @abstractmethod
    def prospect(self, answer: Chunk, most: int) -> DraftEstimate:
        """It must be cheap, as drafts may turn out not to be worth their time."""

    @abstractmethod
    def propose(self, wanted: list[tuple[Chunk, int]]) -> list[list[int]]:
        """At most so many tokens for each answer, of which it has just given a prospect."""

    def catch_up(self, behind: list[tuple[Chunk, int]]) -> None:  # noqa: B027
        """Works off so much of each backlog."""

    def features_wanted(self, chunk: Chunk) -> int:
        """For how many of a chunk's last tokens it needs the model's hidden states."""
        return 0

    def observe(self, chunk: Chunk, result: ChunkOutput) -> None:  # noqa: B027
        """Gets those."""
