"""A top-k sparse autoencoder (Makhzani and Frey, 2013; Gao et al., 2024)."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from worldprobe.core import arrays
from worldprobe.core.arrays import Array, OnDevice, Tensor
from worldprobe.core.progress import announce
from worldprobe.fitting.networks import Adam, Network

_BATCH, _ENCODE_BATCH = 256, 4096
_RATE = 0.1
"""Over the square root of the width, which is the size of a direction's entries."""
_REVIVALS = 6
_RARE = 0.05
"""Of the usual feature's rate of firing."""
_TWINS = 0.95
"""Two features whose directions have this cosine are one."""


def _strongest(drive: Tensor, k: int) -> Tensor:
    return drive * ((drive >= arrays.kth_largest(drive, k)) & (drive > 0))


@dataclass(frozen=True, eq=False)
class Autoencoder:
    """Values are about `encode(values) @ directions + centre`, and `directions` are unit rows.

    `gains` multiply the amounts after the top `k` are selected.
    """

    encoder: Array
    bias: Array
    directions: Array
    centre: Array
    k: int
    gains: Array

    @cached_property
    def _weights(self) -> list[OnDevice]:
        return [OnDevice(part) for part in (self.encoder, self.bias, self.directions, self.centre, self.gains)]

    def encode(self, values: Tensor) -> Tensor:
        """Each feature's amount, wherever the values are. At most `k` are above zero."""
        encoder, bias, _, _, gains = (part.like(values) for part in self._weights)
        return _strongest(values @ encoder + bias, self.k) * gains

    def __call__(self, values: Tensor) -> Tensor:
        _, _, directions, centre, _ = (part.like(values) for part in self._weights)
        return self.encode(values) @ directions + centre

    def only(self, features: Array) -> "Autoencoder":
        """With some of its features, in that order."""
        return replace(
            self,
            encoder=self.encoder[:, features],
            bias=self.bias[features],
            directions=self.directions[features],
            gains=self.gains[features],
        )

    def compute_power(self, values: Array) -> Array:
        """Return each feature's sum of squared amounts over the rows of `values`."""
        batches = np.array_split(values, 1 + len(values) // _ENCODE_BATCH)
        return np.asarray(sum((self.encode(batch) ** 2).sum(0) for batch in batches))

    def change_coordinates(self, forward: Array, inverse: Array, mean: Array) -> "Autoencoder":
        """Return the equivalent autoencoder for `x`, where this one was fitted to `x @ forward`.

        `inverse` maps back, and `mean` supplies the components of `x` that `forward` drops.
        """
        directions, centre = self.directions @ inverse, mean + (self.centre - mean @ forward) @ inverse
        norms = np.linalg.norm(directions, axis=1)
        encoder = forward @ self.encoder
        return Autoencoder(encoder, self.bias, directions / norms[:, None], centre, self.k, self.gains * norms)


def _unit(rows: Array) -> Array:
    return np.asarray(rows / (np.linalg.norm(rows, axis=1, keepdims=True) + 1e-12))


def _revive(weights: list[Array], firings: Array, missed: Array) -> None:
    """Point each feature that is dead, or another's twin, at a sample that is badly reconstructed."""
    encoder, bias, directions, _ = weights
    alike = (directions @ directions.T > _TWINS) & (firings[:, None] < firings)
    idle = np.flatnonzero((firings <= _RARE * firings.mean()) | alike.any(1))
    worst = missed[np.argsort(-(missed**2).sum(1))[: min(len(idle), len(missed) // 4)]]
    idle = idle[: len(worst)]
    directions[idle] = _unit(worst)
    encoder[:, idle], bias[idle] = 0.5 * directions[idle].T, 0


def fit_autoencoder(values: Array, features: int, k: int, steps: int, rng: np.random.Generator) -> Autoencoder:
    mean = values.mean(0)
    scale = float(np.sqrt(((values - mean) ** 2).sum(1).mean()))
    inputs = ((values - mean) / scale).astype(np.float32)
    width = inputs.shape[1]
    first = _unit(
        inputs[rng.integers(len(inputs), size=features)] + rng.normal(0, 0.3 / np.sqrt(width), (features, width))
    )
    start = (first.T / np.sqrt(k), np.zeros(features), first, np.zeros(width))
    network = Network([part.astype(np.float32) for part in start])
    optimiser = Adam([network], steps, rate=_RATE / np.sqrt(width))
    encoder, bias, directions, centre = network.weights
    slopes, firings = optimiser.gradients[network], np.zeros(features)
    every = max(1, steps // (_REVIVALS + 3))
    for step, rows in enumerate(rng.integers(len(inputs), size=(steps, _BATCH)), 1):
        batch = inputs[rows]
        amounts = _strongest(batch @ encoder + bias, k)
        error = (amounts @ directions + centre - batch) / _BATCH
        back = (error @ directions.T) * (amounts > 0)
        slopes[0][:], slopes[1][:], slopes[3][:] = batch.T @ back, back.sum(0), error.sum(0)
        along = amounts.T @ error
        slopes[2][:] = along - (along * directions).sum(1, keepdims=True) * directions
        optimiser.step()
        directions[:] = _unit(directions)
        firings += np.count_nonzero(amounts, axis=0)
        if step % every == 0 and step <= every * _REVIVALS:
            announce("Fitting sparse features", step / steps)
            sample = inputs[rng.integers(len(inputs), size=8 * _BATCH)]
            _revive(network.weights, firings, sample - _strongest(sample @ encoder + bias, k) @ directions - centre)
            firings[:] = 0
    encoder, bias, directions, centre = (part.astype(np.float64) for part in network.weights)
    return Autoencoder(encoder, scale * bias - mean @ encoder, directions, mean + scale * centre, k, np.ones(features))
