"""Two subjects, measured on the same episodes."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from worldprobe.checks.controls import require_valid
from worldprobe.checks.vitals import YOURS, in_words, is_error, measure_vitals
from worldprobe.core import nests, stats
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Verdict
from worldprobe.engine.behaviours import Agent
from worldprobe.engine.runs import run_episodes
from worldprobe.evidence.clocks import Clock
from worldprobe.evidence.environment_matching import EnvironmentMatch, ReferenceEnvironment
from worldprobe.evidence.experience import Units, collect
from worldprobe.evidence.outcomes import level, pilot_margin
from worldprobe.evidence.output_differences import ROUND_OFF, measure_output_differences
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, untested

_MARGIN = 0.02


def _shares_the_scale(name: str) -> bool:
    return YOURS not in name and not name.endswith("ratio")


@dataclass(frozen=True, eq=False, repr=False)
class Comparison(Result):
    """Attributes:
    rows: By measurement: its value for A, its value for B, and B less A.
    outcome: The name of the row that is the closed-loop outcome, if both can act.
    output_differences: By output, how far the two subjects differ from each other on the same inputs.
    """

    rows: Mapping[str, tuple[float, float, Estimate]]
    outcome: str | None
    margin: float
    noun: str
    note: str = ""
    output_differences: Mapping[str, Estimate] = field(default_factory=dict)

    @property
    def worse(self) -> bool:
        """Whether B is established as worse: in outcome, or without one, in any error."""
        signs = {self.outcome: -1} if self.outcome else {name: 1 for name in self.rows if is_error(name)}
        return any(
            self.rows[name][2].mapped(sign).exceeds(self._margin(name)) is Verdict.ESTABLISHED
            for name, sign in signs.items()
        )

    def _margin(self, name: str) -> float:
        if name == self.outcome:
            return self.margin
        return max(0.0 if YOURS in name else _MARGIN, 0.05 * min(map(abs, self.rows[name][:2])))

    def section(self) -> Section:
        table = Table(
            "B against A", ("measurement", "A", "B", "B less A"), [(name, *row) for name, row in self.rows.items()]
        )
        others = {name: row[2] for name, row in self.rows.items() if name != self.outcome and _shares_the_scale(name)}
        charts = [
            Chart(
                "What moved",
                "forest",
                "",
                "B less A",
                [Series.of("change", list(others), others.values(), role="main")],
            )
        ]
        text = (
            "Both models are measured on the same episodes. Errors are squared, where a trivial guess has 1. "
            "The action response is no error: it is how far other actions move the prediction."
        )
        return Section("Comparison", f"{text} {self.note}".strip(), [table], charts, list(self._claims()))

    def _claims(self) -> Iterator[Claim]:
        if self.outcome is None:
            yield untested(
                "outcome", None, "B does better than A", "It needs an environment, and a planner or policy in both."
            )
        for name, (_, _, change) in self.rows.items():
            words, up = in_words(name), change.value > 0
            verdict = (
                f"B is {'better' if up else 'worse'} than A."
                if name == self.outcome
                else f"B's {words} is {'higher' if up else 'lower'}."
            )
            yield judged(
                name, None, change, self._margin(name), words * (name == self.outcome), yes=verdict,
                no=f"The {words} is the same to within {self._margin(name):.2g}.", question=f"the {words} differs",
                units="episodes" if name == self.outcome else self.noun, two_sided=True,
            )  # fmt: skip
        for label, difference in self.output_differences.items():
            yield judged(
                f"{label} differ".replace(" ", "-"),
                None,
                difference,
                ROUND_OFF,
                "of their magnitude",
                yes=f"A's and B's outputs differ: they give different {label} for the same inputs.",
                no=f"A and B give the same {label}, up to round-off.",
                question=f"A and B give the same {label}",
                units=self.noun,
            )


def _match_environments(first: Subject, second: Subject, streams: Streams) -> EnvironmentMatch:
    if first.env is None or second.env is None or (first.env is second.env and first.success == second.success):
        return EnvironmentMatch.SAME_OUTCOMES
    reference = ReferenceEnvironment.from_subject(first, streams)
    return reference.compare_with(second, "A and B cannot be compared", always_run_agent=True)


def compare(
    first: Subject,
    second: Subject,
    episodes: int = 100,
    *,
    margin: float | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> Comparison:
    """A paired verdict on two checkpoints or configurations, and which measurements moved."""
    streams, note = Streams.of(seed), ""
    require_count("episodes", episodes)
    clocks = Clock.of(first), Clock.of(second)
    if difference := clocks[0].differs_from(clocks[1]):
        raise InputError(f"A and B cannot be compared, as {difference}")
    if clocks[0].length and clocks[1].length and clocks[0].length != clocks[1].length:
        shorter = min(clocks[0].length, clocks[1].length)
        first, second = replace(first, max_steps=shorter), replace(second, max_steps=shorter)
        note = f"A's episodes last {clocks[0].length} steps and B's {clocks[1].length}, so both were run for {shorter}."
    for label, subject in (("A", first), ("B", second)):
        require_valid(subject, f"{label} cannot be compared", streams)
    match = _match_environments(first, second, streams)
    if match is EnvironmentMatch.OTHER_TRAJECTORIES:
        note += " Their environments differ under the same actions, so each outcome is that of the agent in its own."
    elif match is EnvironmentMatch.OTHER_REWARDS:
        second = replace(second, env=first.env)
        note += " B's environment gives different rewards for the same steps, so both were run in A's."
    both = first, second
    data = first.logs if first.env is None else collect(first, 40, seed=streams.fresh("A"))
    assert data is not None
    theirs = collect(second, 40, seed=streams.fresh("B")) if second.env is not None else second.logs
    if theirs is None or nests.layout((theirs.observations, theirs.actions)) != nests.layout(
        (data.observations, data.actions)
    ):
        raise InputError(
            "A and B have different observations or actions, so they cannot be measured on the same episodes."
        )
    if second.aligned(data) is not data:
        raise InputError(
            f"A steps every {first.model.dt or 'row'} and B every {second.model.dt or 'row'}, so their errors on "
            "the same logs cannot be compared. Give both models the same dt."
        )
    data += theirs if first.env is not None and second.env is not None else ()
    rows, outcome = {}, None
    if first.acts and second.acts:
        runs = [
            run_episodes(subject, episodes, seed=streams, label=label)
            for label, subject in zip("AB", both, strict=True)
        ]
        outcome = runs[0].unit
        rows[outcome] = (
            level(runs[0]).value,
            level(runs[1]).value,
            stats.paired(runs[1].outcomes, runs[0].outcomes, alpha / 2),
        )
        if margin is None:
            margin = pilot_margin(first, [Agent(first), Agent(second)], streams)
    both = (replace(first, metrics=(metrics := {**second.metrics, **first.metrics})), replace(second, metrics=metrics))
    before, after = (measure_vitals(subject, data, max(first.horizon, 2), 6000, streams)[0] for subject in both)
    for name in before:
        if name not in after or not all(
            found[name][1].sum() > 0 and np.isfinite(found[name]).all() for found in (before, after)
        ):
            continue
        old, new = (stats.linearised(*found[name]) for found in (before, after))
        change = stats.ratio(new - old, np.ones(len(old)), alpha / 2 / len(before))
        rows[name] = float(old.mean()), float(new.mean()), change
    differences = measure_output_differences(first, second, data, streams, alpha)
    return Comparison(rows, outcome, margin or 0.0, Units.of(data).noun, note.strip(), differences)
