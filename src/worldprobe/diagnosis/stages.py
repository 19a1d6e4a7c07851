"""What the checks say of one subject: the one given, or a repaired one."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from worldprobe.checks import floors
from worldprobe.checks.base import Check, Sign, Strength, Topic
from worldprobe.core.progress import announce
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.diagnosis.grounds import HARMS
from worldprobe.diagnosis.schedule import Schedule
from worldprobe.evidence.case import FITTING, Case, Need
from worldprobe.repairs.base import Fix
from worldprobe.results.sections import Claim, Section, untested

PART_OF = {
    Topic.COVERAGE: Component.DATA,
    Topic.LATENT: Component.PERCEPTION,
    Topic.DECODER: Component.PERCEPTION,
    Topic.IMAGINATION: Component.DYNAMICS,
    Topic.REWARD: Component.OBJECTIVE,
    Topic.DONE: Component.OBJECTIVE,
    Topic.VALUE: Component.OBJECTIVE,
    Topic.PROMISE: Component.OBJECTIVE,
    Topic.CONDUCT: Component.PLANNER,
    Topic.HABIT: Component.PLANNER,
    Topic.CHOICE: Component.PLANNER,
}
_MENDED_BY_REPAIRS = (Topic.RANKING, Topic.GOAL, Topic.COVERAGE)
"""These describe the model as it was then."""
_NEED_THE_AGENT = (Need.ACTING, Need.PLANNER, Need.POLICY, Need.OWN_EPISODES, Need.DEPLOYED)
_SHARE_OF_A_CHECK = 0.3
"""Of the time that is left, so that one dear check does not crowd out the others."""
UNREACHED, UNWANTED = "The budget did not reach it.", "It was left out by name."
_FAILED = "Your model raised an exception during it."


def remove_claims(section: Section, names: Collection[str]) -> Section:
    return replace(section, claims=[claim for claim in section.claims if claim.check not in names])


@dataclass(eq=False)
class Stage:
    """A case, and each check's section.

    Attributes:
        signs: The typed evidence, each with the claim that words it.
        unseen: The parts whose checks or searches were left out, or not reached in time.
        left_out: The names of those checks.
        unchecked: An earlier stage's defects that were not looked for again.
        skipped_claims: The names of the claims that are removed from every check's result.
    """

    case: Case
    sections: dict[str, Section] = field(default_factory=dict)
    signs: dict[Sign, Claim] = field(default_factory=dict)
    unseen: set[Component] = field(default_factory=set)
    left_out: set[str] = field(default_factory=set)
    unchecked: dict[Sign, Claim] = field(default_factory=dict)
    skipped_claims: frozenset[str] = frozenset()

    @staticmethod
    def examined(case: Case, checks: Sequence[Check], schedule: Schedule, label: str = "") -> "Stage":
        """`label` tells its tasks from those of other stages."""
        stage = Stage(case, skipped_claims=schedule.skipped_claims)
        for index, check in enumerate(checks):
            lacking = case.lacks(need for need in check.needs if need not in FITTING)
            if case.abridged and case.arm is None and lacking in _NEED_THE_AGENT:
                stage._leave_out(check, UNREACHED, applies=False)
            elif check.name in schedule.unwanted:
                stage._leave_out(check, UNWANTED, applies=not lacking)
            else:
                work = partial(stage.run, check, index / len(checks))
                task, propagate_errors = f"{check.name}{label}", check is floors.CHECK and not label
                if not schedule.attempt(task, work, _SHARE_OF_A_CHECK, propagate_errors=propagate_errors):
                    stage._leave_out(check, _FAILED if task in schedule.failures else UNREACHED, applies=not lacking)
        case.suspects, case.defective = stage.parts(Strength.HINT), stage.parts()
        case.beats_floor = stage.beats_floor
        case.misranks = any(sign.topic is Topic.RANKING for sign in stage.defects(Strength.HINT))
        return stage

    def _leave_out(self, check: Check, why: str, applies: bool) -> None:
        claims = [untested(check.name, check.component, check.question, why)] if check.question else []
        self.sections[check.name] = Section("", claims=claims)
        self.left_out.add(check.name)
        if applies:
            parts = {PART_OF.get(weight.topic, check.component) for weight in check.weights.values()}
            self.unseen.update(filter(None, parts))

    def run(self, check: Check, progress: float = 0.0) -> Section:
        announce(f"Checking {check.name}", progress)
        self.case.rewind()
        measured = check.run(self.case)
        section = self.sections[check.name] = remove_claims(measured, self.skipped_claims)
        self.unseen.update(
            Component(claim.component)
            for claim in measured.claims
            if claim.component and claim.check in self.skipped_claims and claim.verdict is not Verdict.NOT_TESTED
        )
        for claim in section.claims:
            if sign := check.sign(claim):
                self.signs[sign] = claim
        return section

    def completed_by(self, earlier: "Stage") -> "Stage":
        """This stage, with an earlier one's results for the checks that were not run again."""
        if earlier is self:
            return self
        own = {name: section for name, section in self.sections.items() if name not in self.left_out}
        kept, unchecked = dict[Sign, Claim](), dict[Sign, Claim]()
        for name, section in earlier.sections.items():
            for sign, claim in earlier.signs.items():
                if name in own or claim not in section.claims or sign.topic in _MENDED_BY_REPAIRS:
                    continue
                # The repair may or may not have removed a defect that there was no time to look for again.
                in_doubt = name in self.left_out and sign.strength and sign.topic is not Topic.FACT
                (unchecked if in_doubt else kept)[sign] = claim
        unseen = self.unseen | earlier.unseen
        return Stage(self.case, earlier.sections | own, kept | self.signs, unseen, self.left_out, unchecked)

    @property
    def beats_floor(self) -> bool:
        return any(
            sign.topic is Topic.HARM and claim.verdict is Verdict.RULED_OUT for sign, claim in self.signs.items()
        )

    def saw(self, fix: Fix) -> bool:
        """Whether a check saw the very defect that an edit undoes."""
        return fix.lossless and any(sign.check == fix.check for sign in self.defects(Strength.HINT))

    def defects(self, least: Strength = Strength.SIGN) -> list[Sign]:
        """The strongest first."""
        return sorted((sign for sign in self.signs if sign.strength >= least), key=lambda sign: -sign.strength)

    def parts(self, least: Strength = Strength.SIGN) -> frozenset[Component]:
        """Those with a defect. Plain harm is a hint about every part."""
        defects = self.defects(least)
        if least is Strength.HINT and any(sign.topic in HARMS for sign in defects):
            return frozenset(Component)
        located = [sign for sign in defects if sign.topic not in (Topic.RANKING, *HARMS)]
        return frozenset(filter(None, (PART_OF.get(sign.topic, sign.component) for sign in located)))
