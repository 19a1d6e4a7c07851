"""Is a simple edit to the policy's actions all that it lacks, inside its own model?"""

from worldprobe.checks.base import Check, Topic, Weight
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.case import Case
from worldprobe.repairs.base import Names
from worldprobe.repairs.policies import NEEDS, PolicyOutput, mended_in_the_model
from worldprobe.results.sections import Claim, Section, clause


def _measure(case: Case) -> Section:
    if (fix := case.once(mended_in_the_model)) is None:
        return Section("")
    summary = f"Inside the model, it looks as if {clause(fix.words(Names.of(case))[0])}."
    return Section("", claims=[Claim(fix.check, Verdict.ESTABLISHED, summary)])


CHECK = Check("policy outputs", _measure, NEEDS, weights={PolicyOutput.check: Weight(Topic.HABIT)})
