"""One race among repairs from every part.

Heats on shared paired episodes drop the losers early, and only nominate. A final on fresh episodes, with a few planned
looks, confirms the winner.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from worldprobe.core import stats, thresholds
from worldprobe.core.randomness import Streams
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.diagnosis.settings import Settings
from worldprobe.engine.arms import Arm
from worldprobe.evidence.case import Case
from worldprobe.evidence.outcomes import best_of, default_margin, has_lead, lead_over_floors
from worldprobe.repairs.base import Fix, apply_all
from worldprobe.repairs.search import Proposal

_SURVIVORS = (4, 3)
"""The most entrants that go on from the first heat, and from each later one."""


@dataclass(eq=False)
class Entrant:
    """One or more fixes, applied in order, and their gain in the last heat that they ran."""

    proposals: tuple[Proposal, ...]
    arm: Arm
    gain: Estimate | None = None

    @staticmethod
    def of(proposals: Sequence[Proposal], base: Arm) -> "Entrant":
        subject = apply_all([proposal.fix for proposal in proposals], base.subject)
        return Entrant(tuple(proposals), Arm(subject, base.streams, base.stops, "a repair", record=base.record))

    @property
    def fixes(self) -> list[Fix]:
        return [proposal.fix for proposal in self.proposals]

    @property
    def components(self) -> set[Component]:
        return {fix.component for fix in self.fixes}

    @property
    def price(self) -> float:
        """One edit that explains everything beats several, and an edit that recorded steps vouch for beats a fit."""
        return sum(map(_price, self.proposals))

    @property
    def lead(self) -> float:
        return self.gain.value if self.gain else -np.inf


@dataclass(frozen=True)
class Heats:
    """Attributes:
    winner: The simplest entrant that does as well as the best, if any may matter.
    equals: The others that do as well.
    margin: The smallest gain that matters. It is fixed here, before any fresh episode is run.
    scale: The best arm's lead over the floor.
    above_floor: Whether it surely has such a lead. If not, `scale` is only the floor's spread.
    """

    winner: Entrant | None
    equals: Sequence[Entrant]
    margin: float
    scale: float
    above_floor: bool

    def is_most(self, gain: Estimate) -> bool:
        return self.above_floor and gain.value > thresholds.MOST_OF_LEAD * self.scale

    @property
    def large(self) -> float:
        """The size of a large gain."""
        return (thresholds.LARGE_OF_LEAD if self.above_floor else thresholds.LARGE_OF_SPREAD) * self.scale

    @property
    def is_won_by_much(self) -> bool:
        large = max(self.margin, self.large)
        return self.above_floor and self.winner is not None and self.winner.lead > large


def _price(proposal: Proposal) -> float:
    fix = proposal.fix
    if proposal.explains or not (fix.lossless and proposal.support):
        return fix.complexity
    # A doubted edit to the encoder's inputs is still a kind of adapter.
    adapts = fix.component is Component.PERCEPTION and proposal.supported
    return max(fix.complexity, thresholds.PRICE_OF_AN_ADAPTER if adapts else thresholds.PRICE_UNEXPLAINED)


def _difference(first: Arm, second: Arm, stop: int) -> Estimate:
    """With a loose interval, since heats only nominate. A bootstrap of so few skewed pairs would never drop anyone."""
    both = stats.worst_for_missing(np.stack([first.outcomes(stop), second.outcomes(stop)]))
    differences = both[0] - both[1]
    radius = thresholds.HEAT_ERRORS * max(differences.std(ddof=1) / np.sqrt(stop), both.std() / stop)
    return Estimate(differences.mean(), differences.mean() - radius, differences.mean() + radius, stop)


def run_heats(case: Case, entrants: Sequence[Entrant], settings: Settings) -> Heats:
    base, running = case.arm, list(entrants)
    assert base is not None
    floors = [arm.runs(base.record) for arm in case.floors.values()]
    for number, stop in enumerate(settings.heats):
        best = best_of(arm.runs(stop) for arm in [base, *(entrant.arm for entrant in running)])
        margin = default_margin(best, floors) if settings.margin is None else settings.margin
        heats = Heats(None, (), margin, lead_over_floors(best, floors), has_lead(best, floors))
        for entrant in running:
            entrant.gain = _difference(entrant.arm, base, stop)
        running = [entrant for entrant in running if _may_matter(case, entrant, margin, number)]
        if not running:
            return heats
        leader = max(running, key=lambda entrant: entrant.lead)
        slack = max(margin, thresholds.AS_GOOD_A_GAIN * leader.lead)
        behind = {entrant: _difference(leader.arm, entrant.arm, stop) for entrant in running}
        running = [entrant for entrant in running if behind[entrant].low <= slack]
        simplest = min(running, key=partial(_preference, case))
        if _is_clear(simplest, margin) and behind[simplest].high <= slack:
            break
        running.sort(key=lambda entrant: (entrant not in (leader, simplest), -entrant.lead))
        running = running[: _SURVIVORS[min(number, 1)]]
    level = [entrant for entrant in running if behind[entrant].value <= slack and entrant.lead > 0]
    winner = min(level, key=partial(_preference, case), default=None)
    return replace(heats, winner=winner, equals=[entrant for entrant in level if entrant is not winner])


def _preference(case: Case, entrant: Entrant) -> tuple[float, bool, float]:
    """Among equals: the simplest, and then one that mends a part in which the checks saw a defect."""
    return entrant.price, not entrant.components & case.defective, -entrant.lead


def _may_matter(case: Case, entrant: Entrant, margin: float, heat: int) -> bool:
    """An entrant that no evidence speaks for could only be an improvement, so it gets no benefit of the doubt."""
    assert entrant.gain is not None
    if entrant.components & case.suspects or any(proposal.supported for proposal in entrant.proposals):
        return entrant.gain.high > margin
    return entrant.gain.value > margin and (heat == 0 or entrant.gain.low > 0)


def _is_clear(entrant: Entrant, margin: float) -> bool:
    return entrant.gain is not None and entrant.gain.low > max(margin, entrant.gain.value / 2)


@dataclass
class Final:
    """Fresh episodes, on which any number of contrasts share their arms."""

    streams: Streams
    looks: Sequence[int]
    margin: float
    scale: float

    def arm(self, subject: Subject) -> Arm:
        return Arm(subject, self.streams, self.looks, "the confirmation")

    def is_large(self, treated: Arm, gain: Estimate, large: float) -> bool:
        mean = abs(stats.worst_for_missing(treated.outcomes(gain.units)).mean())
        return bool(gain.value >= min(large, thresholds.LARGE_OF_MEAN * mean))

    def gain(self, treated: Arm, control: Arm, alpha: float) -> Estimate:
        """Stops once the gain is established, or plainly too small. An early stop overstates it a little."""
        for look, share in zip(self.looks, stats.spending(self.looks, alpha), strict=True):
            outcomes = treated.outcomes(look), control.outcomes(look)
            gain = stats.paired(*outcomes, share, reach=self.scale)
            if gain.exceeds(self.margin) is Verdict.ESTABLISHED:
                break
            if self._is_futile(stats.paired(*outcomes, thresholds.GIVE_UP)):
                break
        return gain

    def _is_futile(self, loose: Estimate) -> bool:
        """Giving up claims nothing, so it spends none of the error rate."""
        last_radius = (loose.high - loose.low) / 2 * np.sqrt(loose.units / self.looks[-1])
        never_clear = loose.units >= thresholds.FEWEST_TO_RULE_OUT and loose.value < last_radius
        return bool(loose.high < self.margin or never_clear)
