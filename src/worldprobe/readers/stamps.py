"""Time columns as seconds, from the units and the stamps that loggers and spreadsheets write."""

import re
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd

from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.readers.request import canonical

_UNITS = {
    r"s|secs?|seconds?": 1.0,
    r"ms|msecs?|millis|milliseconds?": 1e-3,
    r"us|μs|usecs?|micros|microseconds?": 1e-6,
    r"ns|nsecs?|nanos|nanoseconds?": 1e-9,
    r"mins?|minutes?": 60.0,
    r"h|hrs?|hours?": 3600.0,
    r"days?": 86_400.0,
}
_STEM = r"%?(t|time|timestamp|time_stamp|stamp|date_?time|sim_?time)"
_EPOCH = (9e8, 4.2e9)
"""Seconds since 1970, from 1998 to 2103. No run is so long, so a thousand times this must be milliseconds."""
_DAY = 86_400.0
_CLOCK = r"^(?:(\d+):)?(\d{1,2}):(\d{2}(?:\.\d*)?)$"


def _unit(name: str) -> float | None:
    for spelling, seconds in _UNITS.items():
        if re.search(rf"([_(\[/,]|^{_STEM})({spelling})[)\]]?$", canonical(name)):
            return seconds
    return None


def may_be_time(name: str) -> bool:
    """Whether the name is a word for time, perhaps with a unit: "t", "Time (s)", "timestamp_ns"."""
    unit = rf"(_in)?[_(\[/,]*({'|'.join(_UNITS)})[)\]]?"
    return bool(re.fullmatch(rf"{_STEM}({unit})?|seconds", canonical(name)))


def only_counts(name: str, steps: Array) -> bool:
    return _unit(name) is None and bool(np.median(steps) == 1)


def seconds(name: str, labels: Array, numbers: Callable[[], Array], where: Callable[[int], str]) -> Array:
    """`labels` are the cells as they are stored, and `numbers` reads them as numbers."""
    if labels.dtype.kind in "mM":
        return _elapsed(pd.Series(labels.ravel()))
    if labels.dtype.kind in "OU" and any(":" in str(cell) for cell in labels[:5]):
        return _from_stamps(name, pd.Series(labels).astype(str).str.strip(), where)
    values = numbers()
    values, unit = values.reshape(len(values), -1), _unit(name)
    if values.shape[1] != 1:
        raise InputError(f"{where(0)}: {name!r} has several values a row, so it is no time. Pass time=False.")
    if unit is None and (bracketed := re.search(r"[(\[](.+)[)\]]$", name.strip())):
        if not re.search(r"\b(s|secs?|seconds?|utc|unix|epoch)\b", bracketed[1].lower()):
            raise InputError(f"{where(0)}: the unit of {name!r} is not known. Give seconds, or pass time=False.")
    elif unit is None:
        level = np.nanmedian(values[:100]) if np.isfinite(values[:100]).any() else 0.0
        unit = next((size for size in (1e-3, 1e-6, 1e-9) if _EPOCH[0] < level * size < _EPOCH[1]), 1.0)
    return values[:, 0].astype(np.float64) * (unit or 1.0)


def _from_stamps(name: str, stamps: Any, where: Callable[[int], str]) -> Array:
    cleaned = stamps.str.replace(r"(?<=\d),(?=\d+( ?[AaPp][Mm]|Z|[-+].*)?$)", ".", regex=True)
    readings = _readings(cleaned)
    if len(bad := np.flatnonzero(~np.isclose(readings[0], readings[-1], rtol=0, atol=1e-9))):
        raise InputError(
            f"{where(bad[0])}: {stamps[bad[0]]!r} in column {name!r} is not an unambiguous time. "
            "Write it as seconds, or as 2024-03-01 12:00:00.25."
        )
    return readings[0]


def _readings(stamps: Any) -> list[Array]:
    """Each way of reading the stamps. Only differences matter, so two ways may agree."""
    if re.match(_CLOCK, stamps[0]):
        hours, minutes, rest = stamps.str.extract(_CLOCK).astype(float).to_numpy().T
        # A spreadsheet shows durations as mm:ss.0, and they wrap each hour. With no fraction, it may be hh:mm.
        short = bool(np.isnan(hours).all())
        elapsed = _unwrapped(3600 * np.nan_to_num(hours) + 60 * minutes + rest, 3600.0 if short else _DAY)
        return [elapsed, 60 * elapsed] if short and not stamps.str.contains(".", regex=False).any() else [elapsed]
    if " day" in stamps[0]:
        return [_elapsed(pd.to_timedelta(stamps, errors="coerce"))]
    with warnings.catch_warnings(action="ignore"):
        iso = _elapsed(pd.to_datetime(stamps, errors="coerce", utc=True, format="ISO8601"))
        if not np.isnan(iso).any():
            return [iso]
        both = [
            _unwrapped(
                _elapsed(pd.to_datetime(stamps, errors="coerce", utc=True, format="mixed", dayfirst=first)), _DAY
            )
            for first in (False, True)
        ]
    # Across midnight, the wrong order of day and month makes the log last a month or run backwards.
    brief = [reading for reading in both if np.nanmax(np.abs(np.diff(reading)), initial=0) < _DAY]
    return brief or both


def _elapsed(moments: Any) -> Array:
    return np.asarray((moments - moments.iloc[0]).dt.total_seconds(), np.float64)


def _unwrapped(times: Array, period: float) -> Array:
    """A clock with no date starts again from zero."""
    wraps = np.abs(np.diff(times) + period) < 0.001 * period
    return np.asarray(times - times[0] + period * np.append(0, wraps.cumsum()))
