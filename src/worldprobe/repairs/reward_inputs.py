"""A reward that reads the state with an offset, as when its goal is misplaced, or reads the wrong channel."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.model import WorldModel
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Via, Windows
from worldprobe.evidence.case import Case, Need
from worldprobe.repairs.affine import Affine, affine_guesses
from worldprobe.repairs.base import Family, Fix, Knob, Names
from worldprobe.repairs.nudging import reward_reading
from worldprobe.repairs.search import search
from worldprobe.repairs.tuning import Guess

_MOST_CHANNELS = 32


@dataclass(frozen=True, repr=False, kw_only=True)
class RewardInput(Affine):
    """Converts the observation that the reward reads from the latent. Nothing else changes."""

    check: ClassVar[str] = "reward-input"
    layer: ClassVar[int] = 6

    @property
    def component(self) -> Component:
        return Component.OBJECTIVE

    def parts(self, model: WorldModel) -> dict[str, Any]:
        return reward_reading(model, self._convert)

    def signal(self, knob: Knob, windows: Windows) -> Array:
        return self._scaled(knob, windows.values)

    def words(self, names: Names) -> tuple[str, str]:
        fault, remedy = self._words("observation", names.observation, "reward")
        if self.offset or self.offsets:
            fault += " A misplaced goal does that."
        elif self.order:
            fault += " A wrong index does that."
        else:
            fault += " A wrong weight on that term of the cost looks the same."
        return f"The reward {fault}", remedy


def _guesses(base: Guess) -> Iterator[Guess]:
    yield from affine_guesses(base.having(base.get(RewardInput) or RewardInput()), RewardInput, base.windows.values)


def _propose(case: Case) -> Iterator[Fix]:
    """It has a search of its own, after the shared one: a mistake that other functions share explains more."""
    assert case.halves is not None
    windows = case.halves.train
    with case.running():
        possible = windows.can_be_nudged and windows.values.shape[1] <= _MOST_CHANNELS
    if possible and windows.error_via(Via.REWARD) > thresholds.NEARLY_EXACT:
        found = search(case, [Family("reward inputs", guesses=_guesses)]).proposals
        yield from (proposal.fix for proposal in found if proposal.explains)


FAMILY = Family("reward inputs", _propose, (Need.REWARD_HEAD, Need.REWARDS, Need.ENOUGH_DATA))
