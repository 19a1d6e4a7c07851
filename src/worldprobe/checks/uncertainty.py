"""For a probabilistic model: are its intervals calibrated, and does disagreement predict error?"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from scipy.stats import rankdata

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.core import nests, stats, thresholds
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.episodes import Given
from worldprobe.core.errors import InputError
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.engine.runtime import in_chunks, running
from worldprobe.evidence.case import Need
from worldprobe.evidence.experience import Units, experience, sample_rows
from worldprobe.evidence.rollout_errors import Targets
from worldprobe.results.base import Result
from worldprobe.results.sections import Chart, Claim, Section, Series, Table, judged, untested

_DRAWS = 39
"""With 39 draws, the truth's rank among them gives exact 10%, 50%, 80% and 90% intervals."""
LEVELS = (0.1, 0.3, 0.5, 0.7, 0.8, 0.9, 0.95)


@dataclass(frozen=True, eq=False, repr=False)
class Uncertainty(Result):
    """Attributes:
    coverage: How often the model's central one-step interval of each level holds the truth.
    disagreement, error: Per step, in units of a typical change; None without `members`.
    agreement: Their rank correlation.
    """

    coverage: dict[float, Estimate]
    disagreement: Array | None
    error: Array
    agreement: Estimate | None
    noun: str

    def section(self) -> Section:
        table = Table("Calibration of one-step intervals", ("nominal", "covered"), list(self.coverage.items()))
        series = [
            Series.of("model", LEVELS, self.coverage.values(), role="main"),
            Series("calibrated", LEVELS, LEVELS, role="baseline"),
        ]
        charts = [Chart("Calibration", "line", "nominal coverage", "real coverage", series)]
        if self.disagreement is not None:
            tenths = np.array_split(np.argsort(self.disagreement), min(10, len(self.error)))
            points = Series(
                "steps",
                [self.disagreement[t].mean() for t in tenths],
                [self.error[t].mean() for t in tenths],
                role="main",
            )
            charts.append(
                Chart(
                    "Error by disagreement", "line", "members' disagreement, by tenths", "mean one-step error", [points]
                )
            )
        return Section("Uncertainty", "", [table], charts, list(self._claims()))

    def _claims(self) -> Iterator[Claim]:
        yield judged(
            "calibration",
            Component.DYNAMICS,
            self.coverage[0.9].mapped(-1, 0.9),
            thresholds.OVERCONFIDENT,
            "short of the nominal 0.9",
            yes="The model is overconfident: "
            f"its 90% intervals hold the truth {self.coverage[0.9].value:.0%} of the time.",
            no="The model's intervals are not too narrow.",
            question="the model is overconfident",
            units=self.noun,
        )
        if self.coverage[0.5].low > thresholds.UNDERCONFIDENT:
            summary = (
                "The model's intervals are too wide: "
                f"the 50% one holds the truth {self.coverage[0.5].value:.0%} of the time."
            )
            yield Claim("calibration-wide", Verdict.ESTABLISHED, summary)
        question = "disagreement between members predicts error"
        if self.agreement is None:
            yield untested(
                "disagreement", None, question, "It needs WorldModel(members=...), with members that differ."
            )
            return
        yield judged(
            "disagreement",
            None,
            self.agreement,
            thresholds.DISAGREEMENT,
            "rank correlation",
            yes=f"{question.capitalize()}.",
            no="Disagreement between members says little about error.",
            question=question,
            units=self.noun,
        )


def uncertainty(
    subject: Subject, episodes: Given | None = None, *, seed: int | Streams = 0, alpha: float = stats.ALPHA
) -> Uncertainty:
    """Rank each real next step among the model's own draws of it, and hold its error against `members`."""
    streams = Streams.of(seed)
    data, rng = experience(subject, episodes, streams), streams.generator("uncertainty")
    units = Units.of(data)
    with running(subject.model) as runtime:
        targets = Targets(runtime, data, streams)
        rows = sample_rows(np.arange(len(data.step)), max(64, min(3000, 2**17 // targets.width)), rng)
        latent, actions = nests.take(targets.latents, data.origin[rows]), runtime.put(data.actions[rows])
        runtime.seed(streams, "uncertainty")
        draws = [
            in_chunks(
                lambda part: targets.read(runtime.predict(*nests.take((latent, actions), part))),
                len(rows),
                targets.width,
            )
            for _ in range(_DRAWS)
        ]
        members = to_host(runtime.call("members", latent, actions)) if subject.model.has("members") else None
    live, real = targets.typical > 0, targets.actual(data.origin[rows] + 1)
    gaps = targets.gaps(np.concatenate(draws), real)[0][:, :, live]
    if not np.ptp(gaps, axis=0).any():
        raise InputError(
            "predict always gives the same result, so the model has no intervals. Make it sample, with rng."
        )
    rank = (gaps < 0).sum(0) + np.floor(rng.random(gaps.shape[1:]) * ((gaps == 0).sum(0) + 1))
    off_centre, ones = np.abs(rank + 0.5 - (_DRAWS + 1) / 2) / (_DRAWS + 1), np.ones(len(rows))
    coverage = {level: units.ratio((off_centre < level / 2).mean(1), ones, rows, alpha / 2) for level in LEVELS}
    scale = np.maximum((real - targets.actual(data.origin[rows])).std(0), 0.01 * targets.typical)[live]
    error, spread, agreement = np.sqrt(((gaps.mean(0) / scale) ** 2).mean(1)), None, None
    if members is not None:
        if members.ndim != 3 or members.shape[::2] != real.shape:
            raise InputError(f"members returned shape {list(members.shape)}, not [B, members, {real.shape[1]}].")
        spread = np.sqrt(np.nan_to_num(members[:, :, live].var(1) / scale**2).mean(1))
        first, second = (rankdata(values) - (len(rows) + 1) / 2 for values in (spread, error))
        agreement = (
            units.ratio(first * second, ones * first.std() * second.std(), rows, alpha / 2) if first.any() else None
        )
    return Uncertainty(coverage, spread, error, agreement, units.noun)


# Only for a declared ensemble: other models sample for reasons of their own, and promise no intervals.
CHECK = Check(
    "calibration",
    lambda case: uncertainty(case.subject, case.data, seed=case.seed("uncertainty"), alpha=case.alpha),
    (Need.ENSEMBLE,),
    weights={"calibration": Weight(Topic.IMAGINATION)},
    unweighted_claims=("calibration-wide", "disagreement"),
)
