"""Reward, termination and value, against what really happened."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight, mistakes
from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.engine.imagination import encoded_once
from worldprobe.engine.runs import run_episodes
from worldprobe.engine.runtime import Runtime, running
from worldprobe.evidence.case import Case
from worldprobe.evidence.experience import Raw, Units, cross_fit, experience, sample_rows
from worldprobe.evidence.readings import read_head, returns_to_go
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, undecided, untested

_MOST_ROWS = 10_000
_WORDS = {
    "reward": ("the real reward", thresholds.REWARD),
    "value": ("the return that followed", thresholds.ON_POLICY_VALUE),
}


@dataclass(frozen=True, eq=False)
class Agreement:
    """A head's outputs beside the truth.

    Attributes:
        slope, offset: The best line from predicted to real.
        unexplained: The share of real variance that no rescaling of the head explains.
        yardstick: The same for a small network fitted to the raw signals.
        excess: The first less the second.
    """

    predicted: Array
    real: Array
    slope: float
    offset: float
    unexplained: float
    yardstick: float
    excess: Estimate


@dataclass(frozen=True, eq=False, repr=False)
class Heads(Result):
    agreements: dict[str, Agreement]
    verdicts: Sequence[Claim]

    def section(self) -> Section:
        header = ("head", "variance unexplained", "by a fitted network", "real = slope", "x head + offset")
        rows = [(name, a.unexplained, a.yardstick, a.slope, a.offset) for name, a in self.agreements.items()]
        charts = []
        for name, found in self.agreements.items():
            every, ends = 1 + len(found.real) // 400, [found.real.min(), found.real.max()]
            points = Series("steps", found.real[::every], found.predicted[::every], role="main")
            series = [points, Series("perfect", ends, ends, role="truth")]
            charts.append(
                Chart(f"Predicted against real {name}", "scatter", _WORDS[name][0], f"predicted {name}", series)
            )
        text = "The heads read latents encoded from real observations, so errors of the dynamics do not count here."
        return Section("Objective", text, [Table("Agreement", header, rows)], charts, self.verdicts)


@dataclass
class _Examiner:
    subject: Subject
    runtime: Runtime
    data: Episodes
    streams: Streams
    alpha: float

    def __post_init__(self) -> None:
        self.latents, self.units = encoded_once(self.runtime, self.data, self.streams), Units.of(self.data)
        self.raw, self.rng = Raw(self.data), self.streams.generator("heads")
        self.agreements: dict[str, Agreement] = {}

    def continuous(self, name: str, on_policy: bool = True) -> Iterator[Claim]:
        (truth, margin), data, has = _WORDS[name], self.data, self.subject.model.has(name)
        question = f"the {name} head matches {truth}"
        if not has or data.rewards is None:
            yield untested(
                name,
                Component.OBJECTIVE,
                question,
                f"It needs {'rewards in the logs' if has else f'WorldModel({name}=...)'}.",
            )
            return
        real, rows = (
            (data.rewards, np.arange(len(data.step))) if name == "reward" else returns_to_go(data, self.subject.gamma)
        )
        rows = sample_rows(rows, _MOST_ROWS, self.rng)
        predicted, real = read_head(self.runtime, name, self.latents, data, rows), real[rows]
        if not np.isfinite(predicted).all():
            yield _not_finite(name, predicted)
            return
        if name == "reward" and np.any(data.terminals) and np.mean(predicted * real < 0) > thresholds.WRONG_SIGN:
            summary = (
                "The predicted reward has the wrong sign, so the model misjudges whether ending an episode is good."
            )
            yield Claim("reward-sign", Verdict.ESTABLISHED, summary, Component.OBJECTIVE)
        if Units(self.units.labels[rows], "").count < 2 or real.std() <= 1e-9 * np.abs(real).max():
            yield untested(
                name,
                Component.OBJECTIVE,
                f"the {name} head follows changes in {truth}",
                "The data shows no such change.",
            )
            return
        found = self.agreements[name] = self._compare(name, predicted, real, rows)
        opposite = found.slope < 0 and np.corrcoef(predicted, real)[0, 1] < -thresholds.OPPOSED_REWARD
        # A value describes one policy, and logs may come from another.
        doubt = "" if on_policy or opposite else " That is a fault only if the logs are this agent's own."
        claim = judged(
            name,
            Component.OBJECTIVE,
            found.excess,
            margin,
            "more of its variance unexplained than by a fitted network",
            yes=f"The {name} head {'runs opposite to' if opposite else 'does not match'} {truth}.{doubt}",
            no=f"The {name} head follows {truth}.",
            question=question,
            units=self.units.noun,
        )
        if claim.verdict is Verdict.RULED_OUT and found.unexplained > thresholds.LITTLE_EXPLAINED + margin:
            needs = "It explains little, but so does a network fitted to the observations."
            claim = Claim(name, Verdict.INCONCLUSIVE, undecided(question), Component.OBJECTIVE, needs=needs)
        if name == "value" and claim.verdict is Verdict.RULED_OUT and not _within(found.slope, thresholds.VALUE_SCALE):
            # A value may look further than the window does, so a ratio alone does not convict it.
            summary = undecided(f"the value's scale is right: returns vary {found.slope:.3g} times as much as it does")
            needs = "It ranks states well. Check its discount, and that any symlog or normalising is undone."
            claim = replace(claim, verdict=Verdict.INCONCLUSIVE, summary=summary, needs=needs)
        yield replace(claim, component=None) if doubt and claim.verdict is Verdict.ESTABLISHED else claim
        if name == "reward" and found.unexplained < margin and not _within(found.slope, thresholds.REWARD_NOTED_SCALE):
            yield Claim(
                "reward-scale", Verdict.ESTABLISHED, f"The real reward is {found.slope:.3g} times the predicted one."
            )

    def _weights(self, real: Array, rows: Array) -> Array:
        """No episode counts for more than three average ones, or a single runaway would decide the comparison."""
        units = np.unique(self.units.labels[rows], return_inverse=True)[1]
        totals = np.bincount(units, (real - real.mean()) ** 2)
        sparse = np.mean(real == np.median(real)) > 0.5  # then the few episodes that differ are all the evidence
        return np.ones(len(rows)) if sparse else 1 / np.maximum(1, totals / (3 * totals.mean()))[units]

    def _compare(self, name: str, predicted: Array, real: Array, rows: Array) -> Agreement:
        weights = self._weights(real, rows)
        level, usual = (float(np.average(values, weights=weights)) for values in (real, predicted))
        centred, spread = predicted - usual, weights * (real - level) ** 2
        varies = predicted.std() > 1e-9 * np.abs(predicted).max()
        slope = float((weights * centred) @ real / ((weights * centred) @ centred)) if varies else 0.0
        missed = weights * (level + max(slope, 0) * centred - real) ** 2
        inputs = self.raw.history(1, self.data.origin[rows])
        if name == "reward":
            inputs = np.hstack([inputs, self.raw.actions[rows], self.raw.changes[rows]])
        fitted = weights * (cross_fit(inputs, real[:, None], rows, self.units, self.rng)[:, 0] - real) ** 2
        excess = self.units.ratio(
            missed - (fitted if fitted.sum() < spread.sum() else spread), spread, rows, self.alpha
        )
        shares = (float(errors.sum() / spread.sum()) for errors in (missed, fitted))
        return Agreement(predicted, real, slope, level - slope * usual, next(shares), next(shares), excess)

    def termination(self) -> Iterator[Claim]:
        question, ends = "the model knows when episodes end", self.data.terminals
        if not self.subject.model.has("done") or ends is None:
            needs = (
                "It needs termination flags in the logs."
                if self.subject.model.has("done")
                else "It needs WorldModel(done=...)."
            )
            yield untested("termination", Component.OBJECTIVE, question, needs)
            if (
                ends is not None
                and ends.any()
                and self.subject.model.has("reward")
                and not self.subject.model.has("value")
            ):
                summary = (
                    f"The model has no termination head, although {ends.sum()} episodes did terminate, so plans count "
                    "reward after the end. Give WorldModel(done=...)."
                )
                yield Claim("no-termination", Verdict.ESTABLISHED, summary)
            return
        # A log that flags an ending on its last row does not say whether the step into that row or out of it ended.
        unsure = np.array([item.terminated and item.cut_short for item in self.data], bool)[self.data.episode]
        went_on = ~ends & ~(unsure & (self.data.remaining == 1))
        going, ending = sample_rows(np.flatnonzero(went_on), _MOST_ROWS, self.rng), np.flatnonzero(ends)
        odds = read_head(self.runtime, "done", self.latents, self.data, np.concatenate([going, ending]))
        if not np.isfinite(odds).all():
            yield _not_finite("done", odds)
            return
        if odds.min() < -1e-6 or odds.max() > 1 + 1e-6:
            summary = f"done returns values from {odds.min():.3g} to {odds.max():.3g}, not probabilities."
            yield Claim("termination", Verdict.ESTABLISHED, summary, Component.OBJECTIVE)
            return
        hazard = self.units.ratio(odds[: len(going)], np.ones(len(going)), going, self.alpha)
        yield judged(
            "false-termination",
            Component.OBJECTIVE,
            hazard,
            thresholds.FALSE_ENDINGS,
            "probability of ending, per step that did not end",
            yes="The model ends episodes that really go on.",
            no="The model does not end episodes that go on.",
            question="the model ends episodes that go on",
            units=self.units.noun,
        )
        missed = stats.ratio(1 - odds[len(going) :], np.ones(len(ending)), self.alpha)
        claim = judged(
            "missed-termination",
            Component.OBJECTIVE,
            missed,
            thresholds.MISSED_ENDINGS,
            "of endings missed",
            yes="The model goes on where episodes really end.",
            no="The model sees real endings.",
            question="the model misses real endings",
            units="terminated episodes",
        )
        absent = replace(claim, verdict=Verdict.NOT_TESTED, estimate=None, needs="It needs episodes that terminate.")
        yield claim if len(ending) else absent


def _within(ratio: float, factor: float) -> bool:
    return 1 / factor < ratio < factor


def _not_finite(name: str, values: Array) -> Claim:
    summary = f"{name} returns NaN or infinity on {1 - np.isfinite(values).mean():.1%} of real steps."
    return Claim(f"{name}-finite", Verdict.ESTABLISHED, summary, Component.OBJECTIVE)


def heads(
    subject: Subject,
    episodes: Given | None = None,
    *,
    own: Given | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Heads:
    """Compare the reward, termination and value heads with what happened in real episodes.

    The value is judged on the agent's `own` episodes, which are run here if it can act.
    """
    streams = Streams.of(seed)
    data = experience(subject, episodes, streams)
    if own is not None:
        own = subject.aligned(own)
    elif subject.acts and subject.model.has("value"):
        own = run_episodes(subject, 50, seed=streams.fresh("own"), record=True).episodes
    with running(subject.model) as runtime:
        general = valuer = _Examiner(subject, runtime, data, streams, alpha / 4)
        if own is not None and subject.model.has("value"):
            valuer = _Examiner(subject, runtime, own, streams, alpha / 4)
        claims = (*general.continuous("reward"), *general.termination(), *valuer.continuous("value", own is not None))
    return Heads(general.agreements | valuer.agreements, claims)


def _measure(case: Case) -> Heads:
    """The value has a check of its own: a broken agent's returns do not follow a sound value head."""
    with case.running() as runtime:
        examiner = _Examiner(case.subject, runtime, case.data, case.seed("heads"), case.alpha / 3)
        claims = (*examiner.continuous("reward"), *examiner.termination())
    return Heads(examiner.agreements, claims)


CHECK = Check(
    "heads",
    _measure,
    weights={
        "reward": Weight(Topic.REWARD, hint_from=thresholds.REWARD / 2, decisive_from=thresholds.REWARD_DECISIVE),
        "reward-sign": Weight(Topic.REWARD),
        "termination": Weight(Topic.DONE, decisive_from=0.0),
        "false-termination": Weight(Topic.DONE, vouches=False),
        "missed-termination": Weight(Topic.DONE),
        **mistakes(Topic.DONE, "no-termination"),
    },
    unweighted_claims=("reward-scale", "reward-finite", "done-finite"),
)
