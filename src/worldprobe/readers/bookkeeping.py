"""The columns that say which environment and which moment a row is from: labels, counters and clocks."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd

from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.readers.request import canonical
from worldprobe.readers.rows import Rows

_NUMBERED = r"(_?(id|idx|index|i|no|num|number|#))?"
_ENVIRONMENT = re.compile(rf"(env|environment|worker){_NUMBERED}|actor_?(id|idx|index)")
_RUN = re.compile(rf"(run|trial|session|seed|rollout|traj|trajectory|ep|eps|episode){_NUMBERED}")
_COUNTER = re.compile(
    rf"((global|env|total|time|ep|episode)_?)?(t|steps?|tick|iter|iteration){_NUMBERED}|frame_?(idx|index)"
)
_ROW_NUMBER = re.compile(r"|index|unnamed:?_0")
_FIRST = re.compile(r"is_first|first|episode_starts?")
_OF_TIME = re.compile(r"time|clock|stamp|elapsed|sec|millis|micros")
_OF_REWARD = re.compile(r"return|reward|score")
_INTERLEAVED = 0.5
"""Labels take turns if they change at more than this share of the rows."""
_EVEN = 0.1
_GOES_ON = re.compile(r"not_dones?|masks?|discounts?|continues?|cont")
_STEADY = 0.7
"""A column counts or tells the time if this share of its steps are the usual one."""
_RISING = 0.9
"""A column with no telling name must rise at this share of its steps to be suspected of being a clock."""
_SAMPLE = 2000
_MIN_ADJACENT_FRACTION = 0.05
"""A counter with irregular gaps counts rows only if this fraction of its increments are 1."""


@dataclass(frozen=True, eq=False)
class Strands:
    """The rows of a log, with those of each environment together.

    Attributes:
        order: The rows, rearranged. Every other array here is in that order.
        begins: Where a new environment, run or episode is known to start.
        columns: Those that have divided the log.
    """

    order: Array
    begins: Array
    columns: tuple[str, ...] = ()

    def arranged(self, values: Array) -> Array:
        return values if self.in_order else values[self.order]

    @property
    def in_order(self) -> bool:
        return bool((self.order[1:] > self.order[:-1]).all())

    def cut(self, at: Array, column: str) -> "Strands":
        """With a new episode after each transition that is marked."""
        begins = self.begins | np.append(True, at)
        return self if np.array_equal(begins, self.begins) else Strands(self.order, begins, (*self.columns, column))

    def steps(self, values: Array) -> Array:
        """A sample of a column's changes within episodes."""
        head = values[self.order[:_SAMPLE]].astype(np.float64)
        return np.asarray(np.diff(head)[~self.begins[1:_SAMPLE]])

    def by_label(self, codes: Array, column: str, takes_turns: bool) -> "Strands":
        """A label that comes back after others names a new episode, unless labels take turns."""
        codes = codes[self.order]
        changes = codes[1:] != codes[:-1]
        within = changes[~self.begins[1:]]
        if not within.any() or not (takes_turns or within.mean() > _INTERLEAVED):
            return self.cut(changes, column)
        groups = pd.factorize(self.begins.cumsum() * (codes.max() + 1) + codes)[0]
        grouped = np.argsort(groups, kind="stable")
        return Strands(self.order[grouped], np.append(True, np.diff(groups[grouped]) != 0), (*self.columns, column))


def is_bookkeeping(name: str) -> bool:
    return any(
        kind.fullmatch(canonical(name)) for kind in (_ENVIRONMENT, _RUN, _COUNTER, _ROW_NUMBER, _FIRST, _GOES_ON)
    )


def is_index(name: str) -> bool:
    return bool(_ROW_NUMBER.fullmatch(canonical(name)))


def _named(names: Sequence[str], kind: re.Pattern[str]) -> list[str]:
    return [name for name in names if kind.fullmatch(canonical(name))]


def numeric(rows: Rows, names: Sequence[str]) -> Iterator[tuple[str, Array]]:
    """Those of the columns that hold one number a row."""
    for name in names:
        try:
            values = rows.numbers(name)
        except InputError:  # nobody asked for it, so it may hold anything
            continue
        if values.ndim == 1:
            yield name, values


def _labels(rows: Rows, name: str, asked: bool) -> Array | None:
    """A code for each row. None for a column that only has a label's name."""
    labels = rows.labels(name)
    if labels.size != len(labels):
        if asked:
            raise InputError(f"{rows.place}: column {name!r} has several values a row, so it cannot name episodes.")
        return None
    codes, distinct = pd.factorize(labels.ravel())
    if asked and len(blank := np.flatnonzero((codes < 0) | np.isin(codes, np.flatnonzero(distinct == "")))):
        raise InputError(f"{rows.where(blank[0])}: the episode is blank. Fill it in on every row.")
    fractions = distinct.dtype.kind == "f" and (distinct % 1).any()
    return codes if asked or not ((codes < 0).any() or fractions or 2 * len(distinct) > len(codes)) else None


