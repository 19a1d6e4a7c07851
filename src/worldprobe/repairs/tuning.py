"""Fitting the numbers in a set of fixes, and dropping the ones that are not needed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.model import WorldModel
from worldprobe.evidence.agreement import Misfit, Windows
from worldprobe.evidence.gradients import Gradients, gradients
from worldprobe.repairs.base import Fix, Knob, apply_all, in_layers
from worldprobe.repairs.units import known_gain

_NUDGE = 0.01
_DAMPINGS = (1e-4, 0.1, 3.0)
_FEW_KNOBS, _MANY_KNOBS = 5, 16
_WORTH_GRADIENTS = 12
_PATIENCE = 3


@dataclass(frozen=True, eq=False)
class Guess:
    """At most one fix of each kind, and how well the model then fits."""

    windows: Windows
    fixes: tuple[Fix, ...] = ()

    @cached_property
    def misfit(self) -> Misfit:
        return self.windows.misfit(self._model)

    @property
    def _model(self) -> WorldModel:
        return apply_all([fix for fix in self.fixes if fix.complexity], self.windows.model)

    @property
    def cost(self) -> float:
        """Loss plus the price of the fixes, which rises with what there is to explain."""
        explained = self.windows.intact.loss - self.misfit.loss
        price = float(np.clip(thresholds.PRICE_SHARE * explained, *thresholds.PRICE_OF_A_MISTAKE))
        return self.misfit.loss + price * sum(fix.complexity for fix in self.fixes)

    def get(self, kind: type[Fix]) -> Any:
        return next((fix for fix in self.fixes if type(fix) is kind), None)

    def having(self, fix: Fix) -> "Guess":
        fixes = [fix, *(other for other in self.fixes if type(other) is not type(fix))]
        return Guess(self.windows, in_layers(fixes))

    def lacking(self, kind: type[Fix]) -> "Guess":
        return Guess(self.windows, tuple(fix for fix in self.fixes if type(fix) is not kind))

    def value(self, knob: Knob) -> float:
        return float(self.get(knob.kind).number(knob))

    def turned(self, knob: Knob, value: float) -> "Guess":
        fix = self.get(knob.kind)
        if knob.neutral and abs(value) > thresholds.LARGEST_GAIN:
            return self
        new: Any = float(value)
        if knob.channel is not None:
            new = {c: v for c, v in (getattr(fix, knob.field) | {knob.channel: new}).items() if v != knob.neutral}
        return self.having(replace(fix, **{knob.field: new}))

    @property
    def knobs(self) -> list[Knob]:
        """The numbers that are away from neutral."""
        return [knob for fix in self.fixes for knob in fix.knobs]

    def spread(self, knob: Knob) -> float:
        """The deviation of the values that an offset is added to."""
        return float(self.get(knob.kind).signal(knob, self.windows).std()) or 1.0

    def moved(self, knobs: Sequence[Knob], steps: Sequence[float] | Array) -> "Guess":
        """Gains move in proportion, and offsets in deviations."""
        guess = self
        for knob, step in zip(knobs, np.clip(steps, -2, 2), strict=True):
            now = self.value(knob)
            guess = guess.turned(knob, now * np.exp(step) if knob.neutral else now + step * self.spread(knob))
        return guess

    @cached_property
    def _gradients(self) -> Gradients | None:
        return gradients(self.windows, self._model, self.windows.flat_seen, self.misfit)

    def normal_equations(self, knobs: Sequence[Knob], among: int = 0) -> tuple[Array, Array]:
        """The pull and the curvature of Gauss-Newton, for steps as `moved` takes them.

        `among` is how many knobs will be asked about in all. For more than a few, the model's gradients are cheaper.
        """
        moves = [self.get(knob.kind).moves_observations(knob, self.windows) for knob in knobs]
        if max(among, len(knobs)) > _WORTH_GRADIENTS and None not in moves and self._gradients:
            return self._gradients.normal_equations(
                lambda slope: np.column_stack([(slope[..., channel] * rate).sum(0) for channel, rate in moves])
            )
        here, weights = self.misfit.residuals, self.misfit.weights
        slopes = np.column_stack(
            [((self.moved([knob], [_NUDGE]).misfit.residuals - here) * weights).ravel() / _NUDGE for knob in knobs]
        )
        return slopes.T @ (here * weights).ravel(), slopes.T @ slopes


def best(guesses: Iterator[Guess] | Sequence[Guess]) -> Guess:
    return min(guesses, key=lambda guess: guess.cost)


def _stepped(guess: Guess, knobs: Sequence[Knob]) -> Guess:
    """One step of damped Gauss-Newton. Far from the fit such steps fall short, so a long one is tried too."""
    pull, curvature = guess.normal_equations(knobs)
    for damping in _DAMPINGS:
        step = -np.linalg.solve(curvature + np.diag(damping * curvature.diagonal() + 1e-3), pull)
        if (moved := guess.moved(knobs, step)).misfit.loss < guess.misfit.loss:
            longer = [guess.moved(knobs, factor * step) for factor in (2, 4) if len(knobs) > _MANY_KNOBS]
            return min([moved, *longer], key=lambda option: option.misfit.loss)
    return guess


def polish(guess: Guess, knobs: Sequence[Knob] | None = None, rounds: int = 8) -> Guess:
    """Tune the given knobs; by default, those in use.

    Many knobs are dear, and can shave any model's errors. They go on only while they take clear steps or, for
    longer, once they have halved some error.
    """
    knobs = guess.knobs if knobs is None else knobs
    many = len(knobs) > _MANY_KNOBS
    for done in range(rounds * _PATIENCE if knobs else 0):
        before, guess = guess, _stepped(guess, knobs)
        gained = before.misfit.loss - guess.misfit.loss
        halved = (guess.misfit.errors < thresholds.IMPROVED * guess.windows.intact.errors).any()
        if many and halved and gained > thresholds.WORTH_PATIENCE:
            continue
        if gained < thresholds.WORTH_TUNING or done + 1 >= rounds:
            break
        if many and not guess.misfit.clearly_beats(before.misfit):
            break
    return guess


def _simpler(guess: Guess) -> Iterator[Guess]:
    for fix in guess.fixes:
        yield guess.lacking(type(fix))
        yield from map(guess.having, fix.simpler())


def _without(guess: Guess, knob: Knob) -> Guess:
    return guess.turned(knob, knob.neutral)


def prune(guess: Guess) -> Guess:
    """The simplest guess nearby that costs no more, with its numbers rounded as a report shows them."""
    while guess.fixes:
        count = len(guess.knobs)
        for knob in sorted(guess.knobs, key=lambda knob: _without(guess, knob).cost):
            guess = best([_without(guess, knob), guess])
        guess = polish(guess) if len(guess.knobs) < count else guess
        # Dropping one number may need the others to move.
        options = [*_simpler(guess), *([_without(guess, knob) for knob in guess.knobs] if count <= _FEW_KNOBS else [])]
        simpler = best([polish(option, rounds=3) for option in options])
        if simpler.cost < guess.cost - 1e-9:
            guess = polish(simpler)
        elif len(guess.knobs) == count:
            break
    for fix in guess.fixes:
        forms = [guess.having(form) for form in fix.forms()]
        guess = next(form for form in forms if form.cost <= best(forms).cost + 5 * thresholds.WORTH_TUNING)
    for knob in guess.knobs:
        guess = _rounded(guess, knob)
    for fix in guess.fixes:
        guess = best([guess.having(fix.tied()), guess])
    # A channel that matters little shows that it shares a group's mistake only once the others are mended.
    for kind in map(type, guess.fixes):
        while (wider := best([guess, *map(guess.having, guess.get(kind).extended(guess.windows))])) is not guess:
            guess = wider
    return Guess(guess.windows, tuple(fix for fix in guess.fixes if fix.complexity))


def _rounded(guess: Guess, knob: Knob) -> Guess:
    value = guess.value(knob)
    near_a_sign = knob.neutral and abs(value + 1) < thresholds.NEAR_A_SIGN
    if near_a_sign and (negated := guess.turned(knob, -1.0)).cost < guess.cost + thresholds.WORTH_RACING:
        return negated
    known = known_gain(value, thresholds.SLIGHT_GAIN) if knob.field.startswith("gain") else None
    if known and (converted := guess.turned(knob, known)).cost < guess.cost + 5 * thresholds.WORTH_TUNING:
        return converted
    roundings = (guess.turned(knob, float(f"{value:.{digits}g}")) for digits in (1, 2, 3, 4, 6))
    return next((option for option in roundings if option.cost <= guess.cost + thresholds.WORTH_TUNING), guess)
