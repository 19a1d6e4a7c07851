"""Running the default diagnosis blind on each case, and marking its report."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import joblib

import worldprobe as wp
from worldprobe.zoo.habitats import Stock
from worldprobe.zoo.learning import Array
from worldprobe.zoo.outsiders import Outsider
from worldprobe.zoo.planting import Catalogue, Fault, Planted

HARMFUL = 0.15
"""A fault counts if it surely loses return, and by estimate this share of the healthy agent's lead over the floor."""


@dataclass(frozen=True)
class Trial:
    """One case. A healthy one has no `planted` parts.

    Attributes:
        harm: The share of the healthy agent's lead over the floor that the fault loses.
        blamed: The component of each finding, in order. None if the case was harmless, and so not diagnosed.
        causes: For each finding whose basis is a cause, whether its part and its wording are true.
        cleared: The parts that the report rules out.
        recovered: The share of the lost return that the report's confirmed repair lines recover.
        seconds: The processor time of the diagnosis.
    """

    agent: str
    name: str
    planted: tuple[str, ...] = ()
    wiring: bool = False
    harm: float | None = None
    blamed: tuple[str, ...] | None = None
    causes: tuple[bool, ...] = ()
    cleared: tuple[str, ...] = ()
    recovered: float | None = None
    seconds: float = 0.0
    summary: str = ""

    @property
    def first(self) -> str:
        return self.blamed[0] if self.blamed else "nothing"


class Returns(NamedTuple):
    """A healthy agent's returns on the episodes that measure harm, and the better floor's mean."""

    healthy: Array
    floor: float

    @staticmethod
    def of(subject: wp.Subject, episodes: int) -> "Returns":
        floor = max(_returns(subject, episodes, behaviour).mean() for behaviour in (wp.Random(), wp.Idle()))
        return Returns(_returns(subject, episodes), floor)


def _returns(subject: wp.Subject, episodes: int, behaviour: wp.Random | wp.Idle | None = None) -> Array:
    runs = wp.run_episodes(subject, episodes, seed=wp.Streams(purpose="zoo"), behaviour=behaviour)
    return wp.stats.worst_for_missing(runs.outcomes)


def _repaired(subject: wp.Subject, report: wp.Report) -> wp.Subject:
    """The subject after running the lines that the report prints, as its user would."""
    names = {"wp": wp, "subject": subject}
    exec(report.repair_code, names)
    assert isinstance(names["subject"], wp.Subject)
    return names["subject"]


def planted(stock: Stock | Outsider, fault: Fault, seed: int) -> tuple[Planted, int]:
    """The case's subject, and the seed of its diagnosis."""
    rng = wp.Streams(seed).generator(stock.name, fault.name)
    return fault.plant(stock.subject, stock, rng), int(rng.integers(2**31))


def marked(trial: Trial, report: wp.Report, case: Planted, channels: Sequence[str]) -> Trial:
    """The trial, with what the report said of it."""
    causes = []
    for finding in report.findings:
        if finding.basis is wp.Basis.CAUSE:
            worded = any(cause.stated_in(finding.summary, channels) for cause in case.causes)
            causes.append(worded and finding.component in trial.planted)
    return replace(
        trial,
        blamed=tuple(str(finding.component) for finding in report.findings),
        causes=tuple(causes),
        cleared=tuple(str(part) for part, verdict in report.pipeline.items() if verdict is wp.Verdict.RULED_OUT),
        summary=" ".join(f"[{finding.basis}] {finding.summary}" for finding in report.findings),
    )


def run_case(stock: Stock | Outsider, returns: Returns, fault: Fault, seed: int) -> Trial:
    case, own_seed = planted(stock, fault, seed)
    trial = Trial(stock.name, fault.name, fault.components, fault.wiring)
    costs_return = bool(fault.components) and not fault.spoils_experiment
    if costs_return:
        faulty = _returns(case.subject, len(returns.healthy))
        lost = wp.stats.paired(returns.healthy, faulty)
        trial = replace(trial, harm=(harm := lost.value / (returns.healthy.mean() - returns.floor)))
        if lost.low <= 0 or harm < HARMFUL:
            return trial
    start = time.process_time()
    report = wp.diagnose(case.subject, seed=own_seed, workers=1)
    trial = replace(trial, seconds=time.process_time() - start)
    if costs_return:
        mended = _returns(_repaired(case.subject, report), len(faulty)) if report.repair_code else faulty
        trial = replace(trial, recovered=float((mended - faulty).mean() / lost.value))
    return marked(trial, report, case, (*stock.data.observation_names, *stock.data.action_names))


def chosen(names: Sequence[str], catalogue: Catalogue, only: Sequence[str]) -> tuple[list[str], list[Fault]]:
    """The agents and the kinds of case that `only` leaves."""
    if unknown := set(only) - {*names, *catalogue}:
        raise wp.InputError(f"The zoo has no {sorted(unknown)}. Choose from {', '.join([*catalogue, *names])}.")
    agents = [name for name in names if name in only] or list(names)
    return agents, [fault for name, fault in catalogue.items() if name in only] or list(catalogue.values())


def run_zoo(
    stocks: Sequence[Stock | Outsider], faults: Sequence[Fault], seeds: Sequence[int], episodes: int, workers: int
) -> Iterator[Trial]:
    """Every fault that suits each stock, once for each seed. Harm is measured on `episodes` paired episodes."""
    jobs = []
    for stock in stocks:
        returns = Returns.of(stock.subject, episodes)
        for fault in faults:
            if fault.suits(stock):
                jobs += [joblib.delayed(run_case)(stock, returns, fault, seed) for seed in seeds]
    yield from joblib.Parallel(workers, return_as="generator", max_nbytes=None, batch_size=1)(jobs)
