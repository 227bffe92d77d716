"""Times a node's steps, and fits its step-time model to them."""

import bisect
import collections
import statistics
import time
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from common_engine.protocol.wire import STEP_SECONDS_EDGES
from common_engine.scheduler.interface import GrammarMatchers, StepHook
from common_engine.scheduler.output import Chunk, ModelRunnerOutput
from common_engine.scheduler.scheduler import Scheduler
from common_engine.scheduler.step_time import NO_WINDOW, AttentionWindow, Drafting, StepTime, StepWork

Floats = npt.NDArray[np.float64]
TimedStep = tuple[StepWork, float]

# A shorter gap between two steps is the engine's own bookkeeping, which requests wait for too.
_BUSY_GAP_SECONDS = 0.003

# The steps of two data-parallel ranks count as equally large within this ratio.
_SIMILAR_STEP_RATIO = 1.25

_KNEE_CANDIDATES = (4, 16, 64, 128, 256)
_STEPS_KEPT_PER_BUCKET = 6
# The fit is repeated with outliers weighed down, since a step that the system interrupted says little.
_NUM_FIT_ROUNDS = 3
_TYPICAL_RELATIVE_ERROR = 0.1
# The fit gives the model's shape. Queueing depends on the mean, stalls included, so the latest steps set its scale.
_RECENT_SECONDS = 3.0
_MAX_RECENT_STEPS = 512
# In that mean, a stalled step counts as at most this many times its predicted length.
_MAX_STALL_FACTOR = 2
# A fit takes a millisecond or two, so this much work passes between two fits. At first they come sooner.
_REFIT_SECONDS = 1.0
# Beside other starting processes, a calibration can be far too slow. The first real steps show whether it was.
_NUM_CHECKING_STEPS = 8
_MIN_CALIBRATION_RATIO = 0.7


class StepStats(NamedTuple):
    histogram: list[int]  # the number of steps by their length, with the edges in `STEP_SECONDS_EDGES`
    total_seconds: float
    total_tokens: int
    busy_since: float | None  # the start of the oldest step in flight


class StepTimer(StepHook):
    """Keeps the scheduler's step-time model up to date, and counts steps by their length for the metrics."""

    def __init__(self, scheduler: Scheduler, calibration: Iterable[TimedStep]) -> None:
        self.drafting: Drafting | None = None  # Speculative decoding sets this, and the model includes it.
        self._histogram = [0] * (len(STEP_SECONDS_EDGES) + 1)
        self._total_seconds = 0.0
        self._total_tokens = 0
        self._busy_since: float | None = None
        self._scheduler = scheduler
        self._last_step_end = 0.0
        self._fit = StepTimeFit(scheduler.config.attention_window, scheduler.config.expert_share)
        self._fit.calibrate(calibration)
        scheduler.step_time = self._fit.current()

    @property
    def step_time(self) -> StepTime:
        return self._scheduler.step_time

    def stats(self) -> StepStats:
        return StepStats(self._histogram, self._total_seconds, self._total_tokens, self._busy_since)

    def exclude(self, seconds: float) -> None:
        """Leaves time since the last step out of the model, because it went on drafting."""
        self._total_seconds += seconds
        self._last_step_end += seconds

    def before_step(self, chunks: list[Chunk], matchers: GrammarMatchers) -> list[Chunk]:
        if self._busy_since is None:
            self._busy_since = time.monotonic()
        return chunks

    def after_step(self, step: ModelRunnerOutput) -> None:
        work = StepWork.of(step.chunks, self._scheduler.config.attention_window)
        start, end = self._interval_of(step, work)
        seconds = end - start
        gap = max(start - self._last_step_end, 0)
        self._last_step_end = end
        self._busy_since = None if step.next_submitted_at is None else end
        self._histogram[bisect.bisect_left(STEP_SECONDS_EDGES, seconds)] += 1
        self._total_seconds += seconds
        self._total_tokens += work.num_tokens
        # Prompt logprobs are rare and slow, and the model has no term for them.
        if not any(chunk.prompt_logprobs for chunk in step.chunks) and not self._waited_for_another_rank(work):
            self._fit.add(work, seconds + gap if gap < _BUSY_GAP_SECONDS else seconds)
        model = self._fit.current()
        self._scheduler.step_time = replace(model, **self.drafting._asdict()) if self.drafting else model

    def reset(self) -> None:
        self._busy_since = None

    def _waited_for_another_rank(self, work: StepWork) -> bool:
        """The model is of a group's largest step. The time of a smaller one says nothing about its own work."""
        lockstep = self._scheduler.lockstep
        return lockstep is not None and lockstep.num_step_tokens > _SIMILAR_STEP_RATIO * work.num_tokens + 1

    def _interval_of(self, step: ModelRunnerOutput, work: StepWork) -> tuple[float, float]:
        if not self._scheduler.config.async_scheduling:
            return step.submitted_at, step.finished_at
        # A step that was queued behind another starts when that one ends.
        start = max(step.submitted_at, self._last_step_end)
        if step.next_submitted_at is None:
            return start, step.finished_at
        was_already_done = step.finished_at - step.awaited_at < _BUSY_GAP_SECONDS
        launch_was_slow = step.awaited_at - step.next_submitted_at > _BUSY_GAP_SECONDS
        if was_already_done and launch_was_slow:
            # It may have ended at any time while the next step was being launched.
            predicted_end = start + self.step_time.seconds(*work)
            return start, min(max(predicted_end, step.next_submitted_at), step.finished_at)
        return start, step.finished_at


