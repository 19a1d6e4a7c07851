"""Which part changed between two checkpoints, found by giving the worse one each part of the better."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace

from worldprobe.core import stats, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.core.model import COMPONENT_OF, PARTS
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict

_FUNCTIONS = {
    part: [name for name in PARTS if COMPONENT_OF.get(name) is part] for part in dict.fromkeys(COMPONENT_OF.values())
}


@dataclass(frozen=True)
class Trades:
    """Attributes:
    donor: The place of the better checkpoint.
    recovered: By part, the share of the loss that goes when the worse checkpoint gets the better one's.
    refused: Why the others could not be traded.
    """

    donor: int
    recovered: Mapping[Component, Estimate] = field(default_factory=dict)
    refused: Mapping[Component, str] = field(default_factory=dict)

    @property
    def culprits(self) -> list[Component]:
        """The parts that recover most of the loss, less any that surely recovers less than another."""
        sure = {
            p: share for p, share in self.recovered.items() if share.exceeds(thresholds.RESTORES) is Verdict.ESTABLISHED
        }
        best = max((share.low for share in sure.values()), default=0.0)
        return [part for part, share in sure.items() if share.high + thresholds.AS_GOOD_A_GAIN >= min(best, 1.0)]


def _with_part(host: Subject, donor: Subject, part: Component) -> Subject:
    traded = host.with_parts(**donor.model.lend(*_FUNCTIONS[part]))
    return replace(traded, planner=donor.planner, policy=donor.policy) if part is Component.PLANNER else traded


def _parts(subject: Subject, closed_loop: bool) -> Iterator[Component]:
    """Those that the score depends on."""
    for part, names in _FUNCTIONS.items():
        if part is Component.PLANNER:
            used = closed_loop
        else:
            consulted = not closed_loop or subject.planner is not None or part is Component.PERCEPTION
            used = consulted and any(getattr(subject.model, name) is not None for name in names)
        if used:
            yield part


def trade(
    donor: int, good: Subject, bad: Subject, score: Callable[[Subject], Array], closed_loop: bool, alpha: float
) -> Trades:
    """`score` gives one paired number for each unit, and higher is better.

    A part that reads another latent than it was trained on recovers nothing, so a gain needs no proof that they agree.
    """
    base, parts = score(bad), list(_parts(bad, closed_loop))
    loss = stats.paired(score(good), base).value
    recovered, refused = {}, {}
    for part in parts if loss > 0 else ():
        try:
            recovered[part] = stats.paired(score(_with_part(bad, good, part)), base, alpha / len(parts)).mapped(
                1 / loss
            )
        except InputError as error:
            refused[part] = str(error).splitlines()[0]
    return Trades(donor, recovered, refused)
