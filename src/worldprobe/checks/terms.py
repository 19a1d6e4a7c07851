"""Is the error of `predict`, or of the reward, that of one or two wrong terms?"""

from collections.abc import Iterator

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence import wrong_terms
from worldprobe.evidence.case import FITTING, Case
from worldprobe.repairs.base import Names
from worldprobe.repairs.terms import centred, equation_fault, reward_fault
from worldprobe.results.sections import Claim, Section


def _claims(case: Case) -> Iterator[Claim]:
    """An encoder that misreads a channel leaves such terms too, so other evidence must place the fault."""
    searches = (
        ("wrong-equation", wrong_terms.in_predict, equation_fault),
        ("wrong-cost", wrong_terms.in_reward, reward_fault),
    )
    names = centred(Names.of(case), case.data.action_space.middle)
    for name, search, fault in searches:
        if found := case.once(search):
            summary = f"{fault(found.terms, names)} On held-out steps that is {found.removed:.0%} of the error."
            yield Claim(name, Verdict.ESTABLISHED, summary)


CHECK = Check(
    "terms",
    lambda case: Section("", claims=list(_claims(case))),
    FITTING,
    weights=mistakes(Topic.IMAGINATION, "wrong-equation") | mistakes(Topic.REWARD, "wrong-cost"),
)
