"""What a data set holds, and what is wrong with it. This needs no model."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.checks.alignment import alignment
from worldprobe.checks.lags import lags
from worldprobe.core import angles, nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episode, Episodes, Given
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.experience import MOST_CHANNELS
from worldprobe.readers.leaps import signals
from worldprobe.readers.row_order import is_shuffled
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, listed, untested

_GAP = 4.0
_SATURATED = 0.2
_MOST_DRAWN, _MOST_EPISODES, _MOST_POINTS = 24, 4, 400


@dataclass(frozen=True, eq=False, repr=False)
class Inspection(Result):
    """Its established claims are the problems found."""

    summary: str
    tables: Sequence[Table]
    verdicts: Sequence[Claim]
    charts: Sequence[Chart] = ()

    def section(self) -> Section:
        return Section("Data", self.summary, self.tables, self.charts, self.verdicts)


def _channels(data: Episodes) -> Iterator[tuple[str, str, Array]]:
    """Role, name and values. An image is one channel."""
    names = iter(data.observation_names)
    for path, leaf in nests.named_leaves(data.observations).items():
        own = [next(names) for _ in range(nests.width(leaf))]
        if len(own) > MOST_CHANNELS:
            yield "observation", f"{path or 'image'} {list(leaf.shape[1:])}", leaf
        else:
            yield from (("observation", name, column) for name, column in zip(own, nests.flatten(leaf).T, strict=True))
    yield from (
        ("action", name, column) for name, column in zip(data.action_names, nests.flatten(data.actions).T, strict=True)
    )
    if data.rewards is not None:
        unlogged = [item.last_reward for item in data if item.last_reward is not None]
        yield "reward", "reward", np.concatenate([data.rewards, unlogged])


def _row(role: str, name: str, values: Array) -> tuple[str | int | float, ...]:
    sample = values[:: 1 + values.size // 2**22]
    finite = sample[np.isfinite(sample)].astype(np.float64)
    figures = (finite.min(), finite.mean(), finite.max(), finite.std()) if finite.size else (math.nan,) * 4
    return (name, role, *figures, int(np.sum(~np.isfinite(values))) if values.dtype.kind == "f" else 0)


def _verdict(check: str, problems: Sequence[str], fault: str, clean: str) -> Claim:
    if problems:
        return Claim(check, Verdict.ESTABLISHED, f"{fault}: {listed(problems)}.", Component.DATA)
    return Claim(check, Verdict.RULED_OUT, clean, Component.DATA)


def _timing(data: Episodes) -> tuple[Table | None, list[Claim]]:
    timed = {item.name: np.diff(item.times) for item in data if item.times is not None}
    if not timed or not np.isfinite(np.concatenate(list(timed.values()))).any():
        return None, [untested("gaps", Component.DATA, "there are gaps in time", "It needs a time column.")]
    steps = np.concatenate(list(timed.values()))
    table = Table(
        "Time steps (s)",
        ("shortest", "median", "longest"),
        [(np.nanmin(steps), np.nanmedian(steps), np.nanmax(steps))],
        4,
    )
    gaps = [
        f"{s[i]:.3g} s after step {i} of {name}"
        for name, s in timed.items()
        for i in np.flatnonzero(s > _GAP * np.nanmedian(s))
    ]
    back = [f"after step {i} of {name}" for name, s in timed.items() for i in np.flatnonzero(~(s > 0))]
    return table, [
        _verdict("gaps", gaps, "Gaps in time", "There are no gaps in time."),
        _verdict("time-order", back, "Time stands still, goes backwards or is missing", "Time always advances."),
    ]


def _fingerprint(item: Episode) -> bytes:
    parts = nests.leaves((item.observations, item.actions))
    return hashlib.sha256(b"".join(np.ascontiguousarray(part).tobytes() for part in parts)).digest()


def _duplicates(data: Episodes) -> list[str]:
    first: dict[bytes, str] = {}
    originals = ((item.name, first.setdefault(_fingerprint(item), item.name)) for item in data)
    return [f"{name} repeats {original}" for name, original in originals if name != original]


def _saturation(data: Episodes) -> list[str]:
    found = []
    for name, column in zip(data.action_names, data.actions.T, strict=True) if data.actions.ndim == 2 else ():
        column = column[np.isfinite(column)]
        if len(column) >= 20 and (span := np.ptp(column)):
            share = np.mean((column <= column.min() + 1e-3 * span) | (column >= column.max() - 1e-3 * span))
            found += [f"{name} ({share:.0%} of steps)"] * bool(share > _SATURATED)
    return found


def _is_finite(item: Episode) -> bool:
    return all(np.isfinite(leaf).all() for leaf in nests.leaves((item.observations, item.actions, item.rewards)))


def _responses(data: Episodes, window: int | None) -> Section:
    """How late each channel answers the actions, and whether those are on the right rows."""
    whole = [item for item in data if _is_finite(item)]
    if not (whole and data.action_names):
        needs = "It needs action columns, and episodes free of NaN."
        return Section("", claims=[untested("alignment", Component.DATA, "actions are on the right rows", needs)])
    data = replace(data, items=whole)
    late, rows = lags(data, window=window), alignment(data)
    section = late.section()
    # Alignment looks only two rows each way, so it takes a longer lag or a slow servo for the wrong shift, or for none.
    if (
        late.answers
        and (rows.lag or 0) <= 0
        and (late.has_servos or (late.delays and -(rows.lag or 0) not in late.delays))
    ):
        return section
    return replace(section, claims=[*rows.claims, *section.claims])


def _check_row_order(data: Episodes) -> list[Claim]:
    """Return an established claim if the rows seem shuffled, and otherwise none."""
    if data[0].times is not None:
        return []
    (values,) = signals(nests.take(data.observations, data.origin))
    if not is_shuffled(values, nests.flatten(data.actions), data.step == 0):
        return []
    summary = "No row predicts the next one, as in a shuffled table or a sampled replay batch. Sort the rows by time."
    return [Claim("row-order", Verdict.ESTABLISHED, summary, Component.DATA)]


def _traces(data: Episodes) -> Chart:
    series, names = [], [name for _, name, values in _channels(data[:1]) if values.ndim == 1][:_MOST_DRAWN]
    for item in data.items[:_MOST_EPISODES]:
        for _, name, values in _channels(replace(data, items=[item])):
            if name in names:
                rows = np.arange(0, len(values), 1 + len(values) // _MOST_POINTS)
                series.append(Series(name, rows, values[rows].astype(float), view=(name, item.name), role="main"))
    caption = f"The first {_MOST_EPISODES} episodes are drawn." * (len(data) > _MOST_EPISODES)
    return Chart("Each channel", "line", "row", "value", series, ("Channel", "Episode"), caption=caption)


def inspect(episodes: Given, *, window: int | None = None) -> Inspection:
    """Describe episodes, and look for lags, misaligned actions, gaps, NaN, dead channels, wraps and copies."""
    episodes = Episodes.of(episodes)
    data, lengths, ends = episodes.sample(), episodes.lengths, [item.terminated for item in episodes]
    rows = [_row(*channel) for channel in _channels(data)]
    header = ("episodes", "transitions", "shortest", "median", "longest", "terminated", "truncated", "end unknown")
    counts = (
        len(episodes),
        int(lengths.sum()),
        int(lengths.min()),
        float(np.median(lengths)),
        int(lengths.max()),
        *map(ends.count, (True, False, None)),
    )
    steps, timing = _timing(episodes)
    responses = _responses(data, window)
    tables = [Table("Channels", ("channel", "role", "min", "mean", "max", "deviation", "not finite"), rows, 4)]
    tables += [Table("Episodes", header, [counts], 6), *filter(None, [steps]), *responses.tables]
    broken = [f"{row[0]} ({row[-1]})" for row in rows if row[-1]]
    broken += [f"first in episode {item.name}" for item in data if not _is_finite(item)][:1] if broken else []
    wraps = [
        name
        for name, turn in zip(data.observation_names, angles.periods(replace(data, angles={})), strict=True)
        if turn
    ]
    claims = [
        *responses.claims,
        *timing,
        *_check_row_order(data),
        _verdict("not-finite", broken, "NaN or infinite values", "Every value is finite."),
        _verdict(
            "dead-channels",
            [str(r[0]) for r in rows if r[2] == r[4] and r[1] != "reward"],
            "Dead channels, which never change",
            "Every channel varies.",
        ),
        _verdict("angle-wraps", wraps, "Angles that wrap", "No channel wraps like an angle."),
        _verdict("saturation", _saturation(data), "Actions saturated at their limits", "No action is saturated."),
        _verdict("duplicates", _duplicates(data), "Duplicate episodes", "No episode repeats another."),
    ]
    charts = [chart for chart in (*responses.charts, _traces(data)) if chart.series]
    return Inspection(" ".join(filter(None, (*data.notes, responses.text))), tables, claims, charts)
