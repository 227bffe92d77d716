"""The data-parallel ranks of one simulated node, which step together. Most nodes have a single rank."""

import collections
import math
from functools import partial

from baton.simulation.clock import Clock
from baton.simulation.costs import SimulatedCosts
from baton.simulation.node import SimulatedNode


class SimulatedGroup:
    def __init__(self, clock: Clock, costs: SimulatedCosts, itl_counts: collections.Counter[float]) -> None:
        """It counts its decodes in `itl_counts`, by the length of their step."""
        tpots_by_rank = [math.inf] * costs.dp_size
        self.ranks = [SimulatedNode(clock, costs, rank, tpots_by_rank, self._wake) for rank in range(costs.dp_size)]
        for rank in self.ranks:
            rank.dp_peers = [other for other in self.ranks if other is not rank]
        self._clock = clock
        self._costs = costs
        self._itl_counts = itl_counts
        self._is_start_due = False
        # These describe the like steps that are in flight. The number tells them from some that were cut short.
        self._busy_ranks: list[SimulatedNode] = []
        self._number = 0
        self._start_time = 0.0
        self._step_seconds = 0.0
        self._num_steps = 0

    def report(self) -> None:
        step_age = (self._clock.now - self._start_time) % self._step_seconds if self._busy_ranks else 0
        for rank in self.ranks:
            rank.report(step_age)

    def _wake(self) -> None:
        """A rank has changed, so the step that is running is the last of its kind."""
        now = self._clock.now
        if self._busy_ranks:
            num_steps_begun = 1 + math.floor((now - self._start_time) / self._step_seconds)
            if num_steps_begun < self._num_steps:
                self._finish_after(num_steps_begun)
        elif not self._is_start_due:
            self._is_start_due = True
            self._clock.at(now, self._start)

    def _start(self) -> None:
        self._is_start_due = False
        if self._busy_ranks:
            return
        for rank in self.ranks:
            if rank.has_changed and not rank.num_repeats_left:
                rank.start_run()
        self._busy_ranks = [rank for rank in self.ranks if rank.num_repeats_left]
        if not self._busy_ranks:
            return
        self._start_time = self._clock.now
        self._step_seconds = max(self._joint_step_seconds(), 1e-9)
        has_changed = any(rank.has_changed for rank in self.ranks)
        self._finish_after(1 if has_changed else min(rank.num_repeats_left for rank in self._busy_ranks))

    def _joint_step_seconds(self) -> float:
        """The slowest rank sets the pace, except in the experts, which get the tokens of all the ranks alike."""
        per_token = self._costs.expert_seconds_per_token
        own_seconds = max(rank.step_seconds - per_token * rank.num_step_tokens for rank in self._busy_ranks)
        return own_seconds + per_token * sum(rank.num_step_tokens for rank in self._busy_ranks) / len(self.ranks)

    def _finish_after(self, num_steps: int) -> None:
        self._num_steps = num_steps
        self._number += 1
        self._clock.at(self._start_time + num_steps * self._step_seconds, partial(self._finish, self._number))

    def _finish(self, number: int) -> None:
        if number != self._number:
            return
        ranks = self._busy_ranks
        self._busy_ranks = []
        if num_decodes := sum(rank.num_decodes for rank in ranks):
            self._itl_counts[self._step_seconds] += num_decodes * self._num_steps
        for rank in ranks:
            rank.advance(self._num_steps)
        self._wake()
