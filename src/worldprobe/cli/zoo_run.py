"""What `worldprobe zoo` does. It is apart from its options, which must load quickly."""

from collections.abc import Sequence
from pathlib import Path

import joblib

import worldprobe as wp
from worldprobe.cli.console import show, working
from worldprobe.zoo import (
    blind_faults,
    faults,
    general_faults,
    habitats,
    healthy,
    held_out_faults,
    more_reported_faults,
    reported_faults,
    scoring,
)
from worldprobe.zoo.outsiders import Outsider
from worldprobe.zoo.planting import Catalogue
from worldprobe.zoo.scorecard import scorecard


def _catalogue(outside: bool, number: int) -> Catalogue:
    if number > 1:
        return (held_out_faults.FAULTS, blind_faults.FAULTS, reported_faults.FAULTS, more_reported_faults.FAULTS)[
            number - 2
        ]
    if outside:
        return Catalogue(general_faults.FAULTS | {"as-trained": healthy.HEALTHY["as-trained"]})
    return Catalogue(faults.FAULTS | healthy.HEALTHY)


def _trained(places: Sequence[habitats.Habitat], workers: int) -> list[habitats.Stock]:
    print("Training the healthy models")
    return joblib.Parallel(workers, max_nbytes=None)(map(joblib.delayed(habitats.Stock.raise_in), places))


def run(
    agent: Sequence[str] | None,
    only: Sequence[str] | None,
    held_out: bool,
    catalogue: int,
    seeds: range,
    episodes: int,
    workers: int,
) -> None:
    with working():
        places = {} if agent else {one.name: one for one in (habitats.HELD_OUT if held_out else habitats.DEVELOPMENT)}
        names, kinds = scoring.chosen(list(places), _catalogue(bool(agent), catalogue), only or ())
        stocks: Sequence[habitats.Stock | Outsider]
        if agent:
            stocks = [Outsider.load(str(Path(target).absolute())) for target in agent]
        else:
            stocks = _trained([places[name] for name in names], workers)
        trials = []
        for trial in scoring.run_zoo(stocks, kinds, seeds, episodes, workers):
            trials.append(trial)
            found = "harmless" if trial.blamed is None else f"{trial.first}. {trial.summary}"
            print(f"{len(trials)}. {trial.agent} {trial.name}: {found}", flush=True)
    show(wp.Shown(scorecard(trials)))
