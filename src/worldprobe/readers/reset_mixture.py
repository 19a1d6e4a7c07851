"""A mixture model of transitions, which classifies each as ordinary dynamics, a contact or a reset.

The dynamics component is a robust regression. The contact component lets velocities jump but keeps positions
continuous. The reset component ignores the current observation and draws the next from an initial-state distribution.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy import special

from worldprobe.core import angles
from worldprobe.core.arrays import Array
from worldprobe.readers import kinematics

_MAX_FIT_ROWS = 2000
_ROWS_PER_WEIGHT = 5
_MAX_QUADRATIC_INPUTS = 8
"""Up to this many inputs, their pairwise products are regressors too, as the sine and cosine of an angle need."""
_TRIM_ITERATIONS = 4
_INITIAL_INLIER_FRACTION, _INLIER_FRACTION = 0.55, 0.9
"""With episodes of three rows a third of all transitions are resets, so the first fit uses well under two thirds."""
_DEGREES_OF_FREEDOM = 3.0
_SCALE_PER_MEDIAN = 1.3
"""The scale of a t distribution with 3 degrees of freedom, per median absolute value."""
_MIN_SCALE = 1e-3
"""In standard deviations of a channel. It bounds the likelihood where a fit or an initial state is exact."""
_MIN_INTEGER_SCALE = 0.1
"""A deviation of one in an integer channel is 10 such scales, so it remains an outlier."""
_MIN_RELATIVE_SCALE = 0.02
"""As a fraction of the median increment. Slight curvature that an otherwise exact fit omits stays below it."""
_MIN_STARTS_TO_FIT = 4
_START_SCALE_RANGE = (0.01, 3.0)
"""In standard deviations: the support of the log-uniform prior on the initial-state scale, while starts are few."""
_START_OUTLIER_RATE = 0.05
"""The probability that a channel starts away from the starts found so far, as in a second mode."""
_INITIAL_PRIORS = (0.9, 0.08, 0.02)
"""Of dynamics, contact and reset. They are re-estimated at each iteration."""
_POSITION_OUTLIER_RATE = 0.01
"""The probability that a position is discontinuous outside a reset, as when it wraps or its sensor glitches."""
_MIN_RESET_RESIDUAL = 3.0
"""In residual scales. A system that rests at its initial state is not reset at every step."""
_BOUND_TOLERANCE = 0.1
"""As a fraction of the width of the continuity bounds: how far acceleration within a step can exceed them."""


def _compute_t_log_density(squared_distance: Array, dimension: int = 1) -> Array:
    """Return the log density of a Student t distribution with unit scale, at a squared Mahalanobis distance."""
    exponent = (_DEGREES_OF_FREEDOM + dimension) / 2
    constant = special.gammaln(exponent) - special.gammaln(_DEGREES_OF_FREEDOM / 2)
    constant -= dimension / 2 * np.log(_DEGREES_OF_FREEDOM * np.pi)
    return np.asarray(constant - exponent * np.log1p(squared_distance / _DEGREES_OF_FREEDOM))


def _compute_t_density(offsets: Array, scale: Array | float = 1.0) -> Array:
    peak = np.exp(_compute_t_log_density(np.zeros(1))) / scale
    return np.asarray(peak / (1 + (offsets / scale) ** 2 / _DEGREES_OF_FREEDOM) ** ((_DEGREES_OF_FREEDOM + 1) / 2))


def _find_glitches(jumps: Array) -> Array:
    """Return which transitions have a signed position jump that the previous or the next transition cancels."""
    sizes = np.linalg.norm(jumps, axis=1)
    cancels = np.linalg.norm(jumps[1:] + jumps[:-1], axis=1) < np.minimum(sizes[1:], sizes[:-1]) / 2
    return np.asarray(np.append(cancels, False) | np.append(False, cancels))


class _Dynamics(NamedTuple):
    """The predicted increments `[transitions, channels]`, each channel's residual scale, and the scaled residuals."""

    predicted: Array
    scale: Array
    residuals: Array


@dataclass(frozen=True, eq=False)
class Classification:
    """Attributes:
    resets: The indices of the transitions that are assigned to the reset component.
    log_odds: `[transitions]`, of the reset component against the other two.
    residuals: `[transitions, channels]`, absolute, in residual scales.
    positions: The indices of the channels that a contact leaves continuous.
    jumps: `[transitions, positions]`: the distance outside the continuity bounds, in units of their tolerance.
    """

    resets: Array
    log_odds: Array
    residuals: Array
    positions: Array
    jumps: Array


