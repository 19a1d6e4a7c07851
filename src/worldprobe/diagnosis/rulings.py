"""Putting each confirmed repair, and each defect that is left, to the blame table."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from worldprobe.checks import floors, head_outputs
from worldprobe.checks.base import Sign, Strength, Topic
from worldprobe.core import thresholds
from worldprobe.core.verdicts import Component
from worldprobe.diagnosis.blame import FOLLOW_FROM, Reason, Rule, ruling
from worldprobe.diagnosis.grounds import HARMS, READERS, Evidence, Gain, Rival
from worldprobe.diagnosis.investigation import Round, Tested
from worldprobe.diagnosis.stages import PART_OF, Stage
from worldprobe.evidence.agreement import Via
from worldprobe.evidence.outcomes import earns_maximum
from worldprobe.repairs.base import Fix
from worldprobe.repairs.planners import Change, PlannerFix, Search
from worldprobe.repairs.search import Proposal

_UPSTREAM = (Component.DATA, Component.PERCEPTION, Component.UNSEPARATED)
_ALWAYS_LEAD = {Component.DYNAMICS: (Topic.IMAGINATION,), Component.PLANNER: (Topic.SETTING,)}
"""The topics that speak of any fault of a part, whatever shows it."""


@dataclass(frozen=True)
class Repaired:
    """A fix that is confirmed: in return if it was `tested`, and otherwise in prediction.

    Attributes:
        rival: An edit to another part that the evidence cannot tell from it.
    """

    proposal: Proposal
    tested: Tested | None
    round: Round
    rival: Fix | None

    @property
    def rivalry(self) -> Rival:
        if self.rival is None:
            return Rival.NONE
        as_simple = self.rival.complexity < self.proposal.fix.complexity + thresholds.AS_SIMPLE
        return Rival.AS_SIMPLE if as_simple else Rival.LESS_SIMPLE


@dataclass(frozen=True)
class Ruling:
    """One fault.

    Attributes:
        rule: None for a fact, which needs no rule.
        shown_by: The defects that show it, the one to lead with first.
        follow: The defects that follow from it.
        encoder_unseen: Whether it is unseparated only because work on perception was left out.
    """

    part: Component
    rule: Rule | None
    stage: Stage
    shown_by: Sequence[Sign]
    follow: Sequence[Sign]
    repaired: Repaired | None = None
    encoder_unseen: bool = False

    @property
    def is_mended(self) -> bool:
        """Whether an edit has undone its cause."""
        return self.rule is not None and self.rule.states_cause

    @property
    def mistake(self) -> Sign | None:
        """The mistake that a check saw in this part, unless an edit has a better account of the fault.

        One that sound agents may make too has no part of its own. It counts only if its topic is what shows the fault.
        In the model, that also takes a measured error, beside hints.
        """
        edit = self.repaired.proposal if self.repaired else None
        if self.is_mended or (edit and edit.explains and self.part is not Component.DATA):
            return None
        leading = [sign.topic for sign in self.shown_by[:1] if PART_OF.get(sign.topic) is self.part]
        if Topic.PROMISE in leading:  # it speaks of the value head too
            leading.append(Topic.VALUE)
        leading += _ALWAYS_LEAD.get(self.part, ())
        measured = any(sign.strength >= Strength.SIGN for sign in self.shown_by) or (edit and edit.supported)
        if not measured and self.part is not Component.PLANNER:
            leading = []
        mistakes = [sign for sign in self.stage.signs if sign.mistake]
        placed = [sign for sign in mistakes if sign.component is self.part]
        hinted = [sign for sign in mistakes if sign.component is None and sign.topic in leading and self.rule]
        return next(iter(placed + hinted), None)


@dataclass
class Rulings:
    """Attributes:
    gains: Confirmed repairs that show no fault.
    last: The agent with every confirmed repair in place, and with the checks that ran only once.
    unexplained: Its defects that are in no ruling.
    """

    last: Stage
    faults: list[Ruling] = field(default_factory=list)
    gains: list[Repaired] = field(default_factory=list)
    unexplained: list[Sign] = field(default_factory=list)
    _explained: set[Topic] = field(default_factory=set)

    @staticmethod
    def of(rounds: Sequence[Round]) -> "Rulings":
        rulings = Rulings((rounds[-1].after or rounds[-1].before).completed_by(rounds[0].before))
        for number, current in enumerate(rounds):
            for proposal, tested in current.confirmed:
                rulings._on_repair(Repaired(proposal, tested, current, _rival(proposal, current)), rounds[number:])
        rulings._on_defects()
        rulings.faults = sorted(map(_unless_the_encoder_is_unseen, rulings.faults), key=_rank)
        return rulings

    def on_better_simulator(self) -> None:
        """The simulator in the model's place is a stand-in for all of it.

        It also knows what no sensor shows, so its gain is never taken as large.
        """
        evidence = self._evidence(self.last, Strength.DECISIVE, Gain(Component.UNSEPARATED))
        if not self.faults and (rule := ruling(evidence)):
            self._on_rule(rule, evidence)

    def _evidence(self, stage: Stage, bar: Strength, gain: Gain) -> Evidence:
        signs = [sign for sign in stage.signs if sign.topic not in self._explained or not sign.strength]
        if gain.part is None:  # with no repair, a mistake that is a fact has its own ruling already
            signs = [sign for sign in signs if not (sign.mistake and sign.topic is Topic.FACT)]
        return Evidence(tuple(signs), stage.case.subject.model.observe is not None, bar, gain, _may_shape_reward(stage))

    def _on_repair(self, repaired: Repaired, rounds: Sequence[Round]) -> None:
        before, after = repaired.round.before, repaired.round.after
        assert after is not None
        gain = _gain(repaired, rounds, self.last)
        evidence = self._evidence(before, Strength.SIGN if gain.large else Strength.DECISIVE, gain)
        # A stand-in upstream leaves errors behind, which further stand-ins make up for in parts that are sound.
        patched = any(fault.part in _UPSTREAM and not _is_edit(fault) for fault in self.faults)
        if (rule := ruling(evidence)) is None or (patched and not gain.explains):
            self.gains.append(repaired)
            return
        shown_by, topics = _collect_support(rule, evidence)
        if gain.explains and rule.part is None:  # an edit that restores the model explains just what it removes
            since = after.completed_by(before)
            left = {sign.check for sign in (*since.defects(), *since.unchecked)}
            follow = [sign for sign in before.defects() if sign.check not in left]
        else:
            follow = self._explain(before, topics)
        self.faults.append(
            Ruling(rule.part or repaired.proposal.fix.component, rule, before, shown_by, follow, repaired)
        )

    def _explain(self, stage: Stage, topics: Sequence[Topic]) -> list[Sign]:
        new = set(topics) - self._explained - {Topic.FACT}
        self._explained |= new
        return [sign for sign in stage.defects() if sign.topic in new]

    def _on_rule(self, rule: Rule, evidence: Evidence) -> None:
        assert rule.part is not None
        shown_by, topics = _collect_support(rule, evidence)
        self.faults.append(Ruling(rule.part, rule, self.last, shown_by, self._explain(self.last, topics)))

    def _on_defects(self) -> None:
        stage = self.last
        told = {sign.check for fault in self.faults for sign in fault.shown_by[:1]}
        for fact in stage.defects():
            if fact.topic is Topic.FACT and fact.component and fact.check not in told:
                follow = self._explain(stage, FOLLOW_FROM.get(fact.component, ()))
                self.faults.append(Ruling(fact.component, None, stage, [fact], follow))
        # With no closed loop, harm cannot be shown, so a sign is all that can be asked for.
        harmed = any(sign.topic in HARMS for sign in stage.defects())
        bar = Strength.SIGN if harmed or (stage.case.arm is None and not stage.case.abridged) else Strength.DECISIVE
        while rule := ruling(evidence := self._evidence(stage, bar, Gain())):
            self._on_rule(rule, evidence)
        self.unexplained = [sign for sign in stage.defects() if sign.topic not in (Topic.FACT, *self._explained)]


def _may_shape_reward(stage: Stage) -> bool:
    """Return whether the reward may be deliberately shaped, and closed loop can tell if that does harm.

    Closed loop can for a planner, which is rerun on a refitted reward. A policy's reward acted in training, so it is
    known to be harmless only if the policy earns the maximum. A head that discards the signal, by clipping it or
    ignoring the state, is not shaped.
    """
    case = stage.case
    if case.arm is None or any(sign.mistake and sign.check == head_outputs.REWARD_OUTPUT for sign in stage.signs):
        return False
    if case.subject.planner is not None:
        return True
    count = case.arm.record
    has_baselines = all(arm.count >= count for arm in case.floors.values())  # No episode is run just for this.
    return has_baselines and earns_maximum(case.arm.runs(count), [arm.runs(count) for arm in case.floors.values()])


def _collect_support(rule: Rule, evidence: Evidence) -> tuple[list[Sign], list[Topic]]:
    """Return the defects on which `rule` rests, and the topics that its finding explains.

    A mistake in the rule's component counts under any topic. Every defect that can trigger the rule is therefore
    explained by it, so the rule cannot apply twice to the same evidence.
    """
    mistakes = evidence.list_mistakes(rule.part) if rule.part else []
    topics = [*rule.shown_by, *rule.explains, *(sign.topic for sign in mistakes)]
    return evidence.showing(rule.shown_by) or mistakes, topics


def _unless_the_encoder_is_unseen(fault: Ruling) -> Ruling:
    """All else reads the encoder, so until that has been looked at, only what was seen directly names another part."""
    reads_it = fault.part in (Component.DYNAMICS, Component.OBJECTIVE, Component.PLANNER)
    direct = fault.rule is None or fault.rule.reason is Reason.MISCONDUCT or fault.is_mended or fault.mistake
    if fault.rule is None or direct or not reads_it or Component.PERCEPTION not in fault.stage.unseen:
        return fault
    return replace(fault, part=Component.UNSEPARATED, encoder_unseen=True)


def _rank(fault: Ruling) -> int:
    """Roots first. Otherwise faults stay in the order in which they were confirmed."""
    if fault.rule is None and fault.part is Component.UNSEPARATED:
        return 0  # as when the description is not the deployed agent, and all else is about the description
    return 1 if fault.part is Component.DATA else 2


def _is_edit(fault: Ruling) -> bool:
    return fault.repaired is not None and fault.repaired.proposal.explains


def _rival(proposal: Proposal, current: Round) -> Fix | None:
    """A rival on recorded steps stands unless it was raced and fell behind. The race can also bring one up."""
    heats = current.heats
    if heats is None or (winner := heats.winner) is None or len(winner.proposals) > 1 or not proposal.fix.lossless:
        return proposal.rival
    raced, close = set(), []
    for entrant in current.entrants:
        other = entrant.proposals[0]
        if len(entrant.proposals) == 1 and other.fix.lossless and other.fix.component is not proposal.fix.component:
            raced.add(other.fix.component)
            near = entrant.gain is not None and entrant.gain.low > 0 and entrant.gain.high >= winner.lead
            fits = other.supported or other.rival == proposal.fix
            if fits and (near or entrant in heats.equals):
                close.append(other.fix)
    if proposal.rival and proposal.rival.component not in raced:
        return proposal.rival
    if proposal.explains and not proposal.rival:  # the others do not explain the recorded steps
        return None
    return min(close, key=lambda fix: fix.complexity, default=None)


def _is_complete(repaired: Repaired, rounds: Sequence[Round], last: Stage) -> bool:
    """Whether nothing is left wrong, or needed a stand-in, in the fix's part or in the encoder that it reads."""
    parts = {repaired.proposal.fix.component, Component.PERCEPTION, Component.UNSEPARATED}
    support = repaired.proposal.support
    if repaired.proposal.fix.is_sized and support and all(measure.via.imagined for measure in support.mended):
        parts.add(Component.DYNAMICS)  # a size that only mends imagination may have been tuned to wrong dynamics
    if support and support.measure.via is Via.VALUE and not last.beats_floor:
        return False  # a value follows returns so loosely that an unrelated one can seem reversed
    stand_ins = [proposal.fix.component for one in rounds for proposal, _ in one.confirmed if not proposal.explains]
    left = [sign.component for sign in last.defects() if sign.topic is not Topic.PROMISE]
    return repaired.tested is not None and not parts & {*stand_ins, *left, *last.unseen}


