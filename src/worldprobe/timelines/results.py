"""What a timeline shows and says."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from worldprobe.checks.vitals import in_words, is_error
from worldprobe.core import stats, thresholds
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, listed, undecided, untested
from worldprobe.timelines.breaks import Break
from worldprobe.timelines.correlations import FEWEST_CHECKPOINTS, Tracking, tracking
from worldprobe.timelines.measurements import Vitals
from worldprobe.timelines.trades import Trades

_WHICH_PART = "one part is what changed"
_IN_THE_TABLE = 5


@dataclass(frozen=True, eq=False, repr=False)
class Timeline(Result):
    """Checkpoints go by their place in the run.

    Attributes:
        crash: From where every checkpoint raises when it is run.
        shortened: Those whose episodes were cut to the others' length.
        breaks: What is lastingly worse from the first bad checkpoint on. `others` are worse by less, or later.
        unconfirmed: Falls that fresh episodes did not bear out.
        dips: Falls that the run recovered from.
        trades: At the first bad checkpoint, or why there are none.
        last_loss: How far the last checkpoint's outcome is behind the best before it.
        is_reordered: Whether the counters in the labels changed the given order.
        substituted: Those that ran in the first checkpoint's environment, since their own gives different rewards.
    """

    labels: Sequence[Any]
    failures: Mapping[int, str]
    crash: int | None
    shortened: Sequence[int]
    measured: Mapping[int, Vitals]
    outcomes: Mapping[int, Estimate]
    unit: str
    breaks: Sequence[Break]
    others: Sequence[Break]
    unconfirmed: Sequence[Break]
    dips: Sequence[Break]
    trades: Trades | str | None
    last_loss: Break | None
    alpha: float
    is_reordered: bool
    substituted: Sequence[int]

    @property
    def first_bad(self) -> Any:
        """The label of the first checkpoint from which something is lastingly worse, or None."""
        place = self.breaks[0].fall.place if self.breaks else self.crash
        return None if place is None else self.labels[place]

    @property
    def part(self) -> Component | None:
        """What changed there. It is "unseparated" if no single part was shown to."""
        if self.first_bad is None:
            return None
        culprits = self.trades.culprits if isinstance(self.trades, Trades) else []
        return culprits[0] if len(culprits) == 1 else Component.UNSEPARATED

    @property
    def failed(self) -> dict[Any, str]:
        """By label, why a checkpoint could not be loaded or run."""
        return {self.labels[place]: why for place, why in sorted(self.failures.items())}

    @property
    def returns(self) -> dict[Any, Estimate]:
        """By label, for those that were run in closed loop."""
        return {self.labels[place]: outcome for place, outcome in self.outcomes.items()}

    @cached_property
    def vitals(self) -> dict[str, dict[Any, Estimate]]:
        """By name and label."""
        found: dict[str, dict[Any, Estimate]] = {}
        for place, vitals in self.measured.items():
            for name, values in vitals.by_unit.items():
                found.setdefault(name, {})[self.labels[place]] = stats.mean(values)
            for name, value in vitals.plain.items():
                found.setdefault(name, {})[self.labels[place]] = Estimate(value, value, value, 1)
        return found

    @cached_property
    def tracking(self) -> dict[str, Tracking]:
        """How each vital follows the outcome, the best first."""
        places = [
            place for place, found in self.outcomes.items() if place in self.measured and math.isfinite(found.value)
        ]
        levels = {name: np.array([self.measured[p].levels.get(name, np.nan) for p in places]) for name in self.vitals}
        return tracking(levels, np.array([self.outcomes[place].value for place in places]), self.alpha)

    def _name(self, place: int) -> str:
        return str(self.labels[place])

    def _table(self, names: Sequence[str]) -> Table:
        rows = []
        for place in self.measured:
            outcome = [self.outcomes.get(place)] if self.outcomes else []
            rows.append((self._name(place), *outcome, *(self.vitals[name].get(self.labels[place]) for name in names)))
        header = ["checkpoint", self.unit] if self.outcomes else ["checkpoint"]
        return Table("Each checkpoint", [*header, *map(in_words, names)], rows)

    def table(self) -> Table:
        return self._table(list(self.vitals))

    def section(self) -> Section:
        varying = [name for name, found in self.vitals.items() if any(one.value for one in found.values())]
        shown = list(
            dict.fromkeys([*(one.name for one in self.breaks if one.name in self.vitals), *filter(is_error, varying)])
        )
        rows = [(in_words(name), *found) for name, found in self.tracking.items()]
        tables = [
            self._table(shown[:_IN_THE_TABLE]),
            Table(f"Which offline number tracks the {self.unit}", ("vital", "rank correlation", "of changes"), rows),
        ]
        if isinstance(self.trades, Trades):
            title = f"{self.first_bad} with one part of {self._name(self.trades.donor)}"
            tables.append(Table(title, ("part", "share of the loss recovered"), list(self.trades.recovered.items())))
        text = "All checkpoints are measured on the same episodes. Errors are squared, where a trivial guess has 1."
        if self.shortened:
            text += f" Episodes of {listed(list(map(self._name, self.shortened)))} were cut to the others' length."
        if self.substituted:
            names = listed(list(map(self._name, self.substituted)))
            text += f" {names} ran in the first checkpoint's environment, because their own gives different rewards."
        if self.is_reordered:
            text += " The checkpoints were put in the order of the counters in their labels."
        if self.first_bad is not None:
            where = "" if self.part is Component.UNSEPARATED else f", in the {self.part}"
            text = f"The run breaks at {self.first_bad}{where}. {text}"
        charts = [chart for chart in self._charts([*shown, *self.vitals]) if chart.series]
        return Section("Timeline", text, tables, charts, list(self._claims()))

    def _curve(self, name: str, found: Mapping[Any, Estimate], **more: Any) -> Series:
        """With a hollow point for each bad checkpoint."""
        places = [place for place, label in enumerate(self.labels) if label in found]
        bad = [bool(self.breaks) and place >= self.breaks[0].fall.place for place in places]
        # Labels are spaced evenly, which misleads if only some are there.
        x = [self._name(place) if len(places) == len(self.measured) else place + 1 for place in places]
        return Series.of(name, x, [found[self.labels[place]] for place in places], role="main", flagged=bad, **more)

    def _charts(self, names: Sequence[str]) -> Iterator[Chart]:
        caption = f"Hollow points are those from {self.first_bad} on." if self.breaks else ""
        if self.outcomes:
            series = [self._curve(self.unit, self.returns)]
            yield Chart(
                f"{self.unit.capitalize()} over training", "line", "checkpoint", self.unit, series, caption=caption
            )
        curves = [self._curve("value", self.vitals[name], view=(in_words(name),)) for name in dict.fromkeys(names)]
        yield Chart("Vitals over training", "line", "checkpoint", "value", curves, ("Vital",), caption=caption)
        points = []
        for name in self.tracking:
            labels = [label for label in self.returns if label in self.vitals[name]]
            x = [self.vitals[name][label].value for label in labels]
            points.append(Series.of("checkpoints", x, map(self.returns.__getitem__, labels), view=(in_words(name),)))
        yield Chart(f"{self.unit.capitalize()} against each vital", "scatter", "vital", self.unit, points, ("Vital",))

    def _claims(self) -> Iterator[Claim]:
        for found in self.breaks:
            yield self._fall("break", found, "From {label} on, the {what} is lastingly {worse} than at {best}.")
        if self.breaks:
            yield self._which_part()
        elif self.crash is None:
            yield self._no_break()
        if self.crash is not None:
            yield Claim(
                "break", Verdict.ESTABLISHED, f"From {self._name(self.crash)} on, the agent raises when it is run."
            )
        if all(one.levels["diverged"] > 0 for one in self.measured.values()):
            yield Claim("divergence", Verdict.ESTABLISHED, "Rollouts diverge at every checkpoint, from the first on.")
        for found in self.others:
            yield self._fall("also-worse", found, "The {what} is {worse} from {label} on than at {best}.")
        for found in self.dips:
            yield self._fall("dip", found, "At {label} the {what} is {worse} than at {best}, and later recovers.")
        yield from map(self._unconfirmed, self.unconfirmed)
        yield from self._tracks()
        for label, why in self.failed.items():
            yield Claim(
                "checkpoint", Verdict.NOT_TESTED, f"The checkpoint {label} failed, and was left out.", needs=why
            )
        if self.outcomes and (skipped := len(self.measured) - len(self.outcomes)) > 0:
            question = f"the {self.unit} dips at the {skipped} checkpoints that were not run in closed loop"
            yield untested("scan", None, question, "A larger scan runs more of them.")

    def _fall(self, check: str, found: Break, wording: str) -> Claim:
        worse, unit = ("higher", "more") if is_error(found.name) else ("lower", "lost")
        names = {"label": self._name(found.fall.place), "best": self._name(found.fall.reference)}
        summary = wording.format(what=in_words(found.name), worse=worse, **names)
        if self.labels[found.fall.place] not in self.vitals.get(found.name, self.returns):
            return Claim(
                check, Verdict.ESTABLISHED, f"{summary} It is undefined, as the latent is constant or not finite."
            )
        if found.loss.low <= 0:
            return Claim(
                check,
                Verdict.ESTABLISHED,
                f"{summary} It rises in most episodes, by {found.loss.value:.2g} on average.",
            )
        return Claim(check, Verdict.ESTABLISHED, summary, None, found.loss, unit, found.fall.margin)

    def _unconfirmed(self, found: Break) -> Claim:
        label = self._name(found.fall.place)
        question = f"the {in_words(found.name)} is worse from {label} on"
        if is_error(found.name):
            needs = "It is on average, but not surely. More held-out episodes would decide it."
            return Claim("break", Verdict.INCONCLUSIVE, undecided(question), None, found.loss, "more", needs=needs)
        no = f"{label} seemed worse, but on fresh episodes it is not."
        return judged("break", None, found.loss, found.fall.margin, "lost", yes="", no=no, question=question)

    def _no_break(self) -> Claim:
        if self.last_loss is None:
            needs = "It needs closed-loop episodes. No error was shown to be lastingly worse."
            return untested("break", None, f"the {self.unit} falls", needs)
        _, (last, best, margin), loss = self.last_loss
        question = f"the run ends with a lower {self.unit} than it had"
        if loss.exceeds(margin) is Verdict.ESTABLISHED:  # on the very episodes that picked the best
            return Claim("break", Verdict.INCONCLUSIVE, undecided(question), None, loss, "lost", margin)
        level = f"{self._name(last)} is not behind {self._name(best)}, the best before it"
        if last < len(self.labels) - 1 or len(self.outcomes) < len(self.measured):
            needs = f"Among the {len(self.outcomes)} checkpoints that were run, {level}."
            if loss.high <= margin:
                return Claim("break", Verdict.INCONCLUSIVE, undecided(question), None, loss, "lost", margin, needs)
        no = f"The run did not break: {level}."
        return judged("break", None, loss, margin, f"{self.unit} lost", yes="", no=no, question=question)

    def _which_part(self) -> Claim:
        if not isinstance(self.trades, Trades):
            return untested("part", None, _WHICH_PART, str(self.trades))
        donor, culprits = self._name(self.trades.donor), self.trades.culprits
        if len(culprits) == 1:
            part = culprits[0]
            summary = f"What changed is the {part}: {self.first_bad} recovers with the {part} of {donor}."
            return Claim("part", Verdict.ESTABLISHED, summary, part, self.trades.recovered[part], "of the loss")
        needs = f"It recovers with the {' or the '.join(culprits)} of {donor}, so these no longer fit each other."
        if not culprits:
            needs = (
                f"No single part of {donor} surely recovers half of the loss. Several may have changed, or the "
                "environment, or the latent so much that parts cannot be traded. Run a diagnosis of each."
            )
        if refused := self.trades.refused:
            needs += f" The {listed(list(refused))} could not be traded: {next(iter(refused.values()))}"
        return Claim("part", Verdict.INCONCLUSIVE, undecided(_WHICH_PART), Component.UNSEPARATED, needs=needs)

    def _tracks(self) -> Iterator[Claim]:
        question = f"an offline number tracks the {self.unit}"
        if not self.tracking:
            needs = f"It needs a {self.unit} and vitals that vary, over at least {FEWEST_CHECKPOINTS} checkpoints."
            yield untested("tracking", None, question, needs)
            return
        sure, misleading = list[str](), list[str]()
        for name, found in self.tracking.items():
            if found.ranks.mapped(np.sign(found.ranks.value)).exceeds(thresholds.TRACKS) is Verdict.ESTABLISHED:
                (misleading if is_error(name) and found.ranks.value > 0 else sure).append(name)
        for name in misleading:
            summary = f"The {in_words(name)} misleads: it is higher where the {self.unit} is."
            yield Claim("tracking", Verdict.ESTABLISHED, summary, None, self.tracking[name].ranks, "rank correlation")
        name = sure[0] if sure else next(iter(self.tracking))
        ranks, changes = self.tracking[name]
        if not sure:
            needs = f"The nearest is the {in_words(name)}. More checkpoints would narrow that."
            yield Claim(
                "tracking", Verdict.INCONCLUSIVE, undecided(question), None, ranks, "rank correlation", needs=needs
            )
            return
        summary = f"On this run, the {in_words(name)} tracks the {self.unit} best"
        if changes * np.sign(ranks.value) > thresholds.TRACKS:
            summary += ", also in its changes between neighbours."
        else:
            summary += ", but only in its trend, which anything that drifts with training would share."
        if others := [
            other
            for other in sure[1:]
            if abs(self.tracking[other].ranks.value) > min(map(abs, (ranks.low, ranks.high)))
        ]:
            summary += f" These checkpoints cannot show that it beats the {listed(list(map(in_words, others)))}."
        yield Claim("tracking", Verdict.ESTABLISHED, summary, None, ranks, "rank correlation")
