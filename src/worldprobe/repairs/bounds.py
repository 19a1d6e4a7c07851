"""A planner that counts on actions which the environment cannot give."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import arrays
from worldprobe.core.arrays import OnDevice, Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.verdicts import Component
from worldprobe.evidence.case import PLANNING, Case
from worldprobe.repairs.base import Family, Fix, Names, with_action


@dataclass(frozen=True, repr=False)
class Clip(Fix):
    """Clips actions to the environment's bounds before the model sees them."""

    check: ClassVar[str] = "action-bounds"
    layer: ClassVar[int] = 9
    low: Sequence[float]
    high: Sequence[float]

    @property
    def component(self) -> Component:
        return Component.PLANNER

    @property
    def lossless(self) -> bool:
        return True  # the environment clips anyway

    def parts(self, model: WorldModel) -> dict[str, Any]:
        low, high = OnDevice(np.array(self.low)), OnDevice(np.array(self.high))

        def clip(action: Tensor) -> Tensor:
            return arrays.namespace(action).clip(action, low.like(action), high.like(action))

        names = filter(model.has, ("predict", "reward"))
        return {name: with_action(model.part(name).unguarded, clip) for name in names}

    def words(self, names: Names) -> tuple[str, str]:
        fault = "The planner counts on actions beyond the bounds."
        return fault, "Clip candidate plans to the bounds before scoring them."


def _propose(case: Case) -> Iterator[Fix]:
    assert case.arm is not None
    if case.arm.runs(case.arm.record).tally.outside and not case.space.discrete:
        yield Clip(case.space.low.tolist(), case.space.high.tolist())


FAMILY = Family("bounds", _propose, PLANNING)
