"""The interface of a source of draft tokens. A proposer can change how many tokens a step yields, but never which."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from common_engine.scheduler.interface import GrammarMatchers
from common_engine.scheduler.output import Chunk, ChunkOutput, SequenceId
from common_engine.scheduler.step_time import StepTime


class DraftEstimate(NamedTuple):
    # This has an entry for each token that could be drafted. Acceptance rates are measured for each kind.
    kinds: Sequence[Hashable] = ()
    num_lagging_tokens: int = 0  # that the drafter must compute before it can draft


class DraftRequest(NamedTuple):
    decode: Chunk
    num_tokens: int


class Proposer(ABC):
    """A `decode` argument is a chunk of one token, after which the target model samples."""

    @property
    def step_time(self) -> StepTime:
        """The cost of one round, which drafts one token for each of some sequences."""
        return StepTime()

    @abstractmethod
    def estimate(self, decode: Chunk, max_num_drafts: int) -> DraftEstimate:
        """Says what could be drafted. This must be cheap, as the drafts may turn out not to be worth their time."""

    @abstractmethod
    def propose(self, requests: list[DraftRequest], matchers: GrammarMatchers) -> list[list[int]]:
        """Drafts at most the requested number of tokens for each sequence, which `estimate` has just been asked for."""

    @abstractmethod
    def forget(self, sequence_id: SequenceId) -> None:
        """Drops its state for a sequence that has lost its blocks."""

    def catch_up(self, requests: list[DraftRequest]) -> None:  # noqa: B027
        """Computes the requested number of each sequence's lagging tokens."""

    def num_hidden_states_needed(self, chunk: Chunk) -> int:
        """Returns for how many of a chunk's last tokens it needs the target model's hidden states."""
        return 0

    def observe(self, chunk: Chunk, output: ChunkOutput) -> None:  # noqa: B027
        """Receives the hidden states that `num_hidden_states_needed` asked for."""
