"""Fitting some of a model's parameters to logs, with SciPy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.stats import Estimate
from worldprobe.evidence.identification.tracking import Tracker, Values
from worldprobe.fitting import robust
from worldprobe.fitting.kalman import autocorrelation, times

_DIFFERENCE = 2e-3
"""Of a parameter's scale, for finite differences."""
_REFUSED = 1e6
"""The residual of values at which the user's code raises."""
_MOST_EVALUATIONS = 30
_JUMP = 100
_SETTLING = 3
_LAGS = 3


@dataclass(frozen=True, eq=False)
class Criterion:
    """A way to measure a model. `errors` gives `[windows, steps, channels]`, of about unit size.

    `rebuild` makes the same kind of criterion for another tracker. `differentiate_by_gain` gives the derivative
    of `errors` by the Kalman gain, if the criterion depends on one.
    """

    tracker: Tracker
    errors: Callable[[Values], Array]
    rebuild: "Callable[[Tracker], Criterion]"
    differentiate_by_gain: Callable[[Values], Array] | None = None

    @staticmethod
    def one_step(tracker: Tracker) -> "Criterion":
        """Cheap, and it cannot diverge, but sensor noise biases it. It only finds a start."""
        scale = np.abs(tracker.own_residuals).clip(max=tracker.change).mean((0, 1)) + tracker.floor
        return Criterion(tracker, lambda values: tracker.residuals(values) / scale, Criterion.one_step)

    @staticmethod
    def multi_step(tracker: Tracker) -> "Criterion":
        """Open-loop rollouts from filtered states."""
        lead = tracker.windows.lead
        own = np.abs(tracker.errors({}, lead)[:, lead:])
        scale = np.minimum(own, 10 * np.quantile(own, 0.9, axis=0)).mean(0) + tracker.floor
        return Criterion(tracker, lambda values: tracker.errors(values, lead)[:, lead:] / scale, Criterion.multi_step)

    @staticmethod
    def likelihood(tracker: Tracker) -> "Criterion":
        """Of each step's error, only what the earlier ones do not foretell. Feedback in the logs cannot bias that."""
        length, settled = tracker.windows.length, min(_SETTLING, tracker.windows.lead)
        kalman = tracker.filter

        def compute_errors(values: Values) -> Array:
            return times(kalman.whiteners, tracker.errors(values, length))[:, settled:]

        def differentiate_by_gain(values: Values) -> Array:
            innovations = tracker.errors(values, length)
            innovations[tracker.is_wild(innovations)] = 0
            return kalman.differentiate_by_gain(innovations)[:, settled:]

        derivative = differentiate_by_gain if tracker.can_restart else None
        return Criterion(tracker, compute_errors, Criterion.likelihood, derivative)

    def at(self, values: Values) -> "Fitted":
        """Nothing is fitted."""
        return Fitted(self, dict(values), (), self.errors(values), np.zeros(0))

    def fit(self, start: Values, scales: Mapping[str, float], windows: Array | slice = np.s_[:]) -> "Fitted":
        """The parameters that have `scales` are free, and the others keep their values in `start`."""
        from scipy import optimize

        problem = _Problem(self, start, scales, windows)
        best = optimize.least_squares(
            problem.residuals,
            np.ones(len(scales)),
            problem.slopes,
            loss="soft_l1",
            f_scale=robust.KNEE,
            ftol=max(0.1 / problem.first.size, 1e-5),
            xtol=1e-5,
            max_nfev=_MOST_EVALUATIONS,
        )
        errors = problem.residuals(best.x).reshape(problem.first.shape)
        return Fitted(self, problem.values_at(best.x), list(scales), errors, problem.slopes(best.x) / problem.units)


