"""Chooses the chart, and the view of it, that shows what a sentence states."""

import re
from collections.abc import Iterable
from dataclasses import replace

from worldprobe.results.sections import Chart, Claim, Section


def find_first_named(names: Iterable[str], sentence: str) -> str | None:
    """Return the entry of `names` that occurs first in `sentence`, preferring the longest at one position."""
    matches = {name: re.search(rf"(?<!\w){re.escape(name)}(?![\w\[])", sentence) for name in names}
    ranks = {name: (match.start(), -len(name)) for name, match in matches.items() if match}
    return min(ranks, key=ranks.__getitem__, default=None)


def open_on_named_channel(chart: Chart, sentence: str) -> Chart:
    """Return `chart` with the series of the first channel that `sentence` names moved to the front."""
    if "Channel" not in chart.choosers:
        return chart
    index = list(chart.choosers).index("Channel")
    channel = find_first_named(dict.fromkeys(series.view[index] for series in chart.series), sentence)
    return replace(chart, series=sorted(chart.series, key=lambda series: series.view[index] != channel))


def extract_first_view(chart: Chart) -> Chart:
    """Return a chart without choosers that holds the opening view of `chart`, named in its title."""
    view = chart.series[0].view
    choices = (f"{chooser.lower()} {choice}" for chooser, choice in zip(chart.choosers, view, strict=True) if choice)
    series = [replace(series, view=()) for series in chart.series if series.view == view]
    return replace(chart, title=", ".join([chart.title, *choices]), choosers=(), series=series)


def _names_check(chart: Chart, claim: Claim) -> bool:
    """Whether the title of `chart` shares a word of three or more letters with the check ID of `claim`."""
    return not set(re.findall(r"[a-z]{3,}", claim.check)).isdisjoint(re.findall(r"[a-z]+", chart.title.lower()))


def select_chart(section: Section, claim: Claim) -> Chart | None:
    """Return the first chart whose title names the check of `claim`, or else the first that names no other check."""
    charts = [chart for chart in section.charts if chart.series]
    specific = [chart for chart in charts if _names_check(chart, claim)]
    general = [chart for chart in charts if not any(_names_check(chart, other) for other in section.claims)]
    return next(iter(specific + general), None)
