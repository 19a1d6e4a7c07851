"""Plain data that describes a result. It is all that a report stores or renders."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate, level_of
from worldprobe.core.thresholds import FEWEST_TO_RULE_OUT
from worldprobe.core.verdicts import Verdict

type Cell = str | int | float | Estimate | None
type Values = Sequence[Any] | Array


@dataclass(frozen=True)
class Claim:
    """One sentence, with the verdict that the evidence gives it.

    Attributes:
        needs: For an inconclusive claim, what would decide it; for an untested one, what would unlock it.
    """

    check: str
    verdict: Verdict
    summary: str
    component: str | None = None
    estimate: Estimate | None = None
    unit: str = ""
    margin: float | None = None
    needs: str = ""

    @property
    def figure(self) -> str:
        return "" if self.estimate is None else f"{self.estimate} {self.unit}".strip()

    @property
    def certainty(self) -> str:
        return f"interval at {self.estimate.level}" if self.estimate and self.estimate.units > 1 else ""

    @property
    def measured(self) -> str:
        """The figure with its level, in brackets."""
        return self.figure and f"({'; '.join(filter(None, (self.figure, self.certainty)))})"

    def __str__(self) -> str:
        return " ".join(filter(None, (self.summary, self.measured, self.needs)))


def undecided(question: str) -> str:
    return f"It is undecided whether {question}."


def judged(
    check: str,
    component: str | None,
    estimate: Estimate,
    margin: float,
    unit: str,
    *,
    yes: str,
    no: str,
    question: str,
    units: str = "episodes",
    two_sided: bool = False,
) -> Claim:
    """The claim that an effect exceeds `margin`, worded `yes`, `no` or as an undecided `question` by its verdict."""
    verdict = estimate.verdict(margin) if two_sided else estimate.exceeds(margin)
    summary, needs = {Verdict.ESTABLISHED: yes, Verdict.RULED_OUT: no}.get(verdict, undecided(question)), ""
    if verdict is Verdict.INCONCLUSIVE:
        needs = f"About {estimate.units_needed(margin):,} {units} would decide it; there were {estimate.units:,}."
        if estimate.units < 2 or estimate.units_needed(margin) > 10**6:
            needs = f"It needs much more data than these {estimate.units:,} {units}."
        elif not estimate.bounded:
            needs = f"All {estimate.units:,} {units} gave the same value, which sets no bound on a rare exception."
        elif estimate.high <= margin and (not two_sided or estimate.low >= -margin):
            relation = "within" if estimate.low >= -margin else "below"
            seen = (
                "No sign of it"
                if estimate.low <= 0 <= estimate.high
                else f"It lies {relation} the margin of {margin:.2g}"
            )
            needs = f"{seen}, but ruling it out takes {FEWEST_TO_RULE_OUT} {units}; there were {estimate.units}."
    return Claim(check, verdict, summary, component, estimate, unit, margin, needs)


def untested(check: str, component: str | None, question: str, needs: str = "") -> Claim:
    return Claim(check, Verdict.NOT_TESTED, f"It was not tested whether {question}.", component, needs=needs)


@dataclass(frozen=True)
class Table:
    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[Cell]]
    digits: int = 3

    @property
    def note(self) -> str:
        cells = (cell for row in self.rows for cell in row if isinstance(cell, Estimate) and cell.units > 1)
        return _levels(cell.alpha for cell in cells)


def _levels(alphas: Iterable[float]) -> str:
    ends = sorted(set(alphas), reverse=True)
    levels = " to ".join(dict.fromkeys(map(level_of, ends[:1] + ends[-1:])))
    return levels and f"Intervals are at {levels}."


def show(cell: Cell, digits: int = 3) -> str:
    """A cell as text."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return "-"
    if isinstance(cell, float):
        return f"{cell:z,.0f}" if 10**digits <= abs(cell) < 1e9 else f"{cell:z.{digits}g}"
    return str(cell)