class ResetMixture:
    """The mixture for one log.

    Args:
        values: `[rows, channels]`, finite, with no constant channel.
        actions: `[rows, features]`, finite.
        begins: `[rows]`, true at the known first rows of episodes.
        active: The indices of the transitions to fit. They lie within episodes, and the system moves in them.
    """

    def __init__(self, values: Array, actions: Array, begins: Array, active: Array) -> None:
        deviation, increments = values.std(0), np.diff(values, axis=0)
        self._values = (values - values.mean(0)) / deviation
        self._increments = angles.difference(increments, np.zeros(1), angles.guess_periods(values)) / deviation
        self._begins, self._active = begins, active
        self._min_scale = np.maximum(_MIN_SCALE, _MIN_INTEGER_SCALE * (values == np.rint(values)).all(0) / deviation)
        self._marginal = _compute_t_density(self._values[1:])
        actions = actions[:-1, np.ptp(actions, axis=0) > 0]
        inputs = np.column_stack([np.ones(len(actions)), actions / np.abs(actions).max(0), self._values[:-1]])
        max_width = len(self._active) // _ROWS_PER_WEIGHT
        if inputs.shape[1] <= _MAX_QUADRATIC_INPUTS and 2 * inputs.shape[1] ** 2 <= max_width:
            first, second = np.triu_indices(inputs.shape[1])
            inputs = inputs[:, first] * inputs[:, second]
        self._inputs = inputs[:, :max_width]

    def _fit_dynamics(self, transitions: Array, inlier_fraction: float, initial_errors: Array) -> _Dynamics:
        """Fit `transitions` by least trimmed squares, starting with those that have the lowest `initial_errors`."""
        sample = np.random.default_rng(0).permutation(transitions)[:_MAX_FIT_ROWS]
        inputs, increments, errors = self._inputs[sample], self._increments[sample], initial_errors[sample]
        min_scale = np.maximum(self._min_scale, _MIN_RELATIVE_SCALE * np.median(np.abs(increments), axis=0))
        for _ in range(_TRIM_ITERATIONS):
            inliers = errors <= np.quantile(errors, inlier_fraction)
            gram = inputs[inliers].T @ inputs[inliers] + 1e-8 * np.eye(inputs.shape[1])
            weights = np.linalg.solve(gram, inputs[inliers].T @ increments[inliers])
            residuals = np.abs(increments - inputs @ weights)
            scale = np.maximum(_SCALE_PER_MEDIAN * np.median(residuals, axis=0), min_scale)
            errors = np.log1p((residuals / scale) ** 2).sum(1)
        predicted = self._inputs @ weights
        return _Dynamics(predicted, scale, (self._increments - predicted) / scale)

    def _score_contacts(self, dynamics: _Dynamics, positions: Array) -> tuple[Array, Array]:
        """Return each transition's log density as a contact, and its signed position jumps."""
        low, high = kinematics.bound_increments(
            self._values[:, positions], self._begins, dynamics.predicted[:, positions]
        )
        increments, scale = self._increments[:, positions], dynamics.scale[positions] + _BOUND_TOLERANCE * (high - low)
        jumps = increments - np.clip(increments, low, high)
        density = (_compute_t_density(dynamics.residuals) / dynamics.scale + self._marginal) / 2
        # Uniform between the bounds, with t-distributed tails.
        normaliser = scale + _compute_t_density(np.zeros(1)) * (high - low)
        density[:, positions] = _compute_t_density(jumps / scale) / normaliser
        density[:, positions] += _POSITION_OUTLIER_RATE * self._marginal[:, positions]
        return np.log(density).sum(1), jumps / scale

    def _score_resets(self, starts: Array) -> Array:
        """Return the log density of each next observation in the distribution of the rows `starts`."""
        centre = np.median(self._values[starts], axis=0)
        offsets = np.abs(self._values - centre)
        if len(starts) >= _MIN_STARTS_TO_FIT:
            scale = np.maximum(offsets[starts].mean(0) * (1 + 2 / len(starts)), self._min_scale)
            density = _compute_t_density(offsets[1:], scale) + _START_OUTLIER_RATE * self._marginal
            return np.asarray(np.log(density).sum(1))
        # Too few starts give no scale. They are either concentrated at an unknown scale or as spread as other rows.
        low, high = _START_SCALE_RANGE
        concentrated = -np.log((offsets[1:] + np.maximum(self._min_scale, low)) * 2 * np.log(high / low)).sum(1)
        return np.asarray(np.logaddexp(concentrated, np.log(self._marginal).sum(1)) - np.log(2))

    def classify_transitions(self, resets: Array, excluded: Array, max_iterations: int) -> Classification:
        """Run hard expectation-maximisation from the transitions `resets`. Those in `excluded` are never resets."""
        priors, positions = np.array(_INITIAL_PRIORS), np.zeros(0, int)
        errors = np.abs(self._increments / np.abs(self._increments).mean(0)).sum(1)
        for iteration in range(max_iterations):
            ordinary = np.setdiff1d(self._active, resets)
            dynamics = self._fit_dynamics(ordinary, _INLIER_FRACTION if iteration else _INITIAL_INLIER_FRACTION, errors)
            errors, channel_count = (dynamics.residuals**2).sum(1), len(dynamics.scale)
            if iteration < 2:  # The second iteration is the first whose `ordinary` excludes most resets.
                inliers = ordinary[errors[ordinary] <= np.quantile(errors[ordinary], _INITIAL_INLIER_FRACTION)]
                positions = kinematics.find_positions(self._values, inliers)
                positions = positions if len(positions) else np.arange(channel_count)
            contact, jumps = self._score_contacts(dynamics, positions)
            regular = _compute_t_log_density(errors, channel_count) - np.log(dynamics.scale).sum()
            reset = self._score_resets(np.union1d(np.flatnonzero(self._begins), resets + 1))
            scores = np.log(priors) + np.column_stack([regular, contact, reset])
            log_odds = scores[:, 2] - np.logaddexp(scores[:, 0], scores[:, 1])
            movement = np.minimum(np.abs(dynamics.residuals), np.abs(self._increments) / dynamics.scale).max(1)
            is_reset = (log_odds > 0) & (movement > _MIN_RESET_RESIDUAL) & ~self._begins[1:] & ~_find_glitches(jumps)
            is_reset[excluded] = False
            labels = np.where(is_reset, 2, scores[:, :2].argmax(1))[self._active]
            priors = (np.bincount(labels, minlength=3) + 1) / len(labels)
            previous, resets = resets, np.flatnonzero(is_reset)
            if not 0 < len(resets) < len(self._active) or (iteration and np.array_equal(previous, resets)):
                break
        return Classification(resets, log_odds, np.abs(dynamics.residuals), positions, np.abs(jumps))
