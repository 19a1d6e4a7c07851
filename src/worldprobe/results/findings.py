"""Faults, with their evidence and repairs."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from worldprobe.core.stats import Estimate
from worldprobe.core.verdicts import Basis, Component
from worldprobe.results.sections import Chart, Claim, Filmstrip


@dataclass(frozen=True)
class Remedy:
    """A repair as a report states it. `code` is the lines that apply it."""

    description: str
    confirmed: bool
    code: str = ""
    order: int = 0
    """Where the lines go among those of the report's other repairs."""


@dataclass(frozen=True)
class Exhibit:
    """The picture that makes a finding's case, if there is one, and the title of the section that has more."""

    section: str
    chart: Chart | None = None
    filmstrip: Filmstrip | None = None


@dataclass(frozen=True)
class Finding:
    """A fault, with the symptoms that follow from it folded under it."""

    claim: Claim
    basis: Basis
    repair: Remedy | None = None
    evidence: Sequence[str] = ()
    symptoms: Sequence[Claim] = ()
    exhibit: Exhibit | None = field(default=None, repr=False)

    @property
    def component(self) -> str:
        return self.claim.component or Component.UNSEPARATED

    @property
    def check(self) -> str:
        return self.claim.check

    @property
    def summary(self) -> str:
        return self.claim.summary


@dataclass(frozen=True)
class Improvement:
    """A gain that is confirmed on fresh episodes, and that shows no fault. `component` is the part that it changes."""

    component: str
    gain: Estimate
    unit: str
    repair: Remedy

    def __str__(self) -> str:
        episodes = f"on {self.gain.units} fresh paired episodes (interval at {self.gain.level})"
        return f"{self.repair.description} It gains {self.gain} {self.unit}, {episodes}."
