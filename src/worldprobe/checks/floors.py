"""The agent's return against acting at random and doing nothing."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.adapters.worlds import open_world
from worldprobe.checks.base import Check, Topic, Weight, mistakes
from worldprobe.core import stats, thresholds
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.core.worlds import LONGEST_EPISODE
from worldprobe.engine.behaviours import Agent
from worldprobe.engine.loop import Runs
from worldprobe.engine.runs import run_episodes
from worldprobe.evidence.case import CLOSED_LOOP, Case
from worldprobe.evidence.outcomes import FLOORS, MIN_LEAD_SCALE, earns_maximum, is_at_ceiling, level, measure_lead_scale
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, undecided

MAXIMUM_OUTCOME = "maximum-outcome"


@dataclass(frozen=True, eq=False, repr=False)
class Floors(Result):
    agent: Runs
    floors: dict[str, Runs]
    chosen_margin: float | None
    alpha: float
    max_steps: int | None = None
    stopped_by_us: bool = False
    """Whether episodes were stopped at the default length, which neither the user nor the environment chose."""
    is_task_abridged: bool = False
    """Whether a budget shortened the episodes or thinned the search, either of which can remove a lead."""

    @property
    def better_floor(self) -> str:
        return max(self.floors, key=lambda name: level(self.floors[name]).value)

    def margin(self) -> float:
        """The smallest lead over the floor that matters."""
        if self.chosen_margin is not None:
            return self.chosen_margin
        return thresholds.MARGIN_OF_LEAD * measure_lead_scale(self.agent, list(self.floors.values()))

    def section(self) -> Section:
        runs, unit = {"agent": self.agent, **self.floors}, self.agent.unit
        leads = {name: stats.paired(self.agent.outcomes, floor.outcomes) for name, floor in self.floors.items()}
        rows = [(n, level(r), leads.get(n), float(r.lengths.mean()), int(r.crashed.sum())) for n, r in runs.items()]
        table = Table("Outcomes", ("behaviour", unit, "agent's lead", "mean steps", "crashed"), rows)
        series = Series.of(unit, list(runs), map(level, runs.values()), role="main")
        chart = Chart("The agent against the floors", "forest", "", f"mean {unit}", [series])
        text = f"{len(self.agent.returns)} paired episodes."
        if self.margin() > MIN_LEAD_SCALE:
            text += f" A lead over the floor matters from {self.margin():.3g} {unit}."
        claims = [self._floor_claim(), *self._length(), *self._starts(), *self._conduct()]
        if claims[0].verdict is Verdict.INCONCLUSIVE and earns_maximum(self.agent, list(self.floors.values())):
            summary = f"The agent's mean {unit} is the highest that any episode reached."
            claims.append(Claim(MAXIMUM_OUTCOME, Verdict.RULED_OUT, summary))
        return Section("Outcome", text, [table], [chart], claims)

    def _floor_claim(self) -> Claim:
        name = self.better_floor
        lead = self._estimate_lead(self.floors[name])
        # Even with no success in either arm, the interval of a difference in rates is several points wide.
        margin = self.margin() * (1 if self.agent.successes is None else 2)
        question = f"the agent beats {name}"
        claim = judged(
            "floor",
            Component.UNSEPARATED,
            lead,
            margin,
            f"lead in {self.agent.unit}",
            yes=f"The agent is not stuck at the floor: it beats {name}.",
            no=f"The agent does {'worse' if lead.high < 0 else 'no better'} than {name}.",
            question=question,
        )
        # The defect is the absence of a lead, so the verdicts of `judged` are reversed.
        if claim.verdict is Verdict.ESTABLISHED:
            return replace(claim, verdict=Verdict.RULED_OUT)
        if lead.high < -margin:  # An established deficit needs no minimum sample size.
            claim = replace(claim, verdict=Verdict.RULED_OUT, summary=f"The agent does worse than {name}.", needs="")
        if claim.verdict is Verdict.INCONCLUSIVE:
            return claim
        if reason := self._explain_missing_lead(name, lead, margin):
            return replace(claim, verdict=Verdict.INCONCLUSIVE, summary=undecided(question), needs=reason)
        return replace(claim, verdict=Verdict.ESTABLISHED)

    def _estimate_lead(self, baseline: Runs) -> stats.Estimate:
        """Estimate the paired lead, with no allowance for unseen episodes: an unseen gain is no lead."""
        if self.agent.successes is not None:
            return stats.paired(self.agent.outcomes, baseline.outcomes, self.alpha)
        agent_returns, baseline_returns = stats.worst_for_missing(np.stack([self.agent.returns, baseline.returns]))
        return replace(stats.mean(agent_returns - baseline_returns, self.alpha), bounded=True)

    def _explain_missing_lead(self, name: str, lead: stats.Estimate, margin: float) -> str:
        """Return why the absence of a lead over the baseline `name` is no evidence of a fault, or an empty string."""
        is_constant = self.agent.successes is None and np.ptp(self.floors[name].outcomes) == 0
        if is_at_ceiling(self.agent, list(self.floors.values())):
            return (
                f"The agent reaches the highest {self.agent.unit} of any episode, and so does {name}. If a higher one "
                "is possible, the agent misses it. Otherwise use harder starts, or raise max_steps."
            )
        if self.is_task_abridged:
            return "It does not in the closed loop that the budget allowed. Raise the budget."
        if self.max_steps and is_constant and lead.low >= -margin and lead.high <= margin:
            return (
                f"Both get the same return in every episode, so max_steps={self.max_steps} may end episodes "
                "before any reward can be reached. Raise it."
            )
        if self.stopped_by_us:
            return f"Episodes were stopped at {LONGEST_EPISODE:,} steps, perhaps too soon. Set max_steps."
        return ""

    def _length(self) -> Iterator[Claim]:
        if self.stopped_by_us:
            summary = f"The environment shows no time limit, so episodes were stopped at max_steps={LONGEST_EPISODE:,}."
            yield Claim("episode-length", Verdict.ESTABLISHED, summary)

    @property
    def solved_starts(self) -> stats.Estimate | None:
        """Success that both floors share is owed to the starts."""
        random, idle = (runs.successes for runs in self.floors.values())
        if random is None or idle is None:
            return None
        return stats.rate(int((random & idle).sum()), len(idle), self.alpha)

    def _starts(self) -> Iterator[Claim]:
        if (free := self.solved_starts) is not None and free.low > thresholds.SOLVED_STARTS:
            summary = (
                f"Starts are already solved: {free.value:.0%} of episodes succeed with random actions and with none."
            )
            yield Claim("starts-solved", Verdict.ESTABLISHED, summary, Component.DATA, free, "success rate")

    def _conduct(self) -> Iterator[Claim]:
        agent, tally = self.agent, self.agent.tally
        if agent.crashed.any():
            summary = "Episodes crash: the agent chooses NaN actions, or the environment returns NaN."
            rate = stats.rate(int(agent.crashed.sum()), len(agent.crashed), self.alpha)
            yield Claim("crash", Verdict.ESTABLISHED, summary, Component.UNSEPARATED, rate, "of episodes")
        if tally.diverged:
            summary = (
                f"{tally.diverged / tally.plans:.2%} of the planner's candidates score NaN or infinity in imagination."
            )
            yield Claim("plan-divergence", Verdict.ESTABLISHED, summary, Component.DYNAMICS)
        if agent.outside.any() or tally.outside:
            share = agent.outside.sum() / max(agent.lengths.sum(), 1)
            summary = f"{share:.1%} of actions were out of bounds, and were clipped." if share else ""
            if tally.outside:
                summary += f" {tally.outside / tally.plans:.0%} of the plans that the planner scores are out of bounds."
            blamed = Component.PLANNER if tally.outside and share > thresholds.OUT_OF_BOUNDS else None
            yield Claim("action-bounds", Verdict.ESTABLISHED, summary.strip(), blamed)
        else:
            yield Claim("action-bounds", Verdict.RULED_OUT, "Every action was within bounds.", Component.PLANNER)


def _stopped_by_us(subject: Subject, runs: Runs) -> bool:
    if runs.lengths.max() < LONGEST_EPISODE:
        return False
    with open_world(subject) as world:
        return world.time_limit is None


def floors(
    subject: Subject,
    episodes: int = 100,
    *,
    seed: int | Streams = 0,
    margin: float | None = None,
    alpha: float = stats.ALPHA,
    record: bool | int = False,
) -> Floors:
    """Run the agent, random actions and doing nothing on the same episodes."""
    agent = run_episodes(subject, episodes, seed=seed, behaviour=Agent(subject), record=record)
    others = {name: run_episodes(subject, episodes, seed=seed, behaviour=b, label=name) for name, b in FLOORS.items()}
    return Floors(agent, others, margin, alpha / 2, subject.max_steps, _stopped_by_us(subject, agent))


def _measure(case: Case) -> Floors:
    """More episodes are run only while the lead over the floor, or the share of solved starts, is in doubt."""
    assert case.arm is not None
    looks = [stop for stop in case.arm.stops if stop >= case.arm.record]
    for stop in looks:
        others = {name: arm.runs(stop) for name, arm in case.floors.items()}
        found = Floors(case.arm.runs(stop), others, None, case.alpha / 2 / len(looks), case.subject.max_steps)
        if (free := found.solved_starts) is not None and free.low <= thresholds.SOLVED_STARTS < free.value:
            continue
        lead = stats.paired(found.agent.outcomes, others[found.better_floor].outcomes)
        # Success rates have wide intervals, so only they go on once there are enough episodes to show no lead.
        enough = stop >= thresholds.FEWEST_TO_RULE_OUT and (found.agent.successes is None or lead.low > 0)
        if found.claims[0].verdict is not Verdict.INCONCLUSIVE or enough:
            break
    return replace(
        found, stopped_by_us=_stopped_by_us(case.subject, found.agent), is_task_abridged=case.is_task_abridged
    )


CHECK = Check(
    "floor",
    _measure,
    CLOSED_LOOP,
    "the agent beats random actions and doing nothing, and what any fault costs it",
    Component.PLANNER,
    {
        "floor": Weight(Topic.HARM),
        **mistakes(Topic.FACT, "starts-solved", decisive=True),
        "crash": Weight(Topic.HARM),
        "plan-divergence": Weight(Topic.IMAGINATION),
        "action-bounds": Weight(Topic.CONDUCT),
    },
    unweighted_claims=("episode-length", MAXIMUM_OUTCOME),
)
