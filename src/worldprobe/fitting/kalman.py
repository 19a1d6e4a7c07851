"""Telling sensor noise from a model's errors, with a Kalman filter that is fitted to its one-step residuals.

A noisy reading makes the step into it and the step out of it err in opposite ways, and a controller passes the same
noise on to the action. Both look like faults of a true model. The filter's innovations have neither effect.

Arrays are `[windows, steps, channels]`, and `slopes` holds the derivative of each step by its start.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from worldprobe.core.arrays import Array

_OUTLIER = 6.0
"""In mean absolute residuals."""
_SHARES_OF_DISTURBANCE = (0.0, 0.03, 0.2, 1.0)
_CONDITIONING = 0.01
_MAX_NOISE_FRACTION = 0.99
"""Of the observed variance in any direction. An estimate of the sensor noise can exceed that variance."""
_MAX_FULL_GAIN_WIDTH = 6
"""With more channels, only the diagonal of the Kalman gain is varied, since the cost grows with its entries."""
_PROFILE_INCREMENTS = 0.005 * 3.0 ** np.arange(10)
"""The multiples of a covariance that a likelihood profile adds to the process noise."""


def times(matrices: Array, vectors: Array) -> Array:
    return np.asarray((matrices @ vectors[..., None])[..., 0])


class InitialState(NamedTuple):
    """The posterior of each window's first state: the first observation minus `offsets`, with `covariance`."""

    offsets: Array
    covariance: Array

    @staticmethod
    def from_observations(centred: Array, sensor_variance: Array, floor: Array) -> "InitialState":
        """Use the covariance of the `centred` observations, less the sensor noise, as the prior.

        A flat prior keeps the first observation's noise in the state. If the system is nearly at rest, as under a
        regulator, that noise is most of the state, and any model with more damping predicts better than the true one.
        """
        rows = centred.reshape(-1, centred.shape[-1])
        covariance = rows.T @ rows / len(rows)
        root = np.linalg.cholesky(covariance + np.diag(floor**2 + 1e-9 * covariance.diagonal()))
        whitener = np.linalg.inv(root)
        fractions, axes = np.linalg.eigh((whitener * sensor_variance) @ whitener.T)
        fractions, loadings = np.clip(fractions, 0, _MAX_NOISE_FRACTION), root @ axes
        offsets = centred[:, 0] @ whitener.T @ (axes * fractions) @ loadings.T
        return InitialState(offsets, (loadings * fractions * (1 - fractions)) @ loadings.T)


