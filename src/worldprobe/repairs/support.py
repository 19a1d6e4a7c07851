"""What recorded steps say for a repair: the error that it removes on episodes that it was not fitted to."""

from dataclasses import dataclass

import numpy as np

from worldprobe.core import thresholds
from worldprobe.core.model import WorldModel
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.agreement import Measure, Misfit, Via, Windows
from worldprobe.evidence.case import Case

PICKS = 4
"""A check's error rate is shared among this many repairs, since the best of several is reported."""


@dataclass(frozen=True)
class Support:
    """Attributes:
    removed: The share of the error in `measure` that the repair removes. That is the measure that gains most.
    mended: Every measure that it clearly improves.
    restores: Whether it leaves the model agreeing with reality, and harms no other measure.
    exact: Whether it leaves next to no error in any.
    margin: The share that it must remove to count.
    """

    removed: Estimate
    measure: Measure
    mended: tuple[Measure, ...]
    restores: bool
    exact: bool = False
    margin: float = thresholds.ERROR_REMOVED

    @property
    def established(self) -> bool:
        return self.removed.exceeds(self.margin) is Verdict.ESTABLISHED

    @property
    def only_for_reward(self) -> bool:
        return all(measure.via in (Via.REWARD, Via.IMAGINED_REWARD) for measure in self.mended)


def harms(before: Misfit, after: Misfit) -> bool:
    worse = after.errors > thresholds.HARMED * before.errors
    if after.on_scale and not before.on_scale:  # the head's shape may have suited wrong inputs a little better
        worse &= after.errors > thresholds.NEARLY_EXACT
    return bool((worse & (after.errors - before.errors > thresholds.NEGLIGIBLE_ERROR)).any())


def flatters(windows: Windows, after: Misfit) -> bool:
    """Whether it mostly makes the latent easy to predict, as by emptying it, at the expense of the heads."""
    best = windows.measures[int((after.errors / windows.intact.errors).argmin())]
    return best.via is Via.IMAGINED_LATENT and harms(windows.intact, after)


def restores(windows: Windows, before: Misfit, after: Misfit) -> bool:
    """Whether some measure is clearly improved and left well below a trivial guess's error, and none is harmed."""
    change = after.errors / before.errors
    improved = (change < thresholds.IMPROVED) & (before.errors > thresholds.WORTH_MENDING)
    mended = improved & (after.errors < thresholds.RESTORED) & (windows.luck < thresholds.MOSTLY_LUCK)
    if improved.any() and windows.luck[np.where(improved, before.errors, 0).argmax()] > thresholds.MOSTLY_LUCK:
        return False  # what it mainly does is drown the model's own noise
    vias = [measure.via for measure in windows.measures]
    if Via.IMAGINED_VALUE in vias and after.errors[vias.index(Via.IMAGINED_VALUE)] > thresholds.RESTORED:
        # A false edit can make any latent easy to predict, so it cannot vouch against the heads.
        mended &= np.array([via is not Via.IMAGINED_LATENT for via in vias])
    if after.moves_latents and windows.reward_fails(after):
        # The edit made its own targets, and the one thing that ties them to reality still fails.
        mended &= np.array([via not in (Via.IMAGINED_LATENT, Via.IMAGINED_VALUE) for via in vias])
    # `before` may hold other edits. Harm that they do together counts against each.
    return bool(mended.any()) and not harms(before, after) and not harms(windows.intact, after)


def on_windows(case: Case, without: WorldModel, repaired: WorldModel) -> Support | None:
    if case.halves is None:
        return None
    held = case.halves.held
    with case.running():
        before, after = held.misfit(without), held.misfit(repaired)
        if before.loss - after.loss < thresholds.WORTH_RACING:
            return None
        restored = restores(held, before, after)
    change = after.errors / before.errors
    best = int(change.argmin())
    old, new = (np.sqrt(misfit.by_window[:, best]) for misfit in (before, after))
    removed = case.halves.units.ratio(old - new, old, held.moves, case.alpha / PICKS / len(change))
    mended = [held.measures[index] for index in np.flatnonzero(change <= max(thresholds.IMPROVED, change[best]))]
    exact = bool(after.errors.max() < thresholds.WORTH_MENDING)
    return Support(removed, held.measures[best], tuple(mended), restored, exact)
