"""A term that is missing or wrong in one equation of the dynamics, or in the reward."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from worldprobe.core import arrays, thresholds
from worldprobe.core.arrays import Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.verdicts import Component
from worldprobe.evidence import wrong_terms
from worldprobe.evidence.case import FITTING, PLANNING, Case
from worldprobe.evidence.wrong_terms import WrongTerm
from worldprobe.fitting.terms import (
    CONSTANT,
    DAMPING,
    DRAG,
    DRY_FRICTION,
    EFFORT,
    as_numbers,
    letters,
    matches,
    spelled,
    total,
)
from worldprobe.repairs.affine import times
from worldprobe.repairs.base import Family, Fix, Names
from worldprobe.repairs.nudging import nudger, reader
from worldprobe.results.sections import listed

_MOST_SPELLED = 2
_IN_AN_EQUATION = {
    CONSTANT: "A steady force that the model lacks, or a motor whose zero is off, gives such a term.",
    DRY_FRICTION: "Dry friction gives such a term.",
    DAMPING: "Damping, or viscous friction, gives such a term.",
    DRAG: "Drag gives such a term.",
    r"(sin|cos)\(x\d+\)": "Gravity, or a length, enters by such a term.",
    r"a\d+": "A mass, or a motor's strength, enters by such a term.",
}
_IN_A_REWARD = {
    rf"{EFFORT}|a\d+\*a\d+|abs\(a\d+\)": "That is the cost of actions.",
    r"[xy]\d+": "A misplaced goal, or a shaping term that was left in, gives such a term.",
}


def centred(names: Names, middle: float) -> Names:
    """The names that terms go by, in which a Discrete action counts from the middle of its labels."""
    return names._replace(action=[f"({name} - {middle:g})" for name in names.action]) if middle else names


def _spelling(names: Names) -> dict[str, Sequence[str]]:
    return {
        "x": names.observation,
        "a": names.action,
        "y": [f"next {name}" for name in names.observation],
        "d": [f"the predicted change of {name}" for name in names.observation],
    }


def _formula(weights: Mapping[str, float], names: Names) -> str:
    parts = []
    for term, weight in weights.items():
        factor = "" if term == CONSTANT else f" * {spelled(term, _spelling(names))}"
        parts.append(f"{'+' if weight > 0 else '-'} {abs(weight):.3g}{factor}")
    return " ".join(parts)


def _fault(wrong: WrongTerm, names: Names) -> str:
    """What is wrong with one term, as the predicate of a sentence about its equation."""
    if wrong.term == f"d{wrong.channel}":
        gain = 1 + wrong.weight
        return f"gives a change {times(gain)}" if abs(gain) > thresholds.NO_TERM else "gives a change that is not there"
    term = "constant term" if wrong.term == CONSTANT else f"term in {spelled(wrong.term, _spelling(names))}"
    if wrong.own is None:
        return f"has a wrong or missing {term}"
    right = wrong.own + wrong.weight
    if abs(wrong.own) < thresholds.NO_TERM * abs(right):
        return f"lacks a {term}"
    if abs(right) < thresholds.NO_TERM * abs(wrong.own):
        return f"has a {term} that is spurious or far too large"
    return f"has its {term} {times(right / wrong.own)}"


def _meaning(terms: Sequence[WrongTerm], meanings: Mapping[str, str]) -> str:
    if len(terms) > 1:
        return ""
    (wrong,) = terms
    for pattern, meaning in meanings.items():
        if matches(wrong.term, pattern, [wrong.channel]):
            return f" {meaning}"
    return ""


def _weights(terms: Sequence[WrongTerm]) -> dict[int, dict[str, float]]:
    weights: dict[int, dict[str, float]] = {}
    for wrong in terms:
        weights.setdefault(wrong.channel, {})[wrong.term] = wrong.weight
    return weights


def equation_fault(terms: Sequence[WrongTerm], names: Names) -> str:
    """The terms come with the worst channel's first."""
    (channel, weights), *others = _weights(terms).items()
    name, own = names.observation[channel], [wrong for wrong in terms if wrong.channel == channel]
    sentence = (
        f"The model's equation for {name} {listed([_fault(wrong, names) for wrong in own])}: the real value is the "
        f"predicted one {_formula(weights, names)}.{_meaning(own, _IN_AN_EQUATION)}"
    )
    if others:
        sentence += f" It shows in {listed([names.observation[other] for other, _ in others], _MOST_SPELLED)} too."
    return sentence


