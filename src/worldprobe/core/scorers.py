"""Wrappers of a scorer, which is all that a planner sees: to watch it, weight it, or have it hold its actions."""

from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array, Tensor, arange, to_host
from worldprobe.core.nests import Nest
from worldprobe.core.planners import CEM, Scorer
from worldprobe.core.randomness import Noise

_FEWEST_IN_A_BATCH = 4


class ModelScorer(Scorer, Protocol):
    """The engine's own scorer. Some libraries' planners read more of the model than the scores of plans."""

    def latents(self) -> Nest: ...

    def rewards(self, plans: Array) -> Array:
        """`[E, N, H]`: the imagined reward of each step."""


def model_behind(score: Any) -> ModelScorer:
    """The engine's scorer, inside any wrappers."""
    while hasattr(score, "inner"):
        score = score.inner
    return score


@dataclass
class Watched:
    """A scorer for one decision that remembers, for each episode, every score and the best plan."""

    inner: Scorer
    rows: Array
    scores: dict[int, list[Array]] = field(default_factory=dict)
    best: dict[int, tuple[float, Array]] = field(default_factory=dict)

    @property
    def actions(self) -> Actions:
        return self.inner.actions

    def proposals(self, count: int, horizon: int) -> Array | None:
        return self.inner.proposals(count, horizon)

    def only(self, episode: int) -> "Watched":
        return replace(self, inner=self.inner.only(episode), rows=self.rows[episode : episode + 1])

    def __call__(self, plans: Array) -> Array:
        scores, plans = self.inner(plans), to_host(plans)
        for index, (row, top) in enumerate(zip(self.rows.tolist(), scores.argmax(1), strict=True)):
            self.scores.setdefault(row, []).append(scores[index].copy())
            if row not in self.best or scores[index, top] > self.best[row][0]:
                self.best[row] = scores[index, top], plans[index, top].copy()
        return scores

    def best_plans(self) -> Array | None:
        """`[episodes, H, ...]`. None if some episode had no plan scored, or if their lengths differ."""
        if len(self.best) < len(self.rows) or len({len(plan) for _, plan in self.best.values()}) > 1:
            return None
        return np.stack([self.best[row][1] for row in self.rows.tolist()])


@dataclass
class Recorded(Watched):
    """It also keeps every batch of plans."""

    batches: dict[int, list[Array]] = field(default_factory=dict)

    def __call__(self, plans: Array) -> Array:
        for row, batch in zip(self.rows.tolist(), to_host(plans), strict=True):
            self.batches.setdefault(row, []).append(batch.copy())
        return super().__call__(plans)

    def search_of(self, row: int) -> "Searched | None":
        """None if that episode had no plan scored, or plans of several lengths."""
        batches = self.batches.get(row, [])
        if len({batch.shape[1:] for batch in batches}) != 1:
            return None
        scores = self.scores[row]
        # A planner may score its plans one by one, or score its result once more.
        full = [index for index, batch in enumerate(batches) if len(batch) >= _FEWEST_IN_A_BATCH]
        all_plans, all_scores = np.concatenate(batches), np.concatenate(scores)
        first_plans, last_plans = (batches[full[0]], batches[full[-1]]) if full else (all_plans, all_plans)
        last_scores = scores[full[-1]] if full else all_scores
        best_plan, worst_plan = all_plans[all_scores.argmax()], all_plans[all_scores.argmin()]
        return Searched(first_plans, last_plans, last_scores, best_plan, worst_plan, len(all_scores))


class Searched(NamedTuple):
    """One search: its first batch of plans, its last with their scores, the best and worst of all, and how many."""

    first: Array
    plans: Array
    scores: Array
    best: Array
    worst: Array
    budget: int

    @property
    def behind(self) -> Array:
        """How far each plan of the last batch is behind that batch's best."""
        return np.asarray(np.nan_to_num(self.scores.max() - self.scores, nan=0.0))

    def blend(self, softness: float) -> Array:
        """The mean of the last batch under a softmax, at a temperature of `softness` times the median `behind`."""
        weights = np.exp(-self.behind / (softness * np.median(self.behind) + 1e-300))
        return np.asarray(np.tensordot(weights / weights.sum(), self.plans, 1))


@dataclass(frozen=True)
class Weighted:
    """A scorer whose scores are multiplied by `gain`."""

    inner: Scorer
    gain: float

    @property
    def actions(self) -> Actions:
        return self.inner.actions

    def proposals(self, count: int, horizon: int) -> Array | None:
        return self.inner.proposals(count, horizon)

    def only(self, episode: int) -> "Weighted":
        return replace(self, inner=self.inner.only(episode))

    def __call__(self, plans: Array) -> Array:
        return self.gain * self.inner(plans)


def _stretched(plans: Tensor, steps: int, axis: int) -> Tensor:
    return plans[(*[slice(None)] * axis, arange(steps, plans) * plans.shape[axis] // steps)]


@dataclass(frozen=True)
class _Holding:
    inner: Scorer
    steps: int

    @property
    def actions(self) -> Actions:
        return self.inner.actions

    def proposals(self, count: int, horizon: int) -> Array | None:
        return self.inner.proposals(count, horizon) if horizon == self.steps else None

    def only(self, episode: int) -> "_Holding":
        return replace(self, inner=self.inner.only(episode))

    def __call__(self, plans: Array) -> Array:
        return self.inner(_stretched(plans, self.steps, 2))


@dataclass(frozen=True)
class HeldCEM:
    """CEM over plans of a few actions, each held for several steps. Those reach further than white noise does."""

    _takes_tensors: ClassVar[bool] = True
    search: CEM
    horizon: int

    @property
    def discount(self) -> float:
        return self.search.discount

    def plan(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        plans, _ = self.search.plan(_Holding(score, self.horizon), None, noise)
        return _stretched(plans, self.horizon, 1), None
