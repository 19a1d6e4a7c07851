"""What the judges of imagined frames share."""

from dataclasses import dataclass

from worldprobe.core.arrays import Array
from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.footage import Footage
from worldprobe.results.sections import Claim, judged

FEWEST_OBJECTS = 16


def objects_called(kind: str) -> str:
    return {"all": "Moving objects", "small": "Small moving objects"}.get(kind, "Some of the moving objects")


@dataclass(frozen=True, eq=False)
class FootageJudge:
    """`alpha` is the error rate of one claim."""

    footage: Footage
    alpha: float

    def judged(
        self, check: str, found: Estimate, margin: float, unit: str, part: Component = Component.DYNAMICS, **words: str
    ) -> Claim:
        return judged(check, part, found, margin, unit, units=self.footage.units.noun, two_sided=False, **words)

    def worst(self, ratios: dict[int, tuple[Array, Array]], margin: float) -> tuple[int, Estimate]:
        """The number of steps at which a ratio is surely beyond the margin or, failing that, may be largest."""
        found = {steps: self.footage.ratio(*pair, self.alpha / len(ratios)) for steps, pair in ratios.items()}
        shown = [pair for pair in found.items() if pair[1].exceeds(margin) is Verdict.ESTABLISHED]
        return max(shown, key=lambda pair: pair[1].low) if shown else max(found.items(), key=lambda pair: pair[1].high)
