"""The rates of a set of trials, and their misses."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

import worldprobe as wp
from worldprobe.zoo.scoring import Trial

COLUMNS = ("perception", "dynamics", "objective", "planner", "data", "unseparated", "nothing")
REPAIRED = 0.9
"""The share of the lost return that a repair of a wiring fault should recover."""


class Rate(NamedTuple):
    """How often `happens` is true among the trials that `counts`. `wanted` says which way is a miss."""

    name: str
    counts: Callable[[Trial], bool]
    happens: Callable[[Trial], bool]
    wanted: bool | None


def _faulty(trial: Trial) -> bool:
    return bool(trial.planted)


def _wrong_part(trial: Trial) -> bool:
    return trial.first not in (*trial.planted, "unseparated", "nothing")


def _extra_finding(trial: Trial) -> bool:
    return len(trial.blamed or ()) > len(trial.planted)


RATES = (
    Rate("the first finding names the right part", _faulty, lambda t: t.first in t.planted, True),
    Rate("it names a wrong part", _faulty, _wrong_part, False),
    Rate("the true cause is stated", _faulty, lambda t: any(t.causes), None),
    Rate("a false cause is stated", lambda t: True, lambda t: not all(t.causes), False),
    Rate("a faulty part is ruled out", _faulty, lambda t: bool(set(t.planted) & set(t.cleared)), False),
    Rate("there are more findings than faults", _faulty, _extra_finding, False),
    Rate("a healthy agent has a finding", lambda t: not t.planted, _extra_finding, False),
    Rate("a wiring fault is repaired", lambda t: t.wiring, lambda t: (t.recovered or 0) >= REPAIRED, True),
    Rate(
        "both faults of a pair are found",
        lambda t: len(t.planted) > 1,
        lambda t: {*t.planted} <= {*(t.blamed or ())},
        True,
    ),
)


def _rates(trials: Sequence[Trial]) -> wp.Table:
    rows = []
    for rate in RATES:
        if counted := list(filter(rate.counts, trials)):
            hits = sum(map(rate.happens, counted))
            rows.append((rate.name, f"{hits} of {len(counted)}", wp.stats.rate(hits, len(counted))))
    return wp.Table("Rates, with exact 95% intervals", ("measure", "count", "rate"), rows)


def _confusion(trials: Sequence[Trial]) -> wp.Table:
    groups: dict[str, list[str]] = {}
    for trial in trials:
        groups.setdefault(" + ".join(trial.planted) or "healthy", []).append(trial.first)
    rows: list[Any] = [(name, *map(firsts.count, COLUMNS)) for name, firsts in sorted(groups.items())]
    return wp.Table("The first finding, by planted fault", ("planted", *COLUMNS), rows)


def _by_agent(trials: Sequence[Trial]) -> wp.Table:
    rows = []
    for agent in dict.fromkeys(trial.agent for trial in trials):
        own = [trial for trial in trials if trial.agent == agent]
        shares = [trial.recovered for trial in own if trial.recovered is not None]
        recovered = float(np.mean(np.clip(shares, 0, 1))) if shares else None
        seconds = [trial.seconds for trial in own]
        rows.append((agent, len(own), recovered, float(np.median(seconds)), max(seconds)))
    header = ("agent", "diagnoses", "mean share of lost return recovered", "median CPU seconds", "most")
    return wp.Table("Recovery and cost", header, rows, 2)


def _misses(trials: Sequence[Trial]) -> wp.Table:
    rows = []
    for trial in trials:
        if any(rate.wanted is not None and rate.counts(trial) and rate.happens(trial) != rate.wanted for rate in RATES):
            blamed = ", ".join(trial.blamed or ()) or "nothing"
            rows.append((trial.agent, trial.name, trial.harm, blamed, trial.recovered, trial.summary))
    return wp.Table("Misses", ("agent", "case", "harm", "blamed", "recovered", "said"), rows, 2)


def scorecard(trials: Sequence[Trial]) -> wp.Section:
    diagnosed = [trial for trial in trials if trial.blamed is not None]
    faults = list(filter(_faulty, diagnosed))
    text = (
        f"{len(faults)} harmful faults of {len({trial.name for trial in faults})} kinds, and "
        f"{len(diagnosed) - len(faults)} healthy runs. "
        f"{len(trials) - len(diagnosed)} more faults did too little harm to count."
    )
    return wp.Section("Zoo", text, [table(diagnosed) for table in (_rates, _confusion, _by_agent, _misses)])
