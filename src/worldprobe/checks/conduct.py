"""Mistakes between a planner's scores and the action that it sends. It is watched inside its own model."""

from collections.abc import Iterator, Sequence

import numpy as np

from worldprobe.checks.base import Check, Topic, Weight, mistakes
from worldprobe.core import stats, thresholds
from worldprobe.core.actions import Actions
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import PLANNING, Case, Need
from worldprobe.evidence.conduct import Account, Conduct, Slip
from worldprobe.repairs.conduct import MINIMISES, TOO_HOT, Scores, Start
from worldprobe.results.sections import Claim, Section, listed


def _slip(account: Account, space: Actions, names: Sequence[str]) -> str:
    if account.slip is Slip.LATER_STEP:
        return f"The planner sends action {account.numbers[0] + 1} of its plan, not the first. Send plan[0]."
    if account.slip is Slip.SQUASHED:
        return "The planner scores its plan as it is, but sends the tanh of it. Squash candidates before scoring."
    if account.slip is Slip.CLIPPED:
        low, high = account.numbers
        return f"The planner clips what it sends to [{low:.2g}, {high:.2g}], after scoring. Use one set of bounds."
    if account.slip is Slip.ROUNDED:
        return "The planner sends whole numbers, but scored fractions. Look for a cast to integers, or rounding."
    if account.slip is Slip.REORDERED:
        noun = "Discrete actions" if space.discrete else "motors"
        return f"The planner sends its {noun} in another order than it scored: {list(account.numbers)}. Use one order."
    if account.slip is Slip.MUTED:
        muted = listed([names[int(motor)] for motor in account.numbers])
        return f"The planner plans with {muted}, but sends a constant in its place. Send every motor's command."
    if account.slip is Slip.SMOOTHED:
        return (
            f"The planner smooths what it sends: {account.numbers[0]:.0%} of it is its previous plan, and not the one "
            "that it scored. Smooth less, or smooth candidates before scoring."
        )
    gain, offset = account.numbers
    sends = f"The planner sends {gain:.2g} times the action that it scored"
    if abs(offset) > thresholds.VISIBLE_DISTORTION * space.radius.mean():
        sends += f", with an offset of {offset:.2g}"
    return f"{sends}. Send the plan as it was scored: convert or smooth candidates before scoring, not after."


def _is_outranked(case: Case, margin: float) -> bool:
    shares = case.dreams.outranked
    return shares is not None and stats.ratio(shares, np.ones(len(shares)), case.alpha).low > margin


def _sent_wrongly(case: Case, conduct: Conduct) -> tuple[str, str] | None:
    """The name of the claim, and its sentence."""
    if conduct.not_finite:
        return "plan-finite", (
            f"At {conduct.not_finite:.0%} of steps the planner returns NaN although its scores are finite. "
            "Look for a division by zero, or weights that underflow."
        )
    account = conduct.explained
    if account and account.slip is not Slip.NONE:
        return "not-as-scored", _slip(account, conduct.space, case.data.action_names)
    if conduct.held > thresholds.HELD:
        return "held-action", f"At {conduct.held:.0%} of steps the planner repeats its last action. Search at each."
    if not _is_outranked(case, thresholds.OUTRANKED / 2):
        return None
    if conduct.minimises or conduct.too_hot:
        return Scores.check, MINIMISES if conduct.minimises else TOO_HOT
    if not account and conduct.repeatable and _is_outranked(case, thresholds.OUTRANKED):
        return "not-the-best", (
            "The plan that the planner sends is not among the best that it scored, nor any average of those. "
            "Look for noise, or for scores that are matched to the wrong plans."
        )
    return None


def _searched_wrongly(conduct: Conduct, names: Sequence[str]) -> str | None:
    if (spreads := conduct.spreads) is not None and (stuck := spreads < thresholds.NO_SPREAD).any():
        motors = listed([names[motor] for motor in np.flatnonzero(stuck).tolist()], 4)
        return (
            f"The planner's candidates hardly differ in {motors}: their spread is {spreads[stuck].max() / 2:.1%} of "
            "the range. Its sampling noise is too small, or has collapsed."
        )
    if (tried := conduct.tried) is None or spreads is None or np.isinf(spreads).any():
        return None
    space = conduct.space
    untried = np.stack([tried[0] - space.low, space.high - tried[1]]) / (space.radius + 1e-30)
    motor = int(untried.sum(0).argmax())
    if untried[:, motor].sum() < thresholds.ONE_SIDED:
        return None
    one_sided = np.ptp(untried[:, motor]) > thresholds.ONE_SIDED
    if not (one_sided or conduct.has_edges(motor)):
        return None
    share = "one side" if one_sided else "a narrow part"
    return (
        f"The planner's candidates cover only {share} of the range of {names[motor]}: "
        f"{tried[0][motor]:.2g} to {tried[1][motor]:.2g}. Draw them between its bounds."
    )


def _claims(case: Case) -> Iterator[Claim]:
    conduct = case.dreams.conduct
    if found := _sent_wrongly(case, conduct):
        yield Claim(found[0], Verdict.ESTABLISHED, found[1], Component.PLANNER)
    if conduct.warm_start:
        yield Claim(Start.check, Verdict.ESTABLISHED, Start(conduct.warm_start.name.lower()).fault)
    if words := _searched_wrongly(conduct, case.data.action_names):
        yield Claim("narrow-search", Verdict.ESTABLISHED, words)


CHECK = Check(
    "conduct",
    lambda case: Section("", claims=list(_claims(case))),
    (*PLANNING, Need.OWN_EPISODES),
    weights={
        **mistakes(Topic.CONDUCT, "plan-finite", "not-as-scored", "held-action", "not-the-best", Scores.check),
        **mistakes(Topic.CHOICE, "narrow-search"),
        Start.check: Weight(Topic.HABIT),
    },
)
