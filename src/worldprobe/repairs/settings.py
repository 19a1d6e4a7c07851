"""Any number that a planner exposes. Other values are tried inside its own model, at no cost in real episodes."""

import copy
import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import arrays, nests, stats, thresholds
from worldprobe.core.model import WorldModel
from worldprobe.core.subject import Subject
from worldprobe.evidence.case import PLANNING, Case, Need
from worldprobe.repairs.base import Family, Fix, Names
from worldprobe.repairs.planners import PlannerFix, is_doubted

_RACED_ELSEWHERE = ("horizon", "samples", "discount")
_FACTORS = (0.02, 0.2, 5.0, 50.0)
_COUNT_FACTORS = (0.1, 0.3, 3.0)
_MOST_SETTINGS, _NOMINEES = 8, 2
_STARTS, _STEPS = 8, 10
_FAR_SIGHTED = 0.99


def _is_frozen(planner: Any) -> bool:
    return bool(dataclasses.is_dataclass(planner) and planner.__dataclass_params__.frozen)  # type: ignore[union-attr]


@dataclass(frozen=True, repr=False)
class Setting(PlannerFix):
    """Another value for one attribute of the planner."""

    check: ClassVar[str] = "planner-settings"
    name: str
    value: float
    was: float | None = dataclasses.field(default=None, repr=False, compare=False)

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_A_DREAMT_SETTING

    def planner(self, subject: Subject) -> Any:
        planner: Any = subject.planner
        if _is_frozen(planner):
            return replace(planner, **{self.name: self.value})
        # It may keep buffers that it writes to, so the copy gets its own.
        planner = copy.copy(planner)
        for name, held in vars(planner).items():
            if arrays.is_tensor(held) or isinstance(held, list | dict):
                vars(planner)[name] = nests.copy(held)
        setattr(planner, self.name, self.value)
        return planner

    def words(self, names: Names) -> tuple[str, str]:
        fault = f"The planner's {self.name} is too {'low' if self.value > (self.was or 0) else 'high'}."
        was = "" if self.was is None else f", not {self.was:g}"
        return fault, f"Plan with {self.name}={self.value:g}{was}. It does better inside its own model too."


@dataclass(frozen=True, repr=False)
class Discount(PlannerFix):
    """Another discount for the scores of plans."""

    check: ClassVar[str] = "discount"
    value: float

    def apply[Target: (Subject, WorldModel)](self, target: Target) -> Target:
        return super().apply(target) if isinstance(target, WorldModel) else replace(target, discount=self.value)

    def words(self, names: Names) -> tuple[str, str]:
        return "The planner's discount is too low.", f"Plan with a discount of {self.value:g}."


def _numbers(planner: Any) -> dict[str, float]:
    if _is_frozen(planner):
        held = {field.name: getattr(planner, field.name) for field in dataclasses.fields(planner) if field.init}
    else:
        held = getattr(planner, "__dict__", {})
    usable = [name for name, value in held.items() if type(value) in (int, float) and 0 < abs(value) < np.inf]
    return {name: held[name] for name in usable if not name.startswith("_") and name not in _RACED_ELSEWHERE}


def _other_values(name: str, value: float) -> Iterator[Setting]:
    if isinstance(value, int):
        others: set[float] = {max(1, round(value * factor)) for factor in _COUNT_FACTORS}
    else:
        others = {float(f"{value * factor:.2g}") for factor in _FACTORS}
    return (Setting(name, other, value) for other in sorted(others - {value}))


def _dreamt(case: Case) -> list[Setting]:
    """The values with which the planner earns clearly more in its own model, the best first and one for each name."""
    subject, dreams, best = case.subject, case.dreams, dict[str, tuple[float, Setting]]()
    lead = stats.worst_for_missing(np.fmax(dreams.agent, dreams.searched) - dreams.random).mean()
    with case.dreaming(_STARTS) as dreamer:
        own = dreamer.earned(subject, _STEPS)
        for name, value in list(_numbers(subject.planner).items())[:_MOST_SETTINGS]:
            for setting in _other_values(name, value):
                try:
                    gain = float(np.mean(dreamer.earned(setting.apply(subject), _STEPS) - own))
                except Exception:  # the planner may refuse the value, in any way
                    continue
                if gain > max(thresholds.DREAMT_GAIN * lead * _STEPS / dreams.steps, best.get(name, (0.0,))[0]):
                    best[name] = gain, setting
    return [setting for _, setting in sorted(best.values(), key=lambda pair: -pair[0])]


def _propose(case: Case) -> Iterator[Fix]:
    subject = case.subject
    if subject.gamma**subject.horizon < thresholds.SHORT_SIGHTED:
        yield Discount(_FAR_SIGHTED)
    if is_doubted(case) and _numbers(subject.planner):
        yield from _dreamt(case)[:_NOMINEES]


FAMILY = Family("planner settings", _propose, (*PLANNING, Need.OWN_EPISODES))
