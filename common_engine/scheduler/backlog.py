"""The work that a node has queued, from which routers predict a new request's TTFT and TPOT."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from common_engine.scheduler.scheduler import Scheduler
from common_engine.scheduler.sequence import Sequence, SequenceStatus

_MAX_LISTED_PREFILLS = 128


class QueuedPrefill(NamedTuple):
    """A prompt that is still to be computed. Prompts run in the order of these tuples."""

    priority: int
    sort_time: float
    deadline: float  # when its TTFT SLO runs out
    seconds: float  # its prefill time on a node that does nothing else
    reservation_id: int

    def shifted(self, seconds: float) -> "QueuedPrefill":
        return self._replace(sort_time=self.sort_time + seconds, deadline=self.deadline + seconds)

    def as_running(self) -> "QueuedPrefill":
        """Its last chunk is being computed, so no other prompt can go first."""
        return self._replace(sort_time=-math.inf)


@dataclass(frozen=True)
class Backlog:
    sequences: int = 0  # that generate tokens, whether running or waiting
    context: int = 0  # the total length of those sequences
    tpot: float = math.inf  # the strictest TPOT SLO among them
    queue: list[QueuedPrefill] = field(default_factory=list)  # with times that are relative to now
    # These two count up from the start, and show routers how much work of each kind the node gets.
    total_prefill_seconds: float = 0
    total_output_tokens: int = 0

    @property
    def queued_seconds(self) -> float:
        return sum(entry.seconds for entry in self.queue)

    @property
    def is_abridged(self) -> bool:
        """Whether the queue's last entry stands for all the rest."""
        return len(self.queue) > _MAX_LISTED_PREFILLS

    @classmethod
    def of(cls, scheduler: Scheduler, now: float) -> "Backlog":
        """It only reads, so it may run beside the engine's thread, at the price of being a little off."""
        sequences = [*scheduler.running, *scheduler.waiting]
        entries = (_queued_prefill(scheduler, sequence) for sequence in sequences)
        queue = sorted(entry.shifted(-now) for entry in entries if entry)
        unlisted = queue[_MAX_LISTED_PREFILLS:]
        if unlisted:
            summary = unlisted[0]._replace(seconds=sum(entry.seconds for entry in unlisted), reservation_id=0)
            queue[_MAX_LISTED_PREFILLS:] = [summary]
        generating = [sequence for sequence in sequences if not sequence.is_for_transfer]
        context = sum(len(sequence.token_ids) for sequence in generating)
        tpot = min((sequence.hints.tpot for sequence in generating), default=math.inf)
        return cls(len(generating), context, tpot, queue, scheduler.total_prefill_seconds, scheduler.num_output_tokens)


def _queued_prefill(scheduler: Scheduler, sequence: Sequence) -> QueuedPrefill | None:
    is_running = sequence.status is SequenceStatus.RUNNING
    start = sequence.num_computed_tokens if is_running else sequence.hints.cached_tokens
    end = len(sequence.token_ids)
    # The choices of a request share its prompt, so only the first is listed.
    if sequence.is_prefilled_elsewhere or sequence.id.choice != 0 or end - start <= 1:
        return None
    entry = QueuedPrefill(
        priority=sequence.order.priority,
        sort_time=sequence.order.sort_time,
        deadline=sequence.arrival_time + sequence.hints.ttft,
        seconds=scheduler.step_time.prefill_seconds(start, end, scheduler.config.max_num_batched_tokens),
        reservation_id=sequence.hints.reservation_id,
    )
    return entry if sequence.num_scheduled_tokens < end else entry.as_running()
