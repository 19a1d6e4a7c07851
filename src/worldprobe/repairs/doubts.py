"""Ways in which an edit can restore agreement without undoing the real mistake."""

from enum import Enum, auto

import numpy as np

from worldprobe.core import thresholds
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Measure, Via, Windows
from worldprobe.evidence.case import FITTING, Case
from worldprobe.repairs.adapter import fit_adapter
from worldprobe.repairs.base import Fix, Knob
from worldprobe.repairs.head_scale import gives_the_reward
from worldprobe.repairs.refits import try_refit
from worldprobe.repairs.support import Support
from worldprobe.repairs.tuning import Guess
from worldprobe.repairs.units import OF_PICTURES

_OTHER_GAINS = (0.5, 0.7, 1.4, 2.0)
_SILENCE = 1e-3
_UNLIKE = thresholds.SLIGHT_GAIN**2


class Doubt(Enum):
    BLUNTS = auto()
    """Shrinking a signal lessens any error that it carries, noise included."""
    BENT = auto()
    """Small and large values want different gains, so the real distortion is no gain."""
    TANGLED = auto()
    """It needs so many unrelated numbers that it is a fit, and no single mistake."""
    SLIGHT = auto()
    """It is so small that it may only recalibrate a model that is wrong in another way."""
    LOOSE = auto()
    """Half or twice its size fits as well, so the size that it would state is not known."""
    BRITTLE = auto()
    """A gain that is a few percent off mends little, so it fits by some accident, such as an overflow."""
    PATCHY = auto()
    """A wrong number shows at most steps. Where few err, an edit may only move those to where the model was trained."""
    ASKEW = auto()
    """It mends only the shape of the reward head, whose values stay far from the real reward's."""
    OUTDONE = auto()
    """An adapter or a refit still finds much to mend."""
    UNCHECKED = auto()
    """It leaves some error, and no refit could be made to compare it with."""
    LEANS = auto()
    """It helps only beside a doubted edit. In a linear system, it may just cancel that one."""
    RUNNER_UP = auto()
    """Another edit fits better."""


def _blunts(guess: Guess, knobs: list[Knob], measure: int) -> bool:
    """The best gain s for a noisy signal leaves a share 1 - s of the error of silence. A repair leaves far less."""
    shrinking = [knob for knob in knobs if knob.neutral and abs(guess.value(knob)) < 1 / thresholds.SAME_SIZE]
    if not shrinking:
        return False
    silenced, kept = guess, float(np.mean([abs(guess.value(knob)) for knob in shrinking]))
    for knob in shrinking:
        silenced = silenced.turned(knob, _SILENCE * guess.value(knob))
    left = guess.misfit.errors
    if left[measure] < thresholds.WORTH_MENDING:  # then the gain is known, unless none at all fits as well
        return silenced.misfit.loss - guess.misfit.loss < thresholds.WORTH_RACING
    return bool((left > thresholds.IMPROVED * (1 - kept) * silenced.misfit.errors).all())


def _bent(guess: Guess, fix: Fix, windows: Windows) -> bool:
    explained = windows.intact.loss - guess.misfit.loss
    for knob in fix.knobs:
        if (signal := fix.signal(knob, windows)) is None or not knob.neutral or guess.value(knob) == -1:
            continue
        size = np.abs(signal).reshape(len(signal), -1).max(1)
        others = [guess.turned(knob, gain * guess.value(knob)) for gain in _OTHER_GAINS]
        for third in np.array_split(np.argsort(size), 3)[::2]:
            own, *rest = (np.log(one.misfit.errors_in(third)).sum() for one in (guess, *others))
            if own - min(rest) > max(thresholds.WORTH_RACING, thresholds.AS_GOOD_A_FIT * explained):
                return True
    return False


def _resized(guess: Guess, knobs: list[Knob], factor: float) -> Guess:
    resized = guess
    for knob in knobs:
        resized = resized.turned(knob, factor * guess.value(knob))
    return resized


def _loose(guess: Guess, fix: Fix) -> bool:
    """Beside other edits it is also resized with them, since in a linear system two gains can cancel."""
    if guess.windows.pooled and [guess.value(knob) for knob in fix.sizes] in ([gain] for gain in OF_PICTURES):
        return False  # encoders of pictures seldom mind a factor of two, and no other mistake is near this size
    together = [knob for other in guess.fixes for knob in other.sizes]
    groups = [fix.sizes, together] if len(together) > len(fix.sizes) else [fix.sizes]
    others = [_resized(guess, sizes, factor) for sizes in groups for factor in (0.5, 2.0) if fix.sizes]
    if guess.misfit.on_scale and not guess.windows.intact.on_scale:  # the reward's values tell the size too
        others = [other for other in others if other.misfit.on_scale]
    return any(other.misfit.loss - guess.misfit.loss < thresholds.WORTH_RACING for other in others)


