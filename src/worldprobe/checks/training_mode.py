"""Dropout that was left on. It is seen directly: the same call is random in training mode and steady without it."""

from collections.abc import Iterator
from dataclasses import replace

from worldprobe.checks.base import FACT, Check
from worldprobe.core import thresholds
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.case import Case
from worldprobe.repairs.eval_mode import EvalMode, noisy_parts
from worldprobe.repairs.support import on_windows
from worldprobe.results.sections import Claim, Section, listed


def _claims(case: Case) -> Iterator[Claim]:
    if not (parts := noisy_parts(case)):
        return
    fix = EvalMode(parts[0])
    summary = f"Dropout is on: {listed(parts)} use{'s' * (len(parts) == 1)} torch modules that are in training mode."
    note = Claim(fix.check, Verdict.ESTABLISHED, summary, needs="Call .eval() on them, unless that noise is meant.")
    support = on_windows(case, case.subject.model, fix.apply(case.subject.model))
    # Some agents sample by dropout on purpose. It is a fault where it is a large part of what the model gets wrong.
    if support is None or not support.established:
        yield note
        return
    unit = f"of the error in {support.measure} goes with .eval()"
    yield replace(note, component=fix.component, estimate=support.removed, unit=unit, margin=thresholds.ERROR_REMOVED)


CHECK = Check("training-mode", lambda case: Section("", claims=list(_claims(case))), weights={EvalMode.check: FACT})
