"""Does the model imagine what really happens? It is judged by what it was trained to get right."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.checks.rollouts import Rollouts, measure_rollouts
from worldprobe.core import nests, thresholds
from worldprobe.core.pictures import cameras_of
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.agreement import AHEAD, Via
from worldprobe.evidence.case import Case
from worldprobe.results.base import Result
from worldprobe.results.sections import Claim, Section, Table, judged, untested

_ON_THE_LATENT = ("prediction", "prediction-by-run", "simple-model", "action-sensitivity")
_WIDE = 1000
_STARTS, _STARTS_IF_WIDE = 6000, 400


@dataclass(frozen=True, eq=False, repr=False)
class Prediction(Result):
    """Attributes:
    reward, value: For a model with no decoder, the error that imagination adds to each head, where it can be measured.
    """

    rollouts: Rollouts
    reward: Estimate | None
    value: Estimate | None
    noun: str

    def section(self) -> Section:
        section = self.rollouts.section()
        if self.rollouts.space == "observation":
            return section
        needs = "It needs WorldModel(decode=...)."
        undecoded = untested("reconstruction", Component.PERCEPTION, "predictions match real observations", needs)
        if self.reward is None and self.value is None:
            return replace(section, claims=[*section.claims, undecoded])
        on_latent = [claim for claim in section.claims if claim.check in _ON_THE_LATENT]
        failing = [claim for claim in on_latent if claim.verdict is Verdict.ESTABLISHED]
        # A latent that is predicted well shows that what the heads miss is the environment's own noise.
        heads = [claim if failing else replace(claim, component=None) for claim in self._through_heads()]
        unmatched = any(c.estimate and c.estimate.value > thresholds.UNMATCHED_LATENT for c in failing)
        caveat = " That is no fault if the latent was trained only through its heads."
        notes = [] if unmatched else [replace(c, component=None, summary=c.summary + caveat) for c in failing]
        others = [claim for claim in section.claims if claim not in on_latent]
        rows = [(name, found) for name, found in (("reward", self.reward), ("value", self.value)) if found]
        table = Table(f"Error that {AHEAD} steps of imagination add to each head", ("head", "error"), rows)
        text = f"{section.text} An imagined latent need not resemble the encoded one, so verdicts rest on the heads."
        return replace(section, text=text, tables=[table, *section.tables], claims=[*others, *heads, *notes, undecoded])

    def _through_heads(self) -> Iterator[Claim]:
        if self.reward is not None:
            yield judged(
                "imagined-reward",
                Component.DYNAMICS,
                self.reward,
                thresholds.IMAGINED_REWARD,
                "more error, where the mean has 1",
                yes="The reward head is further off on imagined steps than on real ones.",
                no="The reward head does about as well on imagined steps as on real ones.",
                question="the reward head is further off on imagined steps than on real ones",
                units=self.noun,
            )
        if self.value is not None:
            yield judged(
                "imagined-value",
                Component.DYNAMICS,
                self.value,
                thresholds.IMAGINED_VALUE,
                "error, where unrelated changes have 1",
                yes="Imagined changes of value do not follow the real ones.",
                no="Imagined changes of value follow the real ones.",
                question="imagined changes of value follow the real ones",
                units=self.noun,
            )


def _added_error(case: Case, imagined: Via, real: Via | None) -> Estimate | None:
    if case.halves is None or case.subject.model.has("decode"):
        return None
    held = case.halves.held
    sizes = dict(zip((measure.via for measure in held.measures), np.sqrt(held.intact.by_window).T, strict=True))
    if imagined not in sizes:
        return None
    more, less = sizes[imagined], sizes[real] if real else 0 * sizes[imagined]
    # The difference of the squared means, written as a mean so that it has an interval.
    added = (more - less) * (more.mean() + less.mean())
    return case.halves.units.ratio(added, np.ones(len(added)), held.moves, case.alpha / 8)


def _measure(case: Case) -> Prediction | Section:
    decodes = case.subject.model.has("decode")
    if decodes and len(list(cameras_of(case.data))) == len(nests.leaves(case.data.observations)):
        return Section("")  # the video check judges pictures
    wide = nests.width(case.data.observations) > _WIDE and decodes
    found = measure_rollouts(
        case.subject,
        case.data,
        horizon=min(case.subject.horizon, thresholds.NEAR) if wide and not case.thorough else case.subject.horizon,
        start=None,
        most_starts=_STARTS_IF_WIDE if wide else _STARTS,
        streams=case.seed("rollouts"),
        alpha=case.alpha * 3 / 4,
    )
    reward, value = _added_error(case, Via.IMAGINED_REWARD, Via.REWARD), _added_error(case, Via.IMAGINED_VALUE, None)
    return Prediction(found, reward, value, found.noun)


CHECK = Check(
    "prediction",
    _measure,
    weights={
        "prediction": Weight(Topic.IMAGINATION, thresholds.PREDICTION, decisive_from=thresholds.PREDICTION_DECISIVE),
        "prediction-by-run": Weight(Topic.IMAGINATION),
        "simple-model": Weight(Topic.IMAGINATION),
        "action-sensitivity": Weight(Topic.IMAGINATION),
        "imagined-reward": Weight(Topic.IMAGINATION, hint_from=thresholds.IMAGINED_REWARD / 2),
        "imagined-value": Weight(Topic.IMAGINATION, hint_from=thresholds.IMAGINED_VALUE * 3 / 4),
        "reconstruction": Weight(Topic.DECODER),
    },
    unweighted_claims=("divergence",),
)