def reward_fault(terms: Sequence[WrongTerm], names: Names) -> str:
    return (
        f"The reward {listed([_fault(wrong, names) for wrong in terms])}: up to a constant, the real reward is the "
        f"model's {_formula(_weights(terms)[0], names)}.{_meaning(terms, _IN_A_REWARD)}"
    )


@dataclass(frozen=True, repr=False)
class _Terms(Fix):
    """In a term, "x1" is channel 1 of the observation, and "a0" is the first action, less `middle` if Discrete."""

    check: ClassVar[str] = "terms"
    layer: ClassVar[int] = 7
    middle: float = field(default=0.0, kw_only=True)

    @property
    def complexity(self) -> float:
        return thresholds.PRICE_OF_TERMS

    def _sum(self, weights: Mapping[str, float], names: Names) -> str:
        return _formula(weights, centred(names, self.middle)).removeprefix("+ ")


@dataclass(frozen=True, repr=False)
class Equation(_Terms):
    """Adds weighted terms to some channels of what `predict` returns. "d1" is the predicted change of channel 1."""

    terms: Mapping[int, Mapping[str, float]]

    @property
    def component(self) -> Component:
        return Component.DYNAMICS

    def parts(self, model: WorldModel) -> dict[str, Any]:
        predict, read, nudge = model.part("predict"), reader(model), nudger(model)

        def mended(latent: Nest, action: Tensor, rng: Any = None) -> Nest:
            now = read(latent, rng)

            def added(guess: Tensor) -> Tensor:
                variables = {"x": now, "a": as_numbers(action, self.middle), "d": guess - now}
                columns = [guess[:, c] + total(self.terms.get(c, {}), variables) for c in range(guess.shape[1])]
                return arrays.namespace(guess).stack(columns, 1)

            return nudge(predict(latent, action, rng=rng), added, rng)

        return {"predict": mended}

    def words(self, names: Names) -> tuple[str, str]:
        steps = [f"{self._sum(weights, names)} to {names.observation[c]}" for c, weights in self.terms.items()]
        return "A few terms correct the errors of predict.", f"In predict, add {listed(steps, _MOST_SPELLED)}."


@dataclass(frozen=True, repr=False)
class RewardTerms(_Terms):
    """Adds weighted terms to the reward. "y1" is channel 1 of the next observation."""

    terms: Mapping[str, float]

    @property
    def component(self) -> Component:
        return Component.OBJECTIVE

    @property
    def reads_state(self) -> bool:
        return any(letters(term) - {"a"} for term in self.terms)

    def parts(self, model: WorldModel) -> dict[str, Any]:
        reward, read = model.part("reward"), reader(model) if self.reads_state else None

        def mended(latent: Nest, action: Tensor, following: Nest, rng: Any = None) -> Tensor:
            variables = {"a": as_numbers(action, self.middle)}
            if read:
                variables |= {"x": read(latent, rng), "y": read(following, rng)}
            return reward(latent, action, following, rng=rng) + total(self.terms, variables)

        return {"reward": mended}

    def words(self, names: Names) -> tuple[str, str]:
        return (
            "A few terms correct the errors of the reward.",
            f"To the reward, add {self._sum(self.terms, names)}.",
        )


def _propose(case: Case) -> Iterator[Fix]:
    assert case.halves is not None
    windows, middle = case.halves.held, case.data.action_space.middle
    with case.running():
        found = case.once(wrong_terms.in_predict) if windows.can_be_nudged else None
    # Across a seam, the predicted change of an angle is not the plain difference that the fix takes.
    if found and not any(wrong.term.startswith("d") and windows.periods[wrong.channel] for wrong in found.terms):
        yield Equation(_weights(found.terms), middle=middle)
    if found := case.once(wrong_terms.in_reward):
        fix = RewardTerms(_weights(found.terms)[0], middle=middle)
        if case.subject.model.has("decode") or not fix.reads_state:
            yield fix


FAMILY = Family("terms", _propose, (*PLANNING, *FITTING))
"""A fit of terms is a stand-in. It is the check on the same terms that states the cause."""
