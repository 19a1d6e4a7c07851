"""What to run next: nominate repairs, race them, confirm the winner, and look again at the repaired agent."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from worldprobe.checks import failures, search_limits
from worldprobe.checks.base import Check, Sign, Strength, Topic
from worldprobe.core.stats import Estimate
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.diagnosis.grounds import HARMS
from worldprobe.diagnosis.race import Entrant, Final, Heats, run_heats
from worldprobe.diagnosis.schedule import Schedule
from worldprobe.diagnosis.settings import ROUNDS, Settings
from worldprobe.diagnosis.stages import Stage
from worldprobe.evidence.agreement import Measure, Via
from worldprobe.evidence.case import FITTING, Case
from worldprobe.repairs import adapter, framing, images, observations, state_update
from worldprobe.repairs.base import Family, Fix, apply_all
from worldprobe.repairs.doubts import Doubt
from worldprobe.repairs.eval_mode import EvalMode
from worldprobe.repairs.families import SEEN, STAND_INS
from worldprobe.repairs.from_logs import Repairs, edits_of
from worldprobe.repairs.planners import PlannerFix
from worldprobe.repairs.refits import WHOLE, Refit
from worldprobe.repairs.search import Proposal
from worldprobe.repairs.terms import RewardTerms

Recipe = tuple[Proposal, ...]
SEARCH = "the search for edits"
_RUNNERS_UP = 2
_LOCATED = ("predict", "reward", "done")
_RIVALS = (observations.FAMILY, images.FAMILY, framing.FAMILY, state_update.FAMILY, adapter.FAMILY)
"""The families that mend what the encoder reads. A repair further on can make up for such a fault."""
_SHARE_OF_A_SEARCH, _SHARE_OF_HEATS = 0.5, 0.5
"""Of the time that is left. The rest is for confirming what they find."""


@dataclass(frozen=True)
class Tested:
    """A fix that went to the final, and its gain there with the winner's other fixes in place.

    Attributes:
        without, with_it: The outcome of each paired episode.
    """

    proposal: Proposal
    gain: Estimate
    margin: float
    large: bool
    without: Sequence[float] = ()
    with_it: Sequence[float] = ()

    @property
    def confirmed(self) -> bool:
        return self.gain.exceeds(self.margin) is Verdict.ESTABLISHED


@dataclass(eq=False)
class Round:
    """Attributes:
    before, after: The stage that it began with, and the one with its confirmed fixes, if there are any.
    edits: What the search on recorded steps found.
    """

    before: Stage
    edits: Repairs
    entrants: list[Entrant] = field(default_factory=list)
    heats: Heats | None = None
    tested: list[Tested] = field(default_factory=list)
    after: Stage | None = None

    @property
    def confirmed_in_return(self) -> list[Tested]:
        return [tested for tested in self.tested if tested.confirmed]

    @property
    def confirmed_in_prediction(self) -> list[Proposal]:
        """The edits that explain the error, and that closed loop cannot judge."""
        return [found for found in self.edits.proposals if found.explains and not _acts_on(self.before.case, found)]

    @property
    def confirmed(self) -> list[tuple[Proposal, Tested | None]]:
        if self.confirmed_in_return:
            return [(tested.proposal, tested) for tested in self.confirmed_in_return]
        return [(found, None) for found in self.confirmed_in_prediction]


def _acts_on(case: Case, proposal: Proposal) -> bool:
    """A policy consults only the encoder, so closed loop cannot speak for a fix to anything else."""
    subject, repaired = case.subject, proposal.fix.apply(case.subject)
    changed = repaired.model.observe is not subject.model.observe or repaired.policy is not subject.policy
    return subject.acts and (subject.planner is not None or changed)


def _edit_recipes(case: Case, edits: Sequence[Proposal]) -> Iterator[Recipe]:
    """The edits together, each subset of them, and the forms and rivals that recorded steps cannot tell from them."""
    for size in range(1, len(edits) + 1):
        for recipe in itertools.combinations(edits, size):
            yield recipe
            for place, proposal in enumerate(recipe):
                for variant in proposal.fix.variants(case.subject):
                    yield (*recipe[:place], replace(proposal, fix=variant), *recipe[place + 1 :])
    for proposal in edits:
        if proposal.rival is not None and proposal.rival.code != proposal.fix.code:
            for fix in (proposal.rival, *proposal.rival.variants(case.subject)):
                yield (Proposal(fix, fix.support(case), Doubt.RUNNER_UP, rival=proposal.fix),)


def _stand_ins(case: Case, wiring: Recipe, families: Sequence[Family]) -> Iterator[Recipe]:
    """What the families propose for the model with the `wiring` edits in place."""
    wired, proposals = case.with_model([found.fix for found in wiring]), []
    for family in families:
        proposals += [Proposal(fix, fix.support(wired)) for fix in family.list_fixes(wired)]
    for proposal in proposals:
        in_vain = proposal.fix.component is Component.PLANNER and Component.PLANNER not in case.suspects
        if not wiring or not (in_vain or _replaces_model(proposal)):
            yield (*wiring, proposal)
    # Where two parts are faulty, mending either alone may gain nothing.
    refits = [found for found in proposals if isinstance(found.fix, Refit) and found.supported]
    if len(refits) > 1:
        yield (*wiring, *refits)


def _other_recipes(case: Case, edits: Repairs, families: Sequence[Family]) -> Iterator[Recipe]:
    """Whatever may help, beyond the edits that explain the error."""
    wiring = tuple(found for found in edits.proposals if found.explains)
    supported = [found for found in edits.proposals if found.supported]
    yield from _edit_recipes(case, supported)
    # An edit may fit best and still be unproven on a few noisy episodes. Closed loop can decide.
    yield from _edit_recipes(case, [found for found in edits.proposals if not found.supported])
    for found in edits.runners_up[:_RUNNERS_UP]:
        yield from _edit_recipes(case, [found])
    yield from _stand_ins(case, (), families)
    if wiring:
        yield from _stand_ins(case, wiring, families)
    # An edit that is only part of the way there is a better start for an adapter than no edit.
    start = [found for found in supported if not found.explains and found.fix.component is Component.PERCEPTION]
    if start and (fit := adapter.fit_adapter(case, apply_all([found.fix for found in start], case.subject.model))):
        yield (*start, Proposal(fit, fit.support(case, [found.fix for found in start])))


def _replaces_model(proposal: Proposal) -> bool:
    return isinstance(proposal.fix, Refit) and proposal.fix.part == WHOLE


def _stands_in_for(fix: Fix) -> str | None:
    """The function that a fit replaces or corrects."""
    if isinstance(fix, RewardTerms):
        return "reward"
    return fix.part if isinstance(fix, Refit) else None


def _leaves_the_agent_as_it_is(proposal: Proposal) -> bool:
    """Whether checks of the repaired agent still speak of the user's. Not once its encoder or value is replaced."""
    fix = proposal.fix
    replaces_head = _stands_in_for(fix) in _LOCATED
    exact = proposal.explains or isinstance(fix, EvalMode)
    return exact or replaces_head or fix.component in (Component.PLANNER, Component.DYNAMICS)


