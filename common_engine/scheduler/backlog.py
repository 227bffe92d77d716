"""The work that a node has before it, as routers need to know it."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from common_engine.scheduler.scheduler import Scheduler
from common_engine.scheduler.sequence import State

_MOST_LISTED = 128


class QueuedPrefill(NamedTuple):
    """A prompt that is still to be computed. Prompts go in the order of these tuples."""

    priority: int
    sort_time: float  # a time, like the next
    deadline: float
    seconds: float  # that it needs of a node that does nothing else
    reservation_id: int

    def shifted(self, seconds: float) -> "QueuedPrefill":
        return self._replace(sort_time=self.sort_time + seconds, deadline=self.deadline + seconds)

    def as_running(self) -> "QueuedPrefill":
        """Its last chunk is being computed, so no other can go first."""
        return self._replace(sort_time=-math.inf)


@dataclass(frozen=True)
class Backlog:
    sequences: int = 0  # that have answers to write, be they running or not
    context: int = 0  # their tokens
    tpot: float = math.inf  # the tightest limit among them
    queue: list[QueuedPrefill] = field(default_factory=list)  # with times from now

    @property
    def is_abridged(self) -> bool:
        """Whether the queue's last entry stands for all the rest."""
        return len(self.queue) > _MOST_LISTED

    @classmethod
    def of(cls, scheduler: Scheduler, now: float) -> "Backlog":
        """It only reads, so it may run beside the engine's thread, at the price of being a little off."""
        everyone = [*scheduler.running, *scheduler.waiting]
        chunk = scheduler.config.max_num_batched_tokens
        answering = [sequence for sequence in everyone if sequence.params]
        queue = []
        for sequence in everyone:
            start = sequence.computed if sequence.state is State.RUNNING else sequence.hints.cached_tokens
            if not sequence.is_prefilled_elsewhere and sequence.choice == 0 and len(sequence.tokens) - start > 1:
                seconds = scheduler.step_time.prompt_seconds(start, len(sequence.tokens), chunk)
                deadline = sequence.added_at + sequence.hints.ttft
                rank = sequence.rank
                entry = QueuedPrefill(
                    rank.priority, rank.sort_time, deadline, seconds, sequence.hints.reservation_id
                ).shifted(-now)
                queue.append(entry if sequence.scheduled < len(sequence.tokens) else entry.as_running())
        queue.sort()
        if rest := queue[_MOST_LISTED:]:
            queue[_MOST_LISTED:] = [rest[0]._replace(seconds=sum(entry.seconds for entry in rest), reservation_id=0)]
        tpot = min((sequence.hints.tpot for sequence in answering), default=math.inf)
        return cls(len(answering), sum(len(sequence.tokens) for sequence in answering), tpot, queue)
