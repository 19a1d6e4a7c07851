"""The sentences that the terminal and the page share."""

from collections.abc import Iterator, Mapping
from typing import Any

from worldprobe.checks.floors import CHECK as FLOOR_CHECK
from worldprobe.core.verdicts import Basis, Component, Verdict
from worldprobe.diagnosis.examination import CONTROLS, FAILED_TASK, Diagnosis
from worldprobe.diagnosis.pacing import Economy
from worldprobe.diagnosis.sentences import UNASSESSED_DEFECTS
from worldprobe.report import gate
from worldprobe.results.findings import Finding
from worldprobe.results.sections import Claim, counted, listed

STANDINGS = {
    Verdict.ESTABLISHED: ("✗", "at fault", "fault"),
    Verdict.INVALID: ("✗", "fails a control", "fault"),
    Verdict.RULED_OUT: ("✓", "ruled out", "clear"),
    Verdict.NO_SIGN: ("○", "no sign", "unseen"),
    Verdict.INCONCLUSIVE: ("?", "undecided", "open"),
    Verdict.NOT_TESTED: ("–", "not tested", "untested"),
}
BASES = {
    Basis.CAUSE: "this is what is wrong",
    Basis.WORKAROUND: "the repair helps, but the cause is not established",
    Basis.SYMPTOM: "this was measured, and no repair was found",
}
LEVELS = (
    "A claim's interval is at a strict level, so that the chance of any false claim in the whole report stays under "
    "5%. A table or chart may show the same quantity with a narrower one, at 95%."
)
_GROUPS = {
    Verdict.ESTABLISHED: "Notes",
    Verdict.RULED_OUT: "Checks that passed",
    Verdict.INCONCLUSIVE: "Undecided",
    Verdict.NOT_TESTED: "Not tested",
}
_ADVICE: dict[str, str] = {
    Component.PERCEPTION: "Compare what reaches observe with its training data. If they agree, retrain the encoder.",
    Component.DYNAMICS: "Look at the worst episodes and steps under Prediction, and refit the model on data like them.",
    Component.OBJECTIVE: "Compare the head with the real signal under Objective or Value head, and mend or retrain it.",
    Component.PLANNER: "Compare settings with wp.sweep_planner.",
    Component.DATA: "Mend the data or the task's starts, and then train or evaluate again.",
}


def _describe_absence_of_findings(diagnosis: Diagnosis, manifest: Mapping[str, Any], validity: str) -> str:
    """Return the headline of a report with no finding. It leads with what keeps that from being an all-clear."""
    if gate.find_claim(diagnosis, UNASSESSED_DEFECTS):
        return "Defects were measured, and whether they harm the agent was not tested."
    if gate.is_nothing_tested(diagnosis):
        return "No component was tested, so nothing is known about the agent."
    baseline_claim = gate.find_claim(diagnosis, FLOOR_CHECK.name)
    if baseline_claim and baseline_claim.verdict is not Verdict.NOT_TESTED:
        is_above_baseline = baseline_claim.verdict is Verdict.RULED_OUT
        caveat = "" if is_above_baseline else ", but the agent is not shown to beat random actions and doing nothing"
        return f"{validity} No fault was established{caveat}."
    is_partial = manifest.get("unreached") or _has_selection(manifest)
    was_run = is_partial and manifest.get("economy", {}).get("acts", True)
    omission = "The agent's return was not evaluated" if was_run else "The agent was not run"
    return f"{omission}, so it may still be faulty. The checks that ran established no fault."


def _has_selection(manifest: Mapping[str, Any]) -> bool:
    return any(gate.get_selected_names(manifest, option) for option in ("only", "skip"))


def headline(diagnosis: Diagnosis, manifest: Mapping[str, Any]) -> str:
    if "title" in manifest:
        return str(manifest["title"])
    if not diagnosis.valid:
        return "The experiment is invalid, so it says nothing yet about how good the agent is."
    parts = list(dict.fromkeys(finding.component for finding in diagnosis.findings))
    unreached = manifest.get("unreached", ())
    if CONTROLS in unreached:
        return "The budget ended before the controls did, so nothing was established."
    partly = ""
    if unreached or Economy(**manifest.get("economy", {})) != Economy():
        partly = " The budget allowed only part of the diagnosis."
    elif _has_selection(manifest):
        partly = " Only the chosen part of the diagnosis ran."
    if gate.find_claim(diagnosis, FAILED_TASK):
        partly += " Your model raised an exception in part of the diagnosis."
    validity = "The experiment is valid."
    if gate.is_control_skipped(manifest):
        validity = "A control was skipped, so the experiment may be invalid."
    if not parts:
        return _describe_absence_of_findings(diagnosis, manifest, validity) + partly
    locations = [
        {Component.PERCEPTION: "in perception", Component.UNSEPARATED: "in no one part"}.get(part, f"in the {part}")
        for part in map(Component, parts)
    ]
    return f"{validity} {counted(len(diagnosis.findings), 'fault')} found, {listed(locations)}.{partly}"


def groups(diagnosis: Diagnosis) -> Iterator[tuple[str, list[Claim]]]:
    for verdict, heading in _GROUPS.items():
        if claims := [claim for claim in diagnosis.claims if claim.verdict is verdict]:
            yield heading, claims


def certainty(claim: Claim) -> str:
    margin = f"the margin is {claim.margin:.2g}" if claim.estimate and claim.margin is not None else ""
    return "; ".join(filter(None, (claim.certainty, margin)))


def advice(finding: Finding) -> str:
    """What to do about a finding that has no repair. A failed control already says."""
    if finding.claim.verdict is Verdict.INVALID:
        return ""
    if finding.basis is Basis.CAUSE:
        return "Mend that, and run the diagnosis again."
    return finding.claim.needs or _ADVICE.get(finding.component, "")


def repair_code(diagnosis: Diagnosis) -> str:
    repairs = [finding.repair for finding in diagnosis.findings if finding.repair and finding.repair.confirmed]
    return "\n".join(repair.code for repair in sorted(repairs, key=lambda repair: repair.order))


def together(diagnosis: Diagnosis) -> str:
    """All the repairs' lines, if there are several."""
    return repair_code(diagnosis) if sum(finding.repair is not None for finding in diagnosis.findings) > 1 else ""
