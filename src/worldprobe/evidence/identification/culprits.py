"""The smallest sets of parameters that fit as well as all do, and the runs that need values of their own."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.evidence.identification.fits import Fitted
from worldprobe.evidence.identification.knobs import Knobs
from worldprobe.evidence.identification.tracking import LEAST_LOSS, Values
from worldprobe.fitting import robust

_MOST_SETS = 2000
_MOST_FITS = 6
"""For each size of set."""
_CERTAIN, _HOPEFUL, _HOPELESS = 0.01, 0.15, 0.45
"""Shares of the misfit that a set is expected to leave."""
_FEWEST_RUNS = 3
_MEDIAN_TO_DEVIATION = 1.5


class _Nominee(NamedTuple):
    """A set, the share of the misfit that it is expected to leave, and the values to start from."""

    names: tuple[str, ...]
    left: float
    start: dict[str, float]


class _Surrogate:
    """The misfit as a quadratic around the joint fit. Fitting every set for real would take too long.

    Parameters mostly trade off as products or as sums, so it is tried in their logarithms too.
    """

    def __init__(self, knobs: Knobs, declared: Values, joint: Fitted) -> None:
        self._names, self._declared = knobs.names, declared
        self._own, self._best = (
            np.array([values[name] for name in self._names]) for values in (declared, joint.values)
        )
        effects = knobs.effects / np.array(list(knobs.scales.values()))
        free = list(map(self._names.index, joint.free))
        # A parameter that was held acts through the free ones that it is confounded with.
        self._slopes = np.linalg.qr(joint.slopes, "r") @ np.linalg.lstsq(effects[:, free], effects)[0]

    def _nominee(self, names: tuple[str, ...], logarithmic: Array) -> _Nominee:
        ratio = np.divide(self._own, self._best, out=np.ones(len(self._own)), where=logarithmic)
        back = np.where(logarithmic, self._best * np.log(ratio), self._own - self._best)
        chosen, misfit = list(map(self._names.index, names)), self._slopes @ back
        undone = np.linalg.lstsq(self._slopes[:, chosen], misfit)[0]
        left = np.sum((misfit - self._slopes[:, chosen] @ undone) ** 2) / (misfit @ misfit + 1e-300)
        start = dict(self._declared)
        for name, index, change in zip(names, chosen, undone, strict=True):
            if logarithmic[index]:
                start[name] = float(self._own[index] * np.exp(np.clip(-change / self._best[index], -10, 10)))
            else:
                start[name] = float(self._own[index] - change)
        return _Nominee(names, float(left), start)

    def nominee(self, names: tuple[str, ...]) -> _Nominee:
        as_products = self._nominee(names, self._own * self._best > 0)
        as_sums = self._nominee(names, np.zeros(len(self._own), bool))
        return min(as_products, as_sums, key=lambda one: one.left)


def _sets(names: Sequence[str], size: int, smaller: Sequence[_Nominee]) -> list[tuple[str, ...]]:
    if math.comb(len(names), size) <= _MOST_SETS:
        return list(itertools.combinations(names, size))
    grown = ({*one.names, name} for one in smaller[:_MOST_FITS] for name in names if name not in one.names)
    return list(dict.fromkeys(tuple(name for name in names if name in chosen) for chosen in grown))


def _fits_as_well(candidate: Fitted, joint: Fitted, declared: Fitted, knobs: Knobs, alpha: float) -> bool:
    if not knobs.differing(candidate.values, joint.values):
        return True
    left = joint.gain_over(candidate, alpha)
    excess, misfit = (1 / max(1 - gain.value, 1e-9) - 1 for gain in (left, joint.gain_over(declared, alpha)))
    if excess < min(thresholds.LEFT_OF_THE_MISFIT * misfit, thresholds.LEFT_BESIDE_THE_REST):
        return True
    return left.low <= 0 and excess < thresholds.IMPROVED * misfit


def _worth_fitting(nominees: Sequence[_Nominee]) -> list[_Nominee]:
    """The surrogate is rough, so the best few get a chance even where it expects little of them."""
    limit = np.clip(2 * nominees[0].left, _HOPEFUL, _HOPELESS) if nominees else 0.0
    return [nominee for nominee in nominees[:_MOST_FITS] if nominee.left <= limit]


def smallest_sets(knobs: Knobs, declared: Fitted, joint: Fitted, alpha: float) -> list[Fitted]:
    """All of the smallest size that the logs allow, the best first."""
    surrogate, nominees = _Surrogate(knobs, declared.values, joint), list[_Nominee]()
    for size in range(1, len(joint.free) + 1):
        sets = filter(knobs.are_independent, _sets(knobs.names, size, nominees))
        nominees = sorted(map(surrogate.nominee, sets), key=lambda one: one.left)
        found: list[Fitted] = []
        for nominee in _worth_fitting(nominees):
            candidate = joint
            if set(nominee.names) != set(joint.free):
                candidate = joint.criterion.fit(nominee.start, {name: knobs.scales[name] for name in nominee.names})
            if _fits_as_well(candidate, joint, declared, knobs, alpha):
                found.append(candidate)
            elif nominee.left > _CERTAIN:  # the later ones are expected to leave more still
                break
        if found:
            return sorted(found, key=lambda fit: float(np.log(fit.held_out + LEAST_LOSS).mean()))
    return [joint]


class OddRun(NamedTuple):
    """An episode, and by parameter the value with which that one alone makes it fit. The best comes first."""

    episode: int
    values: Mapping[str, float]


def odd_runs(knobs: Knobs, joint: Fitted) -> list[int]:
    """The episodes that pull some parameter far from where the others do."""
    windows = joint.criterion.tracker.windows
    episodes, runs = np.unique(windows.runs, return_inverse=True)
    if len(episodes) < _FEWEST_RUNS:
        return []
    rows = joint.by_row(runs)
    # The odd runs have drawn the joint fit away from the rest, so it is moved to the middle of the runs' own fits.
    fit = joint.linearised.moved(np.median(joint.linearised.own_shifts(rows), axis=0))
    pulls, curvatures = fit.by_group(rows, reweighted=True)
    stiffness = curvatures.diagonal(0, 1, 2) + 1e-300
    losses = stats.sums(robust.loss(fit.residuals), rows)[:, None]
    gaps = -pulls / stiffness
    gaps -= np.median(gaps, axis=0)
    scores = np.abs(gaps) * np.sqrt(stiffness / (np.median(losses[:, 0] / np.bincount(rows)) + LEAST_LOSS))
    # The errors of one rollout move together, so they count for less than independent ones.
    deviation = np.maximum(_MEDIAN_TO_DEVIATION * np.median(scores, axis=0), np.sqrt(joint.errors.shape[1]) / 2)
    sizes = np.array([max(knobs.scales[name], abs(joint.values[name])) for name in joint.free])
    odd = (scores > thresholds.ODD_RUN_DEVIATIONS * deviation) & (np.abs(gaps) > thresholds.ODD_RUN_GAP * sizes)
    odd &= pulls**2 / stiffness > thresholds.ODD_RUN_GAIN * losses
    ranked = np.argsort(-np.where(odd, scores / deviation, 0).max(1))[: odd.any(1).sum()]
    return sorted(episodes[ranked[: (len(episodes) - 1) // 2]].tolist())


def own_values(knobs: Knobs, rest: Fitted, whole: Fitted, episode: int) -> Iterator[OddRun]:
    """What one run needs, beside the values that the `rest` give. Nothing, if no single parameter mends much."""
    criterion = whole.criterion
    windows = np.flatnonzero(criterion.tracker.windows.runs == episode)
    fits = [criterion.fit(rest.values, {name: scale}, windows) for name, scale in knobs.scales.items()]
    before = robust.loss(criterion.errors(rest.values)[windows]).mean()
    fits.sort(key=lambda fit: robust.loss(fit.errors).mean())
    losses = [robust.loss(fit.errors).mean() for fit in fits]
    if losses[0] < (1 - thresholds.ODD_RUN_GAIN) * before:
        limit = losses[0] + thresholds.LEFT_OF_THE_MISFIT * (before - losses[0])
        alike = [fit for fit, left in zip(fits, losses, strict=True) if left <= limit]
        yield OddRun(episode, {fit.free[0]: fit.values[fit.free[0]] for fit in alike})
