"""Sweeps of search and horizon, which tell a starved planner, a short horizon and an exploited model apart."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from worldprobe.core import stats
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component
from worldprobe.engine.behaviours import Agent
from worldprobe.engine.loop import Runs
from worldprobe.engine.trials import Trials
from worldprobe.evidence.outcomes import level, pilot_margin
from worldprobe.repairs.planners import Change, Search, other_settings
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged

_QUESTIONS = {
    Change.MORE_SEARCH: "more search",
    Change.LONGER: "a longer horizon",
    Change.LESS_SEARCH: "less search",
    Change.SHORTER: "a shorter horizon",
}


@dataclass(frozen=True, eq=False, repr=False)
class PlannerSweep(Result):
    base: Runs
    settings: Mapping[str, Search]
    runs: Mapping[str, Runs]
    margin: float
    alpha: float

    def gain(self, name: str, alpha: float = stats.ALPHA) -> Estimate:
        return stats.paired(self.runs[name].outcomes, self.base.outcomes, alpha)

    def section(self) -> Section:
        rows: list[Any] = [("as given", "", level(self.base), None, self.base.calls_per_decision)]
        for name, runs in self.runs.items():
            changes = ", ".join(f"{key}={value}" for key, value in self.settings[name].settings.items())
            rows.append((name, changes, level(runs), self.gain(name), runs.calls_per_decision))
        table = Table("Settings", ("planner", "with", self.base.unit, "gain", "model calls per decision"), rows)
        series = [Series.of("gain", list(self.runs), map(self.gain, self.runs), role="main")]
        chart = Chart(
            "Other planner settings",
            "forest",
            "",
            f"gain in {self.base.unit}",
            series,
            margin=self.margin,
        )
        return Section(
            "Planner sweep", f"{len(self.base.returns)} paired episodes.", [table], [chart], list(self._claims())
        )

    def _claims(self) -> Iterator[Claim]:
        for change, setting in _QUESTIONS.items():
            names = [name for name in self.runs if self.settings[name].change is change]
            if gains := [self.gain(name, self.alpha / len(self.runs)) for name in names]:
                clear = max(gains, key=lambda gain: gain.value)
                gain = clear if clear.low > 0 else max(gains, key=lambda gain: gain.high)
                yield judged(
                    change.value,
                    Component.PLANNER,
                    gain,
                    self.margin,
                    self.base.unit,
                    yes=f"{setting.capitalize()} helps.",
                    no=f"{setting.capitalize()} would not help much.",
                    question=f"{setting} would help",
                )


def sweep_planner(
    subject: Subject,
    episodes: int = 100,
    *,
    trials: Trials | None = None,
    margin: float | None = None,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> PlannerSweep:
    """Run the agent with more and less search, and with longer and shorter horizons, on the same episodes.

    A longer horizon needs more search to be a fair test, so it is also run at matched candidates and
    at matched model calls.
    """
    trials, settings = trials or Trials(episodes, seed), other_settings(subject.planner)
    if not settings:
        raise InputError("The sweep needs a planner that is a dataclass with horizon and samples fields.")
    runs = {name: trials.run(fix.apply(subject), name) for name, fix in settings.items()}
    if margin is None:
        best = max(runs, key=lambda name: level(runs[name]).value)
        margin = pilot_margin(subject, [Agent(subject), Agent(settings[best].apply(subject))], Streams.of(trials.seed))
    return PlannerSweep(trials.run(subject), settings, runs, margin, alpha)
