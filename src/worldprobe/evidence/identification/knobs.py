"""Which parameters the logs can speak of, and which of them have the same effect."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.sparse import csgraph

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.evidence.identification.tracking import Tracker, Values
from worldprobe.results.sections import listed

NUDGE = 0.01
"""Of a parameter's scale. It is large, so that single precision does not blur the differences."""
_TRIAL_SIZES = (1e-6, 1e-3, 1.0)
_EFFECT_OF_A_SCALE = 0.1
"""A parameter that is zero has the scale at which it changes a step by this share."""
_NO_EFFECT = 1e-9
_REPEATS = 0.3
"""An effect on the mean correlates better than this between two draws of a random model."""
_IN_A_GROUP = 0.05
_DIVERGED = 0.5

NO_EFFECT = (
    "It has no effect on predictions from these logs. Check that predict reads it, or log a motion that it acts on."
)
ONLY_SPREAD = "It changes only the spread of predictions, and the fit is to their mean."
DIVERGES = "Changing it by 1% makes the model diverge or raise an exception. If it is a fixed setting, leave it out."


def residuals_or_none(tracker: Tracker, values: Values, draw: int = 0) -> Array | None:
    """None if the model diverges at most steps, or if the user's code refuses the values."""
    try:
        found = tracker.residuals(values, draw)
    except InputError:
        return None
    return None if tracker.is_wild(found).mean() > _DIVERGED else found


def refuse_divergence(tracker: Tracker) -> None:
    """Raise if the model cannot take one step, and name the parameters that another value of would let it."""
    if tracker.is_wild(tracker.own_residuals).mean() <= _DIVERGED:
        return
    cures = []
    for name, value in tracker.runtime.model.parameters.items():
        errors = {}
        for other in {1.0, -value, *(value * 10.0**power for power in (-6, -3, -1, 1, 3, 6))}:
            if (found := residuals_or_none(tracker, {name: other})) is not None:
                errors[other] = np.median(np.abs(found) / tracker.change)
        if errors:
            cures.append(f"{name} = {min(errors, key=errors.__getitem__):g} in place of {value:g}")
    remedy = "Check its equations, and integrate stiff terms in smaller substeps."
    if cures:
        remedy = f"It stays finite with {', or with '.join(cures)}. Correct that, or integrate in smaller substeps."
    elif tracker.runtime.model.parameters:
        remedy = f"No other value of {listed(list(tracker.runtime.model.parameters))} alone mends that. {remedy}"
    raise InputError(f"The model diverges within one step of the logs, to NaN, infinity or huge values. {remedy}")


def _effect(tracker: Tracker, name: str, step: float, draw: int = 0) -> Array | None:
    """How each one-step prediction moves for each unit of a parameter, in usual changes. None if it cannot move."""
    value, ends = tracker.runtime.model.parameters[name], {}
    for other in (value + step, value - step):
        if (found := residuals_or_none(tracker, {name: other}, draw)) is not None:
            ends[other] = found
    if len(ends) == 1:
        ends[value] = tracker.residuals({}, draw)
    if not ends:
        return None
    (first, above), (second, below) = ends.items()
    tame = ~(tracker.is_wild(above) | tracker.is_wild(below))
    return np.asarray((tracker.gap(below, above) * tame[..., None] / tracker.change / (first - second)).ravel())


def _size(effect: Array) -> float:
    return float(np.sqrt(np.mean(effect**2)))


def _scale(tracker: Tracker, name: str) -> float:
    if value := tracker.runtime.model.parameters[name]:
        return abs(value)
    for step in _TRIAL_SIZES:
        if (effect := _effect(tracker, name, step)) is not None and _size(effect) * step > NUDGE**2:
            return _EFFECT_OF_A_SCALE / _size(effect)
    return 1.0


