"""Channels that are angles: finding them, and subtracting them the short way round."""

import math

import numpy as np

from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes

TURNS = (2 * math.pi, 360.0)
WRAP = 0.8
"""A step of this share of a turn has gone round the other way."""


def periods(episodes: Episodes) -> Array:
    """The period of each observation channel; 0 where it is no angle. Declared angles count, and those that wrap."""
    declared = np.array([episodes.angles.get(name, 0.0) for name in episodes.observation_names], np.float64)
    found = np.concatenate([wrapping(leaf, episodes.origin) for leaf in nests.leaves(episodes.observations)])
    return np.where(declared > 0, declared, found)


def wrapping(frames: Array, origin: Array) -> Array:
    """The period of each column that plainly wraps: it spans one turn, and its only large steps cross it end to end.

    `origin` gives the frames that have a successor.
    """
    found = np.zeros(nests.width(frames))
    if nests.is_picture(frames.shape[1:]):
        return found
    values = frames.reshape(len(frames), -1)
    low, high = values.min(0).astype(np.float64), values.max(0).astype(np.float64)
    for turn in TURNS:
        slack = 1e-3 * turn
        in_range = ((low >= -turn / 2 - slack) & (high <= turn / 2 + slack)) | ((low >= 0) & (high <= turn + slack))
        columns = np.flatnonzero((found == 0) & in_range & (high - low > WRAP * turn))
        spanning = values[:, columns].astype(np.float64)
        steps = np.abs(spanning[origin + 1] - spanning[origin])
        jumps = steps > WRAP * turn
        clean = (jumps | (steps < 0.25 * turn)).all(0)
        found[columns[jumps.any(0) & clean & (jumps.mean(0) < 0.5)]] = turn
    return found


def guess_periods(values: Array) -> Array:
    """Return the period of each column that spans one turn and crosses it in a single step, and 0 for the others.

    Unlike `wrapping`, this tolerates other long steps, so it suits rows that are not yet divided into episodes.
    """
    result, longest_steps = np.zeros(values.shape[1]), np.abs(np.diff(values, axis=0)).max(0, initial=0)
    for turn in TURNS:
        result[(np.ptp(values, axis=0) <= 1.001 * turn) & (longest_steps >= WRAP * turn)] = turn
    return result


def difference(first: Array, second: Array, period: Array) -> Array:
    """`first - second`, wrapped in the channels (last axis) that have a period. Any kind of array will do."""
    gap: Array = first - second
    if not period.any():
        return gap
    gap = arrays.summable(gap)
    turn, inverse = (arrays.like(values, gap) for values in (period, (period > 0) / np.where(period > 0, period, 1)))
    gap = gap - turn * arrays.namespace(gap).round(gap * inverse)
    return gap


def embed(values: Array, period: Array) -> Array:
    """Regressors in which each angle is replaced by its sine and cosine."""
    if not (angular := period > 0).any():
        return values
    phase = 2 * math.pi * values[:, angular] / period[angular]
    return np.hstack([values[:, ~angular], np.sin(phase), np.cos(phase)])


def from_embedding(values: Array, period: Array) -> Array:
    """The inverse of `embed`, up to whole turns."""
    if not (angular := period > 0).any():
        return values
    plain, sines, cosines = np.split(values, [(~angular).sum(), len(period)], axis=1)
    found = np.empty((len(values), len(period)))
    found[:, ~angular], found[:, angular] = plain, np.arctan2(sines, cosines) * period[angular] / (2 * math.pi)
    return found
