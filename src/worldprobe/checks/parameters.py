"""Which of the model's declared numbers is wrong?"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.checks.residual_words import account_in_words, describe_noise_correction
from worldprobe.checks.residuals import REMOVED, divergence
from worldprobe.core import stats, thresholds
from worldprobe.core.episodes import Given
from worldprobe.core.errors import require_count
from worldprobe.core.model import WorldModel
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.experience import experience
from worldprobe.evidence.identification.parameters import Confound, Identified, Standing, identify, of_a_case
from worldprobe.evidence.identification.tracking import HORIZON
from worldprobe.repairs.parameters import Parameters, fault_in_words
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, listed, show, undecided, untested

_MOST_DRAWN = 12
_QUESTION = "a parameter is wrong"


@dataclass(frozen=True, eq=False, repr=False)
class ParameterFit(Result):
    found: Identified

    @property
    def estimates(self) -> Mapping[str, Estimate]:
        """For each parameter. One that the logs cannot settle has no bounds."""
        return self.found.estimates

    @property
    def explanations(self) -> Sequence[Mapping[str, float]]:
        """Each smallest set that explains the misfit, with its values. There are several if they fit alike."""
        return self.found.sets

    @property
    def confounded(self) -> list[tuple[str, ...]]:
        """The groups of parameters that these logs cannot tell apart."""
        return [tuple(confound.names) for confound in self.found.confounds]

    @property
    def odd_runs(self) -> dict[str, Mapping[str, float]]:
        """By name, each run that needs another value than the rest. Any one of its values would do."""
        data = self.found.leftover.tracker.windows.data
        return {data[odd.episode].name: odd.values for odd in self.found.odd}

    def apply[Target: (Subject, WorldModel)](self, target: Target) -> Target:
        """The subject or model with the values of the first explanation, if there is one."""
        return Parameters(self.explanations[0]).apply(target) if self.explanations else target

    def section(self) -> Section:
        tracker = self.found.leftover.tracker
        windows = tracker.windows
        text = (
            f"Fitted to {len(windows):,} rollouts of {windows.length - windows.lead} steps, which start from filtered "
            f"states. Intervals and held-out errors come from leaving out whole {windows.noun}."
        ) + describe_noise_correction(self.found.noise_stds)
        before, after = self.found.errors
        rows = list(zip(tracker.names, before[-1].tolist(), after[-1].tolist(), strict=True))[:_MOST_DRAWN]
        errors = Table(
            f"Held-out root mean squared error after {len(before)} steps", ("channel", "declared", "fitted"), rows
        )
        charts = [chart for chart in (self._changes(), self._errors()) if chart.series]
        return Section("Parameters", text, [self._values(), errors], charts, list(self._claims()))

    def _values(self) -> Table:
        found, rows = self.found, []
        for name, estimate in self.estimates.items():
            alone = next((values[name] for values in self.explanations if name in values), None)
            rows.append((name, float(found.declared[name]), estimate, alone))
        return Table("Values", ("parameter", "declared", "fitted with the others", "in the smallest set"), rows, 4)

    def _changes(self) -> Chart:
        found, shares = self.found, {}
        for name, estimate in self.estimates.items():
            if math.isfinite(estimate.high) and (declared := found.declared[name]):
                shares[name] = estimate.mapped(100 / declared, -100)
        series = [Series.of("fitted", list(shares), shares.values(), role="main")] if shares else []
        caption = "Parameters that are declared as zero, or that have no bounds, are only in the table."
        return Chart("Fitted against declared", "forest", "", "difference (%)", series, caption=caption)

    def _errors(self) -> Chart:
        (before, after), tracker, series = self.found.errors, self.found.leftover.tracker, []
        steps = 1 + np.arange(len(before))
        for channel in np.argsort(after[-1] / (before[-1] + 1e-300))[:_MOST_DRAWN]:
            view = (tracker.names[channel],)
            series.append(Series("declared", steps, before[:, channel], view=view, role="baseline"))
            series.append(Series("fitted", steps, after[:, channel], view=view, role="main"))
        return Chart("Error on held-out runs", "line", "steps ahead", "root mean squared error", series, ("Channel",))

    def _claims(self) -> Iterator[Claim]:
        found = self.found
        yield self._verdict()
        for channel, account in list(found.leftover.faulty.items())[:1]:
            words = account_in_words(found.leftover, channel, account)
            summary = f"With the fitted values an error remains. {words}"
            yield Claim("beyond-parameters", Verdict.ESTABLISHED, summary)
        if found.stand_ins and found.unfitted and not found.leftover.faulty:
            for channel, account in list(found.unfitted.faulty.items())[:1]:
                words = account_in_words(found.unfitted, channel, account)
                yield Claim("beyond-parameters", Verdict.ESTABLISHED, f"With the declared values: {words}")
        yield from divergence(found.leftover)
        if found.diverges and found.sets:
            summary = (
                f"With the declared {listed(list(found.sets[0]))}, rollouts diverge. With the fitted, they do not."
            )
            yield Claim("diverging-parameter", Verdict.ESTABLISHED, summary)
        yield from map(self._confound, found.confounds)
        for name, values in self.odd_runs.items():
            needs = " or ".join(
                f"{key} = {show(value)} (the rest: {show(self.estimates[key].value)})" for key, value in values.items()
            )
            summary = (
                f"Run {name} needs other values than the rest, and was left out of the fit: {needs}. A payload or "
                "another setup would do that, and so would a motion that only this run makes."
            )
            yield Claim("odd-run", Verdict.ESTABLISHED, summary)
        for name, why in found.knobs.idle.items():
            yield untested("idle-parameter", None, f"the parameter {name} is right", why)

    def _verdict(self) -> Claim:
        found = self.found
        if found.is_unidentified:
            needs = (
                "Other values predict better but leave an error, and the actions are a linear function of the "
                "observations, so the fit may describe the controller. Add a random input to the controller."
            )
            return Claim("wrong-parameter", Verdict.INCONCLUSIVE, undecided(_QUESTION), Component.DYNAMICS, needs=needs)
        if found.standing is Standing.RIGHT:
            return self._no_fault()
        mimicry = f"Other values of {listed(found.stand_ins)} fit better, but only make up for a term that is missing."
        if found.standing is Standing.STAND_IN:
            return Claim(
                "wrong-parameter", Verdict.INCONCLUSIVE, undecided(_QUESTION), Component.DYNAMICS, needs=mimicry
            )
        summary = fault_in_words(found)
        if found.standing is Standing.PARTLY:
            summary += " An error remains, so that may partly make up for another fault."
            if flipped := [name for name, value in found.sets[0].items() if value * found.declared[name] < 0]:
                summary += f" The new sign of {listed(flipped)} may have no physical meaning."
            if found.stand_ins:
                summary += f" {mimicry}"
        part = Component.DYNAMICS if found.leftover.tracker.decodes or found.standing is Standing.EXPLAINED else None
        return Claim("wrong-parameter", Verdict.ESTABLISHED, summary, part, found.removed, REMOVED)

    def _no_fault(self) -> Claim:
        found, loose = self.found, []
        for name, scale in found.knobs.yardsticks.items():
            estimate, declared = self.estimates[name], found.declared[name]
            if not max(estimate.high - declared, declared - estimate.low) < thresholds.KNOWN_PARAMETER * scale:
                loose.append(name)
        within = f"to within {thresholds.KNOWN_PARAMETER:.0%}"
        if found.leftover.diverged:
            loose = found.knobs.names
        if loose:
            needs = f"No other values surely predict better, but these runs do not vouch for {listed(loose)} {within}."
            needs = f"{needs} {found.describe_noise_limit(loose)}".strip()
            return Claim("wrong-parameter", Verdict.INCONCLUSIVE, undecided(_QUESTION), Component.DYNAMICS, needs=needs)
        summary = f"These runs agree with the declared {listed(found.knobs.names)}, {within}."
        return Claim("wrong-parameter", Verdict.RULED_OUT, summary, Component.DYNAMICS)

    def _confound(self, confound: Confound) -> Claim:
        summary = (
            f"The parameters {listed(confound.names, 12)} cannot be told apart on these runs: they are confounded."
        )
        if assumed := [name for name in self.found.assumed if name in confound.names]:
            summary += f" The fit takes {listed(assumed)} to be as declared, since that supposes the fewest mistakes."
        needs = f"Runs with {confound.motion} would separate them."
        if confound.motion is None:
            needs = "More varied runs may separate them, or measure one directly."
        elif not confound.motion:
            needs = "No motion that was tried separates them, as they act only in combination. Measure one directly."
        return Claim("confounded", Verdict.INCONCLUSIVE, summary, needs=needs)


def fit_parameters(
    subject: Subject,
    episodes: Given | None = None,
    *,
    horizon: int = HORIZON,
    seed: int | Streams = 0,
    alpha: float = stats.ALPHA,
) -> ParameterFit:
    """Fit the model's `parameters` to rollouts of `horizon` steps, and name the fewest that explain its error."""
    require_count("horizon", horizon)
    streams = Streams.of(seed)
    data, is_collected = experience(subject, episodes, streams), episodes is None and not subject.logs
    return ParameterFit(identify(subject.model, data, horizon, streams, alpha, is_collected))


def _measure(case: Case) -> Section:
    if isinstance(found := case.once(of_a_case), str):
        return Section("", claims=[untested("wrong-parameter", Component.DYNAMICS, _QUESTION, found)])
    section = ParameterFit(found).section()
    return replace(
        section,
        claims=[claim for claim in section.claims if claim.check not in ("beyond-parameters", "diverged-steps")],
    )


CHECK = Check(
    "parameters", _measure, (Need.PARAMETERS,), weights={"wrong-parameter": Weight(Topic.IMAGINATION, vouches=False)}
)
