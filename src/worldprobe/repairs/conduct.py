"""Repairs to what a planner does around its search: the scores it reads, where it starts, and what it sends."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.planners import Planner, Scorer
from worldprobe.core.randomness import Noise
from worldprobe.core.scorers import Recorded, Weighted
from worldprobe.core.subject import Subject
from worldprobe.evidence.case import PLANNING, Case, Need
from worldprobe.evidence.conduct import Slip
from worldprobe.repairs.base import Family, Fix, Names
from worldprobe.repairs.planners import PlannerFix, is_doubted

MINIMISES = "The planner minimises its scores, so it picks the worst plans."
TOO_HOT = "The planner's temperature is too high for the scale of its scores: good and bad plans weigh nearly alike."
_USUAL_SOFTNESS = (0.3, 0.08)
"""Temperatures to try, in median gaps between a search's scores and its best."""


@dataclass(frozen=True)
class _Wrapped:
    inner: Planner
    around: Callable[[Planner, Scorer, Any, Noise], tuple[Array, Any]]
    horizon: int
    discount: float

    def plan(self, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        return self.around(self.inner, score, memory, noise)


@dataclass(frozen=True, repr=False)
class _Around(PlannerFix):
    """It keeps the planner, and changes what goes in or comes out."""

    @property
    def complexity(self) -> float:
        return 1.0 if self.lossless else thresholds.PRICE_OF_SENDING_BEST

    def _plan(self, inner: Planner, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        raise NotImplementedError

    def planner(self, subject: Subject) -> Any:
        if subject.planner is None:
            raise InputError(f"{type(self).__name__} needs a subject with a planner.")
        return _Wrapped(subject.planner, self._plan, subject.horizon, getattr(subject.planner, "discount", 1.0))


@dataclass(frozen=True, repr=False)
class SendBest(_Around):
    """Lets the planner search as it does, and acts on the best plan that it scored.

    With `softness`, it acts on a softmax mean of the last plans, at that many median gaps behind the best score.
    """

    check: ClassVar[str] = "conduct"
    softness: float = 0.0

    def _plan(self, inner: Planner, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        watched = Recorded(score, np.arange(len(noise)))
        plans, memory = inner.plan(watched, memory, noise)
        if (best := watched.best_plans()) is None:
            return plans, memory
        for row in range(len(noise) if self.softness else 0):
            if search := watched.search_of(row):
                best[row] = search.blend(self.softness)
        return best, memory

    def words(self, names: Names) -> tuple[str, str]:
        chosen = "a weighted mean of the best plans that were" if self.softness else "the best plan that was"
        return "The planner does not send the plan that it scored best.", f"Send the first action of {chosen} scored."


@dataclass(frozen=True, repr=False)
class Scores(_Around):
    """Multiplies the scores that the planner reads. For a softmax, that divides the temperature."""

    check: ClassVar[str] = "score-scale"
    gain: float

    @property
    def lossless(self) -> bool:
        return True

    def _plan(self, inner: Planner, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        return inner.plan(Weighted(score, self.gain), memory, noise)

    def words(self, names: Names) -> tuple[str, str]:
        if self.gain < 0:
            return MINIMISES, "Take the highest score, or give the planner costs."
        return TOO_HOT, f"Divide the temperature by {self.gain:g}, or multiply the scores by as much."


@dataclass(frozen=True, repr=False)
class Start(_Around):
    """For a warm start that is "unshifted", "shifted_twice" or "stale". It drops the planner's memory at each step.

    With `shift`, it keeps the memory and moves each plan in it on by so many steps.
    """

    check: ClassVar[str] = "warm-start"
    mistake: str
    shift: int = 0

    @property
    def lossless(self) -> bool:
        return True

    def _plan(self, inner: Planner, score: Scorer, memory: Any, noise: Noise) -> tuple[Array, Any]:
        shape = (len(noise), inner.horizon, *score.actions.shape)
        steps = np.clip(np.arange(inner.horizon) + self.shift, 0, inner.horizon - 1)

        def moved(leaf: Array) -> Array:
            return leaf[:, steps] if tuple(leaf.shape) == shape else leaf

        return inner.plan(score, nests.apply(moved, memory) if self.shift else None, noise)

    @property
    def fault(self) -> str:
        return {
            "unshifted": "The planner's warm start is not shifted: each search starts from the last plan as it was.",
            "shifted_twice": "The planner's warm start is shifted by two steps for each one taken.",
            "stale": "The planner's warm start is stale: it does not follow the plans that are chosen.",
        }[self.mistake]

    def words(self, names: Names) -> tuple[str, str]:
        return self.fault, "Start each search from the last chosen plan less its first action, or from nothing."


def _propose(case: Case) -> Iterator[Fix]:
    conduct = case.dreams.conduct
    account = conduct.explained
    if conduct.warm_start:
        mistake = conduct.warm_start.name.lower()
        yield Start(mistake)
        if shift := {"unshifted": 1, "shifted_twice": -1}.get(mistake):
            yield Start(mistake, shift)
    if not is_doubted(case):
        return
    yield SendBest()
    if conduct.minimises:
        yield Scores(-1.0)
    elif account and conduct.too_hot:
        yield from (Scores(float(f"{account.choice.softness / usual:.1g}")) for usual in _USUAL_SOFTNESS)
    elif account and account.slip is not Slip.NONE and account.choice.spread:
        yield SendBest(float(f"{account.choice.softness or _USUAL_SOFTNESS[0]:.2g}"))


FAMILY = Family("conduct", _propose, (*PLANNING, Need.OWN_EPISODES))
