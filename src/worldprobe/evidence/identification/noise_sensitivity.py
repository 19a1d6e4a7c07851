"""How fitted parameters vary over the range of action noise that the logs allow."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.stats import ALPHA, Estimate
from worldprobe.evidence.identification.action_noise import NEGLIGIBLE_FRACTION, ActionNoise
from worldprobe.evidence.identification.fits import Fitted
from worldprobe.evidence.identification.tracking import Values


@dataclass(frozen=True, eq=False)
class NoiseSensitivity:
    """Attributes:
    fractions: The noise fractions at which `fit` was made.
    fraction_changes: `[refits, actions]`. Each row moves one action's fraction to one end of its range.
    value_changes: `[refits, fit.free]`, the resulting change in each fitted value.
    """

    fit: Fitted
    fractions: Array
    fraction_changes: Array
    value_changes: Array

    @staticmethod
    def from_refits(
        fit: Fitted, noise: ActionNoise | None, fractions: Array, scales: Mapping[str, float]
    ) -> "NoiseSensitivity":
        fraction_changes, value_changes, tracker = [], [], fit.criterion.tracker
        if noise is not None:
            for change in (*np.diag(noise.low - fractions), *np.diag(noise.high - fractions)):
                if np.abs(change).max() >= NEGLIGIBLE_FRACTION:
                    calibrated = tracker.at({}, noise.calibrate_actions(tracker.windows, fractions + change))
                    criterion = fit.criterion.rebuild(calibrated)
                    refit = criterion.fit(fit.values, {name: scales[name] for name in fit.free})
                    fraction_changes.append(change)
                    value_changes.append([refit.values[name] - fit.values[name] for name in fit.free])
        count = len(value_changes)
        return NoiseSensitivity(
            fit,
            fractions,
            np.reshape(fraction_changes, (count, len(fractions))),
            np.reshape(value_changes, (count, len(fit.free))),
        )

    def compute_estimates(self) -> dict[str, Estimate]:
        """Return the fit's intervals, widened to cover every allowed level of noise."""
        decreases, increases = np.minimum(self.value_changes, 0).sum(0), np.maximum(self.value_changes, 0).sum(0)
        rows = zip(self.fit.estimates(ALPHA).items(), decreases.tolist(), increases.tolist(), strict=True)
        return {
            name: replace(estimate, low=estimate.low + decrease, high=estimate.high + increase)
            for (name, estimate), decrease, increase in rows
        }

    def find_noisy_actions(self, name: str, margin: float) -> list[int]:
        """Return the actions with the most influence on parameter `name`, if noise can move it by over `margin`."""
        if name not in self.fit.free:
            return []
        by_action = np.abs(self.value_changes[:, self.fit.free.index(name)]) @ (self.fraction_changes != 0)
        return np.flatnonzero(by_action >= by_action.mean()).tolist() if by_action.sum() > margin else []

    def solve_for_fractions(self, targets: Values, scales: Mapping[str, float]) -> Array:
        """Return the allowed noise fractions that bring the fitted values nearest to `targets`."""
        from scipy import optimize

        units = np.array([scales[name] for name in targets])
        changes = self.value_changes[:, [self.fit.free.index(name) for name in targets]] / units
        gaps = np.array([value - self.fit.values[name] for name, value in targets.items()]) / units
        return np.asarray(self.fractions + optimize.lsq_linear(changes.T, gaps, (0, 1)).x @ self.fraction_changes)
