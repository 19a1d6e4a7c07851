"""Checks on an edit itself: whether information is gone, and how far the result lies from real activations."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import spatial, special

from worldprobe.core.arrays import Array
from worldprobe.fitting.regression import Ridge, Scaler
from worldprobe.interpret.editing.edits import Action, Recorder

MOST_RETAINED = 0.05
_MOST_QUERIES = 128


def retained(before: Array, after: Array) -> float:
    """Return the fraction of the variation in `before`, `[N, k]`, that is still in `after`, up to sign and scale.

    Columns that do not vary must be exactly zero. Any two rows lie on a line, so for N = 2 the result may be NaN.
    """
    varies = before.any(0)
    if not varies.any():
        return 0.0
    old, new = (values[:, varies] - values[:, varies].mean(0) for values in (before, after))
    share = 1 - ((old - new) ** 2).sum() / (old**2).sum()
    power = (new**2).sum(0)
    moving = power > 1e-12 * (old**2).sum(0)
    if len(old) == 2 and moving.any() and share <= MOST_RETAINED:
        return np.nan
    if len(old) > 2 and moving.any():
        shared = ((old * new).sum(0)[moving] ** 2 / ((old**2).sum(0) * power)[moving]).max()
        by_chance = special.betaincinv(0.5, (len(old) - 2) / 2, 1 - 1e-4 / moving.sum())
        share = max(share, shared) if shared > by_chance else share
    return float(np.clip(max(share, _dependence(old, new) if len(old) > 20 and moving.any() else 0), 0, 1))


def _dependence(old: Array, new: Array) -> float:
    """How well the old values predict the new ones' main axis. A class can be faint in every unit and plain in all."""
    main = new @ np.linalg.svd(new[:500], full_matrices=False)[2][0]
    order = np.random.default_rng(0).permutation(len(old))[:2000]
    train, test = order[::2], order[1::2]
    guess = Ridge([(old[train], main[train, None])]).fit(len(train))(old[test])[:, 0]
    agreement = np.corrcoef(guess, main[test])[0, 1] if guess.std() * main[test].std() > 0 else 0.0
    return float(agreement**2) if agreement * np.sqrt(len(test)) > 4 else 0.0


@dataclass(frozen=True, eq=False)
class Support:
    """Real activations at a place: those of the bench's own rows, and a pool from separate data if there is any."""

    recorder: Recorder
    separate: Recorder | None

    @cached_property
    def own(self) -> Array:
        return self.recorder.vectors()

    @property
    def width(self) -> int:
        return self.recorder.width()

    @cached_property
    def pool(self) -> Array:
        return (self.separate or self.recorder).vectors()

    @cached_property
    def examples(self) -> Array:
        """Whole rows, so that each position keeps its own statistics; single vectors if rows differ in shape."""
        kept = list((self.separate or self.recorder).tape.values())
        shapes = {values.shape[1:] for values in (*kept, *self.recorder.tape.values())}
        return np.concatenate(kept, dtype=np.float64) if kept and len(shapes) == 1 else self.pool

    def centred(self, vectors: Array) -> Array:
        """Values like `own`, less each position's mean: what differs between positions says nothing of the input."""
        shaped = vectors.reshape(-1, *self.examples.shape[1:-1], vectors.shape[1])
        return np.asarray(shaped - shaped.mean(0)).reshape(vectors.shape)

    def edited(self, edit: Action) -> Array:
        """`own` after the edit."""
        tape = self.recorder.tape
        return np.vstack([edit(values, visit).reshape(-1, values.shape[-1]) for visit, values in tape.items()])

    @cached_property
    def _yardstick(self) -> tuple[Scaler, Array, float]:
        """Real activations to search among, and how far from them 95% of held-out real ones lie."""
        held, pool = self.own, self.pool
        if self.separate is not None and len(held) < 20:  # the pool is in order, so its last quarter is other episodes
            pool, held = np.split(pool, [len(pool) * 3 // 4])
        scaler = Scaler.fit(pool)
        return (
            scaler,
            scaler(pool),
            float(np.quantile(self._nearest(scaler(held), scaler(pool)), 0.95, method="higher")),
        )

    def _nearest(self, vectors: Array, pool: Array) -> Array:
        rows = np.arange(0, len(vectors), -(-len(vectors) // _MOST_QUERIES))
        squared = spatial.distance.cdist(np.nan_to_num(vectors[rows]), pool, "sqeuclidean")
        if self.separate is None:  # a row is not its own neighbour
            squared[np.arange(len(rows)), rows] = np.inf
        return np.sqrt(squared.min(1))

    def off(self, edited: Array) -> float | None:
        """The share of edited rows that are further from real ones than 95% of real rows are."""
        if len(self.pool) < 8:
            return None
        scaler, pool, limit = self._yardstick
        return float(np.mean(self._nearest(scaler(edited), pool) > limit * (1 + 1e-6) + 1e-9))

    @cached_property
    def _precision(self) -> tuple[Array, Array] | None:
        rows, width = self.pool.shape
        if rows < 4 * width or width == 1:
            return None
        covariance = np.cov(self.pool.T)
        return covariance, np.linalg.inv(covariance + (1e-9 * covariance.trace() + 1e-30) * np.eye(width))

    def elsewhere(self, basis: Array) -> float | None:
        """The share of the variance along `basis` that the other units predict linearly."""
        if self._precision is None or basis.shape[0] == basis.shape[1]:
            return None
        covariance, precision = self._precision
        left, whole = np.linalg.inv(basis.T @ precision @ basis).trace(), (basis.T @ covariance @ basis).trace()
        rows, width = self.pool.shape
        return float(np.clip(1 - left / whole * rows / (rows - width), 0, 1)) if whole > 0 else None
