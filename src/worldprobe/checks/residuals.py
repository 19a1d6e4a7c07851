"""Are a model's one-step errors noise? If not, which terms explain them?"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.checks.residual_words import account_in_words, describe_noise_correction, suggestion, term_in_words
from worldprobe.core import nests, stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes, Given
from worldprobe.core.errors import InputError
from worldprobe.core.model import WorldModel
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.engine.runtime import running
from worldprobe.evidence.case import FITTING, Case
from worldprobe.evidence.experience import experience
from worldprobe.evidence.identification.action_noise import estimate_action_noise
from worldprobe.evidence.identification.knobs import refuse_divergence
from worldprobe.evidence.identification.residual_terms import MOST_CHANNELS, Account, Explainer
from worldprobe.evidence.identification.tracking import HORIZON, Stretches, Tracker
from worldprobe.fitting.kalman import autocorrelation
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, listed, undecided, untested

_LAGS = 10
_BINS = 16
_MOST_CLAIMS = 3
_MOST_DRAWN = 8
_QUESTION = "the model's errors follow from the state or the actions"
REMOVED = "of the held-out error is removed"


@dataclass(frozen=True, eq=False, repr=False)
class Residuals(Result):
    """Real less predicted, one step ahead, in each channel's own units.

    Attributes:
        noise_stds: By action, the standard deviation of the noise that was detected in its log and corrected for.
        ambiguous_actions: Those whose real effect is weaker than the model's, by an amount that noise could explain.
    """

    explainer: Explainer
    noise_stds: Mapping[str, float] = field(default_factory=dict)
    ambiguous_actions: Sequence[str] = ()

    @property
    def _names(self) -> tuple[str, ...]:
        return self.explainer.tracker.names

    def _bias(self, channel: int, alpha: float) -> Estimate:
        means, windows = self.explainer.residuals[..., channel].mean(1), self.explainer.tracker.windows
        return stats.grouped_ratio(means, np.ones(len(means)), windows.units, alpha)

    @cached_property
    def bias(self) -> dict[str, Estimate]:
        return {name: self._bias(channel, stats.ALPHA) for channel, name in enumerate(self._names)}

    @cached_property
    def autocorrelation(self) -> dict[str, Array]:
        """By channel, at lags 1 to 10."""
        return dict(zip(self._names, autocorrelation(self.explainer.residuals, _LAGS).T, strict=True))

    @cached_property
    def action_correlation(self) -> dict[tuple[str, str], Array]:
        """By channel and action: with the step's own action, and with each of the 10 before it."""
        residuals = _standard(self.explainer.residuals.reshape(-1, len(self._names)))
        found = np.stack([residuals.T @ _standard(self.explainer.actions(back)) for back in range(_LAGS + 1)], -1)
        actions = self.explainer.tracker.windows.data.action_names
        return {(name, action): found[c, a] for c, name in enumerate(self._names) for a, action in enumerate(actions)}

    @cached_property
    def terms(self) -> dict[str, dict[str, Estimate]]:
        """By channel, what must be added of each confirmed term."""
        return {
            self._names[channel]: {term_in_words(self.explainer, term): w for term, w in account.weights.items()}
            for channel, account in self.explainer.accounts.items()
            if account.has_terms
        }

    def section(self) -> Section:
        windows = self.explainer.tracker.windows
        text = (
            "A residual is the real value less the one predicted a step before. Sensor noise alone makes neighbouring "
            f"residuals opposite, so verdicts rest on what a Kalman filter leaves of them. "
            f"Whole {windows.noun} are held out."
        ) + describe_noise_correction(self.noise_stds)
        charts = [self._against_variables(), self._autocorrelations(), self._action_correlations()]
        tables = [self._channels(), self._terms()]
        return Section("Residuals", text, tables, [chart for chart in charts if chart.series], list(self._claims()))

    def _channels(self) -> Table:
        explainer, rows = self.explainer, list[tuple[Any, ...]]()
        tracker, sizes = explainer.tracker, np.sqrt((explainer.residuals**2).mean((0, 1)))
        noise = np.sqrt(tracker.filter.sensor_variance)
        for channel, name in enumerate(self._names):
            first = self.autocorrelation[name][:1].tolist() or [None]
            rows.append((name, self.bias[name], sizes[channel], tracker.change[channel], noise[channel], *first))
        header = ("channel", "bias", "root mean square", "usual step", "sensor noise", "autocorrelation")
        return Table("Residuals in each channel's units", header, rows)

    def _terms(self) -> Table:
        explainer, rows = self.explainer, []
        for channel, account in explainer.faulty.items():
            for term, weight in account.weights.items() if account.has_terms else ():
                meaning = suggestion(explainer, channel, term)
                if term not in account.stable:
                    meaning = "other runs choose another term"
                rows.append((self._names[channel], term_in_words(explainer, term), weight, meaning))
        return Table("Terms to add to each prediction", ("channel", "term", "weight", "suggests"), rows)

    @cached_property
    def _drawn(self) -> list[int]:
        """The channels with the largest errors."""
        explainer = self.explainer
        ranked = np.argsort(-np.abs(explainer.residuals).mean((0, 1)) / explainer.tracker.change).tolist()
        return list(dict.fromkeys([*explainer.faulty, *ranked]))[:_MOST_DRAWN]

    def _against_variables(self) -> Chart:
        explainer, series = self.explainer, []
        variables = dict(zip(self._names, explainer.states.reshape(-1, len(self._names)).T, strict=True))
        variables |= dict(zip(explainer.tracker.windows.data.action_names, explainer.actions().T, strict=True))
        for channel in self._drawn:
            residuals, account = explainer.residuals[..., channel].ravel(), explainer.faulty.get(channel)
            explained = explainer.explained(account.weights) if account and account.has_terms else None
            curves = {name: _binned(values, residuals) for name, values in variables.items() if np.ptp(values)}
            for name in sorted(curves, key=lambda name: -np.var(curves[name][2]))[: 3 * _MOST_DRAWN]:
                x, low, middle, high = curves[name]
                view = (self._names[channel], name)
                series.append(Series("residual", x, middle, low, high, view, "main"))
                if explained is not None:
                    series.append(Series("the terms", x, _binned(variables[name], explained)[2], view=view))
        caption = "The line is the median, and the band holds the middle half of the steps."
        title, choosers = "Residuals against each state and action", ("Channel", "Against")
        return Chart(
            title, "line", "value of the chosen variable", "real less predicted", series, choosers, caption=caption
        )

    def _autocorrelations(self) -> Chart:
        filtered, series = autocorrelation(self.explainer.innovations, _LAGS), []
        lags = 1 + np.arange(len(filtered))
        for channel in self._drawn if len(lags) else ():
            view = (self._names[channel],)
            series.append(Series("less sensor noise", lags, filtered[:, channel], view=view, role="main"))
            series.append(Series("as they are", lags, self.autocorrelation[view[0]], view=view, role="baseline"))
        title, margin = "Autocorrelation of the residuals", thresholds.WHITE_NOISE
        return Chart(title, "line", "steps apart", "correlation", series, ("Channel",), margin)

    def _action_correlations(self) -> Chart:
        series = [
            Series(action, np.arange(_LAGS + 1), self.action_correlation[name, action], view=(name,))
            for name in (self._names[channel] for channel in self._drawn)
            for action in self.explainer.tracker.windows.data.action_names[:_MOST_DRAWN]
        ]
        caption = "At 0, the model has the action's effect wrong. A peak further back is a delay."
        title, across = "Correlation of the residuals with past actions", "steps before"
        return Chart(title, "line", across, "correlation", series, ("Channel",), thresholds.WHITE_NOISE, caption)

    def _claims(self) -> Iterator[Claim]:
        explainer = self.explainer
        for channel, account in list(explainer.faulty.items())[:_MOST_CLAIMS]:
            yield self._fault(channel, account)
        if len(self._names) > MOST_CHANNELS:
            yield untested("residual-terms", None, _QUESTION, f"It takes at most {MOST_CHANNELS} channels.")
        elif self.ambiguous_actions:
            question = f"the model responds too strongly or too promptly to {listed(self.ambiguous_actions)}"
            needs = (
                "Measurement noise in the logged actions would give the same residuals, and the figures here are "
                "corrected for it. Log the commanded actions to tell the two apart."
            )
            yield Claim("residual-terms", Verdict.INCONCLUSIVE, undecided(question), needs=needs)
        elif not (explainer.faulty or explainer.diverged):
            yield self._no_fault()
        yield from divergence(explainer)
        yield from self._persistence()
        yield from self._biases()

    def _fault(self, channel: int, account: Account) -> Claim:
        """An encoder can leave the same terms, and a sound network small ones, so those name no part."""
        plain = account.predictable_size > thresholds.UNNAMED_RESIDUAL and account.is_predictable
        if account.has_terms:
            plain = plain or account.is_whole or account.size > thresholds.PLAIN_RESIDUAL
        part = Component.DYNAMICS if plain and self.explainer.tracker.runtime.model.observe is None else None
        removed = account.removed if account.has_terms else account.predictable
        summary = account_in_words(self.explainer, channel, account)
        return Claim("residual-terms", Verdict.ESTABLISHED, summary, part, removed, REMOVED)

    def _no_fault(self) -> Claim:
        gains = [
            gain
            for account in self.explainer.accounts.values()
            for gain, size in ((account.removed, account.size), (account.predictable, account.predictable_size))
            if size > thresholds.SLIGHT_RESIDUAL
        ]
        quiet = "No term in the state or the actions explains much of the model's error."
        if not gains:
            return Claim("residual-terms", Verdict.RULED_OUT, quiet)
        best = max(gains, key=lambda gain: gain.high)
        return judged(
            "residual-terms", None, best, thresholds.ERROR_REMOVED, REMOVED,
            yes=quiet, no=quiet, question=_QUESTION, units="blocks of steps",
        )  # fmt: skip

    def _persistence(self) -> Iterator[Claim]:
        if lasting := self.explainer.lasting:
            summary = (
                f"Errors in {listed([self._names[channel] for channel in lasting])} last from step to step, with a "
                f"correlation of up to {max(lasting.values()):.2f}. A wrong force or a slow disturbance does that."
            )
            yield Claim("residual-memory", Verdict.ESTABLISHED, summary)

    def _biases(self) -> Iterator[Claim]:
        margins = thresholds.SLIGHT_RESIDUAL * self.explainer.tracker.motion
        for channel in self._drawn:
            bias = self._bias(channel, self.explainer.alpha / len(self._names))
            if bias.mapped(np.sign(bias.value)).exceeds(margins[channel]) is Verdict.ESTABLISHED:
                summary = (
                    f"On average the model predicts {self._names[channel]} too {'low' if bias.value > 0 else 'high'}."
                )
                yield Claim("residual-bias", Verdict.ESTABLISHED, summary, None, bias, "a step")


