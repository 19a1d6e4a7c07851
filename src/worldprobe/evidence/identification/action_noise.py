"""Errors in variables: bounds on the white measurement noise in logged actions.

Noise in an action attenuates its fitted gain. Split each action into the part that is predictable from the past and
its innovation. White noise is entirely in the innovation, and is some *noise fraction* of that innovation's variance.
Subtracting that fraction of the innovation removes the bias (regression calibration).

Three measurements limit the fraction:

- The predictable part is an instrumental variable: the response to it is not attenuated. This identifies the
  fraction if the actions are autocorrelated.
- The noise that calibration leaves acts as process noise along the action's effect, so the process noise in that
  direction is an upper bound. With white actions this is the only information, and the gain is an interval.
- White noise is no larger than the floor of the logged action's spectrum.

A delayed or slow actuator also attenuates the response to the innovation. It is told from noise by the two bounds, and
by a response to earlier actions that the predictable part does not account for.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from scipy import special

from worldprobe.core.arrays import Array
from worldprobe.core.deadlines import stop_if_late
from worldprobe.core.errors import InputError
from worldprobe.evidence.identification.residual_terms import is_sure
from worldprobe.evidence.identification.tracking import Stretches, Tracker
from worldprobe.fitting import robust
from worldprobe.fitting.kalman import Filter
from worldprobe.fitting.regression import fit_linear, squared_residuals

NEGLIGIBLE_FRACTION = 0.01
"""A noise fraction this small biases a gain by half of the margin at which a parameter counts as wrong."""
_ALPHA = 0.01
"""A true model is accused whenever the range misses the fraction, so the range is wider than a 95% interval."""
_FRACTION_GRID = np.linspace(0, 0.995, 200)
_LAG_COUNT = 4
_BURN_IN_STEPS = 2
_FILTER_REFITS = 2
"""The first filter mistakes a wrong gain for process noise, which biases the first regression."""
_MAX_COMMAND_LEVELS = 8
"""An action with so few distinct values is a command and not a noisy measurement."""
_MIN_INNOVATION_STD = 0.02
"""Relative to the action's standard deviation. Noise below it cannot bias a gain measurably."""
_MIN_INSTRUMENT_VARIANCE = 0.03
"""Of the predictable part beyond the state, relative to the innovation. Any model error biases a weaker instrument."""
_FINITE_DIFFERENCE_STEP = 0.3
"""In standard deviations of the innovation."""
_LIKELIHOOD_DROP = 6.0
"""Half of the 1% chi-squared quantile (3.3), times the factor by which overlapping windows count steps twice."""


@dataclass(frozen=True, eq=False)
class ActionNoise:
    """Noise fractions, one per action channel.

    Attributes:
        innovations: `[transitions, actions]`. Zero outside the windows, and for channels that are taken as exact.
        low, high: The range that the logs allow.
        best: The estimate. It is 0 unless `low` is positive or the innovation has no effect on the system.
        favourable: The fraction at which the model's own gain is right, if the range allows one, and otherwise `best`.
    """

    innovations: Array
    low: Array
    high: Array
    best: Array
    favourable: Array

    def calibrate_actions(self, windows: Stretches, fractions: Array) -> Stretches:
        """Return `windows` with `fractions` of the innovations subtracted from the logged actions."""
        logged = windows.data.actions
        correction = (fractions * self.innovations).reshape(logged.shape)
        return replace(windows, calibrated_actions=(logged - correction).astype(logged.dtype))

    def compute_detected_stds(self, action_names: Sequence[str], fractions: Array) -> dict[str, float]:
        """Return the standard deviation of the noise at `fractions`, for the actions that are surely noisy."""
        stds = np.sqrt(fractions * (self.innovations**2).sum(0) / np.count_nonzero(self.innovations.any(1)))
        return {action_names[index]: float(stds[index]) for index in np.flatnonzero(self.low)}


