"""The words that every result is stated in. Each is also a plain string, as stored in a report."""

from enum import StrEnum


class Component(StrEnum):
    """A part of an agent, in the order in which a fault travels downstream."""

    DATA = "data"
    PERCEPTION = "perception"
    DYNAMICS = "dynamics"
    OBJECTIVE = "objective"
    PLANNER = "planner"
    UNSEPARATED = "unseparated"
    """No part: the evidence cannot tell two apart."""


PIPELINE = tuple(part for part in Component if part is not Component.UNSEPARATED)


class Verdict(StrEnum):
    ESTABLISHED = "established"
    RULED_OUT = "ruled out"
    NO_SIGN = "no sign"
    """Of a part only: its checks ran and none fired, but nothing bounds what mending it could gain."""
    INCONCLUSIVE = "inconclusive"
    NOT_TESTED = "not tested"
    INVALID = "invalid"


class Basis(StrEnum):
    """How much a finding has shown."""

    CAUSE = "cause"
    """What is wrong."""
    WORKAROUND = "workaround"
    """A measured defect, and an edit that is confirmed to help."""
    SYMPTOM = "symptom"
    """A measured defect, with no repair."""


SEVERITY_ORDER = (Verdict.ESTABLISHED, Verdict.INCONCLUSIVE, Verdict.RULED_OUT)
"""The verdicts on a defect, from the least favourable to the most."""
