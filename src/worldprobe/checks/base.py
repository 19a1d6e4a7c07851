"""What a check declares, and the typed evidence that its claims become."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, IntEnum, auto

from worldprobe.core.errors import InputError
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import Case, Need
from worldprobe.results.base import Result
from worldprobe.results.sections import Claim, Section, listed, untested


class Topic(Enum):
    """What a defect is a defect of. Blame is reasoned in these terms, and knows no check by name."""

    FACT = auto()
    """A fault of its part whatever the return, such as NaN."""
    DATA = auto()
    COVERAGE = auto()
    """The model's errors lie where its training data did not go."""
    LATENT = auto()
    """The latent lacks something that the observations hold."""
    INPUTS = auto()
    """A conversion of the encoder's inputs mends a head on recorded steps, so the head may be misled."""
    DECODER = auto()
    REWARD = auto()
    DONE = auto()
    VALUE = auto()
    """Like the three above, it is judged on latents encoded from real steps."""
    GOAL = auto()
    """The latent distance to the goal, against true progress."""
    PROMISE = auto()
    """The value head, against the model's own reward and dynamics."""
    IMAGINATION = auto()
    RANKING = auto()
    """Errors of prediction on the very plans that the planner weighs."""
    CONDUCT = auto()
    """What the planner sends, against what it scored."""
    CHOICE = auto()
    """How well the agent does under its own model."""
    HABIT = auto()
    """Something odd in how the planner searches. It counts only if undoing it gains return."""
    SETTING = auto()
    """Which of a planner's settings holds it back. It counts only beside a large gain."""
    LETDOWN = auto()
    """A policy earns less than it imagines. That shows other defects to matter, but is no fault by itself."""
    HARM = auto()
    """Something is wrong, but this cannot say what."""


class Strength(IntEnum):
    NONE = 0
    HINT = 1
    """Sound agents show these too. It counts only beside a large confirmed gain."""
    SIGN = 2
    """Beyond the check's margin. It is a finding once harm is shown."""
    DECISIVE = 3
    """A finding with no repair."""


@dataclass(frozen=True)
class Weight:
    """How one kind of claim counts. An established claim with no component is a hint.

    Attributes:
        hint_from: An estimate above this, and surely above zero, is a hint.
        decisive_from: An estimate that is surely above this is decisive.
        vouches: Whether passing shows that the part works. Not if a constant output would pass too.
        mistake: Whether the claim names a mistake that was seen directly. It is then the cause of a fault in its part.
        leads: Whether it says what anyone would see go wrong. With no repair, a finding says that first.
    """

    topic: Topic
    hint_from: float = math.inf
    decisive_from: float = math.inf
    vouches: bool = True
    mistake: bool = False
    leads: bool = False

    def strength(self, claim: Claim) -> Strength:
        estimate, established = claim.estimate, claim.verdict is Verdict.ESTABLISHED
        if established and claim.component:
            least = estimate.low if estimate else 0.0
            return Strength.DECISIVE if least >= self.decisive_from else Strength.SIGN
        hinted = estimate is not None and estimate.low > 0 and estimate.value > self.hint_from
        return Strength.HINT if established or hinted else Strength.NONE


FACT = Weight(Topic.FACT, decisive_from=-math.inf)


def mistakes(topic: Topic, *names: str, decisive: bool = False) -> dict[str, Weight]:
    """The weights of claims that each name a mistake. A `decisive` one is a finding whatever the return."""
    weight = Weight(topic, decisive_from=-math.inf if decisive else math.inf, vouches=False, mistake=True)
    return dict.fromkeys(names, weight)


@dataclass(frozen=True)
class Sign:
    """A measurement as evidence. With no strength it is a guard that ran, and `passed` says how it went."""

    check: str
    topic: Topic
    strength: Strength
    component: Component | None
    passed: bool
    mistake: bool = False
    leads: bool = False


@dataclass(frozen=True)
class Check:
    """One measurement in a diagnosis.

    Attributes:
        measure: `case -> result`. An established claim with a component is a defect.
        needs: What it cannot run without. If one is missing, the report says that `question` was not tested, under
            `component`; with no question it says nothing.
        weights: How its claims count, by name. Any other defect is a finding as it stands.
        again: Whether it runs again on a repaired subject.
        unweighted_claims: The names of its claims that have no entry in `weights`, for `only=` and `skip=`.
    """

    name: str
    measure: Callable[[Case], Result | Section]
    needs: Sequence[Need] = ()
    question: str = ""
    component: Component | None = None
    weights: Mapping[str, Weight] = field(default_factory=dict)
    again: bool = True
    unweighted_claims: Sequence[str] = ()

    def __post_init__(self) -> None:
        if not callable(self.measure):
            raise InputError(f"The check {self.name!r} needs a function of the case as measure=, not {self.measure!r}.")
        if not (isinstance(self.needs, Sequence) and all(isinstance(need, Need) for need in self.needs)):
            raise InputError(f"The check {self.name!r} needs a list of wp.Need as needs=, not {self.needs!r}.")
        if not (
            isinstance(self.weights, Mapping)
            and all(isinstance(weight, Weight) and isinstance(weight.topic, Topic) for weight in self.weights.values())
        ):
            raise InputError(
                f"The check {self.name!r} has weights={self.weights!r}. Map each claim's name to a weight, as in "
                f"{{{self.name!r}: wp.Weight(wp.Topic.CHOICE)}}."
            )

    @property
    def claim_names(self) -> tuple[str, ...]:
        return (*self.weights, *self.unweighted_claims)

    def run(self, case: Case) -> Section:
        if not (missing := case.lacks(self.needs)):
            found = self.measure(case)
            if not isinstance(found, Section | Result):
                raise InputError(
                    f"The check {self.name!r} returned a {type(found).__name__}. "
                    "Return a wp.Result, or wp.Section(title, claims=[...])."
                )
            return found if isinstance(found, Section) else found.section()
        skipped = untested(self.name, self.component, self.question, f"It needs {missing.value}.")
        return Section("", claims=[skipped] if self.question else [])

    def sign(self, claim: Claim) -> Sign | None:
        """None for a claim that is no evidence either way."""
        if claim.check not in self.weights and not (claim.component and claim.verdict is Verdict.ESTABLISHED):
            return None
        weight = self.weights.get(claim.check, FACT)
        strength, estimate = weight.strength(claim), claim.estimate
        within = estimate is not None and estimate.value <= (claim.margin or 0.0)
        if claim.component not in (None, *Component):
            parts = listed([str(part) for part in Component])
            raise InputError(f"The check {self.name} names the part {claim.component!r}. The parts are {parts}.")
        part = Component(claim.component) if claim.component else None
        passed = weight.vouches and within and strength < Strength.SIGN
        mistake = weight.mistake and claim.verdict is Verdict.ESTABLISHED
        return Sign(claim.check, weight.topic, strength, part, passed, mistake, weight.leads)
