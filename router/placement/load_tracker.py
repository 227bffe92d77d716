"""A router's books on one node: what the node last reported, with this router's own requests kept exact."""

import bisect
import collections
import contextlib
import math
import operator

from common_engine.scheduler.backlog import Backlog, QueuedPrefill

_TICKET = operator.attrgetter("reservation_id")


class NodeLoadTracker:
    def __init__(self) -> None:
        self.sequences = 0
        self.context = 0
        self.own_sequences = 0
        self.own_unstarted = 0  # of those, the ones with no token yet
        self.last_start = 0.0  # when the last of them is predicted to get one
        self.queued_seconds = 0.0
        self._own_context = 0
        self._own_tpots: collections.Counter[float] = collections.Counter()
        self._others_tpot = math.inf
        self._queue: list[QueuedPrefill] = []
        self._unreported: set[int] = set()  # tickets that are still on their way to the node
        self._worked_until = 0.0

    @property
    def tpot(self) -> float:
        return min(self._others_tpot, min(self._own_tpots, default=math.inf))

    @property
    def queued_prompts(self) -> int:
        return len(self._queue)

    @property
    def answers(self) -> int:
        """The sequences that are in mid-answer."""
        return max(self.sequences - max(self.own_unstarted, len(self._queue)), 0)

    @property
    def is_shared(self) -> bool:
        """Whether another router has work on it."""
        return self.sequences > self.own_sequences

    def observe(self, backlog: Backlog, now: float, step_age: float = 0) -> None:
        others = max(backlog.sequences - self.own_sequences, 0)
        self.sequences = self.own_sequences + others
        self.context = self._own_context + (max(backlog.context - self._own_context, 0) if others else 0)
        self._others_tpot = backlog.tpot if others else math.inf
        self._unreported -= {entry.reservation_id for entry in backlog.queue}
        if backlog.is_abridged:
            rest = backlog.queue[-1].shifted(now)
            self._unreported -= {entry.reservation_id for entry in self._queue if entry[:2] >= rest[:2]}
        on_their_way = [entry for entry in self._queue if entry.reservation_id in self._unreported]
        self._set_queue(sorted([*on_their_way, *(entry.shifted(now) for entry in backlog.queue)]))
        self._worked_until = now - step_age

    def book(self, sequences: int, context: int, tpot: float) -> None:
        """Negative numbers take them off again."""
        self.sequences += sequences
        self.own_sequences += sequences
        self.grow(context)
        self._own_tpots[tpot] += sequences
        if not self._own_tpots[tpot]:
            del self._own_tpots[tpot]

    def await_starts(self, sequences: int, at: float = 0) -> None:
        """Negative numbers take them off again."""
        self.own_unstarted += sequences
        self.last_start = max(self.last_start, at) if self.own_unstarted else 0

    def grow(self, context: int) -> None:
        self.context += context
        self._own_context += context

    def enqueue(self, entry: QueuedPrefill) -> None:
        bisect.insort(self._queue, entry)
        self.queued_seconds += entry.seconds
        self._unreported.add(entry.reservation_id)

    def dequeue(self, ticket: int) -> None:
        self._unreported.discard(ticket)
        # This search runs in C, which matters when thousands of clients leave a long queue at once.
        with contextlib.suppress(ValueError):
            entry = self._queue.pop(operator.indexOf(map(_TICKET, self._queue), ticket))
            self.queued_seconds = self.queued_seconds - entry.seconds if self._queue else 0

    def queue_at(self, now: float, pace: float, chunk_seconds: float) -> list[QueuedPrefill]:
        """Assumes that the node has worked through it at `pace`, a share of its full speed."""
        done = (now - self._worked_until) * pace
        self._worked_until = now
        queue = self._queue
        while queue and done > 0:
            if queue[0].seconds > done:
                begun = queue[0].as_running() if queue[0].seconds <= chunk_seconds else queue[0]
                queue[0] = begun._replace(seconds=begun.seconds - done)
                self.queued_seconds -= done
                break
            done -= queue[0].seconds
            self.queued_seconds -= queue.pop(0).seconds
        return queue

    def _set_queue(self, queue: list[QueuedPrefill]) -> None:
        self._queue = queue
        self.queued_seconds = sum(entry.seconds for entry in queue)
