"""The diagnosis itself: controls, checks, a race between repairs, and then blame."""

import logging
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from worldprobe.checks import choices, deployment, failures, floors
from worldprobe.checks.base import Check, Topic
from worldprobe.checks.catalogue import CHECKS
from worldprobe.checks.controls import controls
from worldprobe.core.deadlines import OutOfTime, until
from worldprobe.core.errors import InputError
from worldprobe.core.keeping import keeping
from worldprobe.core.progress import NEWS, announce
from worldprobe.core.randomness import Streams
from worldprobe.core.subject import Subject
from worldprobe.core.verdicts import PIPELINE, Basis, Component, Verdict
from worldprobe.core.worlds import LONGEST_EPISODE
from worldprobe.diagnosis.bound import bound
from worldprobe.diagnosis.evidence_sections import build_evidence
from worldprobe.diagnosis.glossary import glossary, glossed
from worldprobe.diagnosis.investigation import SEARCH, Round, investigate
from worldprobe.diagnosis.pacing import THE_LEAST, Economy, Pace, economy_for
from worldprobe.diagnosis.race_section import race_section
from worldprobe.diagnosis.rulings import Rulings
from worldprobe.diagnosis.schedule import Schedule
from worldprobe.diagnosis.selection import BOUND, resolve_exclusions
from worldprobe.diagnosis.sentences import Sentences
from worldprobe.diagnosis.settings import Settings
from worldprobe.diagnosis.stages import UNREACHED, Stage, remove_claims
from worldprobe.diagnosis.standings import bound_claim, may_bound, standings
from worldprobe.engine.chunks import checkpoints
from worldprobe.evidence.case import FITTING, Case
from worldprobe.repairs.base import Family, Names
from worldprobe.repairs.families import FAMILIES, OF_THE_SEARCH
from worldprobe.repairs.from_logs import Repairs
from worldprobe.results.chart_views import open_on_named_channel
from worldprobe.results.findings import Finding, Improvement
from worldprobe.results.sections import Claim, Section, untested

_PART_SHOWN = {Topic.IMAGINATION: "predict", Topic.REWARD: "reward", Topic.DONE: "done"}
CONTROLS = "the controls"
FAILED_TASK = "failed-task"
_SHARE_OF_TIMING = 0.25
"""The most of a budget that may go to timing a few steps."""
_REPAIRED = "With the repairs in place: "


@dataclass(frozen=True)
class Diagnosis:
    """Attributes:
    claims: What is in no finding. The established ones are notes.
    pipeline: Each part's verdict, which is "established" if it is at fault.
    improvements: Confirmed gains that show no fault, largest first.
    """

    valid: bool
    findings: Sequence[Finding]
    claims: Sequence[Claim]
    sections: Sequence[Section]
    pipeline: Mapping[str, Verdict]
    improvements: Sequence[Improvement] = field(default=(), kw_only=True)


class Course(NamedTuple):
    """What the clock decided in a diagnosis. Following it gives the same report on any machine."""

    economy: Economy = Economy()
    unreached: Sequence[str] = ()


@keeping()
def examine(
    subject: Subject,
    settings: Settings,
    checks: Sequence[Check] = (),
    families: Sequence[Family] = (),
    deadline: float = math.inf,
    follow: Course | None = None,
) -> tuple[Diagnosis, Course]:
    """`checks` and `families` are the user's own, beside ours. `deadline` is on the clock of `time.monotonic`."""
    checks, families = [*CHECKS, *checks], [*FAMILIES, *families]
    exclusions = resolve_exclusions(checks, families, settings.only, settings.skip)
    schedule = Schedule(exclusions.tasks, deadline, follow.unreached if follow else (), exclusions.claims)
    economy = follow.economy if follow else _economy(subject, schedule)
    if economy.episodes:
        settings = replace(settings, episodes=min(settings.runs, economy.episodes))
    diagnosis = _examined(economy.apply(subject), settings, checks, families, schedule, economy)
    return diagnosis, Course(economy, schedule.unreached)


def _economy(subject: Subject, schedule: Schedule) -> Economy:
    """Time a few steps, to say how long the diagnosis will take or to fit it to its budget."""
    if math.isinf(schedule.deadline) and not NEWS.isEnabledFor(logging.INFO):
        return Economy()
    announce("Timing a few steps", 0.0)
    try:
        with until(time.monotonic() + _SHARE_OF_TIMING * schedule.seconds_left):
            pace = Pace.of(subject)
            economy = economy_for(subject, pace, schedule.seconds_left)
    except OutOfTime:
        return THE_LEAST.within(subject, subject.max_steps or LONGEST_EPISODE)
    except InputError:
        return Economy()  # the controls have a fuller account of it
    if math.isinf(schedule.deadline):
        compiling = ", and JAX's time to compile" * (subject.model.arrays == "jax")
        NEWS.info("%s%s. --budget sets a limit.", pace.estimate, compiling)
    elif economy.note:
        NEWS.info("%s", economy.note)
    return economy


