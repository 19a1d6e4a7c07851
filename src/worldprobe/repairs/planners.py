"""Other ways of choosing actions with the same model: another horizon and sample count, or a standard planner."""

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import stats, thresholds
from worldprobe.core.errors import InputError
from worldprobe.core.model import WorldModel
from worldprobe.core.planners import CEM
from worldprobe.core.scorers import HeldCEM
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.evidence.case import CLOSED_LOOP, Case, Need
from worldprobe.evidence.dreams import mostly_gains
from worldprobe.repairs.base import Family, Fix, Names
from worldprobe.repairs.support import Support

_STANDARD_SAMPLES = 48
LONGER_AND_MORE = "longer horizon, more search"
_LONGER_AND_THINNER = "longer horizon, same model calls"
_SHORT_HORIZON = 12


class Change(StrEnum):
    """Which way a setting moves. The values name the claims of a planner sweep."""

    MORE_SEARCH = "search"
    LONGER = "horizon"
    LESS_SEARCH = "exploitation"
    SHORTER = "long-horizon"


@dataclass(frozen=True, repr=False)
class PlannerFix(Fix):
    layer: ClassVar[int] = 10

    @property
    def component(self) -> Component:
        return Component.PLANNER

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_A_SETTING

    def parts(self, model: WorldModel) -> dict[str, Any]:
        return {}

    def support(self, case: Case, others: Sequence[Fix] = ()) -> Support | None:
        return None

    def planner(self, subject: Subject) -> Any:
        raise NotImplementedError

    def looks_beyond(self, subject: Subject) -> bool:
        """Whether it looks further ahead than the subject's own planner."""
        return False

    def apply[Target: (Subject, WorldModel)](self, target: Target) -> Target:
        if isinstance(target, WorldModel):
            raise InputError(f"{type(self).__name__} changes the planner, so apply it to the Subject.")
        return replace(target, planner=self.planner(target), policy=None)


@dataclass(frozen=True, repr=False)
class Search(PlannerFix):
    """Other settings for the planner."""

    check: ClassVar[str] = "planner-settings"
    horizon: int | None = None
    samples: int | None = None
    change: Change = dataclasses.field(default=Change.MORE_SEARCH, repr=False)

    @property
    def settings(self) -> dict[str, Any]:
        return {name: value for name in ("horizon", "samples") if (value := getattr(self, name))}

    @property
    def complexity(self) -> float:
        if self.change is Change.MORE_SEARCH:
            return thresholds.PRICE_OF_MORE_SEARCH
        return super().complexity + 0.5 * (len(self.settings) - 1)

    def planner(self, subject: Subject) -> Any:
        planner: Any = subject.planner
        return replace(planner, **self.settings)

    def looks_beyond(self, subject: Subject) -> bool:
        return (self.horizon or 0) > subject.horizon

    def words(self, names: Names) -> tuple[str, str]:
        settings = " and ".join(f"{name}={value}" for name, value in self.settings.items())
        return "The planner's settings do not suit the task.", f"Plan with {settings}."


@dataclass(frozen=True, repr=False)
class StandardPlanner(PlannerFix):
    """`wp.CEM` on the same model, in place of the planner or the policy. With `moves`, plans hold that many actions."""

    check: ClassVar[str] = "standard-planner"
    horizon: int
    samples: int
    moves: int | None = None

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_A_PLANNER

    def planner(self, subject: Subject) -> Any:
        search = CEM(self.moves or self.horizon, self.samples, subject.gamma, iterations=2)
        return HeldCEM(search, self.horizon) if self.moves else search

    def looks_beyond(self, subject: Subject) -> bool:
        return subject.planner is not None and self.horizon > subject.horizon

    def words(self, names: Names) -> tuple[str, str]:
        held = f", holding each action for {self.horizon // self.moves} steps" if self.moves else ""
        remedy = f"Plan {self.horizon} steps ahead by CEM with {self.samples} samples, on the same model{held}."
        return "The agent chooses badly by its own model.", remedy


