"""The real scheduler, with a shortcut that makes a simulated step cost the same however many sequences it decodes.

Between its first token and its last, nothing happens to a sequence but that it grows. So it is taken off the list of
running sequences, and only counted in a `DecodeBatch`. It comes back for its last token, or when one must be preempted.
"""

import bisect
import dataclasses
import heapq
import math
from collections.abc import Iterator
from operator import attrgetter
from typing import NamedTuple

from common_engine.scheduler.backlog import Backlog
from common_engine.scheduler.interface import Lockstep
from common_engine.scheduler.output import SchedulerOutput
from common_engine.scheduler.scheduler import Scheduler, SchedulerConfig
from common_engine.scheduler.sequence import Sequence, SequenceStatus
from common_engine.scheduler.step_time import AttentionWindow, StepTime, StepWork
from common_engine.scheduler.token_budget import TPOT_SHARE, StepLimits, next_token_due


class _Member(NamedTuple):
    """A sequence's figures as if it had been in its batch since step 0. They change by the same amount in each step."""

    num_tokens: int
    effective_context: float  # as `AttentionWindow` counts it
    context_per_step: float


class DecodeBatch:
    """Sequences that each get a token in the same steps. Their own fields are brought up to date when they leave."""

    def __init__(self, window: AttentionWindow) -> None:
        self.members: dict[Sequence, _Member] = {}
        self.num_steps = 0
        self._window = window
        # These three are the sums of the members' fields.
        self._num_tokens = 0
        self._effective_context = 0.0
        self._context_per_step = 0.0
        self._last_steps: dict[Sequence, int] = {}  # After that many steps, it has one token left.
        # By TPOT SLO, this has the times when the members' tokens of step 0 would have been due.
        self._due_times: dict[float, dict[Sequence, float]] = {}
        self._exits: list[tuple[int, int, Sequence]] = []  # a heap, by the step after which the sequence must leave

    @property
    def work(self) -> StepWork:
        size = len(self.members)
        return StepWork(size, size, 0, self._effective_context + self.num_steps * self._context_per_step)

    @property
    def num_tokens(self) -> int:
        return self._num_tokens + self.num_steps * len(self.members)

    @property
    def num_steps_to_last_token(self) -> int:
        return min(self._last_steps.values()) - self.num_steps

    @property
    def strictest_tpot(self) -> float:
        return min(self._due_times, default=math.inf)

    @property
    def next_token_due(self) -> float:
        earliest = (min(times.values()) + self.num_steps * TPOT_SHARE * tpot for tpot, times in self._due_times.items())
        return min(earliest, default=math.inf)

    def add(self, sequence: Sequence, num_slots: int) -> None:
        """`num_slots` is the number of tokens that its blocks can hold."""
        position = sequence.num_computed_tokens
        context = self._window.effective_context_len(position)
        per_step = self._window.effective_context_len(position + 1) - context
        member = _Member(sequence.num_tokens - self.num_steps, context - self.num_steps * per_step, per_step)
        self.members[sequence] = member
        self._add_to_sums(member, 1)
        last_step = self.num_steps + sequence.data.num_tokens_left - 1
        self._last_steps[sequence] = last_step
        exit_step = min(last_step, num_slots + 1 - member.num_tokens)
        heapq.heappush(self._exits, (exit_step, sequence.order.arrival_index, sequence))
        tpot = sequence.hints.tpot
        if tpot < math.inf:
            due_time = next_token_due(sequence) - self.num_steps * TPOT_SHARE * tpot
            self._due_times.setdefault(tpot, {})[sequence] = due_time

    def pop_until(self, step: float) -> Iterator[Sequence]:
        """Removes the sequences that need another block by that step, or have one token left."""
        while self._exits and self._exits[0][0] <= step:
            _, _, sequence = heapq.heappop(self._exits)
            if sequence in self.members:
                self.remove(sequence)
                yield sequence

    def remove(self, sequence: Sequence) -> None:
        member = self.members.pop(sequence)
        self._add_to_sums(member, -1)
        del self._last_steps[sequence]
        if due_times := self._due_times.get(sequence.hints.tpot):
            del due_times[sequence]
            if not due_times:
                del self._due_times[sequence.hints.tpot]
        num_tokens = member.num_tokens + self.num_steps
        sequence.token_ids += [0] * (num_tokens - len(sequence.token_ids))
        sequence.num_computed_tokens = num_tokens - 1
        sequence.num_scheduled_tokens = num_tokens - 1

    def _add_to_sums(self, member: _Member, sign: int) -> None:
        self._num_tokens += sign * member.num_tokens
        self._effective_context += sign * member.effective_context
        self._context_per_step += sign * member.context_per_step