def _enter(current: Round, recipes: Iterator[Recipe]) -> None:
    case = current.before.case
    assert case.arm is not None
    for recipe in recipes:
        entered = [repr(entrant.fixes) for entrant in current.entrants]
        if repr([found.fix for found in recipe]) not in entered and any(_acts_on(case, found) for found in recipe):
            current.entrants.append(Entrant.of(recipe, case.arm))


def _seen_recipes(stage: Stage, families: Sequence[Family]) -> Iterator[Recipe]:
    """The edits that undo what a check saw directly."""
    for family in families:
        if family in SEEN:
            yield from ((Proposal(fix),) for fix in family.list_fixes(stage.case) if stage.saw(fix))


def _is_settled(heats: Heats, stage: Stage) -> bool:
    """Whether the first entrants leave no need for others: one wins by much, or is beyond doubt and clearly gains."""
    if (winner := heats.winner) is None or winner.gain is None:
        return False
    sure = all(stage.saw(one.fix) or (one.support and one.support.exact) for one in winner.proposals)
    return heats.is_won_by_much or (sure and winner.gain.low > heats.margin)


def _heats(current: Round, recipes: Iterator[Recipe], settings: Settings) -> Round:
    """The round after heats with these further entrants. The round given is left as it is, in case time runs out."""
    raced = replace(current, entrants=[replace(entrant) for entrant in current.entrants])
    _enter(raced, recipes)
    if raced.entrants:
        raced.heats = run_heats(raced.before.case, raced.entrants, settings)
    return raced


def _in_question(current: Round) -> set[Component]:
    """The parts that a race which was not reached might have shown to be at fault."""
    return {*current.before.case.suspects, *(found.fix.component for found in current.edits.proposals)}


def _race(current: Round, families: Sequence[Family], settings: Settings, schedule: Schedule, label: str) -> Round:
    """Edits that explain the error, or undo what was seen, run first. The rest may wait for the repaired agent."""
    stage, case = current.before, current.before.case
    explaining = _edit_recipes(case, [found for found in current.edits.proposals if found.explains])
    for task, recipes in (
        ("the race between edits", itertools.chain(explaining, _seen_recipes(stage, families))),
        ("the race between other repairs", _other_recipes(case, current.edits, families)),
    ):
        case.rewind()
        raced = schedule.attempt(task + label, partial(_heats, current, recipes, settings), _SHARE_OF_HEATS)
        if raced is None:
            stage.unseen |= _in_question(current)
        current = raced or current
        if current.heats and _is_settled(current.heats, stage):
            break
    return current


def _confirmed(current: Round, settings: Settings, number: int) -> list[Tested]:
    """Each of the winner's fixes against its absence, on fresh episodes."""
    heats, case, tested = current.heats, current.before.case, []
    assert heats is not None and heats.winner is not None
    final = Final(case.seed(f"final {number}"), settings.looks, heats.margin, heats.scale)
    proposals, treated = heats.winner.proposals, final.arm(heats.winner.arm.subject)
    alpha = settings.alpha_of_a_final(number) / len(proposals)
    for proposal in proposals:
        control = final.arm(_without(case, proposals, proposal))
        gain = final.gain(treated, control, alpha)
        without, with_it = (tuple(map(float, arm.outcomes(gain.units))) for arm in (control, treated))
        tested.append(
            Tested(proposal, gain, heats.margin, final.is_large(treated, gain, heats.large), without, with_it)
        )
    return tested


