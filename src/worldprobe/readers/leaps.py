"""What the observations themselves say about where one episode ends and the next begins."""

import math
from collections.abc import Sequence

import numpy as np
from scipy import linalg

from worldprobe.core import angles, nests
from worldprobe.core.arrays import Array
from worldprobe.core.nests import Nest

_MOST_CHANNELS = 32
_MOST_ROWS = 5000
_ROWS_PER_WEIGHT = 10
_LEAST_RESIDUAL = 0.05
"""Of a usual step. Where a linear fit is exact, the slightest curvature would otherwise look like a reset."""
_MOST_TO_MULTIPLY = 8
"""With so few inputs their products are fitted too, as a sine and cosine need."""
_TRIMMINGS, _KEPT = 3, 0.9
_BY_CHANCE, _LEAST_EXCESS = 4.0, 0.4
"""One ordinary step can be this much more surprising than usual. Many together must be at least that much more."""
_VOTERS = 4
_ALONE = 8.0
"""A leap is this many times as surprising as any step near it, and as the median step."""
_LONGER = 2.0
"""It is this many times as long. A fast move builds up, and a glitch comes straight back."""
_FAR = 0.25
"""And it covers this many deviations of its channel."""
_FEWEST_ROWS = 16
_MOST_ENVIRONMENTS = 256
_FOLLOWS = 0.3
"""Rows follow one another if a linear fit leaves less than this share of the next one's variance."""
_BETTER, _EXACT = 0.85, 1e-12
_DRIFTS = 1.2
"""Along time, rows that are four apart are this much further from each other than neighbours are."""


