"""The one picture that makes a finding's case, and the section that has the rest."""

from dataclasses import dataclass, field

import numpy as np

from worldprobe.diagnosis.investigation import Round, Tested
from worldprobe.diagnosis.race_section import TITLE as RACE
from worldprobe.diagnosis.rulings import Repaired, Ruling
from worldprobe.evidence.agreement import AHEAD
from worldprobe.results.chart_views import extract_first_view, open_on_named_channel, select_chart
from worldprobe.results.findings import Exhibit
from worldprobe.results.sections import Chart, Section, Series

_COMPARISON_TITLE = "Before and after the repair"
_WITHOUT_REPAIR, _WITH_REPAIR = "without the repair", "with it"
_MEASURES_NOTE = f"The first measure is the one that the finding quotes. The others are RMSE over {AHEAD} steps."
_MAX_MEASURES = 5


@dataclass(frozen=True)
class SourcedExhibit(Exhibit):
    """An exhibit whose section may have been measured on a repaired agent. `build_evidence` resolves the link.

    Attributes:
        source: The section that holds the finding's measurements.
        repair_round: The round that confirmed the finding's repair, if the chart compares without and with it.
    """

    source: Section = field(kw_only=True)
    repair_round: Round | None = field(default=None, kw_only=True)


def _compare_outcomes(tested: Tested, unit: str) -> Chart:
    order = np.argsort(tested.without, kind="stable")
    episodes = 1 + np.arange(len(order))
    series = [
        Series(_WITHOUT_REPAIR, episodes, np.asarray(tested.without)[order], role="baseline"),
        Series(_WITH_REPAIR, episodes, np.asarray(tested.with_it)[order], role="main"),
    ]
    return Chart(_COMPARISON_TITLE, "scatter", "paired episodes, from worst to best without the repair", unit, series)


def _compare_errors(repaired: Repaired) -> Chart:
    """Lead with the measure that the finding quotes. Fixes measure it in their own units, so errors are relative."""
    support, errors_by_edit = repaired.proposal.support, repaired.round.edits.errors_by_edit
    assert support is not None
    ratios = {str(support.measure): 1 - support.removed.value}
    for row in errors_by_edit.get(repaired.proposal, ()):
        if row.is_changed and row.before > 0 and len(ratios) < _MAX_MEASURES:
            ratios.setdefault(row.measure, row.after / row.before)
    series = [
        Series(_WITHOUT_REPAIR, list(ratios), np.ones(len(ratios)), role="baseline"),
        Series(_WITH_REPAIR, list(ratios), list(ratios.values()), role="main"),
    ]
    caption = _MEASURES_NOTE if len(ratios) > 1 else ""
    return Chart(_COMPARISON_TITLE, "bar", "", "relative held-out error", series, caption=caption)


def exhibit(fault: Ruling, summary: str, unit: str) -> Exhibit | None:
    """Return the comparison for a repaired fault, and otherwise the figure of the first claim that has one."""
    if repaired := fault.repaired:
        source, tested = repaired.round.edits.section(), repaired.tested
        comparison = _compare_outcomes(tested, unit) if tested else _compare_errors(repaired)
        return SourcedExhibit(RACE if tested else source.title, comparison, source=source, repair_round=repaired.round)
    claims = [fault.stage.signs[sign] for sign in (*fault.shown_by, *fault.follow)]
    sections = [section for section in fault.stage.sections.values() if not section.is_empty]
    sources = [(claim, section) for claim in claims for section in sections if claim in section.claims]
    for claim, section in sources:
        if section.filmstrips:
            return SourcedExhibit(section.title, filmstrip=section.filmstrips[0], source=section)
        if chart := select_chart(section, claim):
            chart = extract_first_view(open_on_named_channel(chart, summary))
            return SourcedExhibit(section.title, chart, source=section)
    return next((SourcedExhibit(section.title, source=section) for _, section in sources), None)