class SimulatedScheduler(Scheduler):
    """It has a `DecodeBatch` for each step that may be in flight. Those take turns."""

    def __init__(self, config: SchedulerConfig, step_time: StepTime, lockstep: Lockstep | None) -> None:
        super().__init__(config, step_time, lockstep)
        self._batches = [DecodeBatch(step_time.window) for _ in range(config.pp_size)]
        self._idle_batches = self._batches.copy()  # These are in no step. The one that has waited longest is first.

    @property
    def next_batch(self) -> DecodeBatch:
        return next((batch for batch in self._idle_batches if batch.members), self._idle_batches[0])

    @property
    def num_running(self) -> int:
        return len(self.running) + self.num_batched

    @property
    def num_batched(self) -> int:
        return sum(len(batch.members) for batch in self._batches)

    def backlog(self, now: float) -> Backlog:
        backlog = Backlog.of(self, now)
        return dataclasses.replace(
            backlog,
            sequences=backlog.sequences + self.num_batched,
            context=backlog.context + sum(batch.num_tokens for batch in self._batches),
            tpot=min(backlog.tpot, self._strictest_tpot()),
        )

    def schedule(self, now: float = 0) -> SchedulerOutput:
        num_growing = sum(not sequence.has_room for sequence in self.running)
        if not self.kv_cache.has_free_blocks(num_growing * len(self.config.kv_cache.groups)):
            # A sequence may have to be preempted, and the scheduler must choose among all of them.
            for batch in self._batches:
                for sequence in batch.pop_until(math.inf):
                    self._resume(sequence)
        return super().schedule(now)

    def max_steps_at_once(self, batch: DecodeBatch) -> int:
        """Returns how many steps the batch can run before a sequence nears its end or the blocks may run short."""
        num_free_blocks = self.kv_cache.block_pool.num_free // len(self.config.kv_cache.groups)
        num_steps_with_room = (num_free_blocks // len(batch.members) - 1) * self.config.kv_cache.block_size
        return max(min(batch.num_steps_to_last_token, num_steps_with_room), 1)

    def begin(self, batch: DecodeBatch) -> None:
        self._idle_batches.remove(batch)

    def advance(self, batch: DecodeBatch, num_steps: int) -> bool:
        """Counts these steps of the batch as done. Returns whether any sequence has come back to the running list."""
        self._idle_batches.append(batch)
        batch.num_steps += num_steps
        self.num_output_tokens += num_steps * len(batch.members)
        num_listed = len(self.running)
        for sequence in batch.pop_until(batch.num_steps):
            if sequence.data.num_tokens_left > 1 and self._try_to_grow(sequence):
                self._add_to_batch(batch, sequence)
            else:
                self._resume(sequence)
        return len(self.running) > num_listed

    def batch_decodes(self, now: float) -> None:
        """Moves the sequences that are in the middle of their completions from the running list to the batches."""
        for sequence in list(filter(_is_between_tokens, self.running)):
            self.running.remove(sequence)
            sequence.decode_start = sequence.decode_start or (now, len(sequence.token_ids))
            smallest = min(self._idle_batches + self._batches, key=lambda batch: len(batch.members))
            self._add_to_batch(smallest, sequence)

    def output_length_of(self, request_id: int) -> int:
        """Returns 0 for a request that is in no batch."""
        sequence = self._requests[request_id][0]
        for batch in self._batches:
            if sequence in batch.members:
                return batch.members[sequence].num_tokens + batch.num_steps - sequence.num_prompt_tokens
        return 0

    def abort_request(self, request_id: int, choice: int | None = None) -> None:
        for sequence in self._requests.get(request_id, {}).values():
            for batch in self._batches:
                if sequence in batch.members:
                    batch.remove(sequence)
                    self._resume(sequence)
                    self._cache_output(sequence)
        super().abort_request(request_id, choice)

    def _cache_output(self, sequence: Sequence) -> None:
        """No prompt repeats a simulated output, so its blocks are cached only for the node that takes it over."""
        block_size = self.config.kv_cache.block_size
        start = max(sequence.num_prompt_tokens // block_size, *sequence.blocks.num_skipped)
        end = sequence.num_computed_tokens // block_size
        self.kv_cache.cache_computed_blocks(sequence.blocks, sequence.block_keys, start, end)

    def _add_to_batch(self, batch: DecodeBatch, sequence: Sequence) -> None:
        batch.add(sequence, sequence.blocks.length * self.config.kv_cache.block_size)

    def _try_to_grow(self, sequence: Sequence) -> bool:
        num_blocks = self.kv_cache.num_blocks_to_allocate(sequence.blocks, sequence.num_tokens)
        if not self.kv_cache.has_free_blocks(num_blocks):
            return False
        self.kv_cache.allocate_slots(sequence.blocks, sequence.num_tokens)
        if self.kv_cache.has_windows:
            sequence.free_skipped_blocks()
        return True

    def _resume(self, sequence: Sequence) -> None:
        self._try_to_grow(sequence)
        bisect.insort(self.running, sequence, key=attrgetter("order"))

    def _step_limits(self) -> StepLimits:
        limits = super()._step_limits()
        batch = self.next_batch
        return StepLimits(
            token_budget=limits.token_budget,
            max_decodes=limits.token_budget - len(batch.members),
            tpot=min(limits.tpot, batch.strictest_tpot),
            next_token_due=batch.next_token_due,
            reserved=batch.work,
        )

    def _strictest_tpot(self) -> float:
        return min(super()._strictest_tpot(), *(batch.strictest_tpot for batch in self._batches))


def _is_between_tokens(sequence: Sequence) -> bool:
    has_output = len(sequence.token_ids) > sequence.num_prompt_tokens
    if not (has_output and sequence.status is SequenceStatus.RUNNING and sequence.is_decoding):
        return False
    return sequence.data.num_tokens_left > 1 and sequence.has_room and not sequence.has_pending_writes
