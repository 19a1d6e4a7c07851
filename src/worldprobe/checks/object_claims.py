"""Whether moving objects are lost in decoding, or fade or multiply in imagination."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from worldprobe.checks.footage_judge import FEWEST_OBJECTS, FootageJudge, objects_called
from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.footage import DECODED, MODEL, REAL
from worldprobe.evidence.objects import kinds_of
from worldprobe.evidence.picture_scores import VISIBLE
from worldprobe.results.sections import Claim, counted, untested

_PRESENCE = (-1.0, 3.0)
"""An object whose place a larger one has crossed counts for no more than this."""
_GONE = 0.9


@dataclass(frozen=True)
class _Shift:
    """How much of a kind of object is lost, or gained, some steps ahead."""

    share: Estimate
    kind: str
    steps: int


class ObjectJudge(FootageJudge):
    def claims(self) -> Iterator[Claim]:
        decoding = self.footage.decoding
        keeps_the_scene = np.abs((decoding.target - decoding.imagined[0]).mean(0)).mean() < VISIBLE
        if keeps_the_scene and (lost := self._largest_shift(DECODED, REAL, -1)):
            which = objects_called(lost.kind)
            yield self.judged(
                "objects-undecoded", lost.share, thresholds.FADED, "of their contrast is lost", Component.PERCEPTION,
                yes=f"{which} are lost in encoding and decoding a real frame, before anything is imagined.",
                no="Moving objects survive encoding and decoding.",
                question="moving objects are lost in encoding and decoding",
            )  # fmt: skip
        faded, grown = (self._largest_shift(MODEL, DECODED, sign) for sign in (-1, 1))
        if faded is None or grown is None:
            needs = "It needs objects that move against a still background, and that the decoder draws."
            yield untested("objects-fade", Component.DYNAMICS, "imagined objects fade or multiply", needs)
            return
        which, after = objects_called(faded.kind), counted(faded.steps, "step")
        how = "vanish from" if faded.share.value > _GONE and faded.steps == 1 else "fade from"
        yield self.judged(
            "objects-fade", faded.share, thresholds.FADED, "of their contrast is lost",
            yes=f"{which} {how} imagined frames: "
            f"{min(faded.share.value, 1):.0%} of their contrast is gone after {after}.",
            no="Moving objects do not fade in imagination.",
            question="moving objects fade in imagination",
        )  # fmt: skip
        which, after = objects_called(grown.kind), counted(grown.steps, "step")
        yield self.judged(
            "objects-multiply", grown.share, thresholds.MULTIPLIED, "more contrast than the real ones have",
            yes=f"{which} multiply, leave trails or swell in imagined frames: "
            f"there is {grown.share.value:.0%} more of them after {after}.",
            no="Moving objects do not multiply in imagination.",
            question="moving objects multiply in imagination",
        )  # fmt: skip

    def _shifts(self, method: str, reference: str, sign: float) -> Iterator[tuple[str, int, Array, Array]]:
        """For each kind of object and step, per start: how much is gained (or with `sign` -1, lost) of what is due."""
        footage = self.footage
        own, other = (footage.values["presence", name] for name in (method, reference))
        anywhere = np.clip(own - other, -_PRESENCE[1], _PRESENCE[1])[:, :, 2]
        own, other = (np.clip(values[:, :, :2], *_PRESENCE) for values in (own, other))
        for kind, mask in kinds_of(footage.masses).items():
            mine, theirs = ((values * mask[:, None, None]).sum(-1) for values in (own, other))
            # Objects that the model keeps as they were have not faded or multiplied, whatever the real ones did.
            usual = theirs.sum(0)
            fair = np.minimum(usual, usual[0]) if sign < 0 else np.maximum(usual, usual[0])
            due = theirs * fair / np.where(usual > 0, usual, np.inf)
            in_sight = (due.sum(0) > thresholds.STILL_PRESENT * mask.sum()).all(1) & (mask.sum() >= FEWEST_OBJECTS)
            for step in np.flatnonzero(in_sight).tolist():
                # An even cast over the frame is no loss, and nor is an object that has only gone elsewhere.
                readings = [(sign * (mine - due)[:, step, way], due[:, step, way]) for way in (0, 1)]
                readings.append((sign * (anywhere[:, step] * mask).sum(-1), due[:, step, 1]))
                yield kind, step + 1, *min(readings, key=lambda pair: pair[0].sum() / pair[1].sum())

    def _largest_shift(self, method: str, reference: str, sign: float) -> _Shift | None:
        cells = list(self._shifts(method, reference, sign))
        found = [
            _Shift(self.footage.ratio(more, due, self.alpha / len(cells)), kind, k) for kind, k, more, due in cells
        ]
        margin = thresholds.FADED if sign < 0 else thresholds.MULTIPLIED
        if not (shown := [one for one in found if one.share.exceeds(margin) is Verdict.ESTABLISHED]):
            return max(found, key=lambda one: one.share.value, default=None)
        # Of those that are nearly the largest, the broadest kind and the earliest step say most.
        least = thresholds.NEARLY_WORST * max(one.share.value for one in shown)
        return next(one for one in shown if one.share.value >= least)