class _Channel(NamedTuple):
    """One action channel.

    Attributes:
        effect: `[windows, steps, outputs]`, the derivative of the model's prediction by the action.
        regressors: `[windows, steps, columns]`: the innovation, the predictable part, and then the covariates.
        earlier: `[windows, steps, _LAG_COUNT]`, the preceding actions.
    """

    action_index: int
    effect: Array
    regressors: Array
    earlier: Array

    @property
    def lagged_regressors(self) -> Array:
        """`regressors` with the earlier actions in place of the predictable part, which is collinear with them."""
        return np.dstack([np.delete(self.regressors, 1, -1), self.earlier])

    def has_strong_instrument(self) -> bool:
        rows = self.regressors.reshape(-1, self.regressors.shape[-1])
        return bool(squared_residuals(rows[:, 2:], rows[:, 1:2]).mean() > _MIN_INSTRUMENT_VARIANCE * rows[:, 0].var())

    def compute_persistence(self) -> float:
        """Return the fraction of a constant action that the predictable part contains."""
        weights = fit_linear(self.earlier.reshape(-1, _LAG_COUNT), self.regressors[..., 1].reshape(-1, 1)).weights
        return float(np.clip(weights.sum(), 0, 1))

    def bound_by_spectrum(self) -> float:
        """Return the largest noise fraction that the covariance of consecutive actions allows."""
        rows = np.dstack([self.regressors[..., :2].sum(-1), self.earlier])[:, _LAG_COUNT:].reshape(-1, 1 + _LAG_COUNT)
        if len(rows) <= rows.shape[1]:
            return 1.0
        sampling_margin = 1 + 4 * np.sqrt(rows.shape[1] / len(rows))  # Twice the Marchenko-Pastur spread.
        return float(sampling_margin * np.linalg.eigvalsh(np.cov(rows.T))[0] / self.regressors[..., 0].var())

    def has_delayed_response(self, tracker: Tracker, kalman: Filter) -> bool:
        """Whether the earlier actions give less held-out error than the predictable part alone."""
        windows, losses = tracker.windows, []
        for regressors in (self.regressors, self.lagged_regressors):
            fit = self.fit_gains(tracker.tame_residuals, kalman, regressors)
            errors = fit.held_out(np.repeat(windows.units, len(fit.residuals) // len(windows)))
            scale = np.linalg.norm(fit.slopes[:, 0])  # Each fit normalises its residuals, and this undoes that.
            losses.append((errors.reshape(len(windows), -1) ** 2).mean(1) / scale**2)
        return is_sure(windows.removed(losses[0] / losses[0].mean(), losses[1] / losses[0].mean(), _ALPHA))

    def fit_gains(self, residuals: Array, kalman: Filter, regressors: Array) -> robust.Linearised:
        """Regress the filtered `residuals` on `effect * regressors`. A weight is a relative error of the gain."""
        targets = kalman.apply_prior(residuals)[..., None]
        columns = np.concatenate([self.effect[..., None] * regressors[:, :, None], targets], -1)
        rows = kalman.whiten_columns(columns)[:, _BURN_IN_STEPS:].reshape(-1, columns.shape[-1])
        return robust.solve(rows[:, :-1], rows[:, -1])


def _build_channels(tracker: Tracker) -> list[_Channel]:
    """Return the action channels that may be noisy and that affect the model's prediction."""
    data, moves = tracker.windows.data, tracker.windows.moves
    logged = data.actions.reshape(len(data.actions), -1)
    actions = logged[moves].astype(np.float64)
    earlier = np.stack([logged[moves - np.minimum(lag, data.step[moves])] for lag in range(1, _LAG_COUNT + 1)], -1)
    innovations = np.where(tracker.is_wild(tracker.own_residuals)[..., None], 0, tracker.own_innovations)
    states = tracker.estimate_states(innovations)
    covariates = np.dstack([np.ones(moves.shape), states - states.mean((0, 1))])
    channels = []
    for index, action in enumerate(np.moveaxis(actions, -1, 0)):
        stop_if_late()
        known = np.dstack([tracker.before, earlier.reshape(*moves.shape, -1), np.delete(actions, index, -1)])
        known = known.reshape(moves.size, -1)
        predictable = fit_linear(known, action.reshape(-1, 1))(known).reshape(moves.shape)
        innovation = action - predictable
        if len(np.unique(action)) <= _MAX_COMMAND_LEVELS or innovation.std() < _MIN_INNOVATION_STD * action.std():
            continue
        step = _FINITE_DIFFERENCE_STEP * innovation.std()
        shift = step * np.eye(logged.shape[1])[index]
        try:
            below, above = (tracker.residuals({}, actions=actions + sign * shift) for sign in (-1, 1))
        except InputError:  # The model rejects actions beyond the logged range, so they are clipped commands.
            continue
        is_finite = ~(tracker.is_wild(below) | tracker.is_wild(above))[..., None]
        effect = is_finite * tracker.gap(below, above) / (2 * step)
        if (np.abs(effect).mean((0, 1)) * innovation.std() > tracker.floor).any():
            regressors = np.dstack([innovation, predictable - predictable.mean(), covariates])
            channels.append(_Channel(index, effect, regressors, earlier[:, :, index] - action.mean()))
    return channels


def _remove_responses(channels: list[_Channel], residuals: Array, kalman: Filter) -> Array:
    """Return `residuals` without the errors that a wrong gain or a delayed response explains."""
    for channel in channels:
        regressors = channel.lagged_regressors
        weights = channel.fit_gains(residuals, kalman, regressors).weights
        residuals = residuals - channel.effect * (regressors @ weights)[..., None]
    return residuals


def _bound_by_process_noise(channel: _Channel, gain: float, residuals: Array, kalman: Filter) -> float:
    """Return the largest noise fraction that the process noise in `residuals` allows.

    A fraction f leaves process noise of f / (1 - f) times the variance of the response to the innovation, whose
    `gain` is relative to the model's.
    """
    responses = (gain * channel.regressors[..., 0].std() * channel.effect).reshape(-1, residuals.shape[-1])
    covariance = responses.T @ responses / len(responses)
    ratio = kalman.bound_process_noise(residuals, covariance, _LIKELIHOOD_DROP)
    return 1 - 1 / (1 + ratio)


def _estimate_fractions(
    channel: _Channel, tracker: Tracker, cleaned: Array, kalman: Filter
) -> tuple[float, float, float, float]:
    """Return the fields `low`, `high`, `best` and `favourable` of `ActionNoise` for one channel."""
    units = tracker.windows.units
    fit = channel.fit_gains(tracker.tame_residuals, kalman, channel.regressors)
    shifts = fit.shifts(np.repeat(units, len(fit.residuals) // len(units)))[:, :2]
    covariance = shifts.T @ shifts * (len(shifts) - 1) / len(shifts)
    quantile = -special.stdtrit(len(shifts) - 1, _ALPHA / 2)
    gains = 1 + fit.weights[:2]
    # Fieller's interval for 1 - gains[0] / gains[1], which is unbounded if the instrument is weak.
    contrasts = np.column_stack([np.ones(len(_FRACTION_GRID)), _FRACTION_GRID - 1])
    variances = ((contrasts @ covariance) * contrasts).sum(1)
    accepted = _FRACTION_GRID[np.abs(contrasts @ gains) <= quantile * np.sqrt(variances) + _FRACTION_GRID[1]]
    if not len(accepted) or not channel.has_strong_instrument():  # No fraction fits if the model lacks a term.
        accepted = _FRACTION_GRID
    if accepted[-1] < NEGLIGIBLE_FRACTION:
        return 0.0, 0.0, 0.0, 0.0
    process_bound = _bound_by_process_noise(channel, gains[0], cleaned, kalman)
    high = min(accepted[-1], process_bound, channel.bound_by_spectrum())
    low = accepted[0]
    if low > high or channel.has_delayed_response(tracker, kalman):
        return 0.0, high, 0.0, 0.0
    best = float(np.clip(1 - gains[0] / gains[1], low, high)) if low else 0.0
    if low:  # A slow actuator can mimic this noise. Its gain is the static one, which a lower fraction reproduces.
        static_gain = 1 - best * (1 - channel.compute_persistence())
        low = max(low - best + 1 - (1 - best) / static_gain, NEGLIGIBLE_FRACTION)
    if high == _FRACTION_GRID[-1] and not low:  # The innovation has no effect, so no gain can be fitted to it.
        best = high
    attenuation, radius = 1 - gains[0], quantile * np.sqrt(covariance[0, 0])
    is_allowed = attenuation > radius and low - radius <= attenuation <= high + radius
    return low, high, best, min(attenuation, _FRACTION_GRID[-1]) if is_allowed else best


def estimate_action_noise(tracker: Tracker) -> ActionNoise | None:
    """Bound the noise in the actions of `tracker`'s logs. Return None if no noise that matters is possible."""
    data = tracker.windows.data
    if data.actions.dtype.kind != "f" or tracker.windows.length <= _BURN_IN_STEPS + 1:
        return None
    if not (channels := _build_channels(tracker)):
        return None
    kalman = tracker.filter
    for _ in range(_FILTER_REFITS):
        cleaned = _remove_responses(channels, tracker.tame_residuals, kalman)
        kalman = tracker.fit_filter(cleaned)
    innovations = np.zeros((len(data.actions), data.actions[0].size))
    fractions = np.zeros((4, innovations.shape[1]))
    for channel in channels:
        stop_if_late()
        innovations[tracker.windows.moves, channel.action_index] = channel.regressors[..., 0]
        fractions[:, channel.action_index] = _estimate_fractions(channel, tracker, cleaned, kalman)
    return ActionNoise(innovations, *fractions) if fractions.max() >= NEGLIGIBLE_FRACTION else None
