"""What the terms of a residual suggest, in a controls engineer's words."""

import re
from collections.abc import Mapping

from worldprobe.core import thresholds
from worldprobe.core.stats import Estimate
from worldprobe.evidence.identification.residual_terms import EARLIER_ACTIONS, Account, Explainer
from worldprobe.fitting.terms import CONSTANT, DAMPING, DRAG, DRY_FRICTION, letters, matches, spelled
from worldprobe.repairs.base import Names
from worldprobe.repairs.terms import centred
from worldprobe.results.sections import counted, listed

_RESISTANCES = {DRY_FRICTION: "dry friction", DAMPING: "viscous damping", DRAG: "drag"}
_CANCELLED = 0.25


def describe_noise_correction(noise_stds: Mapping[str, float]) -> str:
    """Return a sentence for each action whose log was corrected for noise, each with a leading space."""
    return "".join(
        f" The logged {name} was corrected for measurement noise with a standard deviation of about {std:.2g}."
        for name, std in noise_stds.items()
    )


def term_in_words(explainer: Explainer, term: str) -> str:
    data = explainer.tracker.windows.data
    names = centred(Names(explainer.tracker.names, data.action_names), data.action_space.middle)
    earlier = [
        f"({name} {counted(back, 'step')} before - {name})"
        for back in range(1, EARLIER_ACTIONS + 1)
        for name in data.action_names
    ]
    return "1" if term == CONSTANT else spelled(term, {"x": names.observation, "a": names.action, "b": earlier})


def _dwarfed_by(explainer: Explainer, channel: int) -> int | None:
    """An error in one channel leaks into those that it drives, within the step and through the filter."""
    sizes = {other: account.size for other, account in explainer.faulty.items() if account.has_terms}
    worst, size = max(sizes, key=sizes.__getitem__, default=channel), explainer.accounts[channel].size
    is_slight = size < min(thresholds.PLAIN_RESIDUAL, thresholds.SIDE_EFFECT * sizes.get(worst, 0.0))
    return worst if is_slight else None


def _cancels(explainer: Explainer, alike: Mapping[str, Estimate]) -> bool:
    """Terms that mostly undo each other only spell a shape, as x - sin(x) spells a cube."""
    largest = max(explainer.explained({term: weight}).std() for term, weight in alike.items())
    return bool(explainer.explained(alike).std() < _CANCELLED * largest)


def suggestion(explainer: Explainer, channel: int, term: str) -> str:
    """What the model may have wrong. Empty if the term has no usual meaning in that channel."""
    names, rates, weights = explainer.tracker.names, explainer.rates, explainer.accounts[channel].weights
    weight = weights[term].value
    if _dwarfed_by(explainer, channel) is not None:
        return ""
    if channel in rates and len(weights) > 1:  # a position has no forces of its own to name
        return ""
    if channel in rates and term == f"x{rates[channel]}":
        return "a wrong time step, or a velocity in other units"
    if term.startswith("b"):
        # Beside larger terms, an earlier action often only stands in for a state.
        return (
            "too prompt a response (a late motor, a filtered sensor or a noisy log of actions)"
            if term == next(iter(weights))
            else ""
        )
    read = set(re.findall(r"[xa]\d+", term))
    alike = {other: weights[other] for other in weights if set(re.findall(r"[xa]\d+", other)) == read}
    if letters(term) == {"a"} and len(alike) > 1:
        return "a motor that is linear, where the real one saturates or has a dead zone"
    if _cancels(explainer, alike):
        return f"a force that depends on {term_in_words(explainer, '*'.join(sorted(read)))} in the wrong shape"
    for pattern, force in _RESISTANCES.items():
        if matches(term, pattern, [channel]):
            return f"too {'little' if weight < 0 else 'much'} {force} on {names[channel]}"
        for other in rates.values():
            resists_itself = other in explainer.accounts and term in explainer.accounts[other].weights
            if pattern != DAMPING and matches(term, pattern, [other]) and resists_itself:
                return f"wrong {force} on {names[other]}"
    if list(weights) == [f"x{channel}*x{channel}"] and explainer.states[..., channel].min() >= 0:
        return f"too {'little' if weight < 0 else 'much'} drag on {names[channel]}"
    if term == CONSTANT:
        return "a wrong steady force, or a motor whose zero is off"
    if matches(term, r"a\d+", []):
        if weight * explainer.own_weight(channel, term) < 0:
            return (
                f"too strong a response to {term_in_words(explainer, term)} (too little inertia, or too strong a motor)"
            )
        return f"too weak a response to {term_in_words(explainer, term)} (too much inertia, or too weak a motor)"
    if matches(term, r"(sin|cos)\(x{speed}\)", rates):
        strength = "strong" if weight * explainer.own_weight(channel, term) < 0 else "weak"
        return f"too {strength} a pull of gravity for its inertia (a wrong mass or length)"
    if matches(term, r"x{speed}", rates):
        return "a wrong spring, or gravity at small angles"
    if matches(term, r"x{speed}\*x{speed}", rates.values()):
        return "a wrong centrifugal or Coriolis force"
    return ""


def account_in_words(explainer: Explainer, channel: int, account: Account) -> str:
    name = explainer.tracker.names[channel]
    if not account.has_terms:
        return (
            f"The error in {name} follows from the state and the actions, so it is no noise, but no few terms explain "
            f"it. It is {account.predictable_size:.0%} of a usual step."
        )
    parts, suggestions = [], []
    for term, weight in account.weights.items():
        factor = "" if term == CONSTANT else f" * {term_in_words(explainer, term)}"
        parts.append(f"{'+' if weight.value > 0 else '-'} {abs(weight.value):.2g}{factor}")
        if term in account.stable:
            suggestions.append(suggestion(explainer, channel, term))
    sentence = f"The real {name} is the predicted one {' '.join(parts)}, which is {account.size:.0%} of a usual step."
    if suggested := list(dict.fromkeys(filter(None, suggestions))):
        sentence = f"The residuals suggest that the model has {listed(suggested)}. {sentence}"
    if (worst := _dwarfed_by(explainer, channel)) is not None:
        return f"{sentence} That may only follow from the error in {explainer.tracker.names[worst]}."
    return sentence if account.is_whole else f"{sentence} That is not all of its error."
