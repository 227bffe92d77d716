"""Fits a node's step-time model to the steps that it has run."""

import collections
import statistics
from collections.abc import Iterable

import numpy as np
import numpy.typing as npt

from common_engine.scheduler.step_time import StepTime, StepWork

_KNEES = (4, 16, 64, 128, 256)
_KEPT_PER_KIND = 6
# The fit is repeated with outliers weighed down, since a step that the system interrupted says little.
_ROUNDS = 3
_TYPICAL_ERROR = 0.1
# The fit gives the shape. Queues depend on the mean, hold-ups included, so the latest work sets the scale.
_RECENT_SECONDS, _RECENT_STEPS = 3.0, 512
_LONGEST_HOLD_UP = 2  # times the step's own length
# Of work, between two fits, and less at first. One takes a millisecond or two.
_REFIT_SECONDS = 1.0
# Beside other starting processes, a calibration can be far too slow. This many real steps show it.
_CHECKING_STEPS, _TOO_SLOW = 8, 0.7
Floats = npt.NDArray[np.float64]


class StepTimeFit:
    """It keeps the latest steps of each size, so that a long run of small ones does not wash out the large."""

    def __init__(self) -> None:
        self._steps: dict[tuple[int, ...], collections.deque[tuple[float, ...]]] = {}
        self._recent: collections.deque[tuple[float, ...]] = collections.deque(maxlen=_RECENT_STEPS)
        self._model = self._calibrated = StepTime()
        # Both are kept only until the calibration has been checked.
        self._made_up: list[tuple[StepWork, float]] = []
        self._first_real: list[tuple[StepWork, float]] = []
        self._seconds = self._fitted_at = 0.0

    def calibrate(self, steps: Iterable[tuple[StepWork, float]]) -> None:
        """With made-up steps, before any other."""
        self._made_up = list(steps)
        self._start_from(self._made_up)
        self._calibrated = self.current()

    def add(self, work: StepWork, seconds: float) -> None:
        self._keep(work, seconds)
        if self._made_up:
            self._first_real.append((work, seconds))
            if len(self._first_real) == _CHECKING_STEPS:
                self._check_calibration()

    def _check_calibration(self) -> None:
        """Sizes that it has overpriced might never be tried, so all of it is corrected."""
        made_up, real, self._made_up, self._first_real = self._made_up, self._first_real, [], []
        ratio = statistics.median(seconds / max(self._calibrated.seconds(*work), 1e-9) for work, seconds in real)
        if ratio < _TOO_SLOW:
            self._start_from([(work, seconds * ratio) for work, seconds in made_up] + real)

    def _start_from(self, steps: list[tuple[StepWork, float]]) -> None:
        self._steps.clear()
        self._recent.clear()
        self._seconds = self._fitted_at = 0
        for step in steps:
            self._keep(*step)

    def _keep(self, work: StepWork, seconds: float) -> None:
        kind = work.tokens.bit_length(), work.draws.bit_length() // 2, int(work.pairs + work.context).bit_length() // 2
        step = (*work, max(seconds, 1e-6))
        self._steps.setdefault(kind, collections.deque(maxlen=_KEPT_PER_KIND)).append(step)
        self._recent.appendleft(step)
        self._seconds += seconds

    def current(self) -> StepTime:
        """The last fit, unless another is due."""
        if self._seconds - self._fitted_at > min(self._fitted_at / 4, _REFIT_SECONDS):
            self._model, self._fitted_at = self.solve(), self._seconds
        return self._model

    def solve(self) -> StepTime:
        steps, recent = np.array([step for kind in self._steps.values() for step in kind]), np.array(self._recent)
        fits = ((*_fit_relative(_terms(steps, knee) / steps[:, -1:]), knee) for knee in _KNEES)
        _, coefficients, knee = min(fits, key=lambda fit: fit[0])
        fitted = np.maximum(_terms(recent, knee) @ coefficients, 1e-9)
        taken = np.minimum(recent[:, -1], _LONGEST_HOLD_UP * fitted)
        count = np.searchsorted(taken.cumsum(), _RECENT_SECONDS) + 1
        scale = taken[:count].sum() / fitted[:count].sum()
        return StepTime(*[*(scale * coefficients).tolist(), knee])


def _terms(steps: Floats, knee: int) -> Floats:
    tokens, draws, pairs, context, _ = steps.T
    return np.stack([np.ones_like(tokens), tokens, np.maximum(tokens - knee, 0), draws, pairs, context], 1)


def _fit_relative(terms: Floats) -> tuple[float, Floats]:
    """The mean error and the coefficients, none negative, that bring each row's sum nearest to 1."""
    weights, scales = np.ones(len(terms)), np.maximum(terms.max(0), 1e-30)
    terms, used = terms / scales, np.ones(terms.shape[1], bool)
    for _ in range(_ROUNDS):
        coefficients = np.zeros(len(used))
        while True:
            coefficients[used] = np.linalg.lstsq(terms[:, used] * weights[:, None], weights, rcond=1e-9)[0]
            if coefficients.min() >= 0:
                break
            used[coefficients.argmin()] = False
            coefficients[:] = 0
        errors = np.abs(terms @ coefficients - 1)
        weights = np.sqrt(_TYPICAL_ERROR / np.maximum(errors, _TYPICAL_ERROR))
    return float(errors.mean()), coefficients / scales
