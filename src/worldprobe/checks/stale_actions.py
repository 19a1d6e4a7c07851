"""Are some entries of the logged actions stale copies of the previous step's? This needs no model.

An entry that was really held has its usual effect. A stale copy does not explain the change that follows it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import SEVERITY_ORDER, Component, Verdict
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.experience import Raw, Units, sample_rows
from worldprobe.results.base import Result
from worldprobe.results.sections import Claim, Section, Table, judged, undecided, untested

_MIN_ROWS, _MIN_CONTROL_ROWS, _MAX_ROWS = 20, 50, 10_000
_MAX_LEVELS = 16
"""A component with at most this many values is quantised, so any of its values may repeat by chance."""
_POINT_MASS = 0.05
"""A continuous component that takes one value in this fraction of steps is saturated or idle there."""
_MIN_SIGNAL_TO_NOISE = 100.0
"""The least sum of squared effects, in residual variances. The slope then has a standard error of at most 0.1."""
_MIN_RELATIVE_VARIANCE = 0.1
"""Repeated entries with less unpredictable variance than this, relative to new ones, show only the fit's error."""
_REVERSED_SLOPE = -0.5
"""A change below this multiple of the predicted effect contradicts the action. Saturation only lowers it towards 0."""
_REVERSED_MARGIN = 0.02
"""The margin on the fraction of repeats that are contradicted, beyond `BEYOND_CONTROL` times that of new entries."""
_NEGLIGIBLE_LOSS = 0.1
"""Repeats that surely lack a larger fraction of the usual effect may include stale ones, so nothing is ruled out."""
_QUESTION = "some logged actions are stale copies of the one before"


class RepeatEffect(NamedTuple):
    """Attributes:
    component: The name of an action component, or "" for all components together.
    repeat_fraction: The fraction of steps at which it equals its previous value.
    missing_effect: The fraction of the usual effect that those steps lack.
    excess_reversals: The fraction of those steps whose change opposes the action, less the allowance from new entries.
        It exposes stale copies among many genuine repeats, which dilute `missing_effect`.
    """

    component: str
    repeat_fraction: float
    missing_effect: Estimate
    excess_reversals: Estimate

    def build_claims(self, unit_noun: str) -> Iterator[Claim]:
        subject = f"values of {self.component}" if self.component else "actions"
        for estimate, margin, unit in (
            (self.missing_effect, thresholds.STALE, "of the usual effect is missing"),
            (self.excess_reversals, _REVERSED_MARGIN, "of repeats are contradicted by the next change"),
        ):
            stale_fraction = self.repeat_fraction * min(estimate.value, 1)
            claim = judged(
                "stale-actions",
                Component.DATA,
                estimate,
                margin,
                unit,
                yes=(
                    f"At least {stale_fraction:.1%} of logged {subject} are one step stale: they repeat the one "
                    "before, and do not explain what follows. Copy actions before shifting or storing them, and "
                    "retrain."
                ),
                no="Logged actions that repeat the one before act as the others do.",
                question=_QUESTION,
                units=unit_noun,
            )
            if claim.verdict is Verdict.RULED_OUT and estimate.low > _NEGLIGIBLE_LOSS:
                needs = (
                    "Repeats have a reduced effect, from saturation or stale entries. Log continuous random actions."
                )
                claim = replace(claim, verdict=Verdict.INCONCLUSIVE, summary=undecided(_QUESTION), needs=needs)
            yield claim


@dataclass(frozen=True, repr=False)
class StaleActions(Result):
    """Attributes:
    has_repeats: Whether enough entries repeat the previous step's, away from saturation, to be tested.
    effects: One for each group of components whose effect is clear enough to test.
    """

    has_repeats: bool
    effects: tuple[RepeatEffect, ...] = ()
    unit_noun: str = ""

    def section(self) -> Section:
        if not self.has_repeats:
            summary = "Hardly any logged action repeats the one before in any component, except at its limits."
            return Section("", claims=[Claim("stale-actions", Verdict.RULED_OUT, summary, Component.DATA)])
        if not self.effects:
            needs = "It needs logs in which new actions have a clear effect."
            return Section("", claims=[untested("stale-actions", Component.DATA, _QUESTION, needs)])
        claims = [claim for effect in self.effects for claim in effect.build_claims(self.unit_noun)]
        table = Table(
            "Repeated actions",
            ("component", "fraction of steps", "fraction of the usual effect missing"),
            [(effect.component or "all", effect.repeat_fraction, effect.missing_effect) for effect in self.effects],
        )
        worst_claim = min(claims, key=lambda claim: SEVERITY_ORDER.index(claim.verdict))
        return Section("Stale actions", tables=[table], claims=[worst_claim])


def _find_repeats(logs: Episodes, rows: Array) -> Array:
    """Return `[rows, components]`: which entries equal the previous step's, except at a limit or another point mass."""
    actions = nests.flatten(logs.actions)
    repeats = actions[rows] == actions[rows - 1]
    for component, values in enumerate(actions[rows].T):
        levels, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
        if len(levels) > _MAX_LEVELS and not logs.action_space.discrete:
            is_interior = (values > levels[0]) & (values < levels[-1])
            repeats[:, component] &= is_interior & (counts[indices] < _POINT_MASS * len(rows))
        repeats[:, component] &= len(levels) > 1
    return np.asarray(repeats)


