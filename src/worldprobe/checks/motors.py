"""Do the motors saturate, stick or lag, and does the model know?"""

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import Case
from worldprobe.repairs.actuators import DeadZone, Lag, RateLimit, Saturation
from worldprobe.repairs.base import Names
from worldprobe.repairs.seen_motors import NEEDS, unmodelled_motor
from worldprobe.results.sections import Claim, Section

_STRENGTH = "motor-strength"


def _measure(case: Case) -> Section:
    if (found := case.once(unmodelled_motor)) is None:
        return Section("")
    fault, remedy = found.motor.words(Names.of(case))
    name, summary = found.motor.check, f"{fault} {remedy}"
    if not found.is_all:
        name = _STRENGTH
        summary = f"The real motors act {found.strength:.2g} times as strongly as the model thinks. {fault}"
    return Section("", claims=[Claim(name, Verdict.ESTABLISHED, summary, Component.DYNAMICS)])


_CLAIMS = [kind.check for kind in (Saturation, DeadZone, RateLimit, Lag)]
CHECK = Check("motors", _measure, NEEDS, weights=mistakes(Topic.IMAGINATION, *_CLAIMS, _STRENGTH, decisive=True))
