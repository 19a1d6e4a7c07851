"""What imagined frames establish.

The dynamics is held against real frames that were encoded and decoded, so the decoder's faults are not charged to it.
"""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from worldprobe.checks.footage_judge import FootageJudge
from worldprobe.checks.motion_claims import MotionJudge
from worldprobe.checks.object_claims import ObjectJudge
from worldprobe.core import stats, thresholds
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.footage import DECODED, EARLIER, LATER, MODEL, REAL, REPEATED
from worldprobe.evidence.motion import Clue
from worldprobe.evidence.picture_scores import IMPERCEPTIBLE, VISIBLE
from worldprobe.results.sections import Claim, counted, judged, untested

_MORE_WEIGHT = "In training, give moving pixels more weight."
_REMEDIES = {
    "objects-undecoded": f"Compare what reaches observe with its training data. {_MORE_WEIGHT}",
    "objects-fade": f"Look for a part of the latent that predict shrinks or drops. {_MORE_WEIGHT}",
    "objects-multiply": "Look for a part of the last frame or latent that predict keeps, and train on longer rollouts.",
    "picture-noise": "Check the scale of the noise that predict draws, and train on longer rollouts.",
    "scene-decays": "Check that predict returns the range that it is given, and train on longer rollouts.",
    "action-sensitivity": "Check the sign and the order of the actions that reach predict.",
    "encoder-lags": "Look for smoothing in observe, or a frame that reaches it late.",
    "object-motion": "Look at how predict updates those objects. " + _MORE_WEIGHT,
    "motion": "Check the time step, the actions and the earlier frames that reach predict against its training data.",
}


class VideoJudge(FootageJudge):
    def claims(self) -> Iterator[Claim]:
        place = f" (in {self.footage.camera.path})" if self.footage.camera.path else ""
        for claim in self._claims():
            is_defect = claim.verdict is Verdict.ESTABLISHED and claim.check in _REMEDIES
            needs = _REMEDIES[claim.check] if is_defect else claim.needs
            yield replace(claim, summary=claim.summary.removesuffix(".") + place + ".", needs=needs)

    def _claims(self) -> Iterator[Claim]:
        yield self._divergence()
        yield from (objects := [*self._lag(), *ObjectJudge(self.footage, self.alpha).claims()])
        yield from (self._noise(), self._scene(), self._reconstruction())
        first = self.footage.motions[1]
        if not self.footage.values["moving", REAL].any() or first.real.mean() < IMPERCEPTIBLE / 100:
            needs = "Nothing moves in these frames, once they are encoded and decoded."
            yield untested("motion", Component.DYNAMICS, "motion is imagined rightly", needs)
            return
        # Where a thing is drawn says little once it has been lost or copied, or if real frames are read late.
        if not any(claim.verdict is Verdict.ESTABLISHED for claim in objects):
            yield from MotionJudge(self.footage, self.alpha).claims()
        yield self._horizon()
        yield from self._metrics()

    def _divergence(self) -> Claim:
        diverged = self.footage.values["diverged", MODEL]
        if not diverged.any():
            return Claim("divergence", Verdict.RULED_OUT, "Imagined frames stay finite.", Component.DYNAMICS)
        step = int(diverged.any(0).argmax()) + 1
        summary = f"Imagined frames diverge, to NaN, infinity or a million times their range, from step {step} on."
        share = self.footage.ratio(diverged[:, -1] * 1.0, alpha=self.alpha)
        return Claim("divergence", Verdict.ESTABLISHED, summary, Component.DYNAMICS, share, "of rollouts")

    def _lag(self) -> Iterator[Claim]:
        """Any other error of encoding is as near to the next real frame as to the last."""
        to_earlier, to_later, step = (self.footage.values["lag", name][:, 0] for name in (EARLIER, LATER, REAL))
        nearer = self.footage.ratio(to_later - to_earlier, step + IMPERCEPTIBLE, self.alpha)
        claim = self.judged(
            "encoder-lags", nearer, thresholds.LAGGING,
            "nearer to the frame before than to the next, where one step's motion has 1", Component.PERCEPTION,
            yes="The encoder lags behind: what it makes of a real frame still resembles the frame before.",
            no="", question="",
        )  # fmt: skip
        if claim.verdict is Verdict.ESTABLISHED:
            yield claim

    def _noise(self) -> Claim:
        own, usual = (self.footage.values["roughness", method][:, -1] for method in (MODEL, DECODED))
        return self.judged(
            "picture-noise", self.footage.ratio(own - usual, usual + VISIBLE**2, self.alpha), thresholds.NOISY_FRAMES,
            "more difference between neighbouring pixels",
            yes=f"Imagined frames fill with noise or artefacts within {counted(self.footage.horizon, 'step')}.",
            no="Imagined frames do not fill with noise.",
            question="imagined frames fill with noise",
        )  # fmt: skip

    def _scene(self) -> Claim:
        motions = self.footage.motions
        steps, excess = self.worst(
            {k: (one.left([Clue.SHARPNESS]) - one.real, one.real + VISIBLE**2) for k, one in motions.items()},
            thresholds.SCENE_DECAYS,
        )
        return self.judged(
            "scene-decays", excess, thresholds.SCENE_DECAYS, "excess squared error, where a visible change has 1",
            yes=f"The imagined scene decays: after {counted(steps, 'step')} it is much further from the real one than "
            "the last real frame is.",
            no="The imagined scene keeps its look.",
            question="the imagined scene decays",
        )  # fmt: skip

    def _reconstruction(self) -> Claim:
        decoding = self.footage.decoding
        spread = ((decoding.target - decoding.target.mean(0)) ** 2).mean((1, 2, 3)) + (VISIBLE / 2) ** 2
        return self.judged(
            "reconstruction", self.footage.ratio(decoding.left([Clue.SHARPNESS]), spread, self.alpha),
            thresholds.PREDICTION, "of the picture's variance, blur aside", Component.PERCEPTION,
            yes="Encoding and then decoding distorts the picture.",
            no="Encoding and then decoding preserves the picture, blur aside.",
            question="encoding and then decoding preserves the picture",
        )  # fmt: skip

    def _horizon(self) -> Claim:
        useful, baselines = self.footage.useful_horizon, "both the last real frame and the bare background"
        summary = f"On moving pixels, rollouts beat {baselines} for {counted(useful, 'step')}"
        if useful == self.footage.horizon:
            summary += ", which is as far as was measured"
        if not useful:
            summary = f"On moving pixels, not even one imagined step beats {baselines}"
        return Claim("useful-horizon", Verdict.ESTABLISHED, f"{summary}.")

    def _metrics(self) -> Iterator[Claim]:
        for name in self.footage.metrics:
            own, still, perfect = (self.footage.values[f"metric {name}", one] for one in (MODEL, REPEATED, REAL))
            if not np.isfinite(own + still).all():
                yield untested(
                    name, None, f"the model beats the last real frame by {name}", "It returned NaN or infinity."
                )
                continue
            better = 1.0 if perfect.mean() > still.mean() else -1.0
            lead = self.footage.ratio(better * (own - still).mean(1), alpha=stats.ALPHA)
            yield judged(
                name, None, lead, 0.0, f"lead in {name}", units=self.footage.units.noun, two_sided=True,
                yes=f"By {name}, imagined frames are {'better' if lead.value > 0 else 'worse'} than the last real one.",
                no=f"By {name}, imagined frames are as good as the last real one.",
                question=f"imagined frames beat the last real one by {name}",
            )  # fmt: skip
