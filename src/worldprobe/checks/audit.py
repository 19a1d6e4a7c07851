"""The plan audit: one bank of plans, scored at each rung from imagination up to reality."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import stats as ranks

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.checks.ladder import Ladder, climb
from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.errors import CannotBranch
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.evidence.case import PLANNING, Case
from worldprobe.results.base import Result, Shown
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, untested

_UNIT = "of the attainable gain is lost"


@dataclass(frozen=True)
class StepUp:
    """What is lost by choosing with one rung's scores when the next rung's are the truth.

    Attributes:
        regret: As a share of the best plan's lead over an average one.
        agreement: The mean rank correlation of the two rungs' scores.
        optimism: How much more the agent's own plan is overrated than an average one, in the same share.
    """

    name: str
    isolates: str
    regret: Estimate
    agreement: float | None = None
    optimism: Estimate | None = None


def _step_up(name: str, isolates: str, low: Array, high: Array, again: Array, groups: Array, alpha: float) -> StepUp:
    """`high` picks the best plan and `again`, a second draw of it, values the picks, so that luck is not regret."""
    rows = np.arange(len(low))
    low, high, again = (np.array([stats.worst_for_missing(row) for row in scores]) for scores in (low, high, again))
    best, room = again[rows, high.argmax(1)], np.maximum(high.max(1) - high.mean(1), 0)
    tied = low == low.max(1, keepdims=True)
    regret = stats.grouped_ratio(best - (again * tied).sum(1) / tied.sum(1), room, groups, alpha)
    varied = (np.ptp(low, axis=1) > 0) & (np.ptp(high, axis=1) > 0)
    agreement = (
        float(np.mean(ranks.pearsonr(*ranks.rankdata([low[varied], high[varied]], axis=2), axis=1)[0]))
        if varied.any()
        else None
    )
    overrated = (low - again)[:, 0] - (low - again).mean(1)
    return StepUp(name, isolates, regret, agreement, stats.grouped_ratio(overrated, room, groups))


def _steps(ladder: Ladder, alpha: float) -> Iterator[StepUp]:
    groups, (first, second) = ladder.episode, ladder.draws
    yield _step_up(
        "0 to 1",
        "prediction, and what the encoder lost",
        ladder.imagined,
        first["simulated"],
        second["simulated"],
        groups,
        alpha,
    )
    yield _step_up(
        "1 to 2",
        "the heads, or an encoder that misleads them",
        first["simulated"],
        first["true"],
        second["true"],
        groups,
        alpha,
    )
    yield _step_up("0 to 2", "the whole model", ladder.imagined, first["true"], second["true"], groups, alpha)
    if ladder.continued is not None:
        (real, again), small = ladder.continued, np.s_[:, :-1]
        rows = np.arange(len(real))
        yield _step_up(
            "2 to 3",
            "the value head, or a short horizon",
            ladder.finalists[small],
            real[small],
            again[small],
            rows,
            alpha,
        )
        wider = again[rows, real.argmax(1)] - again[rows, real[small].argmax(1)]
        yield StepUp("3 to 4", "search", stats.ratio(wider, real.max(1) - real.mean(1), alpha))


@dataclass(frozen=True, eq=False, repr=False)
class Audit(Result):
    """`audit["0 to 1"]` is one step up."""

    ladder: Ladder
    steps: Sequence[StepUp]
    by_distance: bool

    def __getitem__(self, name: str) -> StepUp:
        return {step.name: step for step in self.steps}[name]

    def section(self) -> Section:
        ladder = self.ladder
        rows = [(step.name, step.isolates, step.regret, step.agreement, step.optimism) for step in self.steps]
        table = Table("Each step up", ("rungs", "isolates", "regret", "rank agreement", "optimism"), rows)
        true, imagined = (s - np.median(s, axis=1, keepdims=True) for s in (ladder.draws[0]["true"], ladder.imagined))
        every = 1 + true.size // 600
        series = [
            Series("other plans", true[:, 1:].ravel()[::every], imagined[:, 1:].ravel()[::every], role="baseline"),
            Series("the agent's plan", true[:, 0], imagined[:, 0], role="main"),
        ]
        caption = (
            "Each score is relative to the median plan of its state. A sound model puts the points on a rising line."
        )
        chart = Chart("Planned against true scores", "scatter", "true score", "planned score", series, caption=caption)
        text = (
            f"{imagined.shape[1]} plans at each of {len(imagined)} visited states, "
            f"branched by {ladder.branching}. Rung 0 is "
            "imagined; 1 is simulated, then encoded and scored by the model's heads; "
            "2 is scored by the simulator; 3 adds the "
            "agent's real continuation; 4 draws on a larger bank. "
            "Regret is a share of the best plan's lead over an average one."
        )
        return Section("Plan audit", text, [table], [chart], list(self._claims()))

    def _claims(self) -> Iterator[Claim]:
        for name, check, component, who in (
            ("0 to 1", "audit-prediction", Component.DYNAMICS, "errors of prediction"),
            ("1 to 2", "audit-objective", Component.OBJECTIVE, "errors of the heads"),
        ):
            question = f"{who} make the planner choose worse plans"
            if np.isnan((regret := self[name].regret).value):
                yield untested(check, component, question, "All plans did equally well at the states audited.")
                continue
            yes, no = f"{question.capitalize()}.", f"{who.capitalize()} seldom lead to a worse plan."
            if component == Component.OBJECTIVE and self.by_distance:
                check, question = "goal-distance", "latent distance ranks plans as true progress does"
                yes, no = "Latent distance ranks plans unlike true progress.", f"{question.capitalize()}."
            yield judged(check, component, regret, thresholds.REGRET, _UNIT, yes=yes, no=no, question=question)


def audit(
    subject: Subject,
    episodes: int = 32,
    *,
    plans: int = 16,
    deep: bool = True,
    steps: int = 200,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Audit:
    """Score the agent's plan and `plans - 1` others at two states of each episode. `deep` adds rungs 3 and 4.

    The states lie in the first `steps` steps.
    It measures single decisions. Only a closed-loop run can say what a fault costs in return.
    """
    ladder = climb(subject, episodes, plans, deep, steps, Streams.of(seed))
    return Audit(ladder, list(_steps(ladder, alpha / 2)), by_distance=not subject.model.has("reward"))


_STEPS_IN_A_DIAGNOSIS = 25


def _measure(case: Case) -> Result:
    assert case.arm is not None
    seed = case.seed("audit")
    try:
        found = audit(
            case.subject,
            2 * case.arm.record,
            deep=case.thorough,
            steps=_STEPS_IN_A_DIAGNOSIS,
            seed=seed,
            alpha=case.alpha,
        )
    except CannotBranch as error:
        return Shown(Section("", claims=[untested("audit", Component.DYNAMICS, CHECK.question, str(error))]))
    # The audit alone blames the wrong part for a fault of the encoder, so what it sees is only noted.
    section = found.section()
    claims = [claim if claim.check == "goal-distance" else replace(claim, component=None) for claim in section.claims]
    return Shown(replace(section, claims=claims))


CHECK = Check(
    "audit",
    _measure,
    PLANNING,
    "the model ranks plans as the real system would",
    Component.DYNAMICS,
    {
        "audit-prediction": Weight(Topic.RANKING, hint_from=thresholds.REGRET / 2),
        "goal-distance": Weight(Topic.GOAL, decisive_from=thresholds.REGRET_DECISIVE),
    },
    again=False,
    unweighted_claims=("audit-objective",),
)
