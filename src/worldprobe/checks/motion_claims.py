"""Whether imagined things move as the real ones do, and answer actions as they do."""

from collections.abc import Iterator

import numpy as np

from worldprobe.checks.footage_judge import FEWEST_OBJECTS, FootageJudge, objects_called
from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.motion import FREE, Clue, Motion
from worldprobe.evidence.object_motion import object_motion
from worldprobe.evidence.objects import kinds_of
from worldprobe.evidence.picture_scores import IMPERCEPTIBLE
from worldprobe.results.sections import Claim, undecided, untested

_FROZEN, _SLOW, _FAST = 0.1, 0.5, 2.0
"""Imagined over real squared change."""
_SAME_WAY, _FAINT = 0.4, 0.1
_SLIGHT_STEP = 0.5
"""In pixels."""
_RIGHTLY = "motion is imagined rightly"


class MotionJudge(FootageJudge):
    def claims(self) -> Iterator[Claim]:
        """The claim that says most comes first."""
        yield self._direction()
        general, single_frame = self._motion(), list(self._single_frame())
        said_of_all = general.verdict is Verdict.ESTABLISHED
        of_objects = [claim for kind, claim in self._object_motion() if not (kind == "all" and said_of_all)]
        for claim in (*of_objects, general):
            if single_frame and self.footage.encodes and claim.verdict is Verdict.ESTABLISHED:
                needs = "There are errors of motion, but an encoder with no memory could be their reason."
                claim = Claim(claim.check, Verdict.INCONCLUSIVE, undecided(_RIGHTLY), claim.component, needs=needs)
            yield claim
        yield from single_frame

    def _direction(self) -> Claim:
        question = "the imagined frames respond to actions in the wrong direction"
        acting = {k: one for k, one in self.footage.motions.items() if one.shuffled is not None}
        if not acting:
            return untested("action-sensitivity", Component.DYNAMICS, question, "It needs episodes with actions.")
        # Where the response is still faint, the ratio is mostly noise.
        strongest = max(one.response.sum() for one in acting.values())
        acting = {k: one for k, one in acting.items() if _responds(one) and one.response.sum() > _FAINT * strongest}
        if not acting:
            return untested("action-sensitivity", Component.DYNAMICS, question, "Actions hardly change those frames.")
        _, lead = self.worst(
            {k: (one.error() - one.error(True), one.response) for k, one in acting.items()}, thresholds.WRONG_RESPONSE
        )
        return self.judged(
            "action-sensitivity", lead, thresholds.WRONG_RESPONSE,
            "lead of shuffled actions over real ones, where a right response has -1",
            yes="The model responds to actions in the wrong direction: shuffled actions predict its frames better.",
            no="The imagined frames do not respond to actions in the wrong direction.",
            question=question,
        )  # fmt: skip

    def _motion(self) -> Claim:
        motions, remembers = self.footage.motions, self.footage.remembers
        known = [clue for clue in Clue if remembers or clue is not Clue.EARLIER_FRAME]
        steps, avoidable = self.worst(
            {k: (one.left(FREE) - one.left(known), one.real + IMPERCEPTIBLE) for k, one in motions.items()},
            thresholds.AVOIDABLE_MOTION,
        )
        claim = self.judged(
            "motion", avoidable, thresholds.AVOIDABLE_MOTION,
            "of the real motion is error that a simple forecast avoids",
            yes=_what_goes_wrong(motions[steps], known),
            no="A simple forecast does not place moving things much better than the model does.",
            question="a simple forecast places moving things better than the model does",
        )  # fmt: skip
        first = motions[1]
        lead = self.footage.ratio(first.frozen.left(FREE) - first.left(FREE), first.real)
        if claim.verdict is not Verdict.ESTABLISHED and not (
            lead.low > 0 and lead.value > thresholds.BEATS_STANDING_STILL
        ):
            needs = "It does no better than a blurred copy of the last frame, but neither does a simple forecast."
            claim = Claim("motion", Verdict.INCONCLUSIVE, undecided(_RIGHTLY), claim.component, needs=needs)
        return claim

    def _common_kinds(self) -> dict[str, Array]:
        return {name: mask for name, mask in kinds_of(self.footage.masses).items() if mask.sum() >= 2 * FEWEST_OBJECTS}

    def _object_motion(self) -> Iterator[tuple[str, Claim]]:
        """The first kind of object that moves wrongly, if any does."""
        footage, kinds = self.footage, self._common_kinds()
        for name, mask in kinds.items():
            found = object_motion(footage, mask, footage.remembers)
            steps = found.real + _SLIGHT_STEP**2 * mask.sum(1)
            share = footage.ratio(found.avoidable, steps, self.alpha / 2 / len(kinds))
            if share.value > thresholds.AVOIDABLE_STEP and share.low <= 0:  # a few episodes may have blurred the mean
                avoidable, steps = (
                    stats.sums(x, footage.units.labels[footage.starts]) for x in (found.avoidable, steps)
                )
                share = stats.median(avoidable[steps > 0] / steps[steps > 0], share.alpha)
            if share.exceeds(thresholds.AVOIDABLE_STEP) is Verdict.ESTABLISHED:
                real, own = found.real.sum(), max(found.own.sum(), 1e-12)
                how = _how_it_moves(own / real, found.both.sum() / np.sqrt(own * real)) or "go to the wrong place"
                summary = f"{objects_called(name)} {how} in imagined frames."
                unit = "of their real motion is error that a simple forecast avoids"
                yield (
                    name,
                    Claim(
                        "object-motion",
                        Verdict.ESTABLISHED,
                        summary,
                        Component.DYNAMICS,
                        share,
                        unit,
                        thresholds.AVOIDABLE_STEP,
                    ),
                )
                return

    def _single_frame(self) -> Iterator[Claim]:
        """Whether the frame before, which a latent with no memory cannot know, foretells the whole or some object."""
        footage, first = self.footage, self.footage.motions[1]
        if footage.remembers:
            return
        without = [clue for clue in Clue if clue is not Clue.EARLIER_FRAME]
        gains = [(first.left(without) - first.left(list(Clue)), first.real)]
        for mask in self._common_kinds().values():
            helped, alone = (object_motion(footage, mask, remembers) for remembers in (True, False))
            more = helped.avoidable - alone.avoidable if alone.avoidable.sum() > 0 else helped.avoidable
            gains.append((more, helped.real + _SLIGHT_STEP**2 * mask.sum(1)))
        _, unused = self.worst(dict(enumerate(gains)), thresholds.AVOIDABLE_MOTION)
        if unused.low > 0 and unused.value > thresholds.AVOIDABLE_MOTION:
            summary = (
                "The model misses motion that the frame before foretells. Its latent has no memory, so either it "
                "lacks how things were moving, or predict is wrong."
            )
            yield Claim("single-frame", Verdict.ESTABLISHED, summary, None, unused, "of the real motion is foretold so")