class StepTimeFit:
    """It keeps the latest steps of each size, so that a long run of small ones does not wash out the large ones."""

    def __init__(self, window: AttentionWindow = NO_WINDOW, expert_share: float = 0) -> None:
        self._window = window
        self._expert_share = expert_share
        # A row has the fields of `StepWork`, and then the step's seconds.
        self._rows_by_bucket: dict[tuple[int, ...], collections.deque[tuple[float, ...]]] = {}
        self._recent_rows: collections.deque[tuple[float, ...]] = collections.deque(maxlen=_MAX_RECENT_STEPS)
        self._model = StepTime()
        self._calibrated_model = StepTime()
        # These two are kept only until the calibration has been checked.
        self._calibration_steps: list[TimedStep] = []
        self._first_real_steps: list[TimedStep] = []
        self._total_seconds = 0.0
        self._total_seconds_at_fit = 0.0

    def calibrate(self, steps: Iterable[TimedStep]) -> None:
        """Starts the model from dummy steps, before any real one is added."""
        self._calibration_steps = list(steps)
        self._restart_from(self._calibration_steps)
        self._calibrated_model = self.current()

    def add(self, work: StepWork, seconds: float) -> None:
        self._record(work, seconds)
        if self._calibration_steps:
            self._first_real_steps.append((work, seconds))
            if len(self._first_real_steps) == _NUM_CHECKING_STEPS:
                self._check_calibration()

    def current(self) -> StepTime:
        """Returns the last fit, unless another is due."""
        interval = min(self._total_seconds_at_fit / 4, _REFIT_SECONDS)
        if self._total_seconds - self._total_seconds_at_fit > interval:
            self._model = self.solve()
            self._total_seconds_at_fit = self._total_seconds
        return self._model

    def solve(self) -> StepTime:
        rows = np.array([row for bucket in self._rows_by_bucket.values() for row in bucket])
        fits = {knee: _fit_relative(self._terms(rows, knee) / rows[:, -1:]) for knee in _KNEE_CANDIDATES}
        knee = min(fits, key=lambda knee: fits[knee][0])
        _, coefficients = fits[knee]
        recent_rows = np.array(self._recent_rows)
        predicted = np.maximum(self._terms(recent_rows, knee) @ coefficients, 1e-9)
        measured = np.minimum(recent_rows[:, -1], _MAX_STALL_FACTOR * predicted)
        num_recent = np.searchsorted(measured.cumsum(), _RECENT_SECONDS) + 1
        scale = measured[:num_recent].sum() / predicted[:num_recent].sum()
        base, per_token, past_knee, per_draw, per_pair, per_context, all_experts = (scale * coefficients).tolist()
        return StepTime(
            *(base, per_token, past_knee, per_draw, per_pair, per_context, knee),
            *self._window,
            all_experts=all_experts,
            expert_share=self._expert_share,
        )

    def _terms(self, rows: Floats, knee: int) -> Floats:
        """Returns what each of `StepTime`'s coefficients is multiplied by, for each step."""
        num_tokens, num_sampled, num_pairs, num_context_tokens, _ = rows.T
        num_past_knee = np.maximum(num_tokens - knee, 0)
        share_read = 1 - (1 - self._expert_share) ** num_tokens
        ones = np.ones_like(num_tokens)
        return np.stack([ones, num_tokens, num_past_knee, num_sampled, num_pairs, num_context_tokens, share_read], 1)

    def _check_calibration(self) -> None:
        """Sizes that a slow calibration has overpriced might never be tried, so all of it is corrected at once."""
        model = self._calibrated_model
        ratios = [seconds / max(model.seconds(*work), 1e-9) for work, seconds in self._first_real_steps]
        ratio = statistics.median(ratios)
        if ratio < _MIN_CALIBRATION_RATIO:
            corrected = [(work, seconds * ratio) for work, seconds in self._calibration_steps]
            self._restart_from(corrected + self._first_real_steps)
        self._calibration_steps = []
        self._first_real_steps = []

    def _restart_from(self, steps: list[TimedStep]) -> None:
        self._rows_by_bucket.clear()
        self._recent_rows.clear()
        self._total_seconds = 0
        self._total_seconds_at_fit = 0
        for work, seconds in steps:
            self._record(work, seconds)

    def _record(self, work: StepWork, seconds: float) -> None:
        attention = int(work.num_pairs + work.num_context_tokens)
        bucket = (work.num_tokens.bit_length(), work.num_sampled.bit_length() // 2, attention.bit_length() // 2)
        row = (*work, max(seconds, 1e-6))
        self._rows_by_bucket.setdefault(bucket, collections.deque(maxlen=_STEPS_KEPT_PER_BUCKET)).append(row)
        self._recent_rows.appendleft(row)
        self._total_seconds += seconds


def _fit_relative(terms: Floats) -> tuple[float, Floats]:
    """Returns the mean error, and the non-negative coefficients that bring each row's sum nearest to 1."""
    scales = np.maximum(terms.max(0), 1e-30)
    terms = terms / scales
    weights = np.ones(len(terms))
    is_used = np.ones(terms.shape[1], bool)
    for _ in range(_NUM_FIT_ROUNDS):
        coefficients = np.zeros(len(is_used))
        while True:
            coefficients[is_used] = np.linalg.lstsq(terms[:, is_used] * weights[:, None], weights, rcond=1e-9)[0]
            if coefficients.min() >= 0:
                break
            is_used[coefficients.argmin()] = False
            coefficients[:] = 0
        errors = np.abs(terms @ coefficients - 1)
        weights = np.sqrt(_TYPICAL_RELATIVE_ERROR / np.maximum(errors, _TYPICAL_RELATIVE_ERROR))
    return float(errors.mean()), coefficients / scales
