"""A model whose step covers more or less time than a real one."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.verdicts import Component
from worldprobe.repairs.base import Edit, Family, Knob, Names, again
from worldprobe.repairs.tuning import Guess, best

_FACTORS = (0.25, 0.5, 0.8, 1.2, 2.0, 3.0, 4.0)
_MOST_REPEATS = 8


@dataclass(frozen=True, repr=False)
class StepSize(Edit):
    """Makes one prediction cover `factor` of the model's own steps, by repeating and interpolating."""

    check: ClassVar[str] = "step-size"
    part: ClassVar[Component] = Component.DYNAMICS
    layer: ClassVar[int] = 4
    factor: float = 1.0

    @property
    def knobs(self) -> list[Knob]:
        return [Knob(StepSize, "factor")] if self.factor != 1 else []

    @property
    def complexity(self) -> float:
        return float(self.factor != 1)

    def parts(self, model: WorldModel) -> dict[str, Any]:
        predict, repeats = model.part("predict"), min(max(1, math.ceil(self.factor - 0.25)), _MOST_REPEATS)
        share = self.factor / repeats

        def blend(new: Tensor, old: Tensor) -> Tensor:
            return old + share * (new - old) if arrays.is_float(new) and share != 1 else new

        def longer(latent: Nest, action: Tensor, rng: Any = None) -> Nest:
            for repeat in range(repeats):
                latent = nests.apply(blend, predict(latent, action, rng=again(rng, repeat)), latent)
            return latent

        return {"predict": longer}

    def words(self, names: Names) -> tuple[str, str]:
        fault = (
            f"The model's step is {max(self.factor, 1 / self.factor):.2g} times too "
            f"{'short' if self.factor > 1 else 'long'}."
        )
        return fault, f"Multiply its time step or action repeat by {self.factor:.3g}."


def _guesses(base: Guess) -> Iterator[Guess]:
    if not base.get(StepSize):
        yield best(base.having(StepSize(factor)) for factor in _FACTORS)


FAMILY = Family("step size", guesses=_guesses)
