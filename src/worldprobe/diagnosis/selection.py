"""Resolution of `only=` and `skip=` into the tasks and claims that a diagnosis leaves out."""

import difflib
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from worldprobe.checks import search_limits
from worldprobe.checks.base import Check
from worldprobe.checks.controls import CONTROL_NAMES
from worldprobe.core.errors import InputError
from worldprobe.repairs import planners
from worldprobe.repairs.base import Family

BOUND = "bound"
_FOLLOW_UP_CLAIMS = ("coverage", "where", search_limits.CLAIM_NAME)
"""The claims of checks that run only after a fault is found, and so are no tasks of their own."""


class Exclusions(NamedTuple):
    """Attributes:
    tasks: The names of the checks and repair families that do not run.
    claims: The names of the claims that are removed from the checks that do run.
    """

    tasks: frozenset[str] = frozenset()
    claims: frozenset[str] = frozenset()


def normalize_name(name: str) -> str:
    return name.strip().lower().replace("_", "-").replace(" ", "-")


def _require_known_names(names: Sequence[str], known_names: set[str]) -> None:
    for name in names:
        if normalize_name(name) not in known_names:
            choices = sorted(known_names)
            matches = difflib.get_close_matches(normalize_name(name), choices, 1)
            suggestion = f" Did you mean {matches[0]}?" if matches else ""
            raise InputError(
                f"There is no check or search named {name!r}.{suggestion} The names: {', '.join(choices)}."
            )


def _require_unique_names(checks: Sequence[Check]) -> None:
    for name, count in Counter(check.name for check in checks).items():
        if count > 1:
            raise InputError(f"{count} checks are named {name!r}, counting the built-in ones. Rename yours.")


def resolve_exclusions(
    checks: Sequence[Check], families: Sequence[Family], only: Sequence[str], skip: Sequence[str]
) -> Exclusions:
    """Return what `only` and `skip` exclude. An empty `only` selects everything.

    Either takes the name of a check, of a repair family, or of a claim. A claim's name in `only` selects each check
    that makes the claim. In `skip` it removes that claim, and the check's other claims remain.
    """
    _require_unique_names(checks)
    task_names = [*(check.name for check in checks), *(family.name for family in families), BOUND]
    # The planner sweep's claims are repair candidates in a diagnosis.
    aliases = {str(change): planners.FAMILY.name for change in planners.Change}
    claim_names = {*CONTROL_NAMES, *_FOLLOW_UP_CLAIMS, *(name for check in checks for name in check.claim_names)}
    _require_known_names([*only, *skip], set(map(normalize_name, [*task_names, *aliases, *claim_names])))
    selected, skipped = ({aliases.get(name, name) for name in map(normalize_name, names)} for names in (only, skip))

    selected |= {
        normalize_name(check.name) for check in checks if selected & set(map(normalize_name, check.claim_names))
    }
    if selected & set(_FOLLOW_UP_CLAIMS):  # These checks need a confirmed repair, and so the whole diagnosis.
        selected |= set(map(normalize_name, task_names))
    excluded_tasks = frozenset(
        name
        for name in task_names
        if normalize_name(name) in skipped or (only and normalize_name(name) not in selected)
    )
    if excluded_tasks.issuperset(task_names) and not (selected - skipped) & set(CONTROL_NAMES):
        raise InputError(f"only={list(only)} and skip={list(skip)} leave no check or repair family to run.")
    return Exclusions(excluded_tasks, frozenset(name for name in claim_names if normalize_name(name) in skipped))