def _responds(motion: Motion) -> bool:
    return bool(motion.response.sum() > thresholds.ACTIONS_MATTER * motion.real.sum() > 0)


def _what_goes_wrong(motion: Motion, known: list[Clue]) -> str:
    real = max(motion.real.sum(), 1e-30)
    moved, cosine = motion.own.sum() / real, motion.agreement
    if moved < _FROZEN:
        return "Imagined frames freeze: they hardly change, while real things move as a simple forecast foresees."
    without_actions = [clue for clue in known if clue is not Clue.ACTIONS]
    owed_to_actions = (motion.left(without_actions) - motion.left(known)).sum() / real
    if owed_to_actions > thresholds.AVOIDABLE_MOTION / 2 and not _responds(motion):
        return "Imagined frames do not follow the actions, although the real ones do."
    if how := _how_it_moves(moved, cosine):
        return f"Things {how} in imagined frames."
    return "Imagined frames put moving things in the wrong place: a simple forecast from the same past does better."


def _how_it_moves(moved: float, cosine: float) -> str | None:
    """From the imagined over the real squared motion, and the cosine between the two."""
    if moved < _FROZEN:
        return "freeze"
    if cosine < -_SAME_WAY:
        return "move the wrong way"
    if cosine > _SAME_WAY and not _SLOW < moved < _FAST:
        return "move too little" if moved < 1 else "move too far"
    return None
