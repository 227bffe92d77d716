"""The sequences and the queued prompts on one node, as one router knows them. All times are in seconds."""

import bisect
import collections
import contextlib
import math
import operator

from common_engine.scheduler.backlog import Backlog, QueuedPrefill

_RESERVATION_ID = operator.attrgetter("reservation_id")


class NodeLoadTracker:
    """A node's load: its last report, corrected for the requests that this router has placed or ended since."""

    def __init__(self) -> None:
        self.num_sequences = 0
        self.num_context_tokens = 0
        self.queued_seconds = 0.0  # The queued prompts need this much compute.
        self.strictest_tpot = math.inf  # This is the strictest TPOT SLO among the node's sequences.
        self.report = Backlog()  # This is the last one, which is the same for every router.
        # These two total the work of the requests that this router has shed because this node was too busy.
        self.shed_prefill_seconds = 0.0
        self.shed_output_tokens = 0.0
        self.num_own_sequences = 0  # This router placed these.
        self.num_own_unstarted = 0  # These of its own sequences have no output token yet.
        self.last_start_at = 0.0  # The last of those is predicted to get its first token at this time.
        self._num_own_context_tokens = 0
        self._own_tpots: collections.Counter[float] = collections.Counter()
        self._others_tpot = math.inf
        self._queue: list[QueuedPrefill] = []
        self._unreported: set[int] = set()  # These reservations are still on their way to the node.
        self._dequeued: set[int] = set()  # These reservations have left the queue since the last report.
        self._queue_updated_at = 0.0

    @property
    def num_queued_prompts(self) -> int:
        return len(self._queue)

    @property
    def num_decoding(self) -> int:
        return max(self.num_sequences - max(self.num_own_unstarted, len(self._queue)), 0)

    @property
    def is_shared(self) -> bool:
        """Whether another router has sequences on the node."""
        return self.num_sequences > self.num_own_sequences

    def observe(self, backlog: Backlog, now: float, step_age: float = 0) -> None:
        """Takes in the node's report. `step_age` is how long its current step has been running."""
        self.report = backlog
        self.num_sequences = self.num_own_sequences
        self.num_context_tokens = self._num_own_context_tokens
        self._others_tpot = math.inf
        if backlog.sequences > self.num_own_sequences:
            self.num_sequences = backlog.sequences
            self.num_context_tokens = max(backlog.context, self._num_own_context_tokens)
            self._others_tpot = backlog.tpot
        self._update_strictest_tpot()
        reported = [entry.shifted(now) for entry in backlog.queue]
        self._unreported -= {entry.reservation_id for entry in reported}
        if backlog.is_abridged:
            # The last entry stands for all the prompts from its position on, so those count as reported.
            cutoff = (reported[-1].priority, reported[-1].sort_time)
            self._unreported -= {e.reservation_id for e in self._queue if (e.priority, e.sort_time) >= cutoff}
        in_transit = [entry for entry in self._queue if entry.reservation_id in self._unreported]
        # A prompt may have finished while the report that lists it was on its way here.
        still_queued = [entry for entry in reported if entry.reservation_id not in self._dequeued]
        self._dequeued.clear()
        self._queue = sorted(in_transit + still_queued)
        self.queued_seconds = sum(entry.seconds for entry in self._queue)
        self._queue_updated_at = now - step_age

    def add_sequences(self, num_sequences: int, num_context_tokens: int, tpot: float) -> None:
        """Counts sequences of this router that have this TPOT SLO. Negative numbers remove them."""
        self.num_sequences += num_sequences
        self.num_own_sequences += num_sequences
        self.add_context(num_context_tokens)
        self._own_tpots[tpot] += num_sequences
        if not self._own_tpots[tpot]:
            del self._own_tpots[tpot]
        self._update_strictest_tpot()

    def add_unstarted(self, num_sequences: int, first_token_at: float = 0) -> None:
        """Counts sequences that wait for their first token. A negative number removes them."""
        self.num_own_unstarted += num_sequences
        self.last_start_at = max(self.last_start_at, first_token_at) if self.num_own_unstarted else 0

    def add_context(self, num_tokens: int) -> None:
        self.num_context_tokens += num_tokens
        self._num_own_context_tokens += num_tokens

    def enqueue(self, entry: QueuedPrefill) -> None:
        bisect.insort(self._queue, entry)
        self.queued_seconds += entry.seconds
        self._unreported.add(entry.reservation_id)

    def dequeue(self, reservation_id: int) -> None:
        self._unreported.discard(reservation_id)
        self._dequeued.add(reservation_id)
        with contextlib.suppress(ValueError):
            # This search runs in C, which matters when thousands of clients leave a long queue at once.
            index = operator.indexOf(map(_RESERVATION_ID, self._queue), reservation_id)
            entry = self._queue.pop(index)
            self.queued_seconds = self.queued_seconds - entry.seconds if self._queue else 0

    def advance_queue(self, now: float, speed: float, chunk_seconds: float) -> list[QueuedPrefill]:
        """Removes what the node should have prefilled by now, at this share of its full speed, and returns the rest."""
        seconds_done = (now - self._queue_updated_at) * speed
        self._queue_updated_at = now
        queue = self._queue
        while queue and seconds_done > 0:
            head = queue[0]
            if head.seconds > seconds_done:
                if head.seconds <= chunk_seconds:
                    head = head.as_running()
                queue[0] = head._replace(seconds=head.seconds - seconds_done)
                self.queued_seconds -= seconds_done
                break
            seconds_done -= head.seconds
            self.queued_seconds -= head.seconds
            del queue[0]
        return queue

    def _update_strictest_tpot(self) -> None:
        self.strictest_tpot = min(self._others_tpot, min(self._own_tpots, default=math.inf))
