"""Reading report.json back into objects."""

import json
import math
from dataclasses import replace
from pathlib import Path
from typing import Any

from jinja2 import TemplateError

from worldprobe.core.errors import InputError
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Basis, Verdict
from worldprobe.diagnosis.examination import Diagnosis
from worldprobe.report import page, terminal
from worldprobe.report.storage import FORMAT, LISTS
from worldprobe.results.findings import Exhibit, Finding, Improvement, Remedy
from worldprobe.results.sections import Chart, Claim, Filmstrip, Panel, Section, Series, Table, Workbench
from worldprobe.results.text import as_string


def _estimate(data: dict[str, Any]) -> Estimate:
    stored, unbounded = (data["estimate"], *data["interval"]), (math.nan, -math.inf, math.inf)
    value, low, high = (
        missing if number is None else number for number, missing in zip(stored, unbounded, strict=True)
    )
    return Estimate(value, low, high, data["units"], data["alpha"])


def _claim(data: dict[str, Any]) -> Claim:
    estimate = _estimate(data) if data["interval"] else None
    words = {key: data[key] for key in ("check", "summary", "component", "unit", "margin", "needs")}
    return Claim(verdict=Verdict(data["verdict"]), estimate=estimate, **words)


def _chart(data: dict[str, Any]) -> Chart:
    return replace(Chart(**data), series=[Series(**series) for series in data["series"]])


def _exhibit(data: dict[str, Any] | None) -> Exhibit | None:
    if data is None:
        return None
    chart, strip = data["chart"], data["filmstrip"]
    return Exhibit(data["section"], chart and _chart(chart), strip and Filmstrip(**strip))


def _finding(data: dict[str, Any]) -> Finding:
    repair, symptoms = data["repair"] and Remedy(**data["repair"]), list(map(_claim, data["symptoms"]))
    return Finding(
        _claim(data), Basis(data["basis"]), repair, data["evidence"], symptoms, _exhibit(data.get("exhibit"))
    )


def _improvement(data: dict[str, Any]) -> Improvement:
    repair = Remedy(data["summary"], True, data["code"], data["order"])
    return Improvement(data["component"], _estimate(data), data["unit"], repair)


def _from_format_1(data: dict[str, Any]) -> dict[str, Any]:
    """Format 1 did not test whether a repair was the cause, so its findings claim no more than a workaround."""
    findings = [found | {"basis": Basis.WORKAROUND if found["repair"] else Basis.SYMPTOM} for found in data["findings"]]
    return data | {"format": 2, "findings": findings, "improvements": []}


def _table(data: dict[str, Any]) -> Table:
    rows = [[_estimate(cell) if isinstance(cell, dict) else cell for cell in row] for row in data["rows"]]
    return replace(Table(**data), rows=rows)


def _workbench(data: dict[str, Any]) -> Workbench:
    panels = [Panel(**panel | {"effect": _estimate(panel["effect"])}) for panel in data["panels"]]
    return replace(Workbench(**data), panels=panels, witnesses=list(map(_claim, data["witnesses"])))


def _section(data: dict[str, Any]) -> Section:
    return Section(
        title=data["title"],
        text=data["text"],
        tables=list(map(_table, data["tables"])),
        charts=list(map(_chart, data["charts"])),
        claims=list(map(_claim, data["claims"])),
        filmstrips=[Filmstrip(**strip) for strip in data["filmstrips"]],
        workbench=data["workbench"] and _workbench(data["workbench"]),
    )


def read(place: Path) -> tuple[Diagnosis, dict[str, Any]]:
    """The diagnosis and its manifest. Whatever is returned can be shown."""
    file = place / "report.json" if place.is_dir() else place
    try:
        data = json.loads(file.read_text(encoding="utf-8-sig"))
        if data["format"] == 1:
            data = _from_format_1(data)
        if data["format"] != FORMAT:
            raise InputError(
                f"{file} has format {data['format']!r}, and this version reads up to {FORMAT}. Upgrade worldprobe."
            )
        claims = [_claim(claim) for name in LISTS for claim in data[name]]
        pipeline = {name: Verdict(verdict) for name, verdict in data["pipeline"].items()}
        findings, sections = list(map(_finding, data["findings"])), list(map(_section, data["sections"]))
        improvements = list(map(_improvement, data["improvements"]))
        diagnosis = Diagnosis(data["valid"], findings, claims, sections, pipeline, improvements=improvements)
        manifest = dict(data["manifest"])
        # A value of the wrong type would otherwise fail only where it is used.
        as_string(terminal.render(diagnosis, manifest, None))
        page.render(diagnosis, manifest)
        return diagnosis, manifest
    except InputError:
        raise
    except OSError as error:
        raise InputError(f"Cannot read {file}: {error.strerror}. Give the folder that --out wrote to.") from None
    except (
        ValueError,
        LookupError,
        TypeError,
        AttributeError,
        ArithmeticError,
        RecursionError,
        TemplateError,
    ) as error:
        raise InputError(
            f"{file} is damaged, or is no worldprobe report ({error!r}). Run the diagnosis again."
        ) from None
