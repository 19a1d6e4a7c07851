"""Estimates with intervals, and the verdicts drawn from them. Arrays in, estimates out."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.thresholds import ALPHA as ALPHA
from worldprobe.core.thresholds import FEWEST_TO_RULE_OUT, MOSTLY_TIED
from worldprobe.core.verdicts import Verdict

_RESAMPLES = 4000
_MOST_TO_RESAMPLE = 2000  # beyond this the bootstrap-t interval is the t interval
_FINEST_TAIL = 0.0025  # the resamples resolve no smaller tail
_ROUNDING = 1e-12
_SPEARMAN = 1.06  # Fieller's factor on the variance of a rank correlation's z
_FINEST = 1e-4  # of a value: more digits than this tell a reader nothing


@dataclass(frozen=True)
class Estimate:
    """A value, its interval at level `1 - alpha`, and the number of independent units behind it.

    Attributes:
        bounded: False if every unit gave the same value and nothing says how far a rare one could lie from it.
            The interval then has no width, and rules nothing out.
    """

    value: float
    low: float
    high: float
    units: int
    alpha: float = ALPHA
    bounded: bool = field(default=True, compare=False)

    def __str__(self) -> str:
        if self.units == 1:
            return f"{self.value:z.3g}"
        return f"{self.rounded(self.value)} [{self.rounded(self.low)}, {self.rounded(self.high)}]"

    @property
    def level(self) -> str:
        """The interval's, as in "95%" or "99.98%"."""
        return level_of(self.alpha)

    def rounded(self, number: float) -> str:
        """`number` to the precision that the interval's width supports."""
        span = self.high - self.low
        if not (math.isfinite(span) and 1e-7 < span < 1e7):
            return f"{number:.3g}"
        return f"{number:z.{max(0, 1 - math.floor(math.log10(max(span, _FINEST * abs(self.value)))))}f}"

    def mapped(self, scale: float = 1.0, shift: float = 0.0) -> "Estimate":
        """The estimate of `scale * quantity + shift`."""
        low, high = sorted((self.low * scale + shift, self.high * scale + shift))
        return replace(self, value=self.value * scale + shift, low=low, high=high)

    @property
    def _within_margin(self) -> Verdict:
        return Verdict.RULED_OUT if self.bounded and self.units >= FEWEST_TO_RULE_OUT else Verdict.INCONCLUSIVE

    def verdict(self, margin: float) -> Verdict:
        """Is there an effect, of either sign, that may matter?"""
        if -margin <= self.low and self.high <= margin:
            return self._within_margin
        return Verdict.ESTABLISHED if self.low > 0 or self.high < 0 else Verdict.INCONCLUSIVE

    def exceeds(self, margin: float) -> Verdict:
        """The verdict on a fault, which is a positive effect.

        Stricter than `verdict`: the estimate itself must pass the margin, so that a trifle measured
        loosely is not called a fault.
        """
        if self.high <= margin:
            return self._within_margin
        return Verdict.ESTABLISHED if self.low > 0 and self.value > margin else Verdict.INCONCLUSIVE

    def units_needed(self, margin: float) -> int:
        """About how many units a fresh run needs to reach a verdict, were the effect as estimated."""
        radius = (self.high - self.low) / 2
        room = max(abs(self.value), margin - abs(self.value))
        if not (math.isfinite(radius) and room > 0):
            return max(FEWEST_TO_RULE_OUT, 4 * self.units)
        # Twice the size at which the interval would just clear: about 80% power.
        needed = max(2 * self.units * (radius / room) ** 2, 2 * self.units, FEWEST_TO_RULE_OUT)
        return int(float(f"{min(needed, 1e9):.2g}"))


def level_of(alpha: float) -> str:
    return "over 99.99%" if alpha < 1e-4 else f"{100 * (1 - alpha):.4g}%"