_BESIDE_A_VALUE = StandardPlanner(horizon=4, samples=16, moves=1)
"""In place of a policy. Its value head looks far enough ahead, and planning costs many times what the policy does."""


def other_settings(planner: Any) -> dict[str, Search]:
    """The settings to try, for a planner that is a dataclass with `horizon` and `samples`."""
    fields = {item.name for item in dataclasses.fields(planner)} if dataclasses.is_dataclass(planner) else set()
    if not {"horizon", "samples"} <= fields:
        return {}
    horizon, samples = planner.horizon, planner.samples
    longer = max(2 * horizon, min(5 * horizon, 20), _SHORT_HORIZON)
    found = {
        "more search": Search(samples=max(3 * samples, 64)),
        # A longer horizon needs more search to be a fair test.
        LONGER_AND_MORE: Search(longer, max(3 * samples // 2, 32), Change.LONGER),
        "longer horizon, same candidates": Search(longer, change=Change.LONGER),
        _LONGER_AND_THINNER: Search(longer, max(2, samples * horizon // longer), Change.LONGER),
    }
    if samples >= 16:
        found["less search"] = Search(samples=samples // 4, change=Change.LESS_SEARCH)
    if horizon >= max(6, 2 * getattr(planner, "replan_every", 1)):
        found["shorter horizon"] = Search(horizon // 2, change=Change.SHORTER)
    return found


def _in_vain(case: Case) -> bool:
    """More search is the dearest entrant, and of little use to a model that is plainly wrong."""
    return bool(case.defective) and Component.PLANNER not in case.defective


def is_doubted(case: Case) -> bool:
    return Component.PLANNER in case.suspects and not _in_vain(case)


def _may_gain(case: Case) -> bool:
    """Whether a longer or wider search has anything to find. Inside the model that is far cheaper to ask."""
    if case.thorough or not case.beats_floor or Component.PLANNER in case.suspects:
        return True
    if case.subject.model.has("value") and Component.OBJECTIVE in case.suspects:
        return True
    dreams = case.dreams
    searched, agent, random = stats.worst_for_missing(np.stack([dreams.searched, dreams.agent, dreams.random]))
    lead = (np.maximum(searched, agent) - random).sum()
    return mostly_gains(searched, agent) or bool((searched - agent).sum() > thresholds.SHORTFALL * lead)


def _propose(case: Case) -> Iterator[Fix]:
    subject = case.subject
    in_vain, doubts_planner = _in_vain(case), is_doubted(case)
    # Looking further leans less on the value head, so it is worth trying if only that is in doubt.
    doubts_value = subject.model.has("value") and case.defective == {Component.OBJECTIVE}
    settings = other_settings(subject.planner)
    if subject.planner is not None and not (in_vain or _may_gain(case)):
        in_vain = True
        if settings and subject.horizon < _SHORT_HORIZON:  # a plain search can miss what it takes many steps to see
            yield settings[_LONGER_AND_THINNER]
    for name, fix in settings.items():
        cheap = fix.change in (Change.LESS_SEARCH, Change.SHORTER)
        more = fix.change is Change.MORE_SEARCH or name == LONGER_AND_MORE
        if (cheap and not case.seems_sound) or (more and not in_vain):
            yield fix
    if case.own is None:
        return
    if subject.planner is None and subject.model.has("value"):
        if doubts_planner:
            yield _BESIDE_A_VALUE
        return
    # A planner with no settings cannot be asked for more search, so a standard one searches in its place.
    if subject.planner is not None and (doubts_planner or not (settings or in_vain)):
        yield StandardPlanner(subject.horizon, _STANDARD_SAMPLES)
    # The search that did best inside the agent's own model.
    if doubts_value or (doubts_planner and (case.dreams.moves < case.dreams.steps or not settings)):
        yield StandardPlanner(case.dreams.steps, _STANDARD_SAMPLES // 2, case.dreams.moves)


FAMILY = Family("planners", _propose, (*CLOSED_LOOP, Need.OBJECTIVE))
