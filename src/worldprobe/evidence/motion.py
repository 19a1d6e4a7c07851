"""How much of a video model's error a simple forecast avoids.

The real frame less the imagined one is regressed, on a coarse grid, on pictures that were known in advance. Those
that only sharpen, dim or tint the model's own frame are free, so blur is not held against it. Nor is luck: what
nothing could foresee is left over by both fits.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cached_property

import numpy as np
from scipy import fft, ndimage

from worldprobe.core.arrays import Array
from worldprobe.fitting.regression import fit_linear

_MOST_ACTIONS = 6
_NEIGHBOURS, _NEIGHBOURS_TO_FIT = 3, 12
_PENALTY = 1e-3


class Clue(Enum):
    """What a regressor knows."""

    SHARPNESS = auto()
    LOOK = auto()
    LAST_FRAME = auto()
    EARLIER_FRAME = auto()
    ACTIONS = auto()


FREE = (Clue.SHARPNESS, Clue.LOOK)


def linear_forecast(inputs: Array, targets: Array, fold: Array) -> Array:
    """Each fold's targets, by a linear fit to the other's. It is zero where there is no other."""
    forecast = np.zeros(targets.shape)
    for test in (fold, ~fold):
        if not test.all():
            forecast[test] = fit_linear(inputs[~test], targets[~test])(inputs[test])
    return forecast


def _laplacian(frames: Array) -> Array:
    return np.asarray(sum(ndimage.correlate1d(frames, [1.0, -2.0, 1.0], axis) for axis in (-2, -1)))


def _shift_between(first: Array, second: Array) -> Array:
    """`[starts, 2]`: how far most of the first frames' content has moved in the second, by cross-correlation."""
    side, count = 2 * first.shape[-1], len(first)
    before, after = (fft.rfft2(frames - frames.mean((2, 3), keepdims=True), (side, side)) for frames in (first, second))
    match = fft.irfft2((after * before.conj()).sum(1), (side, side))
    rows, columns = np.divmod(match.reshape(count, -1).argmax(1), side)
    shifts = []
    for place, lines in ((rows, match[np.arange(count), :, columns]), (columns, match[np.arange(count), rows])):
        # The peak of a parabola through the best cell and its neighbours.
        left, middle, right = (lines[np.arange(count), (place + step) % side] for step in (-1, 0, 1))
        shifts.append(
            (place + side // 2) % side - side // 2 + (right - left) / (2 * (2 * middle - left - right) + 1e-20)
        )
    return np.stack(shifts, 1)


def _shifted(frames: Array, shifts: Array) -> Array:
    side = frames.shape[-1]
    sources = np.clip(np.arange(side) - shifts[..., None], 0, side - 1)
    weights = np.maximum(1 - np.abs(sources[..., None] - np.arange(side)), 0).astype(np.float32)
    return np.asarray(weights[:, :1] @ frames @ weights[:, 1:].swapaxes(-2, -1))


def _product(first: Array, second: Array) -> Array:
    """Per start, of two `[2, starts, ...]`. Crossing the two halves of the draws leaves the model's own noise out."""
    first, second = np.broadcast_arrays(first, second)
    return np.asarray((first * second[::-1]).mean((0, 2, 3, 4)), np.float64)


@dataclass(frozen=True, eq=False)
class Motion:
    """Coarse frames `[starts, colours, rows, columns]`, at one number of steps ahead.

    Attributes:
        imagined, shuffled: With one more axis in front, for the means of two halves of a stochastic model's draws.
            `shuffled` follows the actions of other starts, if there are any.
        actions: `[starts, features]`, summed over the steps.
        fold: Which of two halves of the episodes each start is in.
    """

    earlier: Array
    start: Array
    target: Array
    background: Array
    imagined: Array
    shuffled: Array | None
    actions: Array
    fold: Array

    @cached_property
    def real(self) -> Array:
        """Per start, the squared change that really came. It is the error of repeating the last frame."""
        return _product((self.target - self.start)[None], (self.target - self.start)[None])

    @property
    def own(self) -> Array:
        """The squared change that was imagined."""
        return _product(self.imagined - self.start, self.imagined - self.start)

    @property
    def agreement(self) -> float:
        """The cosine between imagined and real changes."""
        both = _product(self.imagined - self.start, (self.target - self.start)[None]).sum()
        return float(both / np.sqrt(max(self.own.sum() * self.real.sum(), 1e-30)))

    @property
    def response(self) -> Array:
        """How far other actions move the prediction, squared."""
        moved = 0 * self.imagined if self.shuffled is None else self.imagined - self.shuffled
        return _product(moved, moved)

    @cached_property
    def frozen(self) -> "Motion":
        """The same starts, for a model in which nothing changes."""
        return replace(self, imagined=self.start[None], shuffled=None)

    def error(self, shuffled: bool = False) -> Array:
        gap = self.target - (self.shuffled if shuffled and self.shuffled is not None else self.imagined)
        return _product(gap, gap)

    def _regressors(self, free_only: bool) -> list[tuple[Clue, Array]]:
        own, last = self.imagined - self.background, self.start - self.background
        found = []
        for frames in (self.imagined, own):
            found += [(Clue.SHARPNESS, once := _laplacian(frames)), (Clue.SHARPNESS, _laplacian(once))]
        usual_error = (self.target - self.imagined).mean((0, 1))
        found += [(Clue.LOOK, frames) for frames in (own, self.background, usual_error)]
        if free_only:
            return found
        slopes = [slope for frames in (last, own) for slope in np.gradient(frames, axis=(-2, -1))]
        found += [(Clue.LAST_FRAME, frames) for frames in (last, _laplacian(last), *slopes)]
        found.append((Clue.EARLIER_FRAME, change := self.start - self.earlier))
        found.append((Clue.LAST_FRAME, self._analogue(last)))
        found.append((Clue.EARLIER_FRAME, self._analogue(np.concatenate([last, change], 1))))
        if self.shuffled is not None:
            # A small shift of a picture adds its slope, so these are the shifts that actions could cause.
            centred = self.actions - self.actions.mean(0)
            for push in np.linalg.svd(centred, full_matrices=False)[0].T[:_MOST_ACTIONS].astype(np.float32):
                found += [(Clue.ACTIONS, push[:, None, None, None] * slope) for slope in slopes]
            found.append((Clue.ACTIONS, self.imagined - self.shuffled))
            found.append((Clue.ACTIONS, self._analogue(last, centred / (centred.std(0) + 1e-12))))
        return found + self._carried(self.background) + self._carried(0 * self.background)

    def _analogue(self, likeness: Array, pushes: Array | None = None) -> Array:
        """The change that came after the most similar starts of the other fold. It foresees motion that repeats.

        With `pushes`, it is the part of their change that is linear in those, as a joint's effect depends on its pose.
        """
        flat = likeness.reshape(len(likeness), -1)
        weights = np.zeros((len(flat), len(flat)), np.float32)
        for test, known in ((np.flatnonzero(fold), np.flatnonzero(~fold)) for fold in (self.fold, ~self.fold)):
            distances = (flat[known] ** 2).sum(1) - 2 * flat[test] @ flat[known].T
            nearest = known[np.argsort(distances, axis=1)[:, : _NEIGHBOURS if pushes is None else _NEIGHBOURS_TO_FIT]]
            if pushes is None:
                weights[test[:, None], nearest] = 1 / _NEIGHBOURS
            else:
                near = pushes[nearest]
                inverse = np.linalg.inv(near.swapaxes(1, 2) @ near + np.eye(near.shape[2]))
                weights[test[:, None], nearest] = (near @ inverse @ pushes[test, :, None])[..., 0]
        return np.asarray(np.tensordot(weights, self.target - self.start, 1))

    def _carried(self, still: Array) -> list[tuple[Clue, Array]]:
        """All that is not `still`, carried as far as its last shift or the actions foretell. Slopes reach less far."""
        earlier, start, target = (frames - still for frames in (self.earlier, self.start, self.target))
        real, signs = _shift_between(start, target), {Clue.EARLIER_FRAME: _shift_between(earlier, start)}
        if self.actions.size:
            signs[Clue.ACTIONS] = self.actions
        return [
            (clue, _shifted(start, linear_forecast(inputs, real, self.fold)) - start) for clue, inputs in signs.items()
        ]

    @cached_property
    def _free_moments(self) -> tuple[list[Clue], Array]:
        return self._moments_of(self._regressors(free_only=True))

    @cached_property
    def _all_moments(self) -> tuple[list[Clue], Array]:
        return self._moments_of(self._regressors(free_only=False))

    def _moments_of(self, regressors: list[tuple[Clue, Array]]) -> tuple[list[Clue], Array]:
        """Per start, the products of the regressors and, last, the model's error."""
        clues, frames = zip(*regressors, strict=True)
        shape = self.imagined.shape
        columns = [
            np.broadcast_to(one, shape).reshape(*shape[:2], -1) for one in (*frames, self.target - self.imagined)
        ]
        stacked = np.stack(columns, 2)
        crossed = (stacked[0] @ stacked[-1].swapaxes(1, 2)).astype(np.float64) / stacked.shape[-1]
        return list(clues), (crossed + crossed.swapaxes(1, 2)) / 2

    def left(self, known: Sequence[Clue]) -> Array:
        """Per start, the squared error after a correction by these clues that was fitted on the other fold."""
        clues, moments = self._free_moments if set(known) <= set(FREE) else self._all_moments
        used = [index for index, clue in enumerate(clues) if clue in known]
        moments, left = moments[:, [*used, -1]][:, :, [*used, -1]], np.zeros(len(moments))
        for test in (self.fold, ~self.fold):
            weights = np.append(-_solved(moments[~test].sum(0)), 1.0)
            left[test] = moments[test] @ weights @ weights
        # A correction that does harm was fitted to noise.
        return left if left.sum() < moments[:, -1, -1].sum() else moments[:, -1, -1]


def _solved(moments: Array) -> Array:
    """Ridge weights. Directions that are all noise in the draws have no positive spread, and get none."""
    spreads = moments.diagonal()[:-1]
    scale = np.where(spreads > 1e-9 * max(moments[-1, -1], 1e-12), np.sqrt(np.abs(spreads)), np.inf)
    values, axes = np.linalg.eigh(moments[:-1, :-1] / scale / scale[:, None])
    penalty = _PENALTY + 2 * max(-values[0], 0.0)
    return np.asarray(axes @ (axes.T @ (moments[:-1, -1] / scale) / (values + penalty)) / scale)