def mean(values: ArrayLike, alpha: float = ALPHA) -> Estimate:
    """The mean of independent values, within the outer limits of the t and bootstrap-t intervals."""
    sample = np.asarray(values, np.float64)
    if sample.ndim != 1 or not np.isfinite(sample).all():
        raise InputError("An interval needs one finite number per episode. Replace or count the others first.")
    count = len(sample)
    if count < 2:
        return Estimate(float(sample[0]) if count else math.nan, -math.inf, math.inf, count, alpha)
    centre, error = float(sample.mean()), float(sample.std(ddof=1)) / math.sqrt(count)
    if error <= _ROUNDING * abs(centre):
        return Estimate(centre, centre, centre, count, alpha, bounded=False)
    below = above = float(-special.stdtrit(count - 1, alpha / 2))
    if count <= _MOST_TO_RESAMPLE:
        tail = max(alpha / 2, _FINEST_TAIL)
        student = float(-special.stdtrit(count - 1, tail))
        lower, upper = np.quantile(_studentised((sample - centre) / error), [tail, 1 - tail])
        # Further out than the resamples reach, what skew adds to Student's limit grows as Cornish and Fisher give it.
        growth = (2 * below**2 + 1) / (2 * student**2 + 1)
        below += growth * max(float(upper) - student, 0.0)
        above += growth * max(float(-lower) - student, 0.0)
    return Estimate(centre, centre - below * error, centre + above * error, count, alpha)


@lru_cache(maxsize=8)
def _resamples(count: int) -> Array:
    """How often each of `count` values is drawn in each resample."""
    draws = np.random.default_rng(0).integers(count, size=(_RESAMPLES, count)) + count * np.arange(_RESAMPLES)[:, None]
    return np.bincount(draws.ravel(), minlength=draws.size).reshape(draws.shape).astype(np.float32)


def _studentised(scaled: Array) -> Array:
    """Bootstrap t statistics of a sample with mean 0 and standard error 1."""
    count = len(scaled)
    means, squares = (_resamples(count) @ np.column_stack([scaled, scaled**2]).astype(np.float32)).T / count
    # A resample of equal values has no spread; the floor keeps its statistic finite.
    return np.asarray(means / np.sqrt(np.maximum((squares - means**2) / (count - 1), 0.01)), np.float64)


def paired(treated: ArrayLike, control: ArrayLike, alpha: float = ALPHA, *, reach: float = 0.0) -> Estimate:
    """The mean of `treated - control`. Boolean outcomes get an interval for paired proportions.

    An outcome that is not finite counts as the worst one seen in either arm: dropping it would
    favour the broken arm.

    Where most pairs differ by the same amount, a rare kind of episode may be missing from the sample. The interval
    allows for one that differs by `reach`, or by the outcomes' own deviation if that is more.
    """
    first, second = np.asarray(treated), np.asarray(control)
    if first.shape != second.shape or first.ndim != 1:
        raise InputError(f"Paired outcomes need one number per episode each, not {first.shape} and {second.shape}.")
    if first.dtype == bool and second.dtype == bool:
        return _paired_rates(first, second, alpha)
    both = worst_for_missing(np.stack([first, second]))
    differences = both[0] - both[1]
    found = mean(differences, alpha)
    reach = max(reach, float(both.std())) if found.units else 0.0
    if not reach or np.mean(np.abs(differences - np.median(differences)) <= _ROUNDING * reach) <= MOSTLY_TIED:
        return found
    unseen = reach * rate(0, found.units, alpha).high
    low, high = min(found.low, found.value - unseen), max(found.high, found.value + unseen)
    return Estimate(found.value, low, high, found.units, alpha)


def worst_for_missing(outcomes: Array) -> Array:
    finite = np.isfinite(outcomes)
    return np.where(finite, outcomes, outcomes[finite].min() if finite.any() else 0.0).astype(np.float64)


def _paired_rates(first: Array, second: Array, alpha: float) -> Estimate:
    """Bonett and Price's adjusted Wald interval."""
    count = len(first)
    gained, lost = ((np.sum(a & ~b) + 1) / (count + 2) for a, b in ((first, second), (second, first)))
    radius = special.ndtri(1 - alpha / 2) * math.sqrt((gained + lost - (gained - lost) ** 2) / (count + 2))
    low, high = max(-1.0, gained - lost - radius), min(1.0, gained - lost + radius)
    return Estimate(float(first.mean() - second.mean()), float(low), float(high), count, alpha)


def rate(hits: int, count: int, alpha: float = ALPHA) -> Estimate:
    """A proportion with its exact (Clopper-Pearson) interval."""
    low = special.betaincinv(hits, count - hits + 1, alpha / 2) if hits else 0.0
    high = special.betaincinv(hits + 1, count - hits, 1 - alpha / 2) if hits < count else 1.0
    return Estimate(hits / count if count else math.nan, float(low), float(high), count, alpha)