@dataclass(frozen=True, eq=False)
class Filter:
    """Attributes:
    sensor_variance: By channel.
    gains: How much of each innovation is believed.
    whiteners: They give the innovations unit variance.
    carried: How much of each innovation is still in the next.
    slopes, disturbance: The step's Jacobians and the covariance of the process noise that define the filter.
    """

    sensor_variance: Array
    gains: Array
    whiteners: Array
    carried: Array
    slopes: Array
    disturbance: Array
    initial: InitialState

    @staticmethod
    def of(slopes: Array, sensor_variance: Array, disturbance: Array, initial: InitialState | None = None) -> "Filter":
        """Without an `initial` state, the prior is flat."""
        sensors, identity = np.diag(sensor_variance), np.eye(len(sensor_variance))
        initial = initial or InitialState(np.zeros(len(sensors)), sensors)
        doubt, gains, whiteners = initial.covariance, [], []
        for slope in slopes.swapaxes(0, 1):
            ahead = slope @ doubt @ slope.mT + disturbance
            whitener = np.linalg.inv(np.linalg.cholesky(ahead + sensors))
            gain = ahead @ whitener.mT @ whitener
            kept = identity - gain
            doubt = kept @ ahead @ kept.mT + gain @ sensors @ gain.mT
            gains.append(gain)
            whiteners.append(whitener)
        all_gains = np.stack(gains, 1)
        carried = slopes[:, 1:] @ (identity - all_gains[:, :-1])
        return Filter(sensor_variance, all_gains, np.stack(whiteners, 1), carried, slopes, disturbance, initial)

    @staticmethod
    def fit(residuals: Array, slopes: Array, floor: Array, centred: Array) -> "Filter":
        """`floor` is the least deviation of each channel's error, and `centred` the observations less their mean."""
        size = np.abs(residuals).mean((0, 1)) + floor
        scaled, unit_slopes = np.clip(residuals / size, -_OUTLIER, _OUTLIER), slopes * size / size[:, None]
        total = np.einsum("wsi,wsj->ij", scaled, scaled) / scaled[..., 0].size
        noise = np.clip(_sensor_variance(scaled, unit_slopes), 0, total.diagonal())
        passed_on = ((unit_slopes * noise) @ unit_slopes.mT).mean((0, 1))
        spread, axes = np.linalg.eigh(total - np.diag(noise) - passed_on)
        rest = (axes * np.maximum(spread, 0)) @ axes.T
        rest = (rest + _CONDITIONING * np.diag(rest.diagonal())) * np.outer(size, size)
        # What is left after the sensors' share is a small difference of large numbers, so likelihood has the last word.
        least = np.diag(floor**2 + 1e-6 * size**2)
        initial = InitialState.from_observations(centred, noise * size**2, floor)
        filters = (
            Filter.of(slopes, noise * size**2, share * rest + least, initial) for share in _SHARES_OF_DISTURBANCE
        )
        loss, best = min(((one.surprise(scaled * size), one) for one in filters), key=lambda pair: pair[0])
        # The moment estimate of the sensor noise is imprecise, so match it to the variance of the innovations.
        whitened = times(best.whiteners, best.innovations(best.apply_prior(scaled * size)))
        variance = best.sensor_variance * (whitened**2).mean((0, 1))
        rescaled = Filter.of(
            slopes, variance, best.disturbance, InitialState.from_observations(centred, variance, floor)
        )
        return rescaled if rescaled.surprise(scaled * size) < loss else best

    def apply_prior(self, residuals: Array) -> Array:
        """Return `residuals` with the first step predicted from the initial state and not from the observation."""
        first = residuals[:, 0] + times(self.slopes[:, 0], self.initial.offsets)
        return np.concatenate([first[:, None], residuals[:, 1:]], 1)

    def surprise(self, residuals: Array) -> float:
        """The negative log likelihood."""
        whitened = times(self.whiteners, self.innovations(self.apply_prior(residuals)))
        log_scales = np.broadcast_to(np.log(self.whiteners.diagonal(0, -2, -1)), whitened.shape)
        return float((whitened**2).sum() / 2 - log_scales.sum())

    def bound_process_noise(self, residuals: Array, covariance: Array, likelihood_drop: float) -> float:
        """Return an upper confidence limit on the multiple of `covariance` that the process noise contains.

        The limit is where the log likelihood of `residuals` has fallen by `likelihood_drop` from its maximum.
        """
        limit = _OUTLIER * np.abs(residuals).mean((0, 1))
        residuals = np.clip(residuals, -limit, limit)
        weighted = (self.whiteners.mT @ self.whiteners).mean((0, 1))
        projection = weighted @ covariance @ weighted
        fitted = float((projection * self.disturbance).sum() / ((projection * covariance).sum() + 1e-300))
        increments, losses = [0.0], [self.surprise(residuals)]
        for increment in _PROFILE_INCREMENTS.tolist():
            noisier = Filter.of(
                self.slopes, self.sensor_variance, self.disturbance + increment * covariance, self.initial
            )
            increments.append(increment)
            losses.append(noisier.surprise(residuals))
            if losses[-1] > min(losses) + likelihood_drop:
                # The loss is about quadratic, so its square root is interpolated.
                roots = np.sqrt(np.array(losses[-2:]) - min(losses))
                return fitted + float(np.interp(np.sqrt(likelihood_drop), roots, increments[-2:]))
        return np.inf

    def differentiate_by_gain(self, innovations: Array) -> Array:
        """Return the derivative of the whitened `innovations` by entries of the gain, on a new last axis."""
        width = innovations.shape[-1]
        varied = np.ones((width, width)) if width <= _MAX_FULL_GAIN_WIDTH else np.eye(width)
        rows, columns = np.nonzero(varied)
        previous = np.concatenate([np.zeros_like(innovations[:, :1]), innovations[:, :-1]], 1)
        return self.whiten_columns(-self.slopes[..., rows] * previous[:, :, None, columns])

    def whiten_columns(self, columns: Array) -> Array:
        """Return the unit-variance innovations of several residual series, `[windows, steps, channels, series]`."""
        innovations = columns.copy()
        for step in range(1, columns.shape[1]):
            innovations[:, step] += self.carried[:, step - 1] @ innovations[:, step - 1]
        return np.asarray(self.whiteners @ innovations)

    def innovations(self, residuals: Array) -> Array:
        """Those that one-step residuals give, as far as the model is linear."""
        found = [residuals[:, 0]]
        for step in range(1, residuals.shape[1]):
            found.append(residuals[:, step] + times(self.carried[:, step - 1], found[-1]))
        return np.stack(found, 1)


def _sensor_variance(residuals: Array, slopes: Array) -> Array:
    """From how each residual is undone by the next. A model's own error is as much in the one after, and cancels."""
    if residuals.shape[1] < 3:
        return np.zeros(residuals.shape[2])
    slope, undone = slopes[:, 1:-1], residuals[:, 2:] - residuals[:, 1:-1]
    return np.asarray((times(slope.mT, undone) * residuals[:, :-2]).sum((0, 1)) / ((slope**2).sum((0, 1, 2)) + 1e-30))


def autocorrelation(values: Array, lags: int) -> Array:
    """`[lags, channels]`, from lag 1 and about zero, so that a bias counts."""
    limit = _OUTLIER * np.abs(values).mean((0, 1))
    values = np.clip(values, -limit, limit)
    products = [(values[:, lag:] * values[:, :-lag]).mean((0, 1)) for lag in range(1, min(lags + 1, values.shape[1]))]
    return np.reshape(products, (-1, values.shape[2])) / ((values**2).mean((0, 1)) + 1e-300)