def _examined(
    subject: Subject,
    settings: Settings,
    checks: Sequence[Check],
    families: Sequence[Family],
    schedule: Schedule,
    economy: Economy,
) -> Diagnosis:
    announce("Checking the experiment", 0.0)
    with checkpoints(None):  # bad input shows here, and should leave nothing behind
        validity = schedule.attempt(
            CONTROLS, lambda: controls(subject, seed=settings.seed).section(), propagate_errors=True
        )
    validity = validity and remove_claims(validity, schedule.skipped_claims)
    said = [*(subject.logs.notes if subject.logs else ()), settings.trade]
    notes = [
        *(validity.claims if validity else ()),
        *(Claim("setup", Verdict.ESTABLISHED, note) for note in said if note),
    ]
    if validity and any(claim.verdict is Verdict.INVALID for claim in notes):
        return _invalid(notes, validity)
    alpha = settings.alpha_of_a_check(len(checks))
    opening = partial(Case.open, subject, settings.stops, settings.recorded, alpha, Streams(settings.seed))
    case = schedule.attempt("the episodes that all checks need", opening, propagate_errors=True) if validity else None
    if validity is None or case is None:
        claims = [*notes, *_not_done(schedule), untested("diagnosis", None, "anything is wrong", UNREACHED)]
        return Diagnosis(True, [], claims, [], dict.fromkeys(PIPELINE, Verdict.NOT_TESTED))
    effective_economy = economy.drop_unreached_step_limit(int(case.data.lengths.max()))
    if effective_economy.note:
        notes.append(Claim("setup", Verdict.ESTABLISHED, effective_economy.note))
    case.is_task_abridged = bool(effective_economy.steps) or economy.thins
    case.thorough, case.abridged = settings.effort == "thorough", economy != Economy()
    if economy.thins:  # these would judge our settings, and not the user's
        checks = [
            _not_for_a_thinner_search(check) if check in (choices.CHECK, deployment.CHECK) else check
            for check in checks
        ]
        families = [family for family in families if family not in OF_THE_SEARCH]
    case.once(glossary)  # while there is time: it opens the environment
    first, rounds, told = Stage.examined(case, checks, schedule), list[Round](), set[str]()
    _tell([Round(first, Repairs.none(case))], settings, told)
    for current in investigate(first, checks, families, settings, schedule):
        rounds.append(current)
        _tell(rounds, settings, told)
    # A search can find a fault in any part although no check has seen it.
    unwanted = [family for family in families if family.name in schedule.unwanted and not case.lacks(family.needs)]
    unsearched = (
        set[Component](PIPELINE) - {Component.DATA} if unwanted or SEARCH in schedule.incomplete_tasks else set()
    )
    if economy.thins:
        unsearched.add(Component.PLANNER)
    return glossed(_concluded(rounds, settings, schedule, notes, validity, unsearched), case.once(glossary))


def _not_for_a_thinner_search(check: Check) -> Check:
    claim = untested(check.name, check.component, check.question, "It needs time for the planner's own settings.")
    return replace(check, measure=lambda case: Section("", claims=[claim]))


def _sentences(rounds: Sequence[Round], rulings: Rulings, settings: Settings) -> Sentences:
    case = rounds[0].before.case
    return Sentences(rounds, rulings, Names.of(case), case.arm.runs(settings.recorded).unit if case.arm else "return")


def _tell(rounds: Sequence[Round], settings: Settings, told: set[str]) -> None:
    """The findings that later work cannot explain away: plain facts, and faults whose repair is confirmed."""
    rulings = Rulings.of(rounds)
    rulings.faults = [fault for fault in rulings.faults if fault.repaired or fault.rule is None]
    for finding in _sentences(rounds, rulings, settings).findings():
        if finding.summary not in told:
            told.add(finding.summary)
            NEWS.info(
                "Found (%s): %s", finding.component, glossed(finding.summary, rounds[0].before.case.once(glossary))
            )


def _not_done(schedule: Schedule) -> Iterator[Claim]:
    if schedule.unreached:
        yield Claim("budget", Verdict.NOT_TESTED, f"The budget did not reach: {', '.join(schedule.unreached)}.")
    for task, message in schedule.failures.items():
        summary = (
            f"Your model raised an exception during {task}, which may call it with inputs that your agent does not."
        )
        yield Claim(FAILED_TASK, Verdict.NOT_TESTED, summary, needs=message)
    if names := sorted(schedule.unwanted | schedule.skipped_claims):
        yield Claim("left-out", Verdict.NOT_TESTED, f"Left out by name: {', '.join(names)}.")


