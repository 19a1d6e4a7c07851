"""Does the planner or policy choose well by its own model? The model's accuracy plays no part in that."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Component
from worldprobe.evidence.case import CLOSED_LOOP, Case, Need
from worldprobe.evidence.dreams import Dreams
from worldprobe.results.base import Result
from worldprobe.results.sections import Claim, Section, Table, judged, untested

_CHOOSES = "the agent chooses well by its own model"
_UNIT = "of the lead over random actions"


@dataclass(frozen=True, eq=False, repr=False)
class Choices(Result):
    """Attributes:
    shortfall: How far the agent's imagined run is behind the best plan found, as a share of that plan's lead.
    unkept: The same, behind what its own value head expects of it.
    outranked: The share of the planner's candidates that score above the plan that it returns.
    """

    dreams: Dreams
    shortfall: Estimate
    unkept: Estimate | None
    outranked: Estimate | None

    def section(self) -> Section:
        dreams = self.dreams
        scores = {
            "the agent": dreams.agent,
            "the best fixed plan found": dreams.searched,
            "random plans": dreams.random,
        }
        if dreams.promised is not None:
            scores["the value head's promise"] = dreams.promised
        rows = [(name, stats.mean(stats.worst_for_missing(values))) for name, values in scores.items()]
        text = f"The agent acts inside its own model for {dreams.steps} steps, from one real state of each episode."
        table = Table("Scores under the model", ("of", "mean score"), rows)
        return Section("Choices", text, [table], [], list(self._claims()))

    def _claims(self) -> Iterator[Claim]:
        if self.outranked is not None:
            yield judged(
                "conduct",
                Component.PLANNER,
                self.outranked,
                thresholds.OUTRANKED,
                "of its candidates score higher",
                yes="The plan that the planner sends is not among the best that it scored.",
                no="The planner sends one of the best plans that it scored.",
                question="the planner sends one of the best plans that it scored",
            )
        if np.isnan(self.shortfall.value):
            yield untested("choice", Component.PLANNER, _CHOOSES, "The model scores all plans alike.")
            return
        yield judged(
            "choice",
            Component.PLANNER,
            self.shortfall,
            thresholds.SHORTFALL,
            _UNIT,
            yes=f"By its own model the agent chooses badly: a plain search over {self.dreams.steps} steps does better.",
            no=f"By its own model, the agent does about as well as a plain search over {self.dreams.steps} steps.",
            question=_CHOOSES,
        )
        if self.unkept is not None and not np.isnan(self.unkept.value):
            yield judged(
                "unkept-promise",
                None,
                self.unkept,
                thresholds.UNKEPT_PROMISE,
                _UNIT,
                yes="Inside its own model, the agent earns less than its value head expects of it.",
                no="Inside its own model, the agent earns about what its value head expects of it.",
                question="the agent earns what its value head expects, inside its own model",
            )


def _behind(reference: Array, dreams: Dreams, alpha: float) -> Estimate:
    best, agent, random = stats.worst_for_missing(np.stack([reference, dreams.agent, dreams.random]))
    return stats.ratio(best - agent, np.maximum(best, agent) - random, alpha)


def _measure(case: Case) -> Choices:
    dreams, alpha = case.dreams, case.alpha / 3
    unkept = None
    if dreams.promised is not None and case.subject.model.has("reward") and case.subject.gamma < 1:
        unkept = _behind(dreams.promised, dreams, alpha)
    outranked = None if dreams.outranked is None else stats.ratio(dreams.outranked, np.ones(len(dreams.agent)), alpha)
    return Choices(dreams, _behind(dreams.searched, dreams, alpha), unkept, outranked)


CHECK = Check(
    "choice",
    _measure,
    (*CLOSED_LOOP, Need.OBJECTIVE, Need.OWN_EPISODES),
    _CHOOSES,
    Component.PLANNER,
    {
        "conduct": Weight(Topic.CONDUCT, hint_from=thresholds.OUTRANKED / 2),
        "choice": Weight(Topic.CHOICE, hint_from=0.0),
        "unkept-promise": Weight(Topic.CHOICE),
    },
)
