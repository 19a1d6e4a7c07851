"""Selects the evidence sections of a diagnosis, and labels each with the repairs applied when it was measured."""

from collections.abc import Sequence
from dataclasses import replace

from worldprobe.diagnosis.exhibits import SourcedExhibit
from worldprobe.diagnosis.investigation import Round
from worldprobe.repairs.base import Fix
from worldprobe.results.findings import Exhibit, Finding
from worldprobe.results.sections import Section

BEFORE_REPAIR = "This shows the agent before repair."
_OTHER_REPAIRS = "The other repairs are applied in both."
_EARLIER_REPAIRS = "The repairs of earlier rounds are applied in both."


def _get_applied_fixes(current: Round) -> list[Fix]:
    """Return the fixes that distinguish `current.after` from `current.before`."""
    if current.confirmed_in_return:
        return [tested.proposal.fix for tested in current.tested]
    return [proposal.fix for proposal in current.confirmed_in_prediction]


def _count_applied_rounds(exhibit: SourcedExhibit, rounds: Sequence[Round]) -> int:
    """Return the number of rounds whose repairs were applied when `exhibit.source` was measured."""
    for index, current in enumerate(rounds):
        if exhibit.repair_round is current or any(exhibit.source is one for one in current.before.sections.values()):
            return index
    return len(rounds)


def _describe_repairs(applied_rounds: Sequence[Round]) -> str:
    steps = [fix.words(current.edits.names)[1] for current in applied_rounds for fix in _get_applied_fixes(current)]
    return f"This shows the agent after {'this repair' if len(steps) == 1 else 'these repairs'}: {' '.join(steps)}"


def _add_label(section: Section, label: str) -> Section:
    return replace(section, text="\n\n".join(filter(None, (label, section.text))))


def _describe_comparison(repair_round: Round, earlier_round_count: int) -> str:
    if len(_get_applied_fixes(repair_round)) > 1:
        return _OTHER_REPAIRS
    return _EARLIER_REPAIRS if earlier_round_count else ""


def _link_exhibit(exhibit: SourcedExhibit, title: str, label: str) -> Exhibit:
    """Return a plain `Exhibit` with `label` in its chart's caption. `title` is the new title of its source."""
    chart = exhibit.chart
    if chart and label:
        chart = replace(chart, caption=" ".join(filter(None, (chart.caption, label))))
    return Exhibit(title if exhibit.section == exhibit.source.title else exhibit.section, chart, exhibit.filmstrip)


def build_evidence(
    findings: Sequence[Finding], rounds: Sequence[Round], validity: Section
) -> tuple[list[Finding], list[Section]]:
    """Return the findings, each linked to the section that measured it, and all evidence sections.

    Every section of the original agent is included. Of a repaired agent, only those that measured a finding are.
    """
    has_repair = any(current.confirmed or any(test.gain.low > 0 for test in current.tested) for current in rounds)
    initial_label = BEFORE_REPAIR if has_repair else ""
    linked_findings, later_sections = [], dict[str, Section]()
    for finding in findings:
        exhibit = finding.exhibit
        if isinstance(exhibit, SourcedExhibit):
            title, label = exhibit.source.title, initial_label
            if round_count := _count_applied_rounds(exhibit, rounds):
                title, label = f"{title}, after repair round {round_count}", _describe_repairs(rounds[:round_count])
                later_sections[title] = _add_label(replace(exhibit.source, title=title), label)
            if exhibit.repair_round:
                label = _describe_comparison(exhibit.repair_round, round_count)
            exhibit = _link_exhibit(exhibit, title, label)
        linked_findings.append(replace(finding, exhibit=exhibit))
    sections = [_add_label(section, initial_label) for section in rounds[0].before.sections.values()]
    sections += [rounds[0].edits.section(), *later_sections.values(), _add_label(validity, initial_label)]
    return linked_findings, sections
