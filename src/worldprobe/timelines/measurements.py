"""What is measured of each checkpoint: its vitals on shared episodes, and its outcome on paired ones."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from worldprobe.checks.vitals import is_error, measure_vitals
from worldprobe.core import nests, stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject

_HORIZON = 5
_STARTS = 2000
_WORST = 1e6
_TYPICAL = 0.1
"""Of a margin on the mean. Errors are skewed, so a typical episode has far less than the mean."""


@dataclass(frozen=True, eq=False)
class Vitals:
    """Attributes:
    by_unit: By name, values whose mean is the vital. Units are the same for all checkpoints.
    totals: Each unit's share of it. These have the same mean, and are what pairs are compared by.
    plain: The vitals that have no interval.
    """

    by_unit: Mapping[str, Array]
    totals: Mapping[str, Array]
    plain: Mapping[str, float]

    @staticmethod
    def of(subject: Subject, data: Episodes, streams: Streams) -> "Vitals":
        own = subject.logs if subject.env is None else None
        if own and nests.layout((own.observations, own.actions)) != nests.layout((data.observations, data.actions)):
            raise InputError("Its observations or actions have other shapes than the other checkpoints'.")
        ratios, plain = measure_vitals(subject, data, _HORIZON, _STARTS, streams)
        by_unit, totals = {}, {}
        for name, (top, bottom) in ratios.items():
            if bottom.sum() > 0 and np.isfinite([top, bottom]).all():
                by_unit[name] = np.clip(stats.linearised(top, bottom), -_WORST, _WORST)
                totals[name] = np.minimum(top / bottom.mean(), _WORST)
            elif is_error(name):
                # A latent that is constant or not finite has no error to draw, and counts as the worst.
                totals[name] = np.full(len(top), _WORST)
        return Vitals(by_unit, totals, plain)

    @property
    def levels(self) -> dict[str, float]:
        return {name: float(values.mean()) for name, values in self.totals.items()} | dict(self.plain)


def margin_of_a_vital(level: float, gross: bool) -> float:
    """The least rise of an error from that level that counts."""
    pairs = [thresholds.BROKEN_VITAL] if gross else thresholds.WORSE_VITAL
    return min(max(amount, share * level) for amount, share in pairs)


def surely_rises(before: Array, after: Array, margin: float, alpha: float) -> bool:
    """Of an error, from its `totals`. A few wild episodes widen the interval of the mean, so the median has a say."""
    rises = after - before
    typical = stats.median(rises, alpha / 2)
    return (typical.low > 0 and typical.value > _TYPICAL * margin) or stats.mean(rises, alpha / 2).low > 0
