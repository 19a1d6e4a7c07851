"""Ridge, logistic and small-network regression, with preprocessing taken from the training rows alone."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from worldprobe.core.arrays import Array, OnDevice, Tensor
from worldprobe.fitting.networks import Adam, Network, activations


@dataclass(frozen=True, eq=False)
class Scaler:
    mean: Array
    scale: Array

    @staticmethod
    def fit(values: Array) -> "Scaler":
        return Scaler.of(values.mean(0), values.std(0))

    @staticmethod
    def of(mean: Array, deviation: Array) -> "Scaler":
        """Standardise columns. One that is constant up to rounding is only centred."""
        return Scaler(mean, np.where(deviation > 1e-7 * np.abs(mean) + 1e-30, deviation, 1.0))

    def __call__(self, values: Array) -> Array:
        return np.asarray((values - self.mean) / self.scale)


@dataclass(frozen=True, eq=False)
class Linear:
    weights: Array
    bias: Array

    def __call__(self, inputs: Array) -> Array:
        return np.asarray(inputs @ self.weights + self.bias)


class Ridge:
    """Ridge on standardised inputs with a free intercept, from batches of (inputs, targets).

    It keeps only second moments, and one eigendecomposition serves every target, penalty and shuffle.
    """

    def __init__(self, batches: Iterable[tuple[Array, Array]], standardise: bool = True) -> None:
        count, moments = 0, list[Array]()
        for inputs, targets in batches:
            if not count:
                shift = inputs.mean(0, dtype=np.float64)  # near the mean, so that the moments lose no precision
            shifted = inputs - shift
            found = [shifted.sum(0), targets.sum(0), shifted.T @ shifted, shifted.T @ targets]
            moments = [total + part for total, part in zip(moments, found, strict=True)] if count else found
            count += len(inputs)
        offset, self._centre = moments[0] / count, moments[1] / count
        gram, cross = moments[2] - count * np.outer(offset, offset), moments[3] - np.outer(offset, moments[1])
        deviation = np.sqrt(np.maximum(gram.diagonal(), 0) / count) if standardise else np.ones(len(gram))
        self.scaler = Scaler.of(shift + offset, deviation)
        scale = self.scaler.scale[:, None]
        spectrum, basis = np.linalg.eigh(gram / scale / scale.T)
        self._spectrum, self._basis = np.maximum(spectrum, 0)[:, None], basis / scale
        self._projected = self._basis.T @ cross

    def fit(self, penalty: float | Array, targets: slice = np.s_[:]) -> Linear:
        """The penalty may be one number per target."""
        weights = self._basis @ (self._projected[:, targets] / (self._spectrum + penalty))
        return Linear(weights, self._centre[targets] - self.scaler.mean @ weights)


def fit_linear(inputs: Array, targets: Array) -> Linear:
    """Least squares, with a penalty that grows as rows get scarce."""
    return Ridge([(inputs, targets)]).fit(1e-3 + inputs.shape[1] ** 2 / len(inputs) * 0.1)


def squared_residuals(inputs: Array, targets: Array) -> Array:
    """Of `fit_linear`, on the rows that it is fitted to."""
    return np.asarray((targets - fit_linear(inputs, targets)(inputs)) ** 2)


def fit_logistic(inputs: Array, classes: Array, penalty: float, tolerance: float = 1e-5) -> Linear:
    """The logits of multinomial regression on one-hot `classes`: log loss plus `penalty / 2 * |w|^2`."""
    from scipy import optimize

    design, shape = np.column_stack([inputs, np.ones(len(inputs))]), (inputs.shape[1] + 1, classes.shape[1])

    def objective(flat: Array) -> tuple[float, Array]:
        weights = flat.reshape(shape)
        logs, penalised = special.log_softmax(design @ weights, axis=1), np.vstack([weights[:-1], 0 * weights[-1]])
        loss = penalty / 2 * np.sum(penalised**2) - np.sum(classes * logs)
        return loss / len(design), (design.T @ (np.exp(logs) - classes) + penalty * penalised).ravel() / len(design)

    options = {"gtol": tolerance, "ftol": 0.0, "maxiter": 300}
    best = optimize.minimize(objective, np.zeros(shape).ravel(), jac=True, method="L-BFGS-B", options=options)
    return Linear(best.x.reshape(shape)[:-1], best.x.reshape(shape)[-1])


@dataclass(frozen=True, eq=False)
class Nonlinear:
    """A linear fit plus a network on what it leaves."""

    linear: Linear
    scaler: Scaler
    network: Network
    size: Array

    def __call__(self, inputs: Tensor) -> Tensor:
        """In single precision it runs wherever the inputs are, since planners call it millions of times."""
        if isinstance(inputs, np.ndarray) and inputs.dtype != np.float32:
            return self.linear(inputs) + self.network(self.scaler(inputs)) * self.size
        mean, scale, weights, bias, size, *layers = (part.like(inputs) for part in self._single)
        scaled = (inputs - mean) * scale
        return scaled @ weights + bias + activations(layers, scaled)[-1] * size

    @cached_property
    def _single(self) -> list[OnDevice]:
        mean, scale = self.scaler.mean, self.scaler.scale
        parts = (mean, 1 / scale, self.linear.weights * scale[:, None], self.linear(mean), self.size)
        return [OnDevice(part) for part in (*parts, *self.network.weights)]


def fit_network(
    inputs: Array, targets: Array, rng: np.random.Generator, steps: int = 1200, hidden: int = 48
) -> Nonlinear:
    """Fit `[N, K]` targets by a linear map plus a two-layer network."""
    inputs, targets = inputs.astype(np.float64), targets.astype(np.float64)
    linear, scaler = fit_linear(inputs, targets), Scaler.fit(inputs)
    left = targets - linear(inputs)
    size = left.std(0)
    x, y = scaler(inputs).astype(np.float32), (left / np.maximum(size, 1e-30)).astype(np.float32)
    network = Network.random([x.shape[1], hidden, hidden, y.shape[1]], rng, last_gain=0.1)
    batch = min(128, len(x))
    steps = min(steps, 60 * len(x) // batch)  # few rows would be memorised
    optimiser = Adam([network], steps, rate=0.01)
    for rows in rng.integers(len(x), size=(steps, batch)):
        layers = network.activations(x[rows])
        network.accumulate(layers, np.clip(layers[-1] - y[rows], -3, 3) / batch, optimiser.gradients[network])
        optimiser.step()
    return Nonlinear(linear, scaler, network, size)


def r_squared(predicted: Array, actual: Array) -> Array:
    """Share of each column's variance explained; NaN for a constant column."""
    spread = ((actual - actual.mean(0)) ** 2).sum(0)
    varies = spread > 1e-20 * (actual**2).sum(0)
    return np.where(varies, 1 - ((predicted - actual) ** 2).sum(0) / np.where(varies, spread, 1.0), np.nan)
