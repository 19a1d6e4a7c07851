"""What keeps a report with no finding from being an all-clear, and so fails a CI gate."""

from collections.abc import Mapping
from typing import Any

from worldprobe.checks import floors
from worldprobe.checks.controls import CONTROL_NAMES
from worldprobe.core.verdicts import Verdict
from worldprobe.diagnosis.examination import FAILED_TASK, Diagnosis
from worldprobe.diagnosis.pacing import Economy
from worldprobe.diagnosis.selection import normalize_name
from worldprobe.diagnosis.sentences import UNASSESSED_DEFECTS
from worldprobe.results.sections import Claim


def find_claim(diagnosis: Diagnosis, check: str) -> Claim | None:
    return next((claim for claim in diagnosis.claims if claim.check == check), None)


def get_selected_names(manifest: Mapping[str, Any], option: str) -> set[str]:
    """Return the names that were given as `option`, which is "only" or "skip"."""
    return set(map(normalize_name, manifest.get("settings", {}).get(option, ())))


def is_control_skipped(manifest: Mapping[str, Any]) -> bool:
    return not get_selected_names(manifest, "skip").isdisjoint(CONTROL_NAMES)


def is_nothing_tested(diagnosis: Diagnosis) -> bool:
    """Return whether no check reached a verdict on any component or on the agent's outcome."""
    verdicts = {*diagnosis.pipeline.values(), *(claim.verdict for claim in diagnosis.claims if claim.component)}
    return verdicts <= {Verdict.NOT_TESTED}


def _is_selection_untested(diagnosis: Diagnosis, manifest: Mapping[str, Any]) -> bool:
    """Return whether each name in `only=` has just a claim that it was not tested."""
    verdict_sets = [
        {claim.verdict for claim in diagnosis.claims if normalize_name(claim.check) == name}
        for name in get_selected_names(manifest, "only")
    ]
    return bool(verdict_sets) and all(verdicts == {Verdict.NOT_TESTED} for verdicts in verdict_sets)


def _has_no_lead(diagnosis: Diagnosis) -> bool:
    """Return whether the agent's estimated lead over the baselines is within the margin, short of the maximum."""
    claim = find_claim(diagnosis, floors.CHECK.name)
    if claim is None or claim.estimate is None or claim.verdict is not Verdict.INCONCLUSIVE:
        return False
    return claim.estimate.value <= (claim.margin or 0.0) and not find_claim(diagnosis, floors.MAXIMUM_OUTCOME)


def explain_gate_failure(diagnosis: Diagnosis, manifest: Mapping[str, Any]) -> str:
    """Return why the report fails a CI gate, or an empty string if it passes."""
    if diagnosis.findings:
        return "worldprobe found a fault."
    if manifest.get("unreached") or not Economy(**manifest.get("economy", {})).acts:
        return "The budget ended before the diagnosis did, so the agent is not shown healthy."
    if find_claim(diagnosis, UNASSESSED_DEFECTS):
        return "worldprobe measured a defect, and the work that tests its harm was left out or abridged."
    if find_claim(diagnosis, FAILED_TASK):
        return "Your model raised an exception in part of the diagnosis, so the agent is not shown healthy."
    if is_nothing_tested(diagnosis) or _is_selection_untested(diagnosis, manifest):
        return "None of the selected checks could test this subject, so the agent is not shown healthy."
    if _has_no_lead(diagnosis):
        return 'The agent has no lead over random actions or doing nothing. If none is possible, pass skip="floor".'
    return ""
