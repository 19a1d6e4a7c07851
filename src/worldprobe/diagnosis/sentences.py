"""Rulings as findings and improvements. Each sentence repeats a measurement, or says which rule named the part."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from worldprobe.checks.base import Strength
from worldprobe.core.verdicts import Basis, Verdict
from worldprobe.diagnosis.blame import Reason
from worldprobe.diagnosis.exhibits import exhibit
from worldprobe.diagnosis.investigation import Round, Tested
from worldprobe.diagnosis.rulings import Repaired, Ruling, Rulings
from worldprobe.diagnosis.stages import Stage
from worldprobe.repairs.base import Names
from worldprobe.repairs.doubts import Doubt
from worldprobe.repairs.from_logs import why_not_the_cause
from worldprobe.repairs.search import Proposal
from worldprobe.results.findings import Finding, Improvement, Remedy
from worldprobe.results.sections import Claim, clause, judged, listed

UNASSESSED_DEFECTS = "unassessed-defects"
_WHY = {
    Reason.EQUAL_FIXES: "Comparing what each function receives now with what it was trained on would separate the two.",
    Reason.EDIT_FITS: "That this is the whole cause is not established.",
    Reason.MISCONDUCT: "The planner was watched inside its own model, so the model's accuracy plays no part.",
    Reason.LATENT_LACKS: "Everything else reads the latent, so perception is named first.",
    Reason.INPUTS_MEND: "Perception is named because the repair changes only what the encoder is given.",
    Reason.READERS_FAIL: (
        "Several heads fail on real steps, and the encoder is what they share. "
        "That each has a fault of its own is not ruled out."
    ),
    Reason.STILL_AT_FLOOR: (
        "The repaired agent is still not shown to beat the floor, and the encoder is in doubt too. "
        "The same repair with an encoder known to be good would separate them."
    ),
    Reason.ENCODER_UNTESTED: (
        "An encoder that misleads the rest would look the same, and nothing shows that this one works. "
        "A decoder, or the same heads with an encoder known to be good, would separate them."
    ),
    Reason.VALUE_MISLEADS: "A longer horizon leans less on the value head.",
    Reason.SHORT_SIGHTED: (
        "Either the horizon is too short or the value head does not see far enough. "
        "A value head that is known to be good would separate them."
    ),
    Reason.EXPLOITED: "A planner that searches less finds fewer of the model's errors.",
    Reason.UNACCOUNTED: "No check shows which part is wrong. The repair may be making up for another than it changes.",
    Reason.DECODER_FAILS: "Whether the encoder or the decoder is wrong is not established.",
    Reason.HARM_ONLY: (
        "No check or repair points to one part. With a planner, wp.substitute(subject, dynamics=wp.Oracle(), "
        "objective=wp.Oracle()) would separate the model from the planner and the task."
    ),
}


_ENCODER_UNSEEN = "Some checks or searches of perception did not run, and a fault there could look the same."


def _is_beyond_margin(claim: Claim) -> bool:
    if claim.verdict is Verdict.ESTABLISHED:
        return True
    estimate, margin = claim.estimate, claim.margin
    return estimate is not None and margin is not None and estimate.exceeds(margin) is Verdict.ESTABLISHED


def _whereabouts(stage: Stage, summary: str) -> list[str]:
    """Where the error lives, if that was measured."""
    claims = stage.sections["where"].claims if "where" in stage.sections else ()
    return [claim.summary for claim in claims if claim.verdict is Verdict.ESTABLISHED and claim.summary != summary]


def _caused_by(mistake: Claim, finding: Finding) -> Finding:
    """The finding, led by the mistake that was seen. What it said before becomes its evidence."""
    claim, evidence = replace(finding.claim, summary=mistake.summary), list(finding.evidence)
    if finding.summary != mistake.summary:
        evidence.append(finding.summary if finding.repair else str(finding.claim))
        if not finding.repair:
            claim = replace(mistake, check=finding.check, component=finding.component)
    return replace(finding, claim=claim, basis=Basis.CAUSE, evidence=evidence)


@dataclass(frozen=True)
class Sentences:
    """`unit` is that of the outcome: return, or success rate."""

    rounds: Sequence[Round]
    rulings: Rulings
    names: Names
    unit: str

    def findings(self) -> list[Finding]:
        found: list[Finding] = []
        stand_ins: dict[str, Finding] = {}
        for fault in self.rulings.faults:
            new = self._finding(fault)
            # Two stand-ins for one part are one finding.
            twin = stand_ins.get(new.component)
            stands_in = new.repair is not None and not fault.is_mended
            if twin and twin.repair and new.repair and stands_in:
                code, steps = (
                    f"{twin.repair.code}\n{new.repair.code}",
                    f"{twin.repair.description} {new.repair.description}",
                )
                repair = replace(twin.repair, code=code, description=steps)
                new = replace(twin, repair=repair, evidence=[*twin.evidence, new.evidence[0]])
                found[found.index(twin)] = new
            else:
                found.append(new)
            if stands_in:
                stand_ins[new.component] = new
        return found

    def improvements(self) -> list[Improvement]:
        """A confirmed gain is never hidden, even if it is inside the margin."""
        tested = [(gain.tested, gain.round) for gain in self.rulings.gains if gain.tested]
        tested += [
            (one, current)
            for current in self.rounds
            for one in current.tested
            if one.gain.low > 0 and not current.confirmed
        ]
        found = [
            Improvement(one.proposal.fix.component, one.gain, self.unit, self._remedy(one.proposal, current))
            for one, current in tested
        ]
        return sorted(found, key=lambda improvement: -improvement.gain.value)

    def list_unassessed_defects(self, include_notes: bool) -> Iterator[Claim]:
        """Yield a claim that names the defects that are in no finding, for a diagnosis that did not test harm in full.

        Args:
            include_notes: Whether to count the established claims that are notes until harm is shown.
        """
        last = self.rulings.last
        notes = [sign for sign in last.defects(Strength.HINT) if _is_beyond_margin(last.signs[sign])]
        signs = notes if include_notes and not self.rulings.faults else self.rulings.unexplained
        if names := listed(list(dict.fromkeys(sign.check for sign in signs))):
            summary = f"Defects were measured ({names}), and the work that tests their harm was left out or abridged."
            remedy = "Run the diagnosis without only=, skip= and budget=."
            yield Claim(UNASSESSED_DEFECTS, Verdict.INCONCLUSIVE, summary, needs=remedy)

    def doubts(self) -> Iterator[Claim]:
        """The signs that are in no finding."""
        last, needs = self.rounds[-1], "It is not shown to do harm."
        for sign in self.rulings.unexplained:
            yield replace(self.rulings.last.signs[sign], verdict=Verdict.INCONCLUSIVE, needs=needs)
        explained = {sign for fault in self.rulings.faults for sign in (*fault.shown_by, *fault.follow)}
        for sign, claim in self.rulings.last.unchecked.items():
            if sign.strength >= Strength.SIGN and sign not in explained:
                yield replace(
                    claim, verdict=Verdict.INCONCLUSIVE, needs="It was not looked for again after the repair."
                )
        if not last.confirmed:
            yield from filter(None, map(self._undecided, last.tested))
        for proposal in last.edits.proposals:
            if proposal.explains and not (last.confirmed and self.rulings.faults):
                needs = f"{proposal.fix!r} mends that, but was not shown to gain {self.unit}."
                yield replace(last.edits.claim(proposal), verdict=Verdict.INCONCLUSIVE, needs=needs)
        if last.before.case.arm is None and not last.confirmed:
            yield from last.edits.doubts

    def _undecided(self, tested: Tested) -> Claim | None:
        fix = tested.proposal.fix
        if tested.gain.low > 0 or tested.gain.value <= tested.margin:
            return None
        question = f"this would help: {clause(fix.words(self.names)[1])}"
        return judged(fix.check, fix.component, tested.gain, tested.margin, self.unit, yes="", no="", question=question)

    def _remedy(self, proposal: Proposal, current: Round) -> Remedy:
        """Its lines include those of any fix that it was tested on top of, and that showed no gain of its own."""
        reported = [one for one, _ in current.confirmed] or [proposal]
        recipe = [one.proposal for one in current.tested]
        if proposal not in recipe:
            recipe = reported
        # A fix with no finding of its own goes with the next one that has, or else with the last.
        lines: dict[Proposal, list[str]] = {one: [] for one in reported}
        for place, one in enumerate(recipe):
            owner = next((later for later in recipe[place:] if later in reported), reported[-1])
            lines[owner].append(one.fix.code)
        earlier = sum(len(one.tested) for one in self.rounds[: self.rounds.index(current)])
        description = proposal.fix.words(self.names)[1]
        return Remedy(description, True, "\n".join(lines[proposal]), earlier + recipe.index(proposal))

    def _finding(self, fault: Ruling) -> Finding:
        why = [_WHY[fault.rule.reason]] if fault.rule and fault.rule.reason in _WHY else []
        why += [_ENCODER_UNSEEN] if fault.encoder_unseen else []
        if fault.repaired is None:
            claim = replace(self._defect(fault), component=fault.part)
            finding = Finding(claim, Basis.SYMPTOM, evidence=[*_whereabouts(fault.stage, claim.summary), *why])
        else:
            finding = self._with_repair(fault, fault.repaired, why)
        if fault.mistake:
            mistake = fault.stage.signs[fault.mistake]
            if fault.repaired is None and fault.shown_by[0].leads:
                # With no repair, nothing shows that the mistake is all that is behind what is seen.
                finding = replace(finding, evidence=[mistake.summary, *finding.evidence])
            else:
                finding = _caused_by(mistake, finding)
        follow = (fault.stage.signs[sign] for sign in fault.follow)
        symptoms = [claim for claim in follow if claim.summary != finding.summary]
        return replace(finding, symptoms=symptoms, exhibit=exhibit(fault, finding.summary, self.unit))

    def _defect(self, fault: Ruling) -> Claim:
        claim = fault.stage.signs[fault.shown_by[0]]
        if claim.verdict is Verdict.ESTABLISHED:
            return claim
        # It is surely there, although smaller than its check's margin.
        summary = f"The {claim.check} check measures a small defect: {claim.figure}."
        return replace(claim, verdict=Verdict.ESTABLISHED, summary=summary, needs="")

    def _summary(self, fault: Ruling, repaired: Repaired) -> str:
        assert fault.rule is not None
        proposal = repaired.proposal
        stated = proposal.fix.words(self.names)[0]
        if fault.rule.states_cause:
            return stated
        if fault.rule.reason in (Reason.HELD_BACK, Reason.SHORT_SIGHTED):
            return "With the same model, planning differently earns far more."
        if fault.rule.reason is Reason.UNACCOUNTED:
            return "With a change to its model, the agent earns far more."
        names_an_input = fault.rule.reason is Reason.INPUTS_MEND and proposal.fix.lossless and proposal.supported
        if names_an_input and proposal.fix.is_sized and proposal.doubt in (Doubt.LOOSE, Doubt.RUNNER_UP):
            return "The encoder misreads its observations. Other conversions fit as well as the one that was raced."
        if names_an_input or fault.rule.reason in (Reason.EDIT_FITS, Reason.EQUAL_FIXES):
            summary = f"Recorded steps look as if {clause(stated)}."
            if repaired.rival:
                summary += f" The evidence also allows that {clause(repaired.rival.words(self.names)[0])}."
            return summary
        weak = not fault.shown_by or fault.shown_by[0].strength < Strength.SIGN
        if weak and proposal.support and proposal.supported:
            return (
                f"{proposal.support.removed.value:.0%} of the model's error in {proposal.support.measure} is avoidable."
            )
        return self._defect(fault).summary

    def _with_repair(self, fault: Ruling, repaired: Repaired, why: Sequence[str]) -> Finding:
        assert fault.rule is not None
        proposal, tested, current = repaired.proposal, repaired.tested, repaired.round
        summary, remedy = self._summary(fault, repaired), self._remedy(proposal, current)
        if tested:
            gain = tested.gain
            claim = Claim(proposal.fix.check, Verdict.ESTABLISHED, summary, fault.part, gain, self.unit, tested.margin)
            others = (
                ", with the other repairs in place" if len(current.tested) > 1 or current is not self.rounds[0] else ""
            )
            bounds = f"[{gain.rounded(gain.low)}, {gain.rounded(gain.high)}]"
            size = f"{gain.rounded(gain.value)} {self.unit} {bounds} (interval at {gain.level})"
            evidence = [f"The repair gains {size} on {gain.units} fresh paired episodes{others}."]
        else:
            claim = replace(current.edits.claim(proposal), summary=summary, component=fault.part)
            evidence = [f"The repair is a gain in prediction. What it is worth in {self.unit} is not established."]
            remedy = replace(remedy, description=f"{remedy.description} Confirmed as a prediction gain only.")
        if proposal.support and proposal.supported:
            removed = proposal.support.removed.value
            evidence.append(
                f"On held-out episodes it removes {removed:.0%} of the error in {proposal.support.measure}."
            )
        if proposal.fix.lossless and proposal.supported and not (proposal.explains or fault.rule.states_cause):
            evidence.append(why_not_the_cause(proposal))
        if not proposal.explains:
            evidence += _whereabouts(current.before, summary)
        basis = Basis.CAUSE if fault.rule.states_cause else Basis.WORKAROUND
        return Finding(claim, basis, remedy, [*evidence, *why])
