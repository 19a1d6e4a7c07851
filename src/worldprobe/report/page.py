"""A report as one HTML file that needs no network."""

import json
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any

from markupsafe import Markup

from worldprobe.diagnosis.examination import Diagnosis
from worldprobe.report import wording
from worldprobe.report.storage import plain_data
from worldprobe.results.html import TEMPLATES
from worldprobe.results.sections import Section


def _is_prose(section: Section) -> bool:
    """Text that stands by itself, and does not introduce a table that came out empty."""
    return bool(section.text) and not (section.tables or section.charts)


def render(diagnosis: Diagnosis, manifest: Mapping[str, Any]) -> str:
    from plotly.offline import get_plotlyjs

    subject = manifest.get("subject", {})
    sections = [
        section for section in diagnosis.sections if section.claims or not section.is_empty or _is_prose(section)
    ]
    exhibits = [finding.exhibit for finding in diagnosis.findings if finding.exhibit]
    has_charts = any(section.charts for section in sections) or any(exhibit.chart for exhibit in exhibits)
    return TEMPLATES.get_template("report.html").render(
        diagnosis=diagnosis,
        sections=sections,
        anchors={section.title: number for number, section in reversed(list(enumerate(sections, 1)))},
        levels=wording.LEVELS,
        headline=wording.headline(diagnosis, manifest),
        subject=subject.get("file") and f"{PurePath(subject['file']).name}:{subject['name']}",
        replayable=bool(subject.get("file")),
        pipeline=[(name, *wording.STANDINGS[verdict]) for name, verdict in diagnosis.pipeline.items()],
        groups=list(wording.groups(diagnosis)),
        together=wording.together(diagnosis),
        certainty=wording.certainty,
        bases=wording.BASES,
        advice=wording.advice,
        manifest=json.dumps(plain_data(manifest), indent=2, ensure_ascii=False),
        plotly=Markup(get_plotlyjs()) if has_charts else None,
    )
