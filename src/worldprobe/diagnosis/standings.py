"""Each part's verdict. A part is ruled out only under a bound on what mending it could gain."""

from collections.abc import Collection, Sequence
from dataclasses import replace

from worldprobe.core.verdicts import PIPELINE, Component, Verdict
from worldprobe.diagnosis.bound import Bound
from worldprobe.diagnosis.rulings import Ruling, Rulings
from worldprobe.results.sections import Claim, listed, undecided


def may_bound(rulings: Rulings) -> bool:
    """A stand-in, an unmended fault, or a planner that gains nothing from its model could each mask a fault."""
    mended = all(fault.is_mended for fault in rulings.faults)
    return rulings.last.beats_floor and mended and not (rulings.gains or rulings.unexplained)


def _is_sign(claim: Claim) -> bool:
    """Undecided, and leaning the wrong way."""
    if claim.verdict is not Verdict.INCONCLUSIVE:
        return False
    return claim.estimate is None or claim.margin is None or claim.estimate.value > claim.margin


def standings(
    faults: Sequence[Ruling],
    claims: Sequence[Claim],
    defective: Collection[Component],
    unseen: Collection[Component],
    bound: Bound | None,
) -> dict[str, Verdict]:
    """`defective` are the parts that still show a defect, even one that follows from a fault elsewhere.

    The `unseen` parts had some of their checks left out.
    """
    blamed = {fault.part for fault in faults}
    tested = {claim.component for claim in claims if claim.verdict is not Verdict.NOT_TESTED} | {*defective}
    doubted = {claim.component for claim in claims if _is_sign(claim)} | {*defective, *unseen}
    # What reads a faulty encoder, or may be behind a fault with no owner, cannot be judged until that is mended.
    unmended = {fault.part for fault in faults if not fault.is_mended}
    if Component.UNSEPARATED in unmended:
        doubted |= {*PIPELINE}
    if Component.PERCEPTION in unmended:
        doubted |= {*PIPELINE} - {Component.DATA}
    if bound and bound.exceeded:
        doubted |= {*bound.parts}

    def standing(part: Component) -> Verdict:
        if part in blamed:
            return Verdict.ESTABLISHED
        if part not in tested:
            return Verdict.NOT_TESTED
        if part in doubted:
            return Verdict.INCONCLUSIVE
        return Verdict.RULED_OUT if bound and bound.holds and part in bound.parts else Verdict.NO_SIGN

    return {part: standing(part) for part in PIPELINE}


def bound_claim(bound: Bound, pipeline: dict[str, Verdict], unit: str) -> Claim:
    claim = Claim("bound", Verdict.RULED_OUT, "", None, bound.gain, unit, bound.margin)
    if not bound.holds:
        summary = undecided("the same planner would do better with the simulator in place of the model")
        needs = (
            f"About {bound.gain.units_needed(bound.margin):,} episodes would decide it; there were {bound.gain.units}."
        )
        if bound.gain.low > 0:
            return replace(
                claim,
                verdict=Verdict.ESTABLISHED,
                summary="The same planner does better with the simulator in place of the model.",
            )
        if bound.gain.high < 0:
            needs = "It does worse there, as when it plans against one draw of luck, so the simulator bounds nothing."
        return replace(claim, verdict=Verdict.INCONCLUSIVE, summary=summary, needs=needs)
    cleared = [part for part, verdict in pipeline.items() if verdict is Verdict.RULED_OUT]
    summary = f"With the simulator in place of the model, the same planner gains less than {bound.margin:.2g} {unit}."
    return replace(claim, summary=f"{summary} That rules out {listed(cleared)}." if cleared else summary)
