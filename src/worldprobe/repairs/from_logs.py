"""Repair search as an instrument of its own: what recorded episodes alone can say."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from worldprobe.core import stats
from worldprobe.core.episodes import Given
from worldprobe.core.errors import InputError
from worldprobe.core.model import WorldModel
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import Case
from worldprobe.evidence.experience import Units, experience
from worldprobe.repairs.actions import Action
from worldprobe.repairs.base import Family, Fix, Names, apply_all
from worldprobe.repairs.distortions import FAMILY as CURVES
from worldprobe.repairs.doubts import Doubt
from worldprobe.repairs.error_comparison import ErrorComparison, compare_errors
from worldprobe.repairs.families import EDITS
from worldprobe.repairs.parameters import FAMILY as PARAMETERS
from worldprobe.repairs.search import Proposal, search
from worldprobe.results.base import Result
from worldprobe.results.sections import Claim, Section, Table, clause, judged, undecided, untested

_MAX_MEASURES = 8
"""Rows of the error table. An observation may have hundreds of channels, each of which is a measure."""
_DOUBTS = {
    Doubt.BLUNTS: "shrinking a signal lessens any error that it carries, so it may only hide another fault or noise",
    Doubt.BENT: "small and large values want different gains, so the real distortion is not linear",
    Doubt.TANGLED: "it needs too many unrelated numbers to be one mistake",
    Doubt.SLIGHT: "it is so small that it may only hide another fault",
    Doubt.LOOSE: "half or twice its size fits as well",
    Doubt.BRITTLE: "slightly other sizes do not fit, so it may fit by accident, as through an overflow",
    Doubt.PATCHY: "the model errs at a minority of steps, and a wrong number would show at most of them",
    Doubt.ASKEW: "with it the reward head follows the real reward, but still gives other values",
    Doubt.OUTDONE: "a freer fit mends much more, so it may only hide another fault",
    Doubt.UNCHECKED: "no freer fit could be made to compare it with",
    Doubt.LEANS: "it fits only beside another edit, which is in doubt",
    Doubt.RUNNER_UP: "another edit fits better",
    None: "it leaves so much error that it may only hide another fault or noise",
}


def why_not_the_cause(proposal: Proposal) -> str:
    return f"The edit is not shown to be the cause: {_DOUBTS[proposal.doubt]}."


@dataclass(frozen=True, eq=False, repr=False)
class Repairs(Result):
    """What the search found. `repairs.apply(subject)` applies the edits that explain the error.

    Attributes:
        proposals: The edits that together fit best.
        runners_up: Single edits that fit nearly as well.
        errors: For each measure, its held-out error before and after `apply`.
        errors_by_edit: For each edit that `apply` applies, the errors without and with it, the others being applied.
    """

    proposals: Sequence[Proposal]
    runners_up: Sequence[Proposal]
    names: Names
    noun: str
    errors: Sequence[ErrorComparison]
    errors_by_edit: Mapping[Proposal, Sequence[ErrorComparison]] = field(default_factory=dict)

    @staticmethod
    def none(case: Case) -> "Repairs":
        return Repairs((), (), Names.of(case), Units.of(case.data).noun, ())

    @property
    def fixes(self) -> list[Fix]:
        return [found.fix for found in self.proposals if found.explains]

    def apply[Target: (Subject, WorldModel)](self, target: Target) -> Target:
        return apply_all(self.fixes, target)

    def claim(self, found: Proposal) -> Claim:
        assert found.support is not None
        statement = clause(found.fix.words(self.names)[0])
        claim = judged(
            found.fix.check,
            found.fix.component,
            found.support.removed,
            found.support.margin,
            f"of the error in {found.support.measure} is removed",
            yes=f"Recorded steps look as if {statement}.",
            no=f"Held-out steps do not look as if {statement}.",
            question=statement,
            units=f"held-out {self.noun}",
        )
        if found.supported and not found.explains:
            needs = why_not_the_cause(found)
            return replace(claim, verdict=Verdict.INCONCLUSIVE, summary=undecided(statement), needs=needs)
        return claim

    @property
    def doubts(self) -> list[Claim]:
        """The edits that improve prediction, but may only hide another fault. They are never applied."""
        return [self.claim(found) for found in self.proposals if found.supported and not found.explains]

    def _build_edit_table(self) -> Table:
        rows = [
            (p.fix.component, p.support.removed, str(p.support.measure), "yes" if p.explains else "no", repr(p.fix))
            for p in self.proposals
            if p.support
        ]
        return Table("Edits that fit", ("part", "held-out error removed", "in", "explains the error", "edit"), rows)

    def _build_error_table(self) -> Table:
        """Omit measures that the edits leave unchanged. Some ignore a head's scale, and cannot show its repair."""
        title = "Held-out error, where a trivial guess has about 1"
        if not self.fixes:
            return Table(title, ("measure", "error"), [(row.measure, row.before) for row in self.errors])
        return Table(title, ("measure", "before", "after"), [tuple(row) for row in self.errors if row.is_changed])

    def section(self) -> Section:
        tables = [self._build_edit_table(), self._build_error_table()]
        claims = list(map(self.claim, self.proposals))
        if not self.errors:
            claims.append(untested("wiring", None, "a wiring repair would help", "It needs more or longer episodes."))
        text = "Edits to observations, actions, dynamics and heads were searched, on recorded episodes alone."
        return Section(
            "Repair search", text if self.proposals else f"{text} None fits clearly better.", tables, [], claims
        )