def _without(case: Case, proposals: Sequence[Proposal], left_out: Proposal) -> Subject:
    return apply_all([other.fix for other in proposals if other is not left_out], case.subject)


def _locating(current: Round) -> Iterator[Check]:
    """Where the part fails that a stand-in had to replace, and whether the training data went there."""
    for proposal, _ in current.confirmed:
        part = _stands_in_for(proposal.fix)
        if part in (None, WHOLE) and proposal.fix.component in (Component.DYNAMICS, Component.UNSEPARATED):
            part = "predict"
        if part in _LOCATED and not proposal.explains and current.before.case.subject.model.has(part):
            yield failures.check_of(part)
            return


def _note_misled_heads(current: Round) -> None:
    for found in current.edits.proposals:
        mends_reward = found.support is not None and Measure(Via.REWARD) in found.support.mended
        if found.fix.component is Component.PERCEPTION and found.supported and mends_reward:
            sign = Sign(found.fix.check, Topic.INPUTS, Strength.NONE, None, passed=False)
            current.before.signs[sign] = current.edits.claim(found)


def _naming_the_setting(current: Round) -> Iterator[Check]:
    for tested in current.confirmed_in_return:
        fix = tested.proposal.fix
        if (
            isinstance(fix, PlannerFix)
            and not fix.lossless
            and (tested.large or Component.PLANNER in current.before.parts())
        ):
            yield search_limits.check_of(fix)


def _searched(stage: Stage, families: Sequence[Family], schedule: Schedule, label: str) -> Round:
    """A round with its search on recorded steps. Without all of that, a wiring fault could be taken for another."""
    case, edits = stage.case, None
    editing = [family for family in families if family not in STAND_INS and family.name not in schedule.unwanted]
    if editing:
        case.rewind()
        edits = schedule.attempt(SEARCH + label, partial(edits_of, case, editing), _SHARE_OF_A_SEARCH)
    unwanted = [family for family in _RIVALS if family.name in schedule.unwanted]
    if edits is None or any(not case.lacks(need for need in one.needs if need not in FITTING) for one in unwanted):
        stage.unseen.add(Component.PERCEPTION)
    current = Round(stage, edits or Repairs.none(case))
    _note_misled_heads(current)
    return current


def _round(stage: Stage, families: Sequence[Family], settings: Settings, schedule: Schedule, number: int) -> Round:
    label = f" (round {number + 1})" if number else ""
    current = _searched(stage, families, schedule, label)
    if stage.case.arm is None:
        return current
    current = _race(current, [one for one in families if one.name not in schedule.unwanted], settings, schedule, label)
    if current.heats and current.heats.winner:
        current.tested = schedule.attempt(f"the final{label}", partial(_confirmed, current, settings, number)) or []
        if not current.tested:
            stage.unseen |= _in_question(current) | current.heats.winner.components
    for check in itertools.chain(_locating(current), _naming_the_setting(current)):
        schedule.attempt(f"{check.name}{label}", partial(stage.run, check), _SHARE_OF_A_SEARCH)
    return current


def investigate(
    first: Stage, checks: Sequence[Check], families: Sequence[Family], settings: Settings, schedule: Schedule
) -> Iterator[Round]:
    """Each round, once the agent with its repairs has been examined."""
    stage, again = first, [check for check in checks if check.again]
    for number in range(ROUNDS):
        current, label = _round(stage, families, settings, schedule, number), f" (after repair {number + 1})"
        if not current.confirmed_in_return:
            # These fixes leave the agent's behaviour as it is. The checks run again so that a second fault can show.
            if fixes := [found.fix for found in current.confirmed_in_prediction]:
                current.after = Stage.examined(stage.case.with_model(fixes), again, schedule, label)
            yield current
            return
        assert current.heats is not None and current.heats.winner is not None
        winner, case = current.heats.winner, None
        if all(map(_leaves_the_agent_as_it_is, winner.proposals)):
            case = schedule.attempt(f"episodes{label}", partial(stage.case.acting, winner.arm))
            if case is None:
                stage.unseen.update(winner.components)
        if case is None:
            current.after = stage
            yield current
            return
        current.after = stage = Stage.examined(case, again, schedule, label)
        yield current
        if not _more_to_mend(stage, exact=all(proposal.explains for proposal in winner.proposals)):
            return


def _more_to_mend(stage: Stage, exact: bool) -> bool:
    """A stand-in leaves small errors of its own, so after one only a gross defect, or plain harm, is pursued."""
    defects = [sign for sign in stage.defects() if sign.topic is not Topic.FACT]
    return any(exact or sign.strength is Strength.DECISIVE or sign.topic in HARMS for sign in defects)