def divergence(explainer: Explainer) -> Iterator[Claim]:
    if explainer.diverged:
        summary = f"The model returns NaN, infinity or huge values at {explainer.diverged:.1%} of the steps."
        yield Claim("diverged-steps", Verdict.ESTABLISHED, f"{summary} The figures here leave those out.")


def _standard(values: Array) -> Array:
    """Columns whose inner products are correlations."""
    centred = values - values.mean(0)
    return np.asarray(centred / (np.linalg.norm(centred, axis=0) + 1e-300))


def _binned(x: Array, y: Array) -> Array:
    """Four rows: the middle of each bin of `x`, and the quartiles of `y` in it."""
    edges = np.unique(np.quantile(x, np.linspace(0, 1, _BINS + 1)[1:-1]))
    bins = np.searchsorted(edges, x)
    return np.array(
        [[np.median(x[bins == b]), *np.quantile(y[bins == b], [0.25, 0.5, 0.75])] for b in np.unique(bins)]
    ).T


def _residuals(model: WorldModel, data: Episodes, streams: Streams, alpha: float, has_exact_actions: bool) -> Residuals:
    with running(model) as runtime:
        tracker = Tracker(runtime, Stretches.of(data, HORIZON, streams.generator("windows")), streams)
        if not tracker.decodes:
            raise InputError(
                "Residuals are in the units of named channels, so they need WorldModel(decode=...) and observations "
                "that are no pictures. wp.rollouts measures any model."
            )
        refuse_divergence(tracker)
        explainer = Explainer(tracker, alpha)
        noise = estimate_action_noise(tracker) if explainer.faulty and not has_exact_actions else None
        if noise is None or not noise.favourable.any():
            return Residuals(explainer)
        # Only errors that remain at the noise level most favourable to the model are attributed to it.
        calibrated = tracker.at({}, noise.calibrate_actions(tracker.windows, noise.favourable))
        return Residuals(
            Explainer(calibrated, alpha),
            noise.compute_detected_stds(data.action_names, noise.favourable),
            [data.action_names[index] for index in np.flatnonzero(noise.favourable)],
        )


