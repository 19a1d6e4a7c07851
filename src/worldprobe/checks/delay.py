"""Does the world answer actions late, and does the model know?"""

from collections.abc import Iterator

from worldprobe.checks.base import Check, Topic, Weight, mistakes
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import Case, Need
from worldprobe.repairs.delays import ActionDelay, SensorDelay, seen_delays
from worldprobe.results.sections import Claim, Section


def _claims(case: Case) -> Iterator[Claim]:
    for fix in case.once(seen_delays):
        seen = f"The true state first answers an action {fix.steps} steps late"
        if fix.component is Component.PERCEPTION:
            seen = f"An action shows in the observations {fix.steps} steps after it shows in the true state"
        yield Claim(fix.check, Verdict.ESTABLISHED, f"{seen}.")
        if (support := fix.support(case)) and support.established and support.restores:
            unit = f"of the error in {support.measure} is removed by allowing for that"
            summary = f"{seen}, and the model does not allow for that delay."
            yield Claim("unmodelled-delay", Verdict.ESTABLISHED, summary, fix.component, support.removed, unit)


CHECK = Check(
    "delay",
    lambda case: Section("", claims=list(_claims(case))),
    (Need.ENVIRONMENT, Need.STATES),
    weights={
        ActionDelay.check: Weight(Topic.IMAGINATION),
        SensorDelay.check: Weight(Topic.LATENT),
        **mistakes(Topic.FACT, "unmodelled-delay", decisive=True),
    },
)