def _invalid(claims: Sequence[Claim], validity: Section) -> Diagnosis:
    failed = [claim for claim in claims if claim.verdict is Verdict.INVALID]
    notes = [claim for claim in claims if claim not in failed]
    notes.append(untested("diagnosis", None, "anything else is wrong", "It needs a valid experiment."))
    culprits = {claim.component for claim in failed}
    pipeline: dict[str, Verdict] = {
        part: Verdict.INVALID if part in culprits else Verdict.NOT_TESTED for part in PIPELINE
    }
    return Diagnosis(False, [Finding(claim, Basis.CAUSE) for claim in failed], notes, _shown([validity]), pipeline)


def _where(case: Case, part: str) -> Section | None:
    return None if case.lacks(FITTING) else failures.check_of(part, coverage=False).run(case)


def _locate_unrepaired(rulings: Rulings, schedule: Schedule) -> None:
    """For a fault that nothing names or mends, measure where its error lives. That decides no verdict."""
    for fault in rulings.faults:
        part = next((_PART_SHOWN[sign.topic] for sign in fault.shown_by[:1] if sign.topic in _PART_SHOWN), None)
        case = fault.stage.case
        if part and not (fault.repaired or fault.mistake) and case.subject.model.has(part):
            case.rewind()
            if where := schedule.attempt("where the error lives", partial(_where, case, part)):
                fault.stage.sections.setdefault("where", where)
            return


def _concluded(
    rounds: Sequence[Round],
    settings: Settings,
    schedule: Schedule,
    notes: Sequence[Claim],
    validity: Section,
    unsearched: set[Component],
) -> Diagnosis:
    first, rulings, limit = rounds[0].before, Rulings.of(rounds), None
    sentences = _sentences(rounds, rulings, settings)
    unit, unseen = sentences.unit, unsearched | rulings.last.unseen
    if may_bound(rulings) and BOUND not in schedule.unwanted and not (first.case.abridged or schedule.incomplete_tasks):
        limit = schedule.attempt(BOUND, partial(bound, rulings.last.case, settings))
    if limit and limit.exceeded:
        rulings.on_better_simulator()
    _locate_unrepaired(rulings, schedule)
    findings, evidence = build_evidence(sentences.findings(), rounds, validity)
    claims = [*notes, *_not_done(schedule), *_quiet_claims(first, rulings.last, findings), *sentences.doubts()]
    # Harm shows against the baselines or as a repair's gain, so it is assessed only if both were tried in full.
    if unsearched or schedule.incomplete_tasks or first.case.abridged or floors.CHECK.name in first.left_out:
        claims += sentences.list_unassessed_defects(include_notes=bool(settings.only))
    # An improvement is not in the user's agent, so it clears no defect that was measured before it.
    defective = rulings.last.parts().union(*(gain.round.before.parts() for gain in rulings.gains if not findings))
    pipeline = standings(rulings.faults, claims, defective, unseen, limit)
    if limit:
        claim = bound_claim(limit, pipeline, unit)
        claims.append(replace(claim, summary=_REPAIRED + claim.summary) if findings else claim)
    sections = [race_section(rounds, unit), *evidence]
    said = " ".join(finding.summary for finding in findings)
    sections = [
        replace(one, charts=[open_on_named_channel(chart, said) for chart in one.charts]) for one in _shown(sections)
    ]
    return Diagnosis(True, findings, claims, sections, pipeline, improvements=sentences.improvements())


def _quiet_claims(first: Stage, last: Stage, findings: Sequence[Finding]) -> list[Claim]:
    """What the checks say that is no defect. A part at fault is not also listed under the checks that it passes."""
    blamed, claims = {finding.component for finding in findings}, []
    told = {finding.summary for finding in findings}
    for name, section in last.sections.items():
        prefix = "" if section is first.sections.get(name) else _REPAIRED
        for claim in section.claims:
            defect = claim.component and claim.verdict is Verdict.ESTABLISHED
            if claim.verdict is Verdict.NOT_TESTED:
                claims.append(claim)
            elif defect or claim.summary in told:
                continue
            elif not (claim.verdict is Verdict.RULED_OUT and claim.component in blamed):
                claims.append(replace(claim, summary=prefix + claim.summary))
    return claims


def _shown(sections: Sequence[Section]) -> list[Section]:
    return [replace(section, claims=()) for section in sections if not section.is_empty]
