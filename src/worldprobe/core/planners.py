"""Planners. Each sees only a scorer: plans in, scores out.

The built-in ones work on whichever library's arrays their noise is drawn in.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, ClassVar, NamedTuple, Protocol

import numpy as np

from worldprobe.core import arrays
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array, Tensor, to_host
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.randomness import Noise


class Scorer(Protocol):
    """Scores plans from the current states of E episodes. Higher is better; a diverged plan gets -inf."""

    @property
    def actions(self) -> Actions: ...

    def __call__(self, plans: Array) -> Array:
        """`[E, N, H, A]` (or integer `[E, N, H]`) to `[E, N]`."""

    def proposals(self, count: int, horizon: int) -> Array | None:
        """Plans `[E, count, H, ...]` that follow the model's policy prior, if it has one."""

    def only(self, episode: int) -> "Scorer":
        """The scorer of one row of the batch."""


class Planner(Protocol):
    """Plans for many episodes at once. An optional `discount` attribute applies to the scores."""

    @property
    def horizon(self) -> int: ...

    def plan(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        """Return the chosen plans, `[E, H, A]`, and what to remember. `memory` starts as None."""


def takes_tensors(planner: object) -> bool:
    """Whether it is one of ours, which keep to the bounds and can run on a device. A subclass may do neither."""
    return bool(vars(type(planner)).get("_takes_tensors"))


class _Committed(NamedTuple):
    """The rest of a plan that is being carried out, how many of its steps are still to be taken, and what follows."""

    plans: Array
    left: int
    memory: Any


type Search = Callable[[Scorer, Any, Noise], tuple[Array, Any]]


def replanning(search: Search, every: int, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
    """One decision of a planner that searches only at every so many steps, and follows its plan in between."""
    if isinstance(memory, _Committed):
        plans, left, memory = memory
    else:
        (plans, memory), left = search(score, memory, noise), every
    if plans.shape[1] < left:
        raise InputError(f"replan_every is {every}, so the planner must return plans of at least that many steps.")
    return plans, _Committed(plans[:, 1:], left - 1, memory) if left > 1 else memory


@dataclass(frozen=True)
class Sampler:
    """What planners of sampled plans share. Each takes `replan_every` steps of a plan before its next search."""

    horizon: int
    samples: int
    discount: float = 1.0
    replan_every: int = field(default=1, kw_only=True)

    def __post_init__(self) -> None:
        for name in ("horizon", "samples", "replan_every", "iterations", "elites"):
            if (value := getattr(self, name, None)) is not None or name in ("horizon", "samples", "replan_every"):
                require_count(name, value)
        if not 0 < self.discount <= 1:
            raise InputError(f"discount must be above 0 and at most 1, not {self.discount!r}.")
        if self.replan_every > self.horizon:
            raise InputError(f"replan_every={self.replan_every} is beyond the horizon of {self.horizon}. Lower it.")

    def plan(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        return replanning(self.search, self.replan_every, score, memory, noise)

    def search(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        raise NotImplementedError

    def warm_mean(self, actions: Actions, last: Tensor | None, like: Tensor) -> Tensor:
        """What is left of the last plan, and the middle of the action's range after it. `like` is a batch of draws."""
        library, (low, high) = arrays.namespace(like), actions.bounds(like)
        middle = arrays.whole(low) if actions.discrete else (low + high) / 2
        blank = library.broadcast_to(middle, (len(like), self.horizon, *actions.shape))
        if last is None:
            return blank
        return library.concatenate([last[:, self.replan_every :], blank[:, : self.replan_every]], 1)

    def _draws(self, actions: Actions, noise: Noise) -> Tensor:
        return (noise.uniform if actions.discrete else noise.normal)(self.samples, self.horizon, *actions.shape)

    def _prior(self, actions: Actions, last: Tensor | None, like: Tensor, spread: float) -> "_Gaussian | _Categorical":
        centre = self.warm_mean(actions, last, like)
        if actions.discrete:
            return _Categorical(actions, centre, like, trust=0.0 if last is None else 0.25)
        return _Gaussian(actions, centre, like, spread)


def _best(plans: Tensor, scores: Tensor) -> Tensor:
    return arrays.by_row(plans, scores.argmax(1))


def best_few(scores: Tensor, count: int) -> Tensor:
    """The places of each row's highest scores, the earliest on a tie."""
    return arrays.namespace(scores).argsort(-scores, axis=1, stable=True)[:, :count]


def weighted_mean(values: Tensor, weights: Tensor | None) -> Tensor:
    """Over the candidates, which are axis 1."""
    if weights is None:
        return values.mean(1)
    if not isinstance(values, np.ndarray):
        weights = arrays.cast(weights, values)
    return arrays.namespace(values).einsum("en,en...->e...", weights, values)


def _with_proposals(plans: Tensor, proposed: Tensor | None) -> Tensor:
    return plans if proposed is None else arrays.assigned(plans, np.s_[:, -proposed.shape[1] :], proposed)


@dataclass(frozen=True)
class RandomShooting(Sampler):
    """The best of `samples` uniform plans, the earliest on a tie.

    With `warm_start`, the rest of the last chosen plan is one of them.
    """

    _takes_tensors: ClassVar[bool] = True
    warm_start: bool = False

    def search(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Tensor, Any]:
        plans = score.actions.from_uniform(noise.uniform(self.samples, self.horizon, *score.actions.shape))
        if memory is not None:
            plans = arrays.assigned(plans, np.s_[:, 0, : -self.replan_every], memory[:, self.replan_every :])
        best = _best(plans, score(plans))
        return best, best if self.warm_start else None


class _Gaussian:
    """A distribution over plans of Box actions."""

    def __init__(self, actions: Actions, centre: Tensor, like: Tensor, spread: float) -> None:
        low, high = actions.bounds(like)
        self.actions, self.mean = actions, centre
        self.deviation = arrays.namespace(like).broadcast_to(spread * (high - low) / 2, centre.shape)

    def sample(self, draws: Tensor) -> Tensor:
        draws *= self.deviation[:, None]
        draws += self.mean[:, None]
        return self.actions.clip(draws)

    def refit(self, plans: Tensor, weights: Tensor | None, narrow: bool) -> None:
        self.mean = weighted_mean(plans, weights)
        if narrow:
            self.deviation = weighted_mean((plans - self.mean[:, None]) ** 2, weights) ** 0.5

    def mode(self) -> Tensor:
        return self.actions.clip(self.mean)


class _Categorical:
    """A distribution over plans of labels, each step and component on its own."""

    def __init__(self, actions: Actions, centre: Tensor, like: Tensor, trust: float) -> None:
        self.actions, self.like = actions, like
        low, high = actions.bounds(like)
        counts = (high - low + 1)[..., None]
        self.even = (arrays.arange(actions.choices, like) < counts) / counts
        self.odds = trust * self._one_hot(centre) + (1 - trust) * self.even

    def _one_hot(self, plans: Tensor) -> Tensor:
        return arrays.cast(self.actions.one_hot(plans), self.like)

    def _labels(self, places: Tensor) -> Tensor:
        return self.actions.clip(self.actions.bounds(places)[0] + places)

    def sample(self, draws: Tensor) -> Tensor:
        return self._labels((draws[..., None] >= self.odds.cumsum(-1)[:, None, ..., :-1]).sum(-1))

    def refit(self, plans: Tensor, weights: Tensor | None, narrow: bool) -> None:
        self.odds = 0.9 * weighted_mean(self._one_hot(plans), weights) + 0.1 * self.even

    def mode(self) -> Tensor:
        return self._labels(self.odds.argmax(-1))


@dataclass(frozen=True)
class CEM(Sampler):
    """The cross-entropy method. It keeps the best plan among its candidates and acts on it.

    `elites` defaults to an eighth of the samples. `spread` is the first deviation, in half-ranges of the action.
    """

    _takes_tensors: ClassVar[bool] = True
    iterations: int = 3
    elites: int | None = None
    spread: float = 1.0
    warm_start: bool = True

    def search(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Tensor, Any]:
        draws = self._draws(score.actions, noise)
        belief = self._prior(score.actions, memory, draws, self.spread)
        proposed = score.proposals(1 + self.samples // 20, self.horizon)
        elites = min(self.elites or max(2, self.samples // 8), self.samples)
        best = None if memory is None else belief.mode()
        for done in range(self.iterations):
            plans = _with_proposals(belief.sample(self._draws(score.actions, noise) if done else draws), proposed)
            if best is not None and self.samples > 1:
                plans = arrays.assigned(plans, np.s_[:, 0], best)
            scores = score(plans)
            best = _best(plans, scores)
            if done + 1 < self.iterations:
                belief.refit(arrays.by_row(plans, best_few(scores, elites)), None, narrow=True)
        return best, best if self.warm_start else None


@dataclass(frozen=True)
class MPPI(Sampler):
    """Model-predictive path integral control: act on the exponentially weighted mean of the plans.

    `temperature` is in units of reward. By default it is a fifth of the lead of the best score over
    the median, so that the scale of the reward does not matter. `spread` is as for `CEM`.
    """

    _takes_tensors: ClassVar[bool] = True
    iterations: int = 1
    temperature: float | None = None
    spread: float = 0.5
    warm_start: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.temperature is not None and not self.temperature > 0:
            raise InputError(f"temperature must be positive, not {self.temperature!r}.")

    def search(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Tensor, Any]:
        draws = self._draws(score.actions, noise)
        belief = self._prior(score.actions, memory, draws, self.spread)
        proposed = score.proposals(1 + self.samples // 20, self.horizon)
        for done in range(self.iterations):
            plans = _with_proposals(belief.sample(self._draws(score.actions, noise) if done else draws), proposed)
            belief.refit(plans, self._weights(score(plans)), narrow=False)
        chosen = belief.mode()
        return chosen, chosen if self.warm_start else None

    def _weights(self, scores: Tensor) -> Tensor:
        library = arrays.namespace(scores)
        finite = library.isfinite(scores)
        any_finite = finite.any(1)
        best = library.where(any_finite, library.amax(scores, 1), 0.0)[:, None]
        behind = library.where(finite, best - library.where(finite, scores, 0.0), 0.0)
        temperature = self.temperature or (0.2 * library.quantile(behind, 0.5, 1)[:, None]).clip(1e-12, None)
        weights = library.exp(-behind / temperature) * (finite | ~any_finite[:, None])
        return weights / weights.sum(1)[:, None]


@dataclass(frozen=True)
class PerEpisode:
    """Your own planner, written for one episode at a time.

    `start()` is called as each episode begins and returns `choose(score, rng) -> action`, which may keep
    state. `score` takes plans `[N, H, A]` (integer `[N, H]`) and returns `[N]`. `choose` may also
    return its whole plan, `[H, A]`, of which `replan_every` steps are then taken.
    """

    start: Callable[[], Callable[[Callable[[Any], Array], np.random.Generator], Any]]
    horizon: int
    discount: float = 1.0
    replan_every: int = field(default=1, kw_only=True)

    def plan(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        return replanning(self._search, self.replan_every, score, memory, noise)

    def _search(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        choosers = memory or [self.start() for _ in range(len(noise))]
        chosen = [
            to_host(choose(_unbatched(score.only(row)), np.random.default_rng(seed)))
            for row, (choose, seed) in enumerate(zip(choosers, noise.seeds(), strict=True))
        ]
        plans = np.stack(chosen)
        return plans[:, None] if plans.shape[1:] == score.actions.shape else plans, choosers


def _unbatched(score: Scorer) -> Callable[[Any], Array]:
    return lambda plans: score(to_host(plans)[None])[0]