def residuals(
    subject: Subject, episodes: Given | None = None, *, seed: int | Streams = 0, alpha: float = stats.ALPHA
) -> Residuals:
    """The bias and the correlations of one-step errors, and the few terms that explain them on held-out runs."""
    streams = Streams.of(seed)
    is_collected = episodes is None and not subject.logs
    return _residuals(subject.model, experience(subject, episodes, streams), streams, alpha, is_collected)


def _measure(case: Case) -> Section:
    """Where the agent can act, the race shows which errors matter. This is for logs, and for written equations."""
    model = case.subject.model
    if (case.arm is not None or case.abridged) and not model.parameters:
        return Section("")
    if not model.has("decode") or nests.width(case.data.observations) > MOST_CHANNELS:
        return Section("")
    is_collected = case.subject.env is not None
    try:
        section = _residuals(model, case.explored, case.seed("residuals"), case.alpha, is_collected).section()
    except InputError as error:
        return Section("", claims=[untested("residual-terms", Component.DYNAMICS, _QUESTION, str(error))])
    faults = [claim for claim in section.claims if claim.check == "residual-terms"]
    # The report has one piece of evidence for each kind of claim, so the channels share it.
    if len(placed := [claim for claim in faults if claim.component]) > 1:
        others = [replace(claim, check="residual-terms-elsewhere") for claim in placed[1:2]]
        faults = [placed[0], *others]
    return replace(section, claims=faults)


CHECK = Check(
    "residuals",
    _measure,
    FITTING,
    weights=dict.fromkeys(("residual-terms", "residual-terms-elsewhere"), Weight(Topic.IMAGINATION, vouches=False)),
)