def _gain(repaired: Repaired, rounds: Sequence[Round], last: Stage) -> Gain:
    proposal, tested, current = repaired.proposal, repaired.tested, repaired.round
    fix, subject = proposal.fix, current.before.case.subject
    afterwards = Evidence(tuple((current.after or last).signs), True, Strength.SIGN, Gain())
    floor_is_checked = floors.CHECK.name not in last.left_out
    return Gain(
        fix.component,
        explains=proposal.explains,
        supported=proposal.supported,
        sized=fix.is_sized,
        seen=current.before.saw(fix) and proposal.doubt is None,
        complete=_is_complete(repaired, rounds, last),
        large=tested is not None and tested.large,
        most=tested is not None and current.heats is not None and current.heats.is_most(tested.gain),
        at_floor=tested is not None
        and current.after is not current.before
        and floor_is_checked
        and not last.beats_floor,
        rival=repaired.rivalry,
        shrinks_search=isinstance(fix, Search) and fix.change in (Change.LESS_SEARCH, Change.SHORTER),
        looks_further=isinstance(fix, PlannerFix) and subject.model.has("value") and fix.looks_beyond(subject),
        readers_after=frozenset(filter(afterwards.passes, READERS)),
        hints_after=frozenset(sign.topic for sign in last.defects(Strength.HINT)),
    )
