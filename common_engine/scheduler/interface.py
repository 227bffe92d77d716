"""The seams of a step: what runs it, and what may extend it."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Protocol

from common_engine.scheduler.output import Chunk, ModelRunnerOutput, SequenceId

if TYPE_CHECKING:
    from common_engine.frontend.grammar.matcher import GrammarMatcher

# Only the sequences that have a grammar are listed.
GrammarMatchers = Mapping[SequenceId, "GrammarMatcher"]


class Executor(Protocol):
    """Runs steps in order. It is the only layer that keeps track of the steps in flight."""

    @property
    def num_steps_in_flight(self) -> int: ...

    def submit(self, chunks: list[Chunk], matchers: GrammarMatchers) -> None:
        """Starts a step, and may return before it has ended."""

    def collect(self) -> ModelRunnerOutput:
        """Waits for the oldest step. The scheduler must get its output before either method is called again."""

    def discard(self) -> None:
        """Forgets the steps in flight."""


class Lockstep(Protocol):
    """The other data-parallel ranks. A step of theirs and one of this rank's both last as long as the longer one."""

    @property
    def strictest_tpot(self) -> float:
        """The strictest TPOT SLO among their decoding sequences."""

    @property
    def num_step_tokens(self) -> int:
        """The size of the largest of their latest steps."""

    def announce_step(self, num_tokens: int, strictest_tpot: float) -> None:
        """Tells the other ranks the size of this rank's next step, and the strictest TPOT SLO among its decodes."""


class StepHook:
    """A feature that takes part in every step, such as speculative decoding. It overrides the methods that it needs."""

    def needs_previous_output(self, chunks: list[Chunk], matchers: GrammarMatchers) -> bool:
        """Under async scheduling, says whether the step in flight must commit before these chunks can be launched."""
        return False

    def before_step(self, chunks: list[Chunk], matchers: GrammarMatchers) -> list[Chunk]:
        """Returns the chunks to run, which may have draft tokens added."""
        return chunks

    def after_step(self, step: ModelRunnerOutput) -> None:
        """Sees a step's output before the scheduler does."""

    def forget(self, sequence_ids: list[SequenceId]) -> None:
        """Drops what it knows of sequences that have finished or were preempted."""

    def reset(self) -> None:
        """Drops what it knows of every sequence, and of the steps in flight."""
