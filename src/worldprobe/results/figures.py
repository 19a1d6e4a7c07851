"""Charts as Plotly figures. Series differ by dash, marker or pattern as well as by colour."""

import html
import textwrap
from collections.abc import Iterator, Sequence
from typing import Any

from worldprobe.results.sections import Chart, Series

type Spec = dict[str, Any]

_COLOURS = ("#2a7fd4", "#e07b00", "#14a07a", "#c860a8", "#9a8a00", "#d9534f")
_GREYS = ("#858c96", "#a58f78", "#7896a0", "#9584a8")
_DASHES = ("dot", "dash", "dashdot", "longdash", "longdashdot")
_MARKERS = ("circle", "square", "diamond", "triangle-up", "cross", "triangle-down", "star", "x")
_PATTERNS = ("", "/", ".", "\\", "x", "-", "+", "|")
_LABEL_WIDTH = 26
"""Characters per line of a category label, which leaves half of a phone's width for the data."""


def _text(value: Any, width: int = 0) -> Any:
    """Plotly reads tags in every string, so escape them."""
    if not isinstance(value, str):
        return value
    lines = textwrap.wrap(value, width) if width else [value]
    return "<br>".join(html.escape(line, quote=False) for line in lines)


def figure_spec(chart: Chart) -> Spec:
    """Plotly's `data` and `layout`. Each trace's `meta` is its view; only the first view is visible.

    `views` lists each view with the layout attributes that depend on it.
    """
    sideways = chart.kind in ("forest", "bar")
    traces = list(_heatmaps(chart) if chart.kind == "heatmap" else _traces(chart))
    for trace in traces:
        trace["visible"] = trace["meta"] == list(chart.series[0].view)
    named = any(isinstance(x, str) for series in chart.series for x in series.x)
    across: Spec = {"title": {"text": _text(chart.x_label)}, "automargin": True, "zeroline": False}
    up: Spec = {"title": {"text": _text(chart.y_label, 48)}, "automargin": True, "zeroline": sideways}
    if named:
        across["type"] = "category"
    if chart.kind == "heatmap":
        up |= {"type": "category", "autorange": "reversed", "showgrid": False}
        across["showgrid"] = False
    if sideways:
        across, up = up, across | {"autorange": "reversed", "showgrid": False, "ticklabelstandoff": 8}
        if chart.kind == "forest" and len({series.name for series in chart.series}) > 1:
            up |= {"showgrid": True, "tickson": "boundaries"}  # Grouped points are offset from their label.
    views: dict[Sequence[str], list[Series]] = {}
    for series in chart.series:
        views.setdefault(series.view, []).append(series)
    view_layouts = [{"view": list(view), "layout": _build_view_layout(chart, shown)} for view, shown in views.items()]
    layout: Spec = {
        "xaxis": across,
        "yaxis": up,
        "legend": {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom"},
        "scattermode": "group" if chart.kind == "forest" else "overlay",
        "shapes": [_band(chart.margin, sideways)] if chart.margin else [],
    }
    layout |= _build_view_layout(chart, next(iter(views.values()), []))
    return {"data": traces, "layout": layout, "views": view_layouts}


def _build_view_layout(chart: Chart, shown: Sequence[Series]) -> Spec:
    """Return the height, margin and legend setting that fit the series `shown` in one view."""
    has_legend = len(shown) > 1 and chart.kind != "heatmap"
    height = 360
    if chart.kind in ("forest", "bar"):
        labels = {_text(x, _LABEL_WIDTH) for series in shown for x in series.x}
        line_count = max((str(label).count("<br>") + 1 for label in labels), default=1)
        row_height = max(34 * (1 + 0.35 * (len(shown) - 1)), 17 * line_count + 6)
        height = int(100 + 30 * has_legend + row_height * len(labels))
    margin = {"l": 10, "r": 14, "t": 34 if has_legend else 10, "b": 10}
    return {"height": height, "margin": margin, "showlegend": has_legend}


def _band(margin: float, sideways: bool) -> Spec:
    value, other = "xy" if sideways else "yx"
    place = {f"{value}0": -margin, f"{value}1": margin, f"{other}0": 0, f"{other}1": 1, f"{other}ref": "paper"}
    return {"type": "rect", "fillcolor": "rgba(133,140,150,0.22)", "line": {"width": 0}, "layer": "below", **place}


def _traces(chart: Chart) -> Iterator[Spec]:
    names = list(dict.fromkeys(series.name for series in chart.series))
    quiet = list(dict.fromkeys(series.name for series in chart.series if series.role in ("baseline", "truth")))
    loud = [name for name in names if name not in quiet]
    for series in chart.series:
        index = names.index(series.name)
        palette, place = (_GREYS, quiet) if series.name in quiet else (_COLOURS, loud)
        colour = palette[place.index(series.name) % len(palette)]
        if chart.kind == "line" and series.low and None not in (*series.low, *series.high):
            yield _ribbon(series, colour)
        yield _trace(chart, series, index, colour)


def _ribbon(series: Series, colour: str) -> Spec:
    outline = {"x": [*series.x, *series.x[::-1]], "y": [*series.high, *series.low[::-1]], "meta": list(series.view)}
    look = {"fill": "toself", "fillcolor": colour, "opacity": 0.16, "mode": "none", "hoverinfo": "skip"}
    return {"type": "scatter", "showlegend": False, "legendgroup": series.name, **outline, **look}


def _trace(chart: Chart, series: Series, index: int, colour: str) -> Spec:
    sideways = chart.kind in ("forest", "bar")
    x, y = [_text(value, _LABEL_WIDTH) for value in series.x], list(series.y)
    symbol = _MARKERS[index % len(_MARKERS)]
    marker: Spec = {"color": colour, "size": 9 if sideways else 6, "symbol": symbol}
    if any(series.flagged):
        marker |= {"symbol": [symbol + "-open" * flag for flag in series.flagged], "size": 9}
    trace: Spec = {"name": _text(series.name), "legendgroup": series.name, "meta": list(series.view), "marker": marker}
    trace |= {"x": y, "y": x, "orientation": "h"} if sideways else {"x": x, "y": y}
    if chart.kind == "bar":
        pattern = {"shape": _PATTERNS[index % len(_PATTERNS)], "fillmode": "overlay"}
        trace |= {"type": "bar", "marker": {"color": colour, "pattern": pattern}}
    elif chart.kind == "scatter" and series.role == "truth":
        trace |= {"type": "scatter", "mode": "lines", "line": {"color": colour, "dash": "dash", "width": 1.5}}
    elif chart.kind == "line":
        dash = "solid" if series.role in ("main", "truth") else _DASHES[index % len(_DASHES)]
        line = {"color": colour, "dash": dash, "width": 1.5 if series.role == "baseline" else 2.5}
        trace |= {"type": "scatter", "mode": "lines+markers" if len(x) <= 32 else "lines", "line": line}
    else:
        trace |= {"type": "scatter", "mode": "markers", "opacity": 0.6 if len(x) > 50 else 1}
    if series.low and chart.kind != "line":
        bars = {"array": _gaps(series.high, series.y), "arrayminus": _gaps(series.y, series.low), "thickness": 1.5}
        trace["error_x" if sideways else "error_y"] = bars | {"color": "#777" if chart.kind == "bar" else colour}
    return trace


def _gaps(upper: Any, lower: Any) -> list[float | None]:
    return [None if a is None or b is None else a - b for a, b in zip(upper, lower, strict=True)]


def _heatmaps(chart: Chart) -> Iterator[Spec]:
    for view in dict.fromkeys(series.view for series in chart.series):
        rows = [series for series in chart.series if series.view == view]
        cells = {"x": list(map(_text, rows[0].x)), "y": [_text(row.name) for row in rows], "z": [r.y for r in rows]}
        labels = {"texttemplate": "%{z:.3~g}"} if len(rows[0].x) <= 12 and len(rows) <= 16 else {}
        look = {"colorscale": [[0, "#c25e00"], [0.5, "#f2f2f2"], [1, "#1a66b3"]], "zmid": 0, "xgap": 1, "ygap": 1}
        yield {"type": "heatmap", "meta": list(view), "colorbar": {"thickness": 12}, **cells, **labels, **look}


def figure(chart: Chart) -> Any:
    """A `plotly.graph_objects.Figure`, with a menu if the chart has several views."""
    from plotly import graph_objects

    spec = figure_spec(chart)
    layout = spec["layout"] | {"title": {"text": _text(chart.title)}, "template": "plotly_white", "margin": {"t": 110}}
    layout["height"] += 110
    views = list(dict.fromkeys(series.view for series in chart.series))
    if len(views) > 1:
        shown = ({"visible": [trace["meta"] == list(view) for trace in spec["data"]]} for view in views)
        buttons = [{"label": _text(", ".join(v)), "args": [s]} for v, s in zip(views, shown, strict=True)]
        layout["updatemenus"] = [{"buttons": buttons, "x": 1, "y": 1.3}]
    return graph_objects.Figure(spec["data"], layout)
