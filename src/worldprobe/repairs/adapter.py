"""A linear adapter on the observations, fitted with the model frozen.

A refit of `predict` makes up for any invertible fault of the encoder, and so would blame the dynamics for it. The
adapter competes with it. It reads no latent, so it works at any latent width.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import arrays, nests, thresholds
from worldprobe.core.arrays import Array, OnDevice
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.progress import announce
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Misfit, Windows
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.gradients import gradients
from worldprobe.repairs.base import Family, Fix, Names
from worldprobe.repairs.observations import converting

_MOST_CHANNELS = 48
_ROUNDS = 6
_REMEMBERED = 3
_NUDGE = 0.02
_DAMPINGS = (0.01, 0.3, 5.0)


@dataclass(frozen=True, repr=False)
class Adapter(Fix):
    """The flat observation x becomes `x @ matrix + offset` on its way into `observe`."""

    check: ClassVar[str] = "adapter"
    layer: ClassVar[int] = 6
    matrix: Sequence[Sequence[float]]
    offset: Sequence[float]

    @property
    def component(self) -> Component:
        return Component.PERCEPTION

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_AN_ADAPTER

    def parts(self, model: WorldModel) -> dict[str, Any]:
        matrix, offset = OnDevice(np.array(self.matrix)), OnDevice(np.array(self.offset))

        def convert(seen: Nest) -> Nest:
            flat = nests.side_by_side(leaves := nests.leaves(seen))
            return nests.with_leaves(seen, nests.apart(flat @ matrix.like(flat) + offset.like(flat), leaves))

        return converting(model, convert, None)

    def words(self, names: Names) -> tuple[str, str]:
        remedy = (
            "Compare what observe receives with what it was trained on. As a stopgap, pass observations through "
            "this linear adapter."
        )
        return "The encoder misreads its observations.", remedy


class _Fit:
    """Gauss-Newton on a change of the identity, in standardised units."""

    def __init__(self, windows: Windows, model: WorldModel, rng: np.random.Generator) -> None:
        self.windows, self.model, self.rng = windows, model, rng
        self.raw = windows.flat_seen
        self.mean, self.scale = self.raw.mean((0, 1)), np.where(self.raw.std((0, 1)) > 0, self.raw.std((0, 1)), 1.0)
        self.inputs = np.concatenate([(self.raw - self.mean) / self.scale, np.ones((*self.raw.shape[:2], 1))], 2)
        # Slopes are taken over only the last steps of a memory. The fit is still judged on all of them.
        self.steps = range(max(0, windows.lead - _REMEMBERED * windows.memory), len(self.raw))

    def misfit(self, seen: Array) -> Misfit:
        return self.windows.misfit_on(self.model, seen)

    def seen(self, change: Array) -> Array:
        return np.asarray(self.raw + self.inputs @ change * self.scale)

    def _by_weight(self, slope: Array) -> Array:
        return np.asarray(np.einsum("swi,swc->wic", self.inputs, slope * self.scale).reshape(slope.shape[1], -1))

    def normal_equations(self, seen: Array, here: Misfit) -> tuple[Array, Array]:
        """By the chain rule from the slope of each observation, which takes fewer calls than one for each weight."""
        if found := gradients(self.windows, self.model, seen, here):
            return found.normal_equations(self._by_weight)
        slopes = np.zeros((*here.residuals.shape, self.inputs.shape[2], len(self.scale)), np.float32)
        for step in self.steps:
            for channel, scale in enumerate(self.scale):
                # Some measures are centred, and would not see a nudge that every window shares.
                nudges = _NUDGE * self.rng.choice([-1, 1], len(seen[step]))
                nudged = seen.copy()
                nudged[step, :, channel] += nudges * scale
                slope = (self.misfit(nudged).residuals - here.residuals) * here.weights / nudges[:, None, None]
                slopes[..., channel] += slope[..., None] * self.inputs[step][:, None, None]
        flat = slopes.reshape(here.residuals.size, -1)
        return flat.T @ (here.residuals * here.weights).ravel().astype(np.float32), flat.T @ flat

    def best_change(self) -> Array:
        change = np.zeros((self.inputs.shape[2], len(self.scale)))
        here = start = self.misfit(self.raw)
        for done in range(_ROUNDS):
            announce("Fitting an adapter", done / _ROUNDS)
            pull, curvature = self.normal_equations(self.seen(change), here)
            ridge = np.diag(curvature.diagonal() + 0.1 * curvature.diagonal().mean() + 1e-9)
            options = [change - np.linalg.solve(curvature + d * ridge, pull).reshape(change.shape) for d in _DAMPINGS]
            misfit, option = min(((self.misfit(self.seen(o)), o) for o in options), key=lambda pair: pair[0].loss)
            gained = here.loss - misfit.loss
            if gained > 0:
                change, here = option, misfit
            if gained < thresholds.WORTH_RACING or (done and not here.clearly_beats(start)):
                break
        return change


def fit_adapter(case: Case, model: WorldModel) -> Adapter | None:
    """For a variant of the case's model. None for pictures, and for observations that are wide or not real numbers."""
    if case.halves is None or (windows := case.halves.train).pooled or windows.values.shape[1] > _MOST_CHANNELS:
        return None
    if not all(map(arrays.is_float, nests.leaves(windows.seen[0]))):
        return None
    with case.running():
        fit = _Fit(windows, model, case.seed("adapter").generator("nudges"))
        change = fit.best_change() * fit.scale
    weights = change[:-1] / fit.scale[:, None]
    matrix, offset = np.eye(len(weights)) + weights, change[-1] - fit.mean @ weights
    rounded = np.vectorize(lambda number: float(f"{number:.3g}"))
    return Adapter(rounded(matrix).tolist(), rounded(offset).tolist())


def _propose(case: Case) -> Iterator[Fix]:
    if case.suspects - {Component.PLANNER} and (fix := fit_adapter(case, case.subject.model)) and fix.support(case):
        yield fix


FAMILY = Family("adapter", _propose, (Need.ENCODER, Need.ENOUGH_DATA))
