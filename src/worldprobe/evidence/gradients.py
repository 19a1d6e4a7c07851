"""How the misfit answers a change of the observations, by the model's own gradients.

A few backward passes then do the work of one forward pass for each number that a repair may turn.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.model import WorldModel
from worldprobe.evidence.agreement import Misfit, Windows

_PROBES = 6
_NUDGE = 0.003
"""In deviations of each channel."""
_AGREEMENT = 0.25


class Gradients(NamedTuple):
    """With respect to the flat observations, `[steps, windows, channels]`.

    Attributes:
        pull: Of half the weighted sum of squared residuals.
        probes: Of a few random signed sums of the weighted residuals. Their outer products estimate the curvature.
            That treats windows as unrelated, so along a scale that they share it is too high, and steps fall short.
    """

    pull: Array
    probes: Array

    def normal_equations(self, effect: Callable[[Array], Array]) -> tuple[Array, Array]:
        """The pull and the curvature of Gauss-Newton. `effect` turns a gradient into one of `[windows, numbers]`."""
        slopes = np.concatenate([effect(probe) for probe in self.probes])
        return effect(self.pull).sum(0), slopes.T @ slopes / len(self.probes)


def _taken(windows: Windows, model: WorldModel, seen: Array, here: Misfit) -> Gradients | None:
    leaves = nests.leaves(windows.seen[0])

    def residuals(flat: Tensor) -> Tensor:
        steps = [nests.with_leaves(windows.seen[0], nests.apart(step, leaves)) for step in flat]
        return windows.residuals_on_device(model, steps)

    slope = here.weights / np.cosh(here.residuals)  # residuals go through arcsinh
    signs = windows.streams.generator("probes").choice([-1.0, 1.0], (_PROBES, *slope.shape))
    directions = [slope * here.residuals * here.weights, *(slope * signs)]
    windows.tried += _PROBES
    found = windows.runtime.backend.pulled_back(residuals, seen.astype(leaves[0].dtype), directions)
    return Gradients(found[0], found[1:]) if found is not None and np.isfinite(found).all() else None


def _are_true(windows: Windows) -> bool:
    """Whether the gradients match a real nudge. A detached or sampled latent passes none, or a stand-in."""
    seen, here = windows.flat_seen, windows.intact
    if not windows.runtime.backend.keeps_nothing(lambda: windows.misfit_on(windows.model, seen)):
        return False
    if (found := _taken(windows, windows.model, seen, here)) is None:
        return False
    nudge = _NUDGE * seen.std((0, 1)) * np.sign(found.pull)
    up, down = (windows.misfit_on(windows.model, seen + sign * nudge).residuals for sign in (1, -1))
    real, promised = ((up - down) / 2 * here.residuals * here.weights**2).sum(), (found.pull * nudge).sum()
    return bool(promised > 0 and abs(real - promised) < _AGREEMENT * promised)


def gradients(windows: Windows, model: WorldModel, seen: Array, here: Misfit) -> Gradients | None:
    """For a variant of the model whose misfit on `seen` is `here`. None if the model has no true gradients."""
    if windows.has_gradients is None:
        numbers = not windows.pooled and all(map(arrays.is_float, nests.leaves(windows.seen[0])))
        windows.has_gradients = numbers and windows.model.arrays != "numpy" and _are_true(windows)
    return _taken(windows, model, seen, here) if windows.has_gradients else None
