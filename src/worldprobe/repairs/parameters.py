"""A wrong number among those that the model declares."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from worldprobe.core import thresholds
from worldprobe.core.model import WorldModel
from worldprobe.core.verdicts import Component
from worldprobe.evidence.agreement import Measure, Via
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.identification.parameters import Identified, Standing, of_a_case
from worldprobe.repairs.base import Edit, Family, Fix, Names
from worldprobe.repairs.support import Support
from worldprobe.results.sections import listed

_MOST_RIVALS = 3


def rounded(value: float, digits: int = 3) -> float:
    return float(f"{value:.{digits}g}")


def _changes(values: Mapping[str, float], declared: Mapping[str, float]) -> str:
    return ", and ".join(f"{name} is {declared[name]:g} but should be {rounded(v):g}" for name, v in values.items())


def fault_in_words(found: Identified) -> str:
    """Only values that leave nothing but noise are said to be the right ones."""
    if description := found.describe_noise_limited_fault():
        return description
    first, *others = found.sets
    if others:
        options = "; or ".join(_changes(values, found.declared) for values in found.sets[:_MOST_RIVALS])
        return f"A parameter is wrong, and these runs cannot tell which: either {options}."
    if found.standing is Standing.PARTLY:
        values = [f"{name} = {rounded(value):g} (declared {found.declared[name]:g})" for name, value in first.items()]
        return f"The model is better with {listed(values, len(values))}."
    opening = "The parameter" if len(first) == 1 else "Several parameters are wrong:"
    return f"{opening} {_changes(first, found.declared)}."


@dataclass(frozen=True, repr=False)
class Parameters(Edit):
    """Gives other values to some of the model's `parameters`."""

    check: ClassVar[str] = "parameters"
    part: ClassVar[Component] = Component.DYNAMICS
    values: Mapping[str, float]
    fault: str = field(default="Some parameters are wrong.", repr=False, compare=False, kw_only=True)

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_A_KNOWN_MISTAKE * len(self.values)

    def parts(self, model: WorldModel) -> dict[str, Any]:
        return {"parameters": model.with_parameters(self.values).parameters}

    def words(self, names: Names) -> tuple[str, str]:
        return self.fault, f"Set {listed([f'{name} to {value:g}' for name, value in self.values.items()], 12)}."

    def support(self, case: Case, others: Sequence[Fix] = ()) -> Support | None:
        """The fit has its own held-out error, which sensor noise does not mislead."""
        found = case.once(of_a_case)
        if isinstance(found, str) or not found.sets:
            return None
        # A mass below zero stands in for a sign that is wrong somewhere else.
        physical = not any(map(found.is_reversed, self.values))
        halves = found.removed.value > thresholds.IMPROVED and not found.stand_ins
        restores = physical and (found.standing is Standing.EXPLAINED or halves)
        measure = Measure(Via.IMAGINED_OBSERVATION, "the logged steps (robust loss)")
        return Support(found.removed, measure, (measure,), restores, margin=thresholds.RESIDUAL_REMOVED)


def _propose(case: Case) -> Iterator[Fix]:
    found = case.once(of_a_case)
    if not isinstance(found, str) and found.sets:
        yield Parameters(
            {name: rounded(value, 4) for name, value in found.sets[0].items()}, fault=fault_in_words(found)
        )


FAMILY = Family("parameters", _propose, (Need.PARAMETERS,))
