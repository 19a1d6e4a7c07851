"""The few terms that explain each channel's residual, confirmed on runs that did not choose them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.deadlines import stop_if_late
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.identification.tracking import Tracker
from worldprobe.fitting.kalman import autocorrelation
from worldprobe.fitting.robust import Linearised, solve
from worldprobe.fitting.terms import as_numbers, best_columns, columns_of, library

MOST_CHANNELS = 48
EARLIER_ACTIONS = 4
_MOST_TERMS = 4
_FOLDS = 4
_OUTLIER = 6.0
_RIDGE = 1e-3
_SETTLED = 2
"""Steps after which a filter has forgotten most of the noise in its first frame."""


@dataclass(frozen=True)
class Account:
    """What explains one channel's residual.

    Attributes:
        weights: What must be added of each term, the largest effect first. Empty if no terms are confirmed.
        stable: The terms that most folds chose too. The others have rivals that fit about as well.
        removed, predictable: The share of held-out error that the terms remove, and that a fit with every term does.
        size, predictable_size: How large those corrections are, as shares of the channel's usual change.
        persists: Whether what the terms leave still correlates from step to step.
    """

    weights: Mapping[str, Estimate]
    stable: frozenset[str]
    removed: Estimate
    predictable: Estimate
    size: float
    predictable_size: float
    persists: bool

    @property
    def has_terms(self) -> bool:
        return bool(self.weights) and self.size > thresholds.SLIGHT_RESIDUAL

    @property
    def is_predictable(self) -> bool:
        return is_sure(self.predictable) and self.predictable_size > thresholds.SLIGHT_RESIDUAL

    @property
    def is_whole(self) -> bool:
        """Whether the terms leave only noise, or next to nothing."""
        if self.removed.value < thresholds.NEARLY_ALL * self.predictable.value:
            return False
        return not self.persists or self.removed.value > 1 - thresholds.LEFT_BY_TERMS


def is_sure(removed: Estimate) -> bool:
    return removed.exceeds(thresholds.RESIDUAL_REMOVED) is Verdict.ESTABLISHED


class Explainer:
    """Terms are fitted to the plain residuals, and judged by the filter's innovations, which noise cannot mislead.

    In a term, "x" is the state, "a" the action, and "b" an earlier action less the present one.
    """

    def __init__(self, tracker: Tracker, alpha: float) -> None:
        self.tracker, self.alpha, windows = tracker, alpha, tracker.windows
        wild = tracker.is_wild(tracker.own_residuals)[..., None]
        self.diverged = float(wild.mean())
        self.residuals = tracker.tame_residuals
        self.innovations = np.where(wild, 0, tracker.own_innovations)
        self.scale = np.abs(self.innovations).mean((0, 1)) + tracker.floor
        self._settled = min(_SETTLED, windows.length - 1)
        self._fold = np.repeat(windows.units % _FOLDS, windows.length)
        self._filter = tracker.filter  # the last thing that calls the model

    def actions(self, back: int = 0) -> Array:
        """`[rows, A]`, so many steps before each residual. A run's first action stands for those before it."""
        windows = self.tracker.windows
        data, moves = windows.data, windows.moves.ravel()
        actions = windows.actions[moves - np.minimum(back, data.step[moves])]
        return np.asarray(as_numbers(actions, data.action_space.middle))

    def _variables(self, states: Array) -> dict[str, Array]:
        now = self.actions()
        earlier = [self.actions(back) - now for back in range(1, EARLIER_ACTIONS + 1)]
        return {"x": states.reshape(len(now), -1), "a": now, "b": np.hstack(earlier)}

    @cached_property
    def states(self) -> Array:
        """Each step's start, less the sensor noise that its own residual betrays, which would pass for damping."""
        tracker = self.tracker
        share = self._filter.sensor_variance / ((self.residuals**2).mean((0, 1)) + tracker.floor**2)
        return np.asarray(tracker.before + np.minimum(share, 0.5) * self.residuals)

    @cached_property
    def terms(self) -> list[str]:
        return library(self._variables(self.states), plain="b")

    @cached_property
    def _columns(self) -> Array:
        return columns_of(self.terms, self._variables(self.states))

    @cached_property
    def _causal_columns(self) -> Array:
        """The terms as the filter could have known them before each step."""
        return columns_of(self.terms, self._variables(self.tracker.estimate_states(self.innovations)))

    @cached_property
    def _row_weights(self) -> Array:
        """A run that is far noisier than the others must not choose the terms alone."""
        windows = self.tracker.windows
        runs = np.unique(windows.runs, return_inverse=True)[1]
        sizes = (np.abs(self.residuals) / self.tracker.change).mean((1, 2))
        by_run = stats.sums(sizes, runs) / np.bincount(runs)
        return np.repeat(1 / np.maximum(by_run, np.median(by_run) + 1e-12)[runs], windows.length)

    def _targets(self, channel: int) -> Array:
        return np.asarray(self.residuals[..., channel].ravel() * self._row_weights)

    @cached_property
    def _compressed(self) -> list[Array]:
        """For each fold, a triangle that stands for its rows in any least squares: the terms, then the targets."""
        targets = np.column_stack([self._targets(channel) for channel in range(len(self.scale))])
        limit = _OUTLIER * np.abs(targets).mean(0)
        rows = np.hstack([self._columns * self._row_weights[:, None], np.clip(targets, -limit, limit)])
        return [np.asarray(np.linalg.qr(rows[self._fold == fold], "r")) for fold in range(_FOLDS)]

    def _without(self, fold: int | None, channel: int) -> tuple[Array, Array]:
        rows = np.vstack([part for index, part in enumerate(self._compressed) if index != fold])
        return rows[:, : len(self.terms)], rows[:, [len(self.terms) + channel]]

    def _fitted(self, channel: int, chosen: Sequence[int], rows: Array | slice) -> Linearised:
        inputs = self._columns[:, chosen][rows] * self._row_weights[rows, None]
        return solve(inputs, self._targets(channel)[rows])

    def _held_out(self, channel: int) -> tuple[list[Array], Array, list[list[tuple[int, ...]]]]:
        """Corrections that never saw their own fold: with one term, two and so on, and with all. And the choices."""
        few, every, choices = np.zeros((_MOST_TERMS, len(self._fold))), np.zeros(len(self._fold)), []
        for fold in np.unique(self._fold):
            stop_if_late()
            held, (inputs, targets) = self._fold == fold, self._without(fold, channel)
            columns = self._causal_columns[held]
            choices.append(best_columns(inputs, targets, _MOST_TERMS))
            for count, chosen in enumerate(choices[-1]):
                few[count, held] = columns[:, chosen] @ self._fitted(channel, chosen, ~held).weights
            gram = inputs.T @ inputs
            every[held] = (
                columns @ np.linalg.solve(gram + np.diag(_RIDGE * gram.diagonal() + 1e-30), inputs.T @ targets)[:, 0]
            )
        return list(few[: min(map(len, choices))]), every, choices

    def left_by(self, channel: int, correction: Array) -> Array:
        """The channel's innovations once the correction is added to each prediction, in units of their size."""
        added = np.zeros(self.residuals.shape)
        added[..., channel] = correction.reshape(added.shape[:2])
        left = self.innovations - self._filter.innovations(added)
        return np.asarray(left[:, self._settled :, channel] / self.scale[channel])

    def _removed(self, channel: int, before: Array, after: Array, alpha: float | None = None) -> Estimate:
        old, new = ((self.left_by(channel, correction) ** 2).mean(1) for correction in (before, after))
        return self.tracker.windows.removed(old, new, alpha or self.alpha / len(self.scale))

    def _size(self, channel: int, correction: Array) -> float:
        return float(np.sqrt(np.mean(correction**2)) / self.tracker.motion[channel])

    def account(self, channel: int) -> Account:
        few, every, choices = self._held_out(channel)
        nothing = correction = np.zeros(len(every))
        count, removed = 0, self._removed(channel, nothing, nothing)
        for number, candidate in enumerate(few, 1):
            total = self._removed(channel, nothing, candidate)
            adds = total.value - removed.value > thresholds.WORTH_A_TERM * total.value
            if adds and is_sure(total) and self._removed(channel, correction, candidate, stats.ALPHA).low > 0:
                count, removed, correction = number, total, candidate
        chosen = best_columns(*self._without(None, channel), count)[-1] if count else ()
        stable = [index for index in chosen if np.mean([index in fold[count - 1] for fold in choices]) > 0.5]
        left = self.left_by(channel, correction)[..., None]
        return Account(
            weights=self._weights(channel, chosen),
            stable=frozenset(self.terms[index] for index in stable),
            removed=removed,
            predictable=self._removed(channel, nothing, every),
            size=self._size(channel, correction),
            predictable_size=self._size(channel, every),
            persists=bool(autocorrelation(left, 1).max(initial=0) > thresholds.WHITE_NOISE),
        )

    def _weights(self, channel: int, chosen: Sequence[int]) -> dict[str, Estimate]:
        if not chosen:
            return {}
        windows, fit = self.tracker.windows, self._fitted(channel, chosen, np.s_[:])
        estimates = fit.estimates(np.repeat(windows.units, windows.length), stats.ALPHA)
        effects = np.abs(self._columns[:, chosen] * fit.weights).mean(0)
        return {self.terms[chosen[place]]: estimates[place] for place in np.argsort(-effects)}

    def explained(self, weights: Mapping[str, Estimate]) -> Array:
        """What some terms give at each step."""
        places = list(map(self.terms.index, weights))
        return np.asarray(self._columns[:, places] @ np.array([weight.value for weight in weights.values()]))

    def own_weight(self, channel: int, term: str) -> float:
        """About how much of a term the model's own step has, beside the state, the actions and a constant."""
        plain = [name for name in self.terms if re.fullmatch(r"1|[xa]\d+|(sin|sign)\(x\d+\)", name) and name != term]
        change = self.tracker.gap(self.tracker.after, self.tracker.before) - self.residuals
        inputs = columns_of([term, *plain], self._variables(self.tracker.before))
        return float(solve(inputs, change[..., channel].ravel()).weights[0])

    def refitted(self, effects: Sequence[Array], accounts: Mapping[int, Account], novelty: float) -> Array:
        """How much of each effect on predictions to add, beside those terms of which they cannot mimic that share."""

        def seen(added: Array) -> Array:
            return np.asarray((self._filter.innovations(added) / self.scale)[:, self._settled :].ravel())

        columns, own = list(map(seen, effects)), np.stack(effects, -1)
        for channel, account in accounts.items():
            here = own[:, :, channel].reshape(-1, len(effects))
            for term in account.weights:
                values = self._causal_columns[:, self.terms.index(term)]
                left = values - here @ np.linalg.lstsq(here, values)[0]
                if left @ left > novelty * (values @ values):
                    added = np.zeros(self.residuals.shape)
                    added[..., channel] = values.reshape(added.shape[:2])
                    columns.append(seen(added))
        targets = (self.innovations / self.scale)[:, self._settled :].ravel()
        return solve(np.column_stack(columns), targets).weights[: len(effects)]

    @cached_property
    def accounts(self) -> dict[int, Account]:
        """Of each channel whose error is more than rounding."""
        if len(self.scale) > MOST_CHANNELS:
            return {}
        erring = np.abs(self.residuals).mean((0, 1)) > self.tracker.floor
        return {channel: self.account(channel) for channel in np.flatnonzero(erring).tolist()}

    @cached_property
    def rates(self) -> dict[int, int]:
        """For each channel that is a position, its velocity."""
        tracker, width = self.tracker, len(self.scale)
        moved = tracker.gap(tracker.after[:, -1], tracker.before[:, 0])
        means = (tracker.before + tracker.after).mean(1)
        likeness = np.nan_to_num(np.corrcoef(moved.T, means.T)[:width, width:]) * (1 - np.eye(width))
        rates = {place: int(row.argmax()) for place, row in enumerate(likeness) if row.max() > thresholds.IS_A_RATE}
        # In a driven swing the angle can follow the velocity's change too, but less well than the reverse.
        return {p: v for p, v in rates.items() if rates.get(v) != p or likeness[p, v] > likeness[v, p]}

    @cached_property
    def lasting(self) -> dict[int, float]:
        """The channels whose error is not slight and correlates from step to step, with that correlation."""
        sizes = np.sqrt((self.innovations**2).mean((0, 1))) / self.tracker.motion
        correlations = autocorrelation(self.innovations, 1).sum(0)
        channels = np.flatnonzero((correlations > thresholds.LASTING) & (sizes > thresholds.SLIGHT_RESIDUAL))
        return {int(channel): float(correlations[channel]) for channel in channels}

    @cached_property
    def faulty(self) -> dict[int, Account]:
        """The channels with a systematic error, the worst first. A position that follows its velocity is left out."""
        found = {c: one for c, one in self.accounts.items() if one.has_terms or one.is_predictable}
        own = [channel for channel in found if self.rates.get(channel) not in found] or list(found)
        return {c: found[c] for c in sorted(own, key=lambda c: (not found[c].has_terms, -found[c].size))}