def median(values: Array, alpha: float = ALPHA) -> Estimate:
    """The median of independent values, between the order statistics that the sign test allows."""
    ordered, count = np.sort(values), len(values)
    outside = int(np.sum(special.bdtr(np.arange(count), count, 0.5) <= alpha / 2))
    low, high = (ordered[outside - 1], ordered[-outside]) if outside else (-math.inf, math.inf)
    return Estimate(float(np.median(ordered)) if count else math.nan, float(low), float(high), count, alpha)


def share(values: Array, alpha: float = ALPHA) -> Estimate:
    """The mean of independent shares. Its interval is that of a proportion, since no share varies more than that."""
    total, count = float(values.sum()), len(values)
    low, high = rate(math.floor(total), count, alpha).low, rate(math.ceil(total), count, alpha).high
    return Estimate(total / count, low, high, count, alpha)


def ratio(numerator: ArrayLike, denominator: ArrayLike, alpha: float = ALPHA) -> Estimate:
    """A ratio of sums over paired units, linearised so that `mean` gives its interval."""
    top, bottom = np.asarray(numerator, np.float64), np.asarray(denominator, np.float64)
    if not len(top) or not bottom.mean() > 0:
        return Estimate(math.nan, -math.inf, math.inf, len(top), alpha)
    # Each unit sums many measurements, so units that agree exactly do so by construction and not by chance.
    return replace(mean(linearised(top, bottom), alpha), bounded=True)


def linearised(numerator: Array, denominator: Array) -> Array:
    """Per-unit values whose mean is the ratio of sums, and whose spread is its uncertainty."""
    value = numerator.mean() / denominator.mean()
    return np.asarray(value + (numerator - value * denominator) / denominator.mean())


def sums(values: Array, groups: Array) -> Array:
    """Totals of `values` along axis 0 for each distinct group, in sorted order."""
    labels, index = np.unique(groups, return_inverse=True)
    totals = np.zeros((len(labels), *values.shape[1:]))
    np.add.at(totals, index, values)
    return totals


def grouped_ratio(numerator: Array, denominator: Array, groups: Array, alpha: float = ALPHA) -> Estimate:
    """`ratio` for per-step values, with the group (an episode or a block) as the unit."""
    return ratio(sums(numerator, groups), sums(denominator, groups), alpha)


def rank_correlation(first: Array, second: Array, alpha: float = ALPHA) -> Estimate:
    """Spearman's, of four or more pairs of values that vary, with an interval from Fisher's z."""
    from scipy.stats import rankdata

    count, value = len(first), float(np.corrcoef(rankdata(first), rankdata(second))[0, 1])
    # A perfect order of few points is no surer than one with a single swap.
    nearly = 1 - 12 / (count**3 - count)
    middle = math.atanh(np.clip(value, -nearly, nearly))
    radius = special.ndtri(1 - alpha / 2) * math.sqrt(_SPEARMAN / (count - 3))
    return Estimate(value, min(value, math.tanh(middle - radius)), max(value, math.tanh(middle + radius)), count, alpha)


def spending(looks: Sequence[int], alpha: float) -> list[float]:
    """The share of `alpha` for each planned look at a growing sample, by O'Brien and Fleming's spending function.

    Early looks get very little, so only a clear effect stops there and the last keeps most of its power.
    """
    spent = 2 * special.ndtr(special.ndtri(alpha / 2) / np.sqrt(np.array(looks) / looks[-1]))
    return [max(float(share), _ROUNDING) for share in np.diff(spent, prepend=0.0)]


def holm(estimates: Callable[[float], Mapping[str, Estimate]], alpha: float = ALPHA) -> dict[str, Estimate]:
    """Holm's method on `estimates(level)`: each one that clears zero leaves its share of `alpha` to the rest."""
    found = dict(estimates(alpha))
    left = list(found)
    while left:
        stricter = estimates(alpha / len(left))
        found |= {name: stricter[name] for name in left}
        undecided = [name for name in left if found[name].low <= 0 <= found[name].high]
        if undecided == left:
            break
        left = undecided
    return found
