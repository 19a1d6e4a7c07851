"""Running a stored diagnosis again, and saying whether it matches."""

import contextlib
import math
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from worldprobe.checks.base import Check
from worldprobe.core.errors import InputError
from worldprobe.core.subject import Subject
from worldprobe.diagnosis.examination import Course
from worldprobe.diagnosis.pacing import Economy
from worldprobe.diagnosis.settings import Settings
from worldprobe.jobs import run_diagnosis
from worldprobe.repairs.base import Family
from worldprobe.report.report import Report
from worldprobe.results.base import Result
from worldprobe.results.sections import Claim, Section, Table


@dataclass(frozen=True, repr=False)
class Replay(Result):
    """Attributes:
    differences: What was stored and what was found now, for each result that differs.
    changes: What the run depended on that has changed: code, weights, data, versions or platform.
    file: The subject file that was run.
    """

    what: str
    differences: Sequence[tuple[str, str]]
    changes: Sequence[tuple[str, str, str]]
    file: str | None = None

    @property
    def matches(self) -> bool:
        return not self.differences

    def section(self) -> Section:
        text = f"{self.what} {'matches' if self.matches else 'differs'}."
        if not self.changes:
            text += " The code, data and versions are unchanged."
            text += " So the subject depends on something else, such as an unseeded generator." * (not self.matches)
        if self.file:
            text += f" It ran {self.file}."
        tables = [
            Table("Results that differ", ("stored", "now"), self.differences[:20]),
            Table("What changed", ("what", "stored", "now"), self.changes),
        ]
        return Section("Replay", text, tables)


class _Source(NamedTuple):
    file: Path
    name: str
    directory: Path


def _source(recorded: Mapping[str, Any], report: Path) -> _Source | None:
    """The subject file. If it was copied or moved along with the report, that is the copy."""
    if not recorded["file"]:
        return None
    original = _Source(Path(recorded["file"]), recorded["name"], Path(recorded["directory"]))
    # A report that does not say where it was written is taken to have been in the working directory.
    was_in = recorded.get("report_in") or original.directory
    is_in = (report if report.is_dir() else report.parent).resolve().parent
    file, directory = (
        (is_in / os.path.relpath(path, was_in)).resolve() for path in (original.file, original.directory)
    )
    return _Source(file, original.name, directory) if file.is_file() else original


def _facts(manifest: Mapping[str, Any]) -> dict[str, Any]:
    subject = manifest["subject"]
    return {
        "code: the subject file": subject["sha256"],
        "code or weights: the agent": subject["model_sha256"],
        "code or settings: the environment": subject["environment_sha256"],
        "the planner": subject["planner"],
        "data": manifest["data"] and manifest["data"]["sha256"],
        "platform": manifest["platform"],
        **{f"version of {name}": version for name, version in manifest["versions"].items()},
    }


def _changes(before: Mapping[str, Any], after: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    for name, value in before.items():
        if name.startswith("code or") and None in (value, after[name]):
            yield name, "cannot be hashed", "may have changed"
        elif value != after.get(name, value):
            yield name, _brief(value), _brief(after[name])


def _brief(value: object) -> str:
    return str(value)[:12] if re.fullmatch("[0-9a-f]{64}", str(value)) else str(value)


def _same(old: Claim, new: Claim) -> bool:
    """Equal words, and numbers equal up to rounding."""
    numbers = ((c.estimate.value, c.estimate.low, c.estimate.high) if c.estimate else (0.0,) * 3 for c in (old, new))
    close = (
        math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12) or (math.isnan(a) and math.isnan(b))
        for a, b in zip(*numbers, strict=True)
    )
    return (old.verdict, old.component, old.summary) == (new.verdict, new.component, new.summary) and all(close)


def _differences(old: Sequence[Claim], new: Sequence[Claim], exhaustive: bool) -> Iterator[tuple[str, str]]:
    left = [claim for claim in new if not any(_same(other, claim) for other in old)]
    for claim in old:
        if not any(_same(claim, other) for other in new):
            twin = next((other for other in left if other.check == claim.check), None)
            left = [other for other in left if other is not twin]
            yield str(claim), str(twin or "not found")
    yield from (("not there", str(claim)) for claim in left if exhaustive)


def _chosen(report: Report, finding: int | str) -> int:
    for number, found in enumerate(report.findings, 1):
        if str(finding) in (str(number), found.check):
            return number
    choices = ", ".join(f"{number} ({found.check})" for number, found in enumerate(report.findings, 1))
    raise InputError(f"The report has no finding {finding!r}. It has {choices or 'none; leave it out'}.")


def replay(
    folder: str | os.PathLike[str],
    finding: int | str | None = None,
    *,
    subject: Subject | str | os.PathLike[str] | None = None,
    checks: Sequence[Check] = (),
    repairs: Sequence[Family] = (),
) -> Replay:
    """Run the stored diagnosis again with its settings, and compare one finding, or everything.

    It runs the subject file that the manifest names, unless given another `subject`. The stored report is not changed.
    Give the same `checks` and `repairs` of your own that the diagnosis had.
    """
    stored = Report.load(folder)
    manifest, number = stored.manifest, None if finding is None else _chosen(stored, finding)
    if "title" in manifest:
        raise InputError("This report holds instruments' results, not a diagnosis. Run the code that made it again.")
    try:
        added, facts = set(manifest.get("added", ())), _facts(manifest)
        settings = Settings(**manifest["settings"])
        course = Course(Economy(**manifest.get("economy", {})), list(manifest.get("unreached", ())))
        source = _source(manifest["subject"], Path(folder))
    except (KeyError, TypeError, AttributeError, ValueError) as error:
        raise InputError(f"The manifest in {folder} is damaged ({error!r}). Run the diagnosis again.") from None
    if missing := added - {check.name for check in checks} - {family.name for family in repairs}:
        raise InputError(
            f"The report was made with your own {sorted(map(str, missing))}. "
            "Pass them to wp.replay as checks= or repairs=."
        )
    home = Path.cwd()
    if subject is None:
        if source is None or not source.file.is_file():
            why = f"{source.file} is gone" if source else "It was made from Python, with no subject file"
            raise InputError(f"The report's subject cannot be found. {why}. Name it with --subject FILE[:NAME].")
        subject, home = f"{source.file}:{source.name}", source.directory if source.directory.is_dir() else home
    with contextlib.chdir(home):  # the subject file may name its data by a relative path
        fresh = run_diagnosis(subject, settings, checks=checks, repairs=repairs, follow=course)
    old, new = ([found.claim for found in report.findings] + list(report.claims) for report in (stored, fresh))
    differences = list(_differences([old[number - 1]] if number else old, new, exhaustive=not number))
    before, after = (
        "\n".join(f.repair.code for f in report.findings[(number or 1) - 1 : number] if f.repair)
        for report in (stored, fresh)
    )
    if before != after and not differences:
        differences.append((before, after))
    what, changes = f"Finding {number}" if number else "The report", list(_changes(facts, _facts(fresh.manifest)))
    return Replay(what, differences, changes, fresh.manifest["subject"]["file"])
