"""Where a score falls below an earlier checkpoint's, and stays there."""

from collections.abc import Callable, Iterator, Mapping
from statistics import median_low
from typing import NamedTuple

import numpy as np

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate


class Fall(NamedTuple):
    """The place of the first worse checkpoint, that of the best one before it, and the least loss that counts."""

    place: int
    reference: int
    margin: float


class Break(NamedTuple):
    """A fall that is confirmed, in the outcome or in the vital of that `name`. The `loss` is positive."""

    name: str
    fall: Fall
    loss: Estimate


def _falls(scores: Mapping[int, float], margin_at: Callable[[int], float]) -> Iterator[tuple[Fall, Array]]:
    """The places that lie more than a margin below the best before them, each with the losses from there on."""
    places = sorted(scores)
    values = np.array([scores[place] for place in places])
    behind = np.maximum.accumulate(values) - values
    for index, place in enumerate(places[1:], 1):
        reference = places[int(values[:index].argmax())]
        margin, losses = margin_at(reference), scores[reference] - values[index:]
        # The best of many is a lucky one, so falls that the run has recovered from raise the bar. One alone does not.
        recovered = [behind[i] for i in range(index) if behind[i] > 0 and (behind[i:index] < behind[i] / 2).any()]
        if len(recovered) > 1:
            margin = max(margin, thresholds.WAVERING * float(median_low(recovered)))
        if losses[0] > margin:
            yield Fall(place, reference, margin), losses


def _stays(fall: Fall, losses: Array) -> bool:
    return bool((losses > fall.margin / 2).all())


def lasting_falls(scores: Mapping[int, float], margin_at: Callable[[int], float]) -> Iterator[Fall]:
    """In order. Higher scores are better. A slight fall just before a collapse is not where that starts."""
    for fall, losses in _falls(scores, margin_at):
        onset = thresholds.ONSET * min(np.median(losses), losses[:2].max())
        if _stays(fall, losses) and losses[0] > min(onset, thresholds.PLAIN_FALL * fall.margin):
            yield fall


def passing_falls(scores: Mapping[int, float], margin_at: Callable[[int], float]) -> Iterator[Fall]:
    return (fall for fall, losses in _falls(scores, margin_at) if not _stays(fall, losses))