def thinned(values: Array, most: int = _MOST_ROWS) -> Array:
    return values[:: max(1, len(values) // most)]


def signals(*observations: Nest) -> list[Array]:
    """For each nest, `[rows, channels]`: the same few channels, which vary and are spread over all of its arrays."""
    found: list[list[Array]] = [[] for _ in observations]
    for leaves in zip(*map(nests.leaves, observations), strict=True):
        flat = [np.asarray(leaf).reshape(len(leaf), -1) for leaf in leaves]
        sample = np.nan_to_num(thinned(flat[0], _MOST_ROWS // 10))
        live = thinned(np.flatnonzero(sample.max(0) > sample.min(0)), _MOST_CHANNELS)
        for parts, values in zip(found, flat, strict=True):
            parts.append(values if len(live) == values.shape[1] else values[:, live])
    return [parts[0] if len(parts) == 1 else np.hstack(parts) for parts in found]


def finite(values: Array) -> Array:
    return np.nan_to_num(values.astype(np.float64), posinf=0, neginf=0)


class Surprise:
    """How far transitions are from what a simple fit to ordinary ones expects."""

    def __init__(self, before: Array, actions: Array, after: Array, ordinary: Array) -> None:
        self._before, self._actions, self._after = before, actions, after
        rows = thinned(ordinary)
        self._weights: Array | None = None
        if not (len(rows) and before.shape[1]):
            return
        width = before.shape[1] + actions.shape[1] + 1
        self._quadratic = width <= _MOST_TO_MULTIPLY and len(rows) >= _ROWS_PER_WEIGHT * width**2
        inputs, changes = self._steps(rows)
        self._weights = np.zeros((inputs.shape[1], changes.shape[1]))
        if len(rows) >= _ROWS_PER_WEIGHT * inputs.shape[1]:
            fitted = np.ones(len(rows), bool)
            for _ in range(_TRIMMINGS):  # resets that nothing marks are among the rows
                self._weights = np.linalg.lstsq(inputs[fitted], changes[fitted])[0]
                sizes = np.abs(_standardised(changes - inputs @ self._weights)).sum(1)
                fitted = sizes <= max(np.quantile(sizes, _KEPT), _ALONE * np.median(sizes) / 2)
        left = np.abs(changes - inputs @ self._weights).mean(0)
        self._scale = (
            np.maximum(left, _LEAST_RESIDUAL * np.abs(changes).mean(0)) + 1e-9 * np.abs(before[rows]).max() + 1e-300
        )
        self._usual = max(float(np.median(self._sizes(rows))), 1.0)

    def _steps(self, rows: Array) -> tuple[Array, Array]:
        before = finite(self._before[rows])
        inputs = np.column_stack([before, finite(self._actions[rows]), np.ones(len(rows))])
        if self._quadratic:
            first, second = np.triu_indices(inputs.shape[1])
            inputs = inputs[:, first] * inputs[:, second]
        return inputs, finite(self._after[rows]) - before

    def residuals(self, rows: Array) -> Array:
        assert self._weights is not None
        inputs, changes = self._steps(rows)
        return np.abs(changes - inputs @ self._weights)

    def _sizes(self, rows: Array) -> Array:
        return np.sqrt(((self.residuals(rows) / self._scale) ** 2).mean(1))

    def of_resets(self, rows: Array) -> float:
        """The typical surprise of these transitions, where an ordinary one has 1, if they stand out. Otherwise 0."""
        if self._weights is None or not len(rows):
            return 0.0
        typical = float(np.median(self._sizes(thinned(rows)))) / self._usual
        return typical if typical > 1 + max(_BY_CHANCE / math.sqrt(len(rows)), _LEAST_EXCESS) else 0.0


def wraps(steps: Array, values: Array) -> Array:
    """Which of these lengths of steps may be those of an angle that wraps, and so has not moved."""
    found = np.zeros(steps.shape, bool)
    for turn in angles.TURNS:
        found |= (steps >= angles.WRAP * turn) & (steps <= turn) & (np.ptp(values, axis=0) <= 1.001 * turn)
    return found


def smooth_channels(values: Array) -> Array:
    """Cells of a grid and other whole numbers jump by nature."""
    sample = finite(values[:_MOST_ROWS])
    return np.flatnonzero(((np.diff(sample, axis=0) != 0).mean(0) > 0.5) & (sample != np.rint(sample)).any(0))


def _far_steps(values: Array, begins: Array) -> tuple[Array, Array, Array]:
    """The channels that move smoothly, the size of a long step in each, and the transitions that most take one at."""
    channels = thinned(smooth_channels(values), _VOTERS)
    far = _FAR * finite(thinned(values)[:, channels]).std(0)
    votes = np.zeros(len(values) - 1, int)
    for channel, least in zip(channels, far, strict=True):
        votes += np.abs(np.diff(values[:, channel].astype(np.float64, copy=False))) > least
    return channels, far, np.flatnonzero((votes > len(channels) / 2) & ~begins[1:])


def leaps(values: Array, actions: Array, begins: Array) -> Array:
    """The rows at which most channels jump at once, as neither the action nor the steps on either side explain.

    `begins` marks the rows that are known to start an episode.
    """
    if len(values) < _FEWEST_ROWS:
        return np.zeros(0, int)
    channels, far, rows = _far_steps(values, begins)
    if not len(rows):
        return rows
    surprise = Surprise(values[:-1], actions, values[1:], np.flatnonzero(~begins[1:]))

    def measured(at: Array) -> Array:
        """The length of each step and its residual, `[2, rows, channels]`."""
        steps = np.abs(finite(values[at + 1]) - finite(values[at]))
        return np.stack([steps, surprise.residuals(at)])[:, :, channels]

    own = measured(rows)
    typical = np.median(measured(thinned(np.flatnonzero(~begins[1:])))[1], axis=0)
    leaping = own[1] > np.maximum(far, _ALONE * typical)
    for offset in (-1, 1, -2, 2):
        likely = leaping.mean(1) > 0.5
        rows, own, leaping = rows[likely], own[:, likely], leaping[likely]
        near = np.clip(rows + offset, 0, len(values) - 2)
        beside = measured(near) * ((near != rows) & ~begins[near + 1])[:, None]
        leaping &= (own[0] > _LONGER * beside[0]) & (own[1] > _ALONE * beside[1])
    leaping &= ~wraps(own[0], values[:, channels])
    return np.asarray(rows[leaping.mean(1) > 0.5] + 1)


def _distance(values: Array, lag: int) -> float:
    return float(np.median(np.abs(values[lag:] - values[:-lag]).mean(-1)))


def _standardised(values: Array) -> Array:
    values = finite(values)
    return np.asarray(values / (values.reshape(-1, values.shape[-1]).std(0) + 1e-300))


def unexplained(before: Array, actions: Array, afters: Sequence[Array]) -> list[float]:
    """For each candidate for what follows the rows, the share of its variance that a linear fit leaves."""
    inputs = np.column_stack([np.ones(len(before)), finite(actions), finite(before)])
    if inputs.shape[1] > len(before) // _ROWS_PER_WEIGHT:  # too few rows to say anything
        inputs = np.delete(inputs, np.s_[1 : 1 + actions.shape[1]], axis=1)[
            :, : max(2, len(before) // _ROWS_PER_WEIGHT)
        ]
    basis, shares = linalg.orth(inputs / (np.abs(inputs).max(0) + 1e-300)), []
    for after in afters:
        centred = finite(after) - finite(after).mean(0)
        total = (centred**2).sum(0)
        left = 1 - ((basis.T @ centred) ** 2).sum(0)[total > 0] / total[total > 0]
        shares.append(float(left.mean()) if len(left) else 1.0)
    return shares


def interleaving(values: Array, actions: Array) -> int | None:
    """How many environments take turns, if a row says little of the next one and much of the one so far on."""
    if len(values) < _FEWEST_ROWS or not values.shape[1]:
        return None
    values = values[: 8 * _MOST_ENVIRONMENTS]
    longest = min(_MOST_ENVIRONMENTS + 1, len(values) // 4)
    rows = len(values) - longest
    if unexplained(values[:rows], actions[:rows], [values[1 : rows + 1]])[0] < _FOLLOWS:
        return None
    left = unexplained(values[:rows], actions[:rows], [values[lag : lag + rows] for lag in range(longest + 1)])
    for lag in range(2, longest):
        # An oscillation also comes back to where it was, but it comes back gradually, and exactly.
        if _EXACT < left[lag] < _clearly(rows) * min(left[1], left[lag - 1], left[lag + 1]):
            return lag
    return None


def _clearly(rows: int) -> float:
    """The factor by which one fit must beat another on so many rows."""
    return _BETTER - _BY_CHANCE / 2 / math.sqrt(rows)


def is_time_first(frames: Array, actions: Array) -> bool:
    """Whether arrays `[a, b, ...]` are steps of b environments, as in a replay buffer, and not a episodes."""
    if frames.shape[1] == 1 or len(frames) < 3:
        return bool(frames.shape[1] == 1)
    corner = np.s_[: _MOST_ROWS // min(frames.shape[1], _FEWEST_ROWS), :_FEWEST_ROWS]
    shape = frames[corner].shape[:2]
    (values,) = signals(frames[corner].reshape(math.prod(shape), -1))
    values, moves = values.reshape(*shape, -1), actions[corner].reshape(*shape, -1)
    if not values.shape[2]:
        return False

    def left_along_first(seen: Array, taken: Array) -> float:
        before, moved, after = (part.reshape(-1, part.shape[2]) for part in (seen[:-1], taken[:-1], seen[1:]))
        return unexplained(before, moved, [after])[0]

    down, across = left_along_first(values, moves), left_along_first(values.swapaxes(0, 1), moves.swapaxes(0, 1))
    if across > _FOLLOWS:
        return down < _clearly(math.prod(shape)) * across
    # Episodes that are all alike predict each other too. But only along time do rows drift apart with the lag.
    scaled = _standardised(values)
    return len(scaled) > _FEWEST_ROWS and down < across and _distance(scaled, 4) > _DRIFTS * _distance(scaled, 1)