class _Problem:
    """A fit as SciPy takes it. Its points count in scales, from 1, since its first step is as long as its start."""

    def __init__(
        self, criterion: Criterion, start: Values, scales: Mapping[str, float], windows: Array | slice
    ) -> None:
        self._criterion, self._start, self._windows, self._names = criterion, start, windows, list(scales)
        self.units = np.array(list(scales.values()))
        self._origin = np.array([start[name] for name in scales]) - self.units
        self.first = criterion.errors(start)[windows]
        self._last = np.ones(len(scales)).tobytes(), self.first
        self._last_slopes = b"", np.zeros(0)

    def values_at(self, point: Array) -> dict[str, float]:
        return {**self._start, **dict(zip(self._names, (self._origin + self.units * point).tolist(), strict=True))}

    def _evaluated(self, point: Array) -> Array:
        try:
            return self._criterion.errors(self.values_at(point))[self._windows]
        except InputError:
            return np.full(self.first.shape, _REFUSED)

    def residuals(self, point: Array) -> Array:
        if point.tobytes() != self._last[0]:
            self._last = point.tobytes(), self._evaluated(point)
        return self._last[1].flatten()

    def slopes(self, point: Array) -> Array:
        if point.tobytes() != self._last_slopes[0]:
            here, steps = (
                self.residuals(point),
                _DIFFERENCE * np.maximum(np.abs(self._origin / self.units + point), 0.1),
            )
            moved = np.column_stack([self._evaluated(point + nudge).ravel() - here for nudge in np.diag(steps)])
            # A rollout that jumps, as at a change of sign, has no slope to go by.
            jumped = np.abs(moved) > _JUMP * np.quantile(np.abs(moved), 0.99, axis=0) + 1
            self._last_slopes = point.tobytes(), np.where(jumped, 0, moved) / steps
        return self._last_slopes[1].copy()


@dataclass(frozen=True, eq=False)
class Fitted:
    """`slopes` are those of the flat `errors`, by each parameter that was `free`."""

    criterion: Criterion
    values: dict[str, float]
    free: Sequence[str]
    errors: Array
    slopes: Array

    @cached_property
    def linearised(self) -> robust.Linearised:
        return robust.Linearised(np.array([self.values[name] for name in self.free]), self.errors.ravel(), self.slopes)

    def by_row(self, labels: Array) -> Array:
        """A label for each window, as one for each of its errors."""
        return np.repeat(labels, self.errors[0].size)

    @cached_property
    def held_out(self) -> Array:
        """Each window's loss, with the values that the other runs give."""
        units = self.by_row(self.criterion.tracker.windows.units)
        errors = self.linearised.held_out(units) if self.free else self.errors
        return np.asarray(robust.loss(errors).reshape(len(self.errors), -1).mean(1))

    def gain_over(self, other: "Fitted", alpha: float) -> Estimate:
        return self.criterion.tracker.windows.removed(other.held_out, self.held_out, alpha)

    @cached_property
    def _with_free_gain(self) -> robust.Linearised:
        """The fit after one Newton step in which the entries of the Kalman gain are nuisance parameters."""
        if self.criterion.differentiate_by_gain is None:
            return self.linearised
        columns = self.criterion.differentiate_by_gain(self.values).reshape(self.errors.size, -1)
        weights = np.concatenate([self.linearised.weights, np.zeros(columns.shape[1])])
        fit = robust.Linearised(weights, self.errors.ravel(), np.hstack([self.slopes, columns]))
        return fit.moved(fit.compute_newton_step())

    def estimates(self, alpha: float) -> dict[str, Estimate]:
        """Each interval covers the fits with the estimated Kalman gain and with a free one.

        Under feedback with little excitation, the values depend on the gain, which is itself only an estimate.
        """
        units = self.by_row(self.criterion.tracker.windows.units)
        fixed, free = (fit.estimates(units, alpha) for fit in (self.linearised, self._with_free_gain))
        return {
            name: replace(first, low=min(first.low, second.low), high=max(first.high, second.high))
            for name, first, second in zip(self.free, fixed, free, strict=False)
        }

    @property
    def leaves_noise(self) -> bool:
        """For the likelihood: whether the innovations are white. Chance alone gives a few logs some correlation."""
        tracker = self.criterion.tracker
        erring = np.abs(tracker.own_residuals).mean((0, 1)) > tracker.floor
        chance = 2 / np.sqrt(self.errors[..., 0].size)
        return bool((np.abs(autocorrelation(self.errors, _LAGS))[:, erring] < thresholds.WHITE_NOISE + chance).all())
