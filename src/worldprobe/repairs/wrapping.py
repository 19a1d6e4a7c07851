"""An angle that is not wrapped, or is wrapped into another range than the function that reads it expects."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import arrays, thresholds
from worldprobe.core.arrays import Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Via
from worldprobe.evidence.case import Case
from worldprobe.repairs.base import Family, Fix, Names
from worldprobe.repairs.nudging import changed, reward_reading
from worldprobe.repairs.observations import converting
from worldprobe.repairs.support import Support
from worldprobe.repairs.tuning import Guess, best

_TURN = 2 * math.pi
_MOST_ANGLES = 8
_SEAMS = 12


@dataclass(frozen=True, repr=False)
class Wrap(Fix):
    """Brings an angle into the turn that starts at `low`, for "reward" or for "observe"."""

    check: ClassVar[str] = "angle-wrap"
    layer: ClassVar[int] = 1
    into: str
    channel: int
    low: float
    turn: float = _TURN

    @property
    def component(self) -> Component:
        return Component.OBJECTIVE if self.into == "reward" else Component.PERCEPTION

    @property
    def lossless(self) -> bool:
        return True

    @property
    def is_sized(self) -> bool:
        """The channel may be no angle, and folding it may only bring far values to where the model was trained."""
        return True

    def support(self, case: Case, others: Sequence[Fix] = ()) -> Support | None:
        """A channel that is never seen to wrap is taken for an angle only if wrapping it leaves next to no error."""
        found = super().support(case, others)
        if found is None or case.halves is None or case.halves.held.periods[self.channel]:
            return found
        return found if found.exact else None

    def _wrapped(self, flat: Tensor) -> Tensor:
        columns = [flat[:, channel] for channel in range(flat.shape[1])]
        columns[self.channel] = (columns[self.channel] - self.low) % self.turn + self.low
        return arrays.namespace(flat).stack(columns, 1)

    def parts(self, model: WorldModel) -> dict[str, Any]:
        if self.into == "reward":
            return reward_reading(model, self._wrapped)

        return converting(model, lambda seen: changed(seen, self._wrapped), None)

    def words(self, names: Names) -> tuple[str, str]:
        name, span = names.observation[self.channel], f"[{self.low:.3g}, {self.low + self.turn:.3g})"
        reader = "reward" if self.into == "reward" else "encoder"
        fault = f"The angle {name} is not wrapped as the {reader} needs it: that is right only within {span}."
        return fault, f"Wrap {name} into {span} before {self.into}."


def _guesses(base: Guess) -> Iterator[Guess]:
    windows = base.windows
    if windows.pooled or base.get(Wrap):
        return
    # An angle that is never wrapped shows no period, so any channel may be one that spans half a turn.
    channels = np.flatnonzero((windows.periods > 0) | (np.ptp(windows.values, axis=0) > _TURN / 2))
    misleads_reward = windows.can_be_nudged and windows.error_via(Via.REWARD) > thresholds.WORTH_MENDING
    for channel in channels[:_MOST_ANGLES].tolist():
        turn = float(windows.periods[channel]) or _TURN
        usual = [float(f"{low:.6g}") for low in (-turn / 2, 0.0)]
        if windows.model.observe is not None:
            yield from (base.having(Wrap("observe", channel, low, turn)) for low in usual)
        if misleads_reward:
            # A cost needs the seam opposite its goal, which may be anywhere.
            lows = [*usual, *np.linspace(-1.5 * turn, 0.5 * turn, 2 * _SEAMS, endpoint=False).round(2).tolist()]
            coarse = best(base.having(Wrap("reward", channel, low, turn)) for low in lows)
            if coarse.cost < base.cost:
                fix = coarse.get(Wrap)
                nearby = (fix.low + np.linspace(-0.5, 0.5, _SEAMS) * turn / _SEAMS).round(2).tolist()
                yield best([coarse, *(base.having(replace(fix, low=low)) for low in nearby)])


FAMILY = Family("angles", guesses=_guesses)
