"""Least squares that outliers do not decide, with intervals from leaving out one group of rows at a time."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import special

from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate

KNEE = 3.0
"""In deviations of the residuals. Beyond it the loss grows as a line, as SciPy's soft_l1 does."""
_REWEIGHTINGS = 4


def loss(residuals: Array) -> Array:
    return np.asarray(2 * KNEE**2 * (np.sqrt(1 + (residuals / KNEE) ** 2) - 1))


def _trust(residuals: Array) -> Array:
    return np.asarray(1 / np.sqrt(1 + (residuals / KNEE) ** 2))


@dataclass(frozen=True, eq=False)
class Linearised:
    """A fit at its best `weights`: residuals `[rows]` of about unit size, and their `slopes`, `[rows, weights]`."""

    weights: Array
    residuals: Array
    slopes: Array

    @cached_property
    def _trusted(self) -> Array:
        return _trust(self.residuals)

    def by_group(self, groups: Array, reweighted: bool = False) -> tuple[Array, Array]:
        """Each group's gradient and curvature of half the loss. The `groups` count from 0, and are sorted.

        The `reweighted` curvature is that of a bound on the loss, so a long step by it does not overshoot.
        """
        edges = np.flatnonzero(np.diff(groups)) + 1
        pulls = np.add.reduceat(self.slopes * (self._trusted * self.residuals)[:, None], [0, *edges])
        bent = np.split(self.slopes * self._trusted[:, None] ** (0.5 if reweighted else 1.5), edges)
        return pulls, np.stack([part.T @ part for part in bent])

    def moved(self, shift: Array) -> "Linearised":
        return Linearised(self.weights + shift, self.residuals + self.slopes @ shift, self.slopes)

    def compute_newton_step(self) -> Array:
        """Return the shift of the weights that minimises the reweighted quadratic loss."""
        (gradient,), (hessian,) = self.by_group(np.zeros(len(self.residuals), int), reweighted=True)
        return np.asarray(np.linalg.solve(hessian + np.diag(1e-10 * hessian.diagonal() + 1e-300), -gradient))

    def own_shifts(self, groups: Array) -> Array:
        """`[groups, weights]`: where each group alone would move the weights, as far as it tells."""
        pulls, curvatures = self.by_group(groups, reweighted=True)
        return np.asarray(np.linalg.solve(curvatures + 1e-3 * curvatures.mean(0), -pulls[..., None])[..., 0])

    def shifts(self, groups: Array) -> Array:
        """`[groups, weights]`: how the weights move when each group is left out."""
        pulls, curvatures = self.by_group(groups)
        total = curvatures.sum(0)
        rest = total - curvatures + np.diag(1e-10 * total.diagonal() + 1e-300)
        return np.asarray(np.linalg.solve(rest, (pulls - pulls.sum(0))[..., None])[..., 0])

    def held_out(self, groups: Array) -> Array:
        """Each residual, had its group been left out."""
        return np.asarray(self.residuals + (self.slopes * self.shifts(groups)[groups]).sum(1))

    def estimates(self, groups: Array, alpha: float) -> list[Estimate]:
        """With jackknife intervals."""
        shifts = self.shifts(groups)
        count = len(shifts)
        radii = -special.stdtrit(count - 1, alpha / 2) * np.sqrt((count - 1) / count * (shifts**2).sum(0))
        pairs = zip(self.weights.tolist(), radii.tolist(), strict=True)
        return [Estimate(value, value - radius, value + radius, count, alpha) for value, radius in pairs]


def solve(inputs: Array, targets: Array) -> Linearised:
    """A linear fit under the same loss."""
    trust, norms = np.ones(len(targets)), np.linalg.norm(inputs, axis=0) + 1e-300
    inputs = inputs / norms
    for _ in range(_REWEIGHTINGS):
        weighted = inputs.T * trust
        weights = np.linalg.solve(weighted @ inputs + 1e-12 * np.eye(len(norms)), weighted @ targets)
        left = inputs @ weights - targets
        size = np.abs(left).mean() + 1e-300
        trust = _trust(left / size)
    return Linearised(weights / norms, left / size, inputs * norms / size)
