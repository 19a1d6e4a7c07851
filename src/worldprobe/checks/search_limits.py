"""Why another way of planning gains: is the planner short of horizon, or of candidates?

Both are told inside the planner's own model, from plain searches at its own horizon: a strong one, and one that
scores as many plans as it does.
"""

from dataclasses import replace

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import stats, thresholds
from worldprobe.core.planners import CEM, RandomShooting
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.case import PLANNING, Case, Need
from worldprobe.evidence.conduct import Slip
from worldprobe.evidence.dreams import mostly_gains
from worldprobe.repairs.planners import PlannerFix
from worldprobe.results.sections import Claim, Section, counted

CLAIM_NAME = "search-limit"
_STRONG_SAMPLES, _STRONG_ITERATIONS = 32, 3
_FEWEST_TO_REFINE = 16


def _limit(case: Case, fix: PlannerFix) -> str | None:
    subject, dreams = case.subject, case.dreams
    conduct, horizon = dreams.conduct, subject.horizon
    if (account := conduct.explained) is None or account.slip is not Slip.NONE or conduct.too_hot or conduct.minimises:
        return None
    budget, scored = conduct.budget, account.choice.plans.shape[1]
    if scored < horizon:
        return f"The planner scores plans of {counted(scored, 'step')}, although its horizon is {horizon}."
    strong = CEM(horizon, _STRONG_SAMPLES, subject.gamma, iterations=_STRONG_ITERATIONS)
    rivals = [fix.apply(subject), replace(subject, planner=strong)]
    few = budget * 2 <= _STRONG_SAMPLES * _STRONG_ITERATIONS
    if few and budget >= _FEWEST_TO_REFINE:
        rivals.append(replace(subject, planner=replace(strong, samples=budget // 2, iterations=2)))
    elif few:
        rivals.append(replace(subject, planner=RandomShooting(horizon, budget, subject.gamma)))
    with case.dreaming() as dreamer:
        earned = stats.worst_for_missing(
            np.stack([dreams.agent, *(dreamer.earned(one, dreams.steps) for one in rivals)])
        )
    by_fix, by_search, *by_budget = (earned[1:] - earned[0]).mean(1)
    if not mostly_gains(earned[1], earned[0]):
        return None
    far_sighted = subject.model.has("value") or subject.gamma**horizon < thresholds.SHORT_SIGHTED
    if fix.looks_beyond(subject) and by_search < thresholds.LEFT_OF_A_GAP * by_fix and not far_sighted:
        return (
            f"The planner's horizon of {counted(horizon, 'step')} is too short, and no value head sees beyond it: "
            "inside its own model, more search at that horizon gains little."
        )
    enough = by_search > (1 - thresholds.LEFT_OF_A_GAP) * by_fix
    if few and enough and by_budget[0] < thresholds.LEFT_OF_A_GAP * by_search:
        return (
            f"The planner's search is starved: it scores too few plans, {budget} for each decision. Inside its own "
            "model, a plain search does no better with so few, and far better with more."
        )
    return None


def check_of(fix: PlannerFix) -> Check:
    """It is run once `fix` is confirmed to gain much."""

    def measure(case: Case) -> Section:
        words = _limit(case, fix)
        return Section("", claims=[Claim(CLAIM_NAME, Verdict.ESTABLISHED, words)] if words else [])

    return Check("search limits", measure, (*PLANNING, Need.OWN_EPISODES), weights=mistakes(Topic.SETTING, CLAIM_NAME))