@dataclass(frozen=True)
class Series:
    """One line, set of bars or set of points. In a heat map, one row.

    Attributes:
        low, high: The interval of `y`.
        view: The choices under which the series shows, one per chooser of its chart.
        role: "main" and "other" are results, "baseline" is a control, and "truth" is what really happened.
        flagged: Points to draw hollow, such as doses that leave the data's support.
        alpha: The error rate of the intervals, where it is known.
    """

    name: str
    x: Values
    y: Values
    low: Values = ()
    high: Values = ()
    view: Sequence[str] = ()
    role: str = "other"
    flagged: Values = ()
    alpha: float | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "x", tuple(x if isinstance(x, str) else _short(x) for x in self.x))
        object.__setattr__(self, "view", tuple(self.view))
        object.__setattr__(self, "flagged", tuple(map(bool, self.flagged)))
        for name in ("y", "low", "high"):
            object.__setattr__(self, name, tuple(map(_short, getattr(self, name))))

    @staticmethod
    def of(name: str, x: Values, estimates: Iterable[Estimate], **more: Any) -> "Series":
        found = list(estimates)
        more = {"alpha": max((e.alpha for e in found if e.units > 1), default=None)} | more
        return Series(name, x, [e.value for e in found], [e.low for e in found], [e.high for e in found], **more)


def _short(number: Any) -> float | None:
    return float(f"{number:.5g}") if number is not None and math.isfinite(number) else None


@dataclass(frozen=True)
class Chart:
    """A figure. `x_label` and `y_label` describe the series' `x` and `y`, whichever way they are drawn.

    Attributes:
        choosers: What the reader may choose, such as "Episode" and "Channel". The first series' view opens.
        margin: Drawn as a band around zero.
    """

    title: str
    kind: Literal["line", "bar", "forest", "scatter", "heatmap"]
    x_label: str
    y_label: str
    series: Sequence[Series]
    choosers: Sequence[str] = ()
    margin: float | None = None
    caption: str = ""

    @property
    def note(self) -> str:
        """The caption, with what the intervals and the band mean."""
        intervals = _levels(series.alpha for series in self.series if series.alpha)
        band = f"The grey band is the margin: {self.margin:.2g} on each side of zero." if self.margin else ""
        return " ".join(filter(None, (self.caption, intervals, band)))


@dataclass(frozen=True)
class Filmstrip:
    """Rows of frames, each frame a PNG in base 64."""

    title: str
    steps: Sequence[int]
    rows: Sequence[tuple[str, Sequence[str]]]


@dataclass(frozen=True)
class Panel:
    """One setting of a workbench: an ablation's first outputs, its metric, and whether it did what it says."""

    site: str
    kind: str
    outputs: Sequence[float | None]
    metric: float | None
    effect: Estimate
    passes: bool
    witness: str


@dataclass(frozen=True)
class Workbench:
    """Ablations for a reader to choose among.

    Attributes:
        tamper: The kind that a switch puts in the place of "mean", to show a witness failing.
        witnesses: A claim checked on the live engine, honestly and with the tamper.
    """

    unit: str
    labels: Sequence[str]
    outputs: Sequence[float | None]
    metric: float | None
    panels: Sequence[Panel]
    tamper: str | None = None
    witnesses: Sequence[Claim] = ()


@dataclass(frozen=True)
class Section:
    title: str
    text: str = ""
    tables: Sequence[Table] = ()
    charts: Sequence[Chart] = ()
    claims: Sequence[Claim] = ()
    filmstrips: Sequence[Filmstrip] = ()
    workbench: Workbench | None = None

    @property
    def is_empty(self) -> bool:
        """Whether it has nothing to look at, claims aside."""
        drawn = any(chart.series for chart in self.charts) or self.filmstrips or self.workbench
        return not (drawn or any(table.rows for table in self.tables))


def listed(names: Sequence[str], most: int = 6) -> str:
    """Names in a sentence: "a, b and c"."""
    shown = [*names[:most], f"{len(names) - most} more"] if len(names) > most else list(names)
    return " and ".join(filter(None, (", ".join(shown[:-1]), *shown[-1:])))


def counted(count: float, noun: str) -> str:
    return f"{count:.3g} {noun}{'s' * (count != 1)}"


def clause(sentence: str) -> str:
    """A sentence as part of another."""
    return sentence[0].lower() + sentence[1:].removesuffix(".")
