"""A report as ranked terminal text."""

import os
import shlex
from collections.abc import Iterator, Mapping
from typing import Any

from rich.console import Group, RenderableType
from rich.padding import Padding

from worldprobe.core.verdicts import Verdict
from worldprobe.diagnosis.examination import Diagnosis
from worldprobe.report import wording
from worldprobe.results.findings import Finding
from worldprobe.results.text import bullets, plain, section


def render(diagnosis: Diagnosis, manifest: Mapping[str, Any], folder: str | os.PathLike[str] | None) -> RenderableType:
    parts: list[RenderableType] = [plain(wording.headline(diagnosis, manifest), "bold")]
    if diagnosis.pipeline:
        parts.append(plain(" | ".join(f"{name}: {wording.STANDINGS[v][1]}" for name, v in diagnosis.pipeline.items())))
    for number, finding in enumerate(diagnosis.findings, 1):
        replay = (
            [plain(f"Replay: worldprobe replay {shlex.quote(os.fspath(folder))} {number}", "dim")] if folder else []
        )
        parts.append(plain(f"\n{number}. {finding.component}: {finding.summary}", "bold red"))
        parts += [_indented(line) for line in (*_details(finding), *replay)]
    if together := wording.together(diagnosis):
        parts += [plain("\nTo apply all the repairs, keep this order:", "bold"), _indented(plain(together, "cyan"))]
    if diagnosis.improvements:
        parts.append(plain("\nImprovements, which show no fault", "bold"))
    for improvement in diagnosis.improvements:
        parts += [_indented(plain(str(improvement))), _indented(_indented(plain(improvement.repair.code, "cyan")))]
    for heading, claims in wording.groups(diagnosis):
        brief = claims[0].verdict is Verdict.RULED_OUT
        parts += bullets(heading, (claim.summary if brief else str(claim) for claim in claims))
    added = (Padding(section(added), (1, 0, 0, 0), expand=False) for added in diagnosis.sections if added.claims)
    return Group(*parts, *added)


def _indented(line: RenderableType) -> RenderableType:
    return Padding(line, (0, 0, 0, 3), expand=False)


def _details(finding: Finding) -> Iterator[RenderableType]:
    claim = finding.claim
    yield plain(f"Basis: {finding.basis} ({wording.BASES[finding.basis]}).")
    if claim.estimate and not any(claim.estimate.rounded(claim.estimate.value) in line for line in finding.evidence):
        yield plain(f"Effect: {claim.measured[1:-1]}")
    yield from map(plain, finding.evidence)
    if repair := finding.repair:
        yield plain(f"Repair ({'confirmed' if repair.confirmed else 'not confirmed'}): {repair.description}", "green")
        yield _indented(plain(repair.code, "cyan"))
    elif advice := wording.advice(finding):
        yield plain(f"Next: {advice}")
    yield from (plain(f"Symptom: {symptom.summary}", "dim") for symptom in finding.symptoms)
