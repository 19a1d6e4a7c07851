"""The shared search: small edits at the model's interfaces that make it agree with recorded steps."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from worldprobe.core import thresholds
from worldprobe.core.errors import ModelCallError
from worldprobe.core.progress import announce
from worldprobe.evidence.agreement import Halves
from worldprobe.evidence.case import Case
from worldprobe.repairs.base import Family, Fix
from worldprobe.repairs.doubts import Doubt, doubt_about
from worldprobe.repairs.observations import Observation
from worldprobe.repairs.support import Support, flatters, restores
from worldprobe.repairs.tuning import Guess, best, polish, prune

_MOST_MISTAKES = 3
_MOST_TRIALS = 1500
"""Of variants of the model, after which a family begins no new guess at one mistake."""


@dataclass(frozen=True, eq=False)
class Proposal:
    """A fix, and what recorded steps say for it.

    Attributes:
        doubt: Why it may help without being the cause, although it loses nothing and restores agreement.
        rival: A fix to another part that fits about as well.
    """

    fix: Fix
    support: Support | None = None
    doubt: Doubt | None = None
    rival: Fix | None = None

    @property
    def supported(self) -> bool:
        return self.support is not None and self.support.established

    @property
    def explains(self) -> bool:
        """Whether it has all that recorded steps can give towards being the cause."""
        restored = self.support is not None and self.support.restores
        return self.fix.lossless and self.supported and restored and self.doubt is None


@dataclass(frozen=True)
class Wiring:
    """The edits that together fit best, and single edits that fit nearly as well."""

    proposals: Sequence[Proposal] = ()
    runners_up: Sequence[Proposal] = ()

    @property
    def fixes(self) -> list[Fix]:
        return [proposal.fix for proposal in self.proposals]


def _varied(ranked: Sequence[Guess], count: int) -> list[Guess]:
    """The first few, and the first of each other kind, so that an equivalent simpler guess is not crowded out."""
    firsts = {tuple(map(type, guess.fixes)): guess for guess in ranked[::-1]}
    return [guess for index, guess in enumerate(ranked) if index < count or (guess in firsts.values() and index < 15)]


def _by_cost(guesses: Iterable[Guess]) -> list[Guess]:
    return sorted(guesses, key=lambda guess: guess.cost)


def _settled(guess: Guess, patient: bool) -> bool:
    """Whether to look for no further mistake. In closed loop a later round will, if one still shows."""
    left, intact = guess.misfit.errors.max(), guess.windows.intact.errors.max()
    enough = thresholds.LEFT_OVER * intact if patient else min(thresholds.RESTORED, thresholds.IMPROVED * intact)
    return bool(left < max(thresholds.WORTH_MENDING, enough))


def _promising(source: Callable[[Guess], Iterable[Guess]], start: Guess) -> Iterator[Guess]:
    """A family's guesses that beat the start, for as long as its budget lasts."""
    limit = start.windows.tried + _MOST_TRIALS
    with suppress(
        ModelCallError
    ):  # The model may validate its inputs, and a family may probe beyond the action bounds.
        for guess in source(start):
            if guess.cost < start.cost:
                yield guess
            if start.windows.tried > limit:
                return


def _search(
    halves: Halves, sources: Sequence[Callable[[Guess], Iterable[Guess]]], patient: bool
) -> tuple[Guess, list[Guess]]:
    """The best guess, built up one mistake at a time, and the best single mistakes."""
    windows = halves.train
    base = Guess(windows)
    found, singles = [base], list[Guess]()
    for done in range(_MOST_MISTAKES):
        if _settled(base, patient):
            break
        start = Guess(halves.screen, base.fixes)
        screened: list[Guess] = []
        for index, source in enumerate(sources):
            announce("Searching for repairs", (done + index / len(sources)) / _MOST_MISTAKES)
            screened += _promising(source, start)
        screened = _by_cost(screened)
        again = (Guess(windows, guess.fixes) for guess in _varied(screened, 8))
        ranked = _by_cost(guess for guess in again if guess.cost < base.cost)
        pruned = [prune(guess) for guess in _varied(_by_cost(map(polish, _varied(ranked, 3))), 2)]
        pruned = [guess for guess in pruned if not flatters(windows, guess.misfit)]
        singles = singles or pruned
        if not pruned or best(pruned).cost > base.cost - thresholds.WORTH_RACING:
            break
        before, base = base, best(pruned)
        found += pruned
        if not base.misfit.clearly_beats(before.misfit):
            break
    # With two faults, the best first step can look unsound until the second is taken.
    sound = [guess for guess in found if restores(windows, windows.intact, guess.misfit)] or found
    # More knobs can always shave a little off an imperfect model's errors. That is no evidence of a mistake.
    least = best(sound).misfit.errors
    bar = least + thresholds.LEFT_OVER * np.maximum(windows.intact.errors - least, least) + thresholds.WORTH_MENDING
    enough = [guess for guess in sound if (guess.misfit.errors < bar).all()]
    # Only a decoder or a head shows the latent's scale. Without the first, a gain anywhere can fit the dynamics.
    if not windows.intact.on_scale:
        close = [guess for guess in sound if (guess.misfit.errors < np.maximum(bar, thresholds.NEARLY_EXACT)).all()]
        enough = [guess for guess in close if guess.misfit.on_scale] or enough
    return min(enough, key=lambda guess: (round(sum(fix.complexity for fix in guess.fixes)), guess.cost)), singles