def _index_features(logs: Episodes) -> Array:
    """Return the action component that each column of `Raw.actions` encodes."""
    space = logs.action_space
    widths = np.ravel(space.high - space.low + 1 if space.discrete else np.ones(space.shape)).astype(int)
    return np.repeat(np.arange(len(widths)), widths)


class _EffectFit:
    """A linear fit of `changes` with one set of weights for new action entries and another for repeated ones."""

    def __init__(self, changes: Array, moves: Array, repeats: Array) -> None:
        self._new, self._repeated, self._repeats = moves * ~repeats, moves * repeats, repeats
        inputs = np.hstack([self._new, self._repeated])
        self._weights = np.split(np.linalg.lstsq(inputs, changes)[0], 2)
        self._residuals = changes - inputs @ np.vstack(self._weights)
        # Stale rows have large residuals, so the noise is measured by the median.
        self._noise = np.maximum(1.48 * np.median(np.abs(self._residuals), axis=0), 0.1 * changes.std(0) + 1e-30)
        effects = (moves @ self._weights[0]).var(0)
        self._driven = effects > thresholds.DRIVEN * (effects + self._noise**2)

    def project_changes(self, features: Array, repeated: bool) -> tuple[Array, Array]:
        """Return, by row, the observed effect of `features` times the expected one, and the expected one squared."""
        moves = (self._repeated if repeated else self._new)[:, features]
        expected = moves @ self._weights[0][features] / self._noise * self._driven
        observed = (self._residuals + moves @ self._weights[repeated][features]) / self._noise
        return (expected * observed).sum(1), (expected**2).sum(1)

    def measure_repeats(
        self, features: Array, name: str, units: Units, rows: Array, alpha: float
    ) -> RepeatEffect | None:
        """Return the effect of repeats in the columns `features`, or None if the data cannot show it."""
        is_repeat, is_new = self._repeats[:, features].any(1), ~self._repeats[:, features].all(1)
        if min(is_repeat.sum(), is_new.sum()) < _MIN_ROWS:
            return None
        (product, square), (new_product, new_square) = (self.project_changes(features, flag) for flag in (True, False))
        if new_square.sum() < _MIN_SIGNAL_TO_NOISE or (
            square[is_repeat].mean() < _MIN_RELATIVE_VARIANCE * new_square[is_new].mean()
        ):
            return None
        # Only an effect of at least the typical size, and of two noise deviations, can be contradicted.
        min_square = max(float(np.median(square[is_repeat])) / 2, 4.0)
        reversals = (product < _REVERSED_SLOPE * square) & (square > min_square)
        # Rows without any repeat are the cleaner control, since a stale entry disturbs the other components too.
        is_control = ~self._repeats.any(1)
        is_control |= is_control.sum() < _MIN_CONTROL_ROWS
        control = (new_product < _REVERSED_SLOPE * new_square)[(new_square > min_square) & is_control]
        allowance = thresholds.BEYOND_CONTROL * (control.sum() + 1) / (len(control) + 1) * (square > min_square)
        missing, excess = (
            units.ratio(numerator[is_repeat], denominator[is_repeat], rows[is_repeat], alpha)
            for numerator, denominator in ((square - product, square), (reversals - allowance, is_repeat * 1.0))
        )
        return RepeatEffect(name, float(is_repeat.mean()), missing, excess)


def _measure_stale_actions(case: Case) -> StaleActions:
    logs = case.subject.logs
    assert logs is not None
    raw, units, rng = Raw(logs), Units.of(logs), case.seed("stale actions").generator("rows")
    rows = sample_rows(np.flatnonzero(logs.step > 0), _MAX_ROWS, rng)
    repeats = _find_repeats(logs, rows)
    if repeats.any(1).sum() < _MIN_ROWS:
        return StaleActions(has_repeats=False)
    if (unexplained := raw.unexplained(rows, [0], units, rng)) is None:
        return StaleActions(has_repeats=True)
    (changes, (moves,)), components = unexplained, _index_features(logs)
    fit = _EffectFit(changes, moves, repeats[:, components])
    groups = {"": np.ones(len(components), bool)}
    if not (repeats == repeats[:, :1]).all():
        # A component that is really held would dilute a stale one, so each is also tested alone.
        alone = {name: components == index for index, name in enumerate(logs.action_names) if repeats[:, index].any()}
        groups = alone if len(alone) == 1 else groups | alone
    alpha = case.alpha / (2 * len(groups))
    effects = (fit.measure_repeats(features, name, units, rows, alpha) for name, features in groups.items())
    return StaleActions(True, tuple(filter(None, effects)), units.noun)


CHECK = Check(
    "stale-actions",
    _measure_stale_actions,
    (Need.LOGS, Need.ACTIONS),
    weights={"stale-actions": Weight(Topic.DATA, decisive_from=thresholds.STALE / 2, mistake=True)},
    again=False,
)
