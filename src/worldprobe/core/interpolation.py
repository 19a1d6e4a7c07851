"""Logged signals between their rows. Only what moves smoothly is interpolated: a flag or a frame is never blended."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from worldprobe.core import angles, nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.nests import Nest

_MOST_LEVELS = 32
"""A channel of whole numbers that spans no more than this is a flag, a mode or a count."""
_JUMP_OF_RANGE, _JUMP_OF_STEP = 1 / 3, 10.0
"""A change is a jump if it is this share of the channel's range, and this many times its usual change."""
_ON_A_ROW = 1e-6


class Motion(NamedTuple):
    """For each column of one array: its period if it is an angle, and the change beyond which it has jumped."""

    periods: Array
    jumps: Array

    @staticmethod
    def of(leaf: Array, origin: Array, periods: Array) -> "Motion | None":
        """None for a picture. `origin` gives the frames that have a successor."""
        if nests.is_picture(leaf.shape[1:]):
            return None
        values = nests.flatten(leaf)
        usual, reach = np.median(np.abs(values[origin + 1] - values[origin]), axis=0), np.ptp(values, axis=0)
        levels = (values == np.rint(values)).all(0) & (reach <= _MOST_LEVELS)
        jumps = np.where(levels, 0.0, np.maximum(_JUMP_OF_RANGE * reach, _JUMP_OF_STEP * usual))
        return Motion(periods, np.where(periods > 0, np.inf, jumps))


class Channels(NamedTuple):
    """How each array of a data set moves, and whether its rewards are events."""

    observations: Sequence[Motion | None]
    states: Sequence[Motion | None]
    sparse_reward: bool

    @staticmethod
    def of(episodes: Episodes) -> "Channels":
        def motions(nest: Nest, periods: Array) -> list[Motion | None]:
            leaves = nests.leaves(nest)
            parts = zip(leaves, nests.apart(periods[None], leaves), strict=True)
            return [Motion.of(leaf, episodes.origin, turns.ravel()) for leaf, turns in parts]

        states = []
        if episodes.states is not None:
            states = motions(episodes.states, angles.wrapping(episodes.states, episodes.origin))
        sparse = episodes.rewards is not None and bool(np.mean(episodes.rewards == 0) > 0.5)
        return Channels(motions(episodes.observations, angles.periods(episodes)), states, sparse)


def _find_wrap_origin(values: Array, period: float) -> float:
    """Return the lower end of the range to which `values` are wrapped: a conventional one if it contains them."""
    low, high, tolerance = float(values.min()), float(values.max()), 1e-3 * period
    for origin in (0.0, -period / 2, -period / 4, -period):
        if origin - tolerance <= low and high <= origin + period + tolerance:
            return origin
    return (low + high - period) / 2


@dataclass(frozen=True, eq=False)
class Grid:
    """The times of a log's rows, and the points at which it is wanted."""

    times: Array
    points: Array

    @cached_property
    def _between(self) -> tuple[Array, Array]:
        """For each point, the row before it and how far it lies towards the next."""
        row = np.clip(np.searchsorted(self.times, self.points + _ON_A_ROW, side="right") - 1, 0, len(self.times) - 2)
        share = (self.points - self.times[row]) / np.maximum(np.diff(self.times)[row], _ON_A_ROW)
        return row, np.where(np.abs(share - np.rint(share)) < 100 * _ON_A_ROW, np.rint(share), share)

    def values(self, nest: Nest, motions: Sequence[Motion | None]) -> Nest:
        """Per-frame arrays at the points."""
        leaves = [np.asarray(leaf) for leaf in nests.leaves(nest)]
        return nests.with_leaves(nest, [self._at(*pair) for pair in zip(leaves, motions, strict=True)])

    def _at(self, leaf: Array, motion: Motion | None) -> Array:
        row, share = self._between
        nearest = np.asarray(leaf[row + (share > 0.5)])
        if motion is None or np.isin(share, (0, 1)).all():
            return nearest
        values = nests.flatten(leaf)
        change = angles.difference(values[row + 1], values[row], motion.periods)
        smooth = values[row] + share[:, None] * change
        for channel in np.flatnonzero(motion.periods):
            column, turn = values[:, channel], motion.periods[channel]
            if (np.abs(np.diff(column)) > turn / 2).any():  # it wraps, so it stays in its range
                low = _find_wrap_origin(column, turn)
                smooth[:, channel] = (smooth[:, channel] - low) % turn + low
        return np.asarray(
            nests.unflatten(np.where(np.abs(change) > motion.jumps, nests.flatten(nearest), smooth), leaf)
        )

    def _sums(self, amounts: Array) -> Array:
        """Amounts `[T, K]` that accrue evenly between rows, summed between points."""
        row, share = self._between
        before = np.cumsum(amounts, axis=0, dtype=np.float64) - amounts
        return np.diff(before[row] + share[:, None] * amounts[row], axis=0)

    def totals(self, rewards: Array, whole: bool) -> Array:
        """Rewards between points. With `whole`, each counts in full in the step during which it arrived."""
        if not whole:
            return self._sums(rewards[:, None])[:, 0]
        arrived = np.searchsorted(self.times[1:], self.points + _ON_A_ROW, side="right")
        return np.diff(np.concatenate([[0], np.cumsum(rewards, dtype=np.float64)])[arrived])

    def held(self, actions: Array) -> Array:
        """The mean action between points or, if it is Discrete, the one that was held longest."""
        durations = np.diff(self.times)[:, None]
        if actions.ndim == 2 and actions.dtype.kind == "i":
            return np.stack([self.held(component) for component in actions.T], 1)
        if actions.ndim == 1:
            choices = np.unique(actions)
            return np.asarray(choices[self._sums((actions[:, None] == choices) * durations).argmax(1)])
        # An action that was held throughout stays exactly as it is, without the sum's rounding.
        first = actions[self._between[0][:-1]]
        departure = self._sums(actions * durations) / np.diff(self.points)[:, None] - first
        rounding = 1e-9 * np.abs(actions).max(initial=0)
        return np.asarray(first + np.where(np.abs(departure) > rounding, departure, 0)).astype(actions.dtype)