def _brittle(guess: Guess, fix: Fix) -> bool:
    without = guess.lacking(type(fix)).misfit.loss
    gains = [knob for knob in fix.sizes if knob.neutral]
    for factor in (1 / thresholds.SAME_SIZE, thresholds.SAME_SIZE) if gains else ():
        if without - _resized(guess, gains, factor).misfit.loss < thresholds.KEPT_NEARBY * (
            without - guess.misfit.loss
        ):
            return True
    return False


def _patchy(windows: Windows, measure: int) -> bool:
    typical = np.median(windows.intact.by_window[:, measure]) + thresholds.NEGLIGIBLE_ERROR
    return bool(typical < thresholds.TYPICAL_STEP * windows.intact.errors[measure])


def _tangled(guess: Guess, fix: Fix) -> bool:
    """One mistake is one order, or one gain or offset for some channels, or a gain and an offset for the same ones."""
    channels = {neutral: {knob.channel for knob in fix.knobs if knob.neutral == neutral} for neutral in (0.0, 1.0)}
    gains = [guess.value(knob) for knob in fix.knobs if knob.neutral]
    unlike = bool(gains) and (min(gains) * max(gains) < 0 or max(map(abs, gains)) > _UNLIKE * min(map(abs, gains)))
    apart = all(channels.values()) and channels[0.0] != channels[1.0]
    return unlike or apart or bool(getattr(fix, "order", None) and fix.knobs)


def _slight(guess: Guess, fix: Fix) -> bool:
    """Whether any of its gains is near 1."""
    return any(
        knob.neutral and 1 / thresholds.SLIGHT_GAIN < guess.value(knob) < thresholds.SLIGHT_GAIN for knob in fix.knobs
    )


def _against_freer_fits(case: Case, guess: Guess, fix: Fix, measure: int) -> Doubt | None:
    held, errors = guess.windows, guess.misfit.errors
    if errors.max() < thresholds.WORTH_MENDING:
        return None
    wired = case.with_model(guess.fixes)
    if fix.component is Component.PERCEPTION and (adapter := fit_adapter(case, wired.subject.model)):
        with case.running():
            adapted = held.misfit(adapter.apply(wired.subject.model)).errors.sum()
        if errors.sum() - adapted > thresholds.LEFT_TO_ADAPTER * (held.intact.errors.sum() - adapted):
            return Doubt.OUTDONE
    if not fix.is_sized or errors[measure] < thresholds.NEARLY_EXACT:
        return None
    part = "predict" if held.measures[measure].via.imagined else "reward"
    if wired.lacks(FITTING) or (refit := try_refit(wired, part)) is None:
        return Doubt.UNCHECKED
    with case.running():
        refitted = held.misfit(refit.apply(wired.subject.model)).errors[measure]
    return Doubt.OUTDONE if errors[measure] > thresholds.LEFT_TO_REFIT * refitted else None


def doubt_about(case: Case, found: Guess, fix: Fix, support: Support) -> Doubt | None:
    """`fix` is one of the fixes `found`. Every test is made on the held-out windows."""
    assert case.halves is not None
    held = case.halves.held
    guess, measure = Guess(held, found.fixes), held.measures.index(support.measure)
    with case.running():
        if _blunts(guess, fix.knobs, measure):
            return Doubt.BLUNTS
        # Any edit may be believed that leaves next to no error, as undoing a whole normaliser does.
        inexact = guess.misfit.errors.max() > thresholds.NEARLY_EXACT
        if not fix.is_one_mistake:
            if inexact and _tangled(guess, fix):
                return Doubt.TANGLED
            if inexact and _slight(guess, fix):
                return Doubt.SLIGHT
            if _bent(guess, fix, held):
                return Doubt.BENT
        if _loose(guess, fix):
            return Doubt.LOOSE
        if inexact and _brittle(guess, fix):
            return Doubt.BRITTLE
        if inexact and fix.is_sized and _patchy(held, measure):
            return Doubt.PATCHY
    mends_the_head = support.only_for_reward and Measure(Via.REWARD) in support.mended
    if mends_the_head and not gives_the_reward(case.with_model(found.fixes)):
        return Doubt.ASKEW
    return _against_freer_fits(case, guess, fix, measure)