def strands_of(rows: Rows, count: int, episode: Sequence[str], unused: Sequence[str]) -> Strands:
    """`episode` are the columns that name episodes, and `unused` those that have no role."""
    strands = Strands(np.arange(count), np.arange(count) == 0)
    if len(rows.seams):
        strands = strands.cut(np.isin(np.arange(1, count), rows.seams), "joins")
    for _, numbers in numeric(rows, _named(unused, _ROW_NUMBER)):
        # Rows may have been filtered or sorted, so only a return to the first number counts.
        if np.mean(strands.steps(numbers) > 0 if count > 1 else 0) > _STEADY:
            strands = strands.cut((numbers[1:] <= numbers[0]) & (numbers[1:] < numbers[:-1]), "row numbers")
    environments = _named([*episode, *unused], _ENVIRONMENT)
    for name in dict.fromkeys([*environments, *_named(unused, _RUN), *episode]):
        if (codes := _labels(rows, name, name in episode)) is not None:
            # Environments are numbered. A word, such as "indoors", is only a condition that comes and goes.
            numbered = name in episode or rows.labels(name).dtype.kind in "iuf"
            strands = strands.by_label(codes, name, takes_turns=name in environments and numbered)
    for name, firsts in numeric(rows, _named(unused, _FIRST)):
        if np.isin(firsts, (0, 1)).all():
            strands = strands.cut(strands.arranged(firsts)[1:] > 0, name)
    counters = list(numeric(rows, _named(unused, _COUNTER)))
    for name, counter in counters or numeric(rows, _named(unused, _ROW_NUMBER)):
        if not (counter % 1 > 0).any():
            strands = _by_counter(strands, counter, name or "row numbers", may_sort=bool(counters))
    return strands


def _usual_count(strands: Strands, counter: Array) -> float | None:
    steps = strands.steps(counter)
    usual = float(np.median(steps)) if len(steps) else 0.0
    if usual >= 1 and np.mean(steps == usual) > _STEADY:
        return usual
    # A sorted sample of rows has gaps of any length, of which the shortest is the most frequent.
    if not (len(steps) and strands.in_order):  # Grouping interleaved rows leaves such gaps too.
        return None
    is_sample = np.mean(steps > 0) > _STEADY and np.mean(steps == 1) > _MIN_ADJACENT_FRACTION
    return 1.0 if is_sample and np.sum(steps == 1) >= np.sum(steps == usual) else None


def has_counter(rows: Rows, strands: Strands, unused: Sequence[str]) -> bool:
    """Return whether a step counter among the `unused` columns counts up within episodes."""
    return any(_usual_count(strands, counter) for _, counter in numeric(rows, _named(unused, _COUNTER)))


def _by_counter(strands: Strands, counter: Array, name: str, may_sort: bool) -> Strands:
    if (usual := _usual_count(strands, counter)) is None and may_sort:
        order = strands.order[np.lexsort((strands.arranged(counter), strands.begins.cumsum()))]
        in_turn = Strands(order, strands.begins, (*strands.columns, name))
        # Rows that were shuffled, or are newest first, have each count once.
        if (usual := _usual_count(in_turn, counter)) is not None and in_turn.steps(counter).all():
            strands = in_turn
        else:
            return strands
    if usual is None:
        return strands
    # Back is a restart, and too far forward is a row that is missing.
    changes = np.diff(strands.arranged(counter).astype(np.float64))
    return strands.cut((changes <= 0) | (changes >= 2 * usual), name)


def implied_ends(rows: Rows, strands: Strands, unused: Sequence[str]) -> Array | None:
    """End flags for a log that has only their opposite, or flags on first rows."""
    for _, values in numeric(rows, _named(unused, _GOES_ON)):
        if 0 < np.mean(values == 0) < _INTERLEAVED and len(np.unique(values)) == 2:
            return np.asarray(strands.arranged(values) == 0)
    for _, values in numeric(rows, _named(unused, _FIRST)):
        if np.isin(values, (0, 1)).all():
            return np.append(strands.arranged(values)[1:] > 0, False)
    return None


def at_clock_restarts(strands: Strands, seconds: Array, column: str) -> Strands:
    """A clock that falls back to where it began has started a new run."""
    times, steps = strands.arranged(seconds), strands.steps(seconds)
    if not len(steps):
        return strands
    origin = np.nanmin(times) + abs(np.nanmedian(steps)) / 2
    return strands.cut((times[1:] < times[:-1]) & (times[1:] < origin), column)


def rises(strands: Strands, values: Array) -> bool:
    """Whether they rise as a clock does, which falls only to start again."""
    steps = strands.steps(values)
    return bool(len(steps) and np.mean(steps > 0) > _STEADY and not ((steps < 0) & (steps > -2 * steps.max())).any())


def unread_clocks(rows: Rows, strands: Strands, unused: Sequence[str]) -> dict[str, float]:
    """The columns that rise steadily and do not merely count, with their usual step."""
    found = {}
    for name, values in numeric(rows, [name for name in unused if canonical(name) == "t" or not is_bookkeeping(name)]):
        steps = strands.steps(values)
        if not len(steps) or np.mean(steps > 0) < _RISING:
            continue
        usual = float(np.median(steps))
        # A sum of rewards or of distance rises too, but not evenly.
        even = np.mean(np.abs(steps / usual - 1) < _EVEN) >= _RISING
        if usual != 1 and (_OF_TIME.search(canonical(name)) or even) and not _OF_REWARD.search(canonical(name)):
            found[name] = usual
    return found
