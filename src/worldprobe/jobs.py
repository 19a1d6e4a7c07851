"""The main job, from a subject to a saved report."""

import dataclasses
import math
import os
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from worldprobe.checks.base import Check
from worldprobe.core.errors import InputError
from worldprobe.core.subject import Subject
from worldprobe.diagnosis.examination import Course, examine
from worldprobe.diagnosis.manifest import manifest
from worldprobe.diagnosis.settings import Effort, Settings, names_in, seconds_in
from worldprobe.engine import pools
from worldprobe.engine.chunks import checkpoints
from worldprobe.repairs.base import Family
from worldprobe.report.report import Report
from worldprobe.report.storage import prepare
from worldprobe.subject_files import load_subject, locate

_TO_REPORT = 2.0
"""Seconds of a budget that are kept for writing the report."""


def diagnose(
    subject: Subject | str | os.PathLike[str],
    *,
    out: str | os.PathLike[str] | None = None,
    seed: int = 0,
    effort: Effort = "default",
    episodes: int | None = None,
    margin: float | None = None,
    budget: float | str | None = None,
    only: str | Sequence[str] = (),
    skip: str | Sequence[str] = (),
    workers: int | None = None,
    dask: Any = None,
    checks: Sequence[Check] = (),
    repairs: Sequence[Family] = (),
    started: float | None = None,
) -> Report:
    """Examine a subject, or the one in FILE[:NAME], and save the report to `out` if that is given.

    Args:
        effort: "quick", "default" or "thorough".
        episodes: The most paired closed-loop episodes that one condition gets. By default 40, 100 or 300, by effort.
        margin: The smallest difference in return that matters.
        budget: Seconds, or text such as "10m". The diagnosis ends by then, and says what it did not reach.
        only, skip: The names of checks and searches to run alone, or to leave out.
        workers, dask: As for `wp.workers`. With `out`, an interrupted run resumes when called again.
        checks, repairs: Your own checks and families of repairs, which run beside the built-in ones.
        started: The `time.monotonic()` from which the budget counts. By default, now.
    """
    settings = Settings(
        seed, episodes, margin, effort, budget=seconds_in(budget), only=names_in(only), skip=names_in(skip)
    )
    deadline = math.inf
    if settings.budget:
        deadline = (started or time.monotonic()) + settings.budget - min(_TO_REPORT, settings.budget / 4)
    return run_diagnosis(subject, settings, out, workers, dask, checks, repairs, deadline)


def run_diagnosis(
    subject: Subject | str | os.PathLike[str],
    settings: Settings,
    out: str | os.PathLike[str] | None = None,
    workers: int | None = None,
    dask: Any = None,
    checks: Sequence[Check] = (),
    repairs: Sequence[Family] = (),
    deadline: float = math.inf,
    follow: Course | None = None,
) -> Report:
    """With an earlier run's course to `follow`, the clock plays no part."""
    source = None
    if isinstance(subject, str | os.PathLike):
        source, subject = locate(subject), load_subject(subject)
    if not isinstance(subject, Subject):
        raise InputError(
            f"diagnose takes a Subject, not {type(subject).__name__}. Wrap it: wp.Subject(model, env=...)."
        )
    for name, given, kind in (("checks", checks, Check), ("repairs", repairs, Family)):
        if not (isinstance(given, Sequence) and all(isinstance(item, kind) for item in given)):
            raise InputError(
                f"{name}= takes a list of wp.{kind.__name__}. Wrap each function: wp.{kind.__name__}(name, function)."
            )
    if out is not None:
        prepare(Path(out))
    record = manifest(subject, settings, source, None if out is None else Path(out)) | {
        "added": [check.name for check in checks] + [family.name for family in repairs]
    }
    with ExitStack() as stack:
        if workers is not None or dask is not None or pools.POOL.get() is None:
            stack.enter_context(pools.workers(workers, dask=dask))
        if out is not None:
            stack.enter_context(checkpoints(Path(out) / ".chunks", keep=False))
        diagnosis, course = examine(subject, settings, checks, repairs, deadline, follow)
        record |= {"economy": dataclasses.asdict(course.economy), "unreached": list(course.unreached)}
        report = Report(**vars(diagnosis), manifest=record)
        if out is not None:
            report.save(out)
    return report


def assert_healthy(subject: Subject | str | os.PathLike[str], **settings: Any) -> Report:
    """For a test suite: raise AssertionError if the report has a `gate_failure`. `settings` are those of `diagnose`."""
    __tracebackhide__ = True
    report = diagnose(subject, **settings)
    if report.gate_failure:
        raise AssertionError(f"{report.gate_failure}\n{report}")
    return report
