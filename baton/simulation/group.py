"""The data-parallel ranks of one simulated node, which step together. Most nodes have a single rank."""

import collections
import math
from dataclasses import dataclass
from functools import partial

from baton.simulation.clock import Clock
from baton.simulation.costs import SimulatedCosts
from baton.simulation.node import RankStep, SimulatedLockstep, SimulatedNode

# Like steps are simulated as one for at most this long, so that the contexts' growth is followed closely.
_MAX_REPEAT_SECONDS = 0.5


@dataclass
class _Step:
    """One step of all the ranks that have work. It repeats for as long as nothing changes."""

    rank_steps: list[tuple[SimulatedNode, RankStep]]
    start_time: float
    seconds: float
    num_repeats: int = 1


class SimulatedGroup:
    def __init__(self, clock: Clock, costs: SimulatedCosts, itl_counts: collections.Counter[float]) -> None:
        """It counts its decodes in `itl_counts`, by the length of their step."""
        tpots_by_rank = [math.inf] * costs.dp_size
        self.ranks = [
            SimulatedNode(
                clock, costs, SimulatedLockstep(rank, tpots_by_rank) if costs.dp_size > 1 else None, self._wake
            )
            for rank in range(costs.dp_size)
        ]
        self._clock = clock
        self._costs = costs
        self._itl_counts = itl_counts
        self._is_start_due = False
        self._steps_in_flight: collections.deque[_Step] = collections.deque()
        self._first_stage_free_at = 0.0
        self._last_stage_free_at = 0.0

    @property
    def step_age(self) -> float:
        """How long the oldest step in flight has been running."""
        if not self._steps_in_flight:
            return 0
        step = self._steps_in_flight[0]
        return (self._clock.now - step.start_time) % step.seconds

    def _wake(self) -> None:
        """A rank has changed, so the step that is running is not repeated again."""
        now = self._clock.now
        if self._steps_in_flight:
            step = self._steps_in_flight[0]
            num_begun = 1 + math.floor((now - step.start_time) / step.seconds)
            if num_begun < step.num_repeats:
                self._finish_after(step, num_begun)
        elif not self._is_start_due:
            self._is_start_due = True
            self._clock.at(now, self._start_steps)

    def _start_steps(self) -> None:
        """As in a real engine, a pipeline is filled only when it is empty or a step has just left it."""
        self._is_start_due = False
        while len(self._steps_in_flight) < self._costs.pp_size:
            rank_steps = [(rank, each) for rank in self.ranks if (each := rank.start_step())]
            if not rank_steps:
                return
            seconds = max(self._joint_seconds([step for _, step in rank_steps]), 1e-9)
            if self._costs.pp_size > 1:
                seconds = self._pass_through_stages(seconds)
            step = _Step(rank_steps, self._clock.now, seconds)
            self._steps_in_flight.append(step)
            self._finish_after(step, self._max_repeats(step))

    def _joint_seconds(self, steps: list[RankStep]) -> float:
        """The slowest rank sets the pace, except in the experts, which get the tokens of all the ranks alike."""
        if len(self.ranks) == 1:
            return steps[0].seconds
        per_token = self._costs.expert_seconds_per_token
        own_seconds = max(step.seconds - per_token * step.num_tokens for step in steps)
        return own_seconds + per_token * sum(step.num_tokens for step in steps) / len(self.ranks)

    def _pass_through_stages(self, seconds: float) -> float:
        """Returns how long a step of this much work is in the pipeline, where it cannot overtake the earlier ones."""
        stage_seconds = seconds / self._costs.pp_size
        start_time = max(self._clock.now, self._first_stage_free_at)
        self._first_stage_free_at = start_time + stage_seconds
        self._last_stage_free_at = max(start_time + seconds, self._last_stage_free_at + stage_seconds)
        return self._last_stage_free_at - self._clock.now

    def _max_repeats(self, step: _Step) -> int:
        if self._costs.pp_size > 1 or any(rank.has_changed for rank in self.ranks):
            return 1
        num_unchanged = min(rank.scheduler.max_steps_at_once(each.batch) for rank, each in step.rank_steps)
        return min(num_unchanged, math.ceil(_MAX_REPEAT_SECONDS / step.seconds))

    def _finish_after(self, step: _Step, num_repeats: int) -> None:
        step.num_repeats = num_repeats
        self._clock.at(step.start_time + num_repeats * step.seconds, partial(self._finish, step, num_repeats))

    def _finish(self, step: _Step, num_repeats: int) -> None:
        if num_repeats != step.num_repeats:
            return  # It was cut short, and has finished already.
        self._steps_in_flight.popleft()
        if num_decodes := sum(each.num_decodes for _, each in step.rank_steps):
            self._itl_counts[step.seconds] += num_decodes * num_repeats
        self._is_start_due = True
        for rank, rank_step in step.rank_steps:
            rank.finish_step(rank_step, num_repeats)
        self._clock.at(self._clock.now, self._start_steps)