def _refuse_unknown_units(case: Case, proposals: Sequence[Proposal]) -> None:
    """A model that takes the environment's units would be blamed for the scale of a log that is normalised."""
    for found in proposals:
        if case.data.actions_normalised and found.supported and isinstance(found.fix, Action) and found.fix.knobs:
            raise InputError(
                f"These logs hold actions in [-1, 1], and the model fits them better after {found.fix!r}. That is a "
                "fault only if it expects [-1, 1] too. Give the bounds of the actions that it takes, as "
                "Subject(action_space=gym.spaces.Box(low, high))."
            )


def _proposed(case: Case, families: Sequence[Family]) -> list[Proposal]:
    proposals = []
    for family in families:
        proposals += [Proposal(fix, fix.support(case)) for fix in family.list_fixes(case) if fix.lossless]
    return [found for found in proposals if found.support]


def _has_simpler_edit(case: Case, families: Sequence[Family], numbers: Proposal) -> bool:
    """Several parameters together can mimic one mistake, such as a wrong time step."""
    if numbers.fix.complexity <= 1:
        return False
    edits = [found for found in search(case, families).proposals if found.fix.component is not Component.OBJECTIVE]
    exact = all(found.explains and found.support and found.support.exact for found in edits)
    return bool(edits) and exact and sum(found.fix.complexity for found in edits) < numbers.fix.complexity


def _add_errors(repairs: Repairs, case: Case) -> Repairs:
    """Measure the unedited model of `case` against exactly the fixes that `repairs.apply` applies."""
    errors = compare_errors(case, (), repairs.fixes)
    applied = [proposal for proposal in repairs.proposals if proposal.explains]
    errors_by_edit = {}
    for proposal in applied:
        others = [other.fix for other in applied if other is not proposal]
        errors_by_edit[proposal] = compare_errors(case, others, repairs.fixes) if others else errors
    return replace(repairs, errors=errors[:_MAX_MEASURES], errors_by_edit=errors_by_edit)


def edits_of(case: Case, families: Sequence[Family]) -> Repairs:
    """The shared search, and then the edits that the `families` propose for the model so rewired."""
    # The search would undo a head's curve by shrinking its inputs to where the curve is straight, so that comes first.
    curves = [found for found in _proposed(case, [one for one in families if one is CURVES]) if found.explains]
    # Likewise it would mimic a wrong mass by a gain on the action.
    numbers = _proposed(case, [one for one in families if one is PARAMETERS])
    settled = [found for found in numbers if found.explains and not _has_simpler_edit(case, families, found)]
    original, case = case, case.with_model([found.fix for found in (*curves, *settled)])
    wiring = search(case, families)
    _refuse_unknown_units(case, wiring.proposals)
    rewired = case.with_model([found.fix for found in wiring.proposals if found.explains])
    # Those two families try again on the rewired model, unless they have had their say.
    again = [family for family, found in ((CURVES, curves), (PARAMETERS, settled)) if rewired is not case and not found]
    later = [family for family in families if family in again or family not in (CURVES, PARAMETERS)]
    doubted = [found for found in numbers if not found.explains and rewired is case]
    proposals = [*curves, *settled, *wiring.proposals, *_proposed(rewired, later), *doubted]
    repairs = replace(Repairs.none(original), proposals=proposals, runners_up=wiring.runners_up)
    return _add_errors(repairs, original)


def find_repairs(
    subject: Subject, episodes: Given | None = None, *, seed: int | Streams = 0, alpha: float = stats.ALPHA
) -> Repairs:
    """Search half of the episodes for wiring faults, and test what is found on the other half.

    That shows a gain in prediction only. `wp.diagnose` goes on to test it in closed loop.
    """
    streams = Streams.of(seed)
    return edits_of(Case.of(subject, experience(subject, episodes, streams), alpha, streams), EDITS)