def _rival(found: Guess, fix: Fix, singles: Sequence[Guess]) -> Fix | None:
    """The simplest edit to another part that, in the place of `fix`, fits about as well."""
    rest = found.lacking(type(fix))
    explained = rest.misfit.loss - found.misfit.loss
    close = found.misfit.loss + max(thresholds.WORTH_RACING, thresholds.AS_GOOD_A_FIT * explained)
    rivals = []
    for (other,) in (guess.fixes for guess in singles):
        if other.component is fix.component or rest.get(type(other)):
            continue
        misfit = rest.having(other).misfit
        leaves_off_scale = found.misfit.on_scale and not (rest.misfit.on_scale or misfit.on_scale)
        if misfit.loss < close and not leaves_off_scale:
            rivals.append(other)
    return min(rivals, key=lambda other: other.complexity, default=None)


def _only_for_reward(case: Case, proposal: Proposal) -> Proposal:
    """An edit to the observations that mends nothing but the reward may be moving a misplaced goal."""
    fix, support = proposal.fix, proposal.support
    if not isinstance(fix, Observation) or support is None or not support.only_for_reward:
        return proposal
    assert case.halves is not None
    if case.halves.held.pooled or case.subject.policy is not None:
        return proposal  # a picture's brightness holds no goal, and a policy does not consult the reward
    twin = replace(fix, for_reward=True)
    # If the latent already decodes to the observation, the encoder is not what misleads the reward.
    return (
        replace(proposal, fix=twin, rival=None) if case.subject.model.has("decode") else replace(proposal, rival=twin)
    )


def _judged(case: Case, found: Guess, fix: Fix, rival: Fix | None, doubt: Doubt | None) -> Proposal:
    support = fix.support(case, found.lacking(type(fix)).fixes)
    if doubt is None and support and support.restores and support.established:
        doubt = doubt_about(case, found, fix, support)
    return _only_for_reward(case, Proposal(fix.recognised(found.windows), support, doubt, rival))


def _unless_it_leans(case: Case, proposal: Proposal) -> Proposal:
    leans = proposal.explains and proposal.fix.support(case) is None
    return replace(proposal, doubt=Doubt.LEANS) if leans else proposal


def search(case: Case, families: Sequence[Family]) -> Wiring:
    """Fit edits to half of the episodes, and judge them on the other half."""
    sources = [family.guesses for family in families if family.guesses and not case.lacks(family.needs)]
    if case.halves is None:
        return Wiring()
    with case.running():
        found, singles = _search(case.halves, sources, patient=case.arm is None)
        singles = [guess for guess in _by_cost(singles) if len(guess.fixes) == 1]
        rivals = [_rival(found, fix, singles) for fix in found.fixes]
    proposals = [_judged(case, found, fix, rival, None) for fix, rival in zip(found.fixes, rivals, strict=True)]
    if any(proposal.doubt for proposal in proposals):
        proposals = [_unless_it_leans(case, proposal) for proposal in proposals]
    others = list({repr(guess.fixes): guess for guess in singles if guess.fixes != found.fixes}.values())
    runners_up = []
    for guess in others:
        (fix,) = guess.fixes
        better = next((other for other in found.fixes if other.component is not fix.component), None)
        runners_up.append(_judged(case, guess, fix, better, Doubt.RUNNER_UP))
    return Wiring([one for one in proposals if one.support], [one for one in runners_up if one.supported])