@dataclass(frozen=True, eq=False)
class Knobs:
    """The parameters that move predictions.

    Attributes:
        scales: The size of each, which is that of its declared value unless that is zero.
        effects: `[predictions, parameters]`, for a change of one scale.
        idle: Why each of the others cannot be fitted.
    """

    scales: Mapping[str, float]
    effects: Array
    idle: Mapping[str, str]

    @staticmethod
    def of(tracker: Tracker) -> "Knobs":
        scales, effects, idle = {}, [], {}
        for name in tracker.runtime.model.parameters:
            scale = _scale(tracker, name)
            effect = _effect(tracker, name, NUDGE * scale)
            if effect is None:
                idle[name] = DIVERGES
            elif _size(effect) * scale < _NO_EFFECT:
                idle[name] = NO_EFFECT
            elif tracker.is_random and not _repeats(effect, _effect(tracker, name, NUDGE * scale, draw=1)):
                idle[name] = ONLY_SPREAD
            else:
                scales[name] = scale
                effects.append(effect * scale)
        return Knobs(scales, np.array(effects).T, idle)

    def at(self, tracker: Tracker) -> "Knobs":
        """The same parameters and scales, with their effects at that tracker's values."""
        effects: list[Array] = []
        for name, scale in self.scales.items():
            size = max(abs(tracker.runtime.model.parameters[name]), 0.1 * scale)
            if (effect := _effect(tracker, name, NUDGE * size)) is None or not effect.any():
                effect = np.resize(self.effects[:, len(effects)], tracker.after.size) / scale  # it is stuck there
            effects.append(effect * scale)
        return Knobs(self.scales, np.array(effects).T, self.idle)

    @property
    def names(self) -> list[str]:
        return list(self.scales)

    @cached_property
    def yardsticks(self) -> dict[str, float]:
        """What a parameter's error is a share of: its scale, or less if less would change a whole usual step.

        An ambient temperature that is 5 kelvin off is only 2% off, and may still be most of the motion.
        """
        sizes = np.sqrt((self.effects**2).mean(0))
        return {name: self.scales[name] / max(1.0, size) for name, size in zip(self.names, sizes.tolist(), strict=True)}

    def differing(self, first: Values, second: Values) -> list[str]:
        margins = {name: thresholds.WRONG_PARAMETER * size for name, size in self.yardsticks.items()}
        return [name for name, margin in margins.items() if abs(first[name] - second[name]) > margin]

    @cached_property
    def _unit_effects(self) -> Array:
        """A triangle with the same inner products as the effects, each of length 1."""
        return np.asarray(np.linalg.qr(self.effects / np.linalg.norm(self.effects, axis=0), "r"))

    def independent(self, first: Sequence[str] = ()) -> list[str]:
        """As many as can be fitted together. Those given `first` are preferred, and then the stronger."""
        strongest = [self.names[index] for index in np.argsort(-np.linalg.norm(self.effects, axis=0).round(6))]
        kept: list[str] = []
        for name in dict.fromkeys([*first, *strongest]):
            if self.are_independent([*kept, name]):
                kept.append(name)
        return kept

    def are_independent(self, names: Sequence[str]) -> bool:
        columns = self._unit_effects[:, list(map(self.names.index, names))]
        return bool(np.linalg.svdvals(columns)[-1] > thresholds.SAME_EFFECT_EXACTLY)

    def cancelling(self, tolerance: float) -> Iterator[dict[str, float]]:
        """For each group of parameters whose effects cancel, a change of their values that has no effect."""
        _, sizes, directions = np.linalg.svd(self._unit_effects)
        null = directions[sizes <= tolerance]
        together = null.T @ null
        involved = np.sqrt(together.diagonal()) > _IN_A_GROUP
        _, groups = csgraph.connected_components((np.abs(together) > _IN_A_GROUP**2) & np.outer(involved, involved))
        for group in np.unique(groups[involved]):
            members = np.flatnonzero(groups == group)
            # Any mixture of the directions will do, so long as it leaves no member out.
            mixed = together[np.ix_(members, members)] @ np.pi ** -np.arange(len(members), dtype=float)
            shares = mixed / np.linalg.norm(self.effects[:, members], axis=0)
            shares /= np.abs(shares).max()
            if len(members) > 1:
                names = [self.names[member] for member in members]
                yield {name: float(share * self.scales[name]) for name, share in zip(names, shares, strict=True)}


def _repeats(first: Array, second: Array | None) -> bool:
    return second is not None and bool(first @ second > _REPEATS * np.linalg.norm(first) * np.linalg.norm(second))
