"""Predictions that stop at a limit which the real system lacks, pass one that it has, or drown in their own noise."""

from collections.abc import Iterator

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import angles, nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.agreement import Windows
from worldprobe.evidence.case import FITTING, Case
from worldprobe.results.sections import Claim, Section

_FEWEST_AT_A_LIMIT = 0.03


def _limits(values: Array) -> tuple[float, float]:
    """The ends of the values at which many of them pile up. Any other is infinite."""
    near = 1e-3 * np.ptp(values)
    low, high = (
        end if np.mean(np.abs(values - end) <= near) > _FEWEST_AT_A_LIMIT else None
        for end in (values.min(), values.max())
    )
    return -np.inf if low is None else float(low), np.inf if high is None else float(high)


def _cut_by(limits: tuple[float, float], limited: Array, free: Array) -> bool:
    """Whether putting the limits on the free values leaves next to none of the gap between the two."""
    gap, left = (np.mean((values - limited) ** 2) for values in (free, np.clip(free, *limits)))
    return bool(limits[0] < limits[1] and left < thresholds.LEFT_OVER * gap)


def _wrong_limit(windows: Windows, guess: Array) -> Iterator[str]:
    real = windows.real[:, 0]
    errors = (angles.difference(guess, real, windows.periods[windows.columns]) ** 2).mean(0) / windows.size**2
    if not errors.max() > thresholds.WORTH_MENDING:
        return
    guess, real = (values[:, errors.argmax()] for values in (guess, real))
    name = windows.data.observation_names[windows.columns[errors.argmax()]]
    if _cut_by(limits := _limits(guess), guess, real):
        yield f"predict clips {name} to [{limits[0]:.2g}, {limits[1]:.2g}], and the real system does not."
    elif _cut_by(limits := _limits(real), real, guess):
        yield f"predict lacks a limit: the real {name} is held within [{limits[0]:.2g}, {limits[1]:.2g}]."


def _mistakes(windows: Windows) -> Iterator[str]:
    runtime, draws = windows.runtime, []
    for draw in range(2):
        runtime.seed(windows.streams, "predicted values", draw)
        draws.append(nests.copy(runtime.predict(windows.start, runtime.put(windows.plans[:, windows.lead]))))
    first, second, now, real = (nests.flatten(latent) for latent in (*draws, *windows.latents[:2]))
    change = ((real - now) ** 2).mean(0)
    noise, error = ((((first - other) ** 2).mean(0)[change > 0] / change[change > 0]).sum() for other in (second, real))
    # A model that samples as the real system does has half of its error from its own luck.
    if noise / 2 > thresholds.TOO_RANDOM * error and error > thresholds.RESTORED * (change > 0).sum():
        yield (
            "predict is too noisy: its own randomness is nearly all of its error, and the real system has far less. "
            "Look for a variance taken for a deviation, an untrained variance, or sampling that was left on."
        )
    elif windows.reads_back:
        yield from _wrong_limit(windows, runtime.decode(draws[0], windows.seen[0])[:, windows.columns])


def _measure(case: Case) -> Section:
    assert case.halves is not None
    with case.running():
        claims = [Claim("predicted-values", Verdict.ESTABLISHED, words) for words in _mistakes(case.halves.held)]
    return Section("", claims=claims)


CHECK = Check("predicted values", _measure, FITTING, weights=mistakes(Topic.IMAGINATION, "predicted-values"))
