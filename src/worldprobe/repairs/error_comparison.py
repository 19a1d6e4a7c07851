"""Held-out error of a model without and with its repairs."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.evidence.agreement import Measure, Via
from worldprobe.evidence.case import Case
from worldprobe.repairs.base import Fix, apply_all

_MIN_CHANGE = 0.01
"""Errors that differ by less than this, relatively or in units of a trivial guess's error, count as equal."""


class ErrorComparison(NamedTuple):
    """The mean over held-out windows of one measure's RMSE, where a trivial guess has about 1."""

    measure: str
    before: float
    after: float

    @property
    def is_changed(self) -> bool:
        return not math.isclose(self.before, self.after, rel_tol=_MIN_CHANGE, abs_tol=_MIN_CHANGE)


def _describe_measure(measure: Measure) -> str:
    return f"{measure}, up to scale" if measure.via in (Via.REWARD, Via.IMAGINED_REWARD) else str(measure)


def _measure_errors(case: Case, fixes: Sequence[Fix]) -> Array:
    assert case.halves is not None
    windows = case.halves.held
    with case.running():
        # Passing the observations encodes them again: `observe` may read parameters that a fix has changed.
        misfit = windows.misfit(apply_all(fixes, case.subject.model), windows.seen) if fixes else windows.intact
    return np.asarray(np.sqrt(misfit.by_window).mean(0))


def compare_errors(case: Case, before: Sequence[Fix], after: Sequence[Fix]) -> list[ErrorComparison]:
    """Compare the case's model under two sequences of fixes, the largest reduction first.

    The result is empty if the episodes are too few or too short to hold any out.
    """
    if case.halves is None:
        return []
    errors = (_measure_errors(case, fixes).tolist() for fixes in (before, after))
    rows = map(ErrorComparison, map(_describe_measure, case.halves.held.measures), *errors)
    return sorted(rows, key=lambda row: (row.after - row.before, -row.before))
