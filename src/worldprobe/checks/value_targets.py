"""Mistakes in the targets that a value head was trained on, read from where it departs from its own backups."""

from collections.abc import Iterator

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.backups import NEAR_THE_END, steps_to_the_end
from worldprobe.evidence.case import FITTING, Case, Need
from worldprobe.evidence.readings import correlation
from worldprobe.results.sections import Claim, Section

_DISCOUNTS = 1 - 10 ** np.arange(-3, 0.01, 0.05)
_LEAST_DISCOUNT = 0.3
_NEARLY_ALL = 0.97
_FEWEST_EPISODES = 5


def _other_discount(case: Case) -> Claim | None:
    backups, own = case.backups, case.subject.gamma
    if own == 1:  # none was declared, and the head may be a cost for the last step alone
        return None
    best = float(min(_DISCOUNTS, key=backups.error))
    rivals = min(backups.error(own), backups.least_error_by_a_gain(own))
    reach = (1 - best) / max(1 - own, 1e-3)
    if backups.error(best) > min(thresholds.CURVE_FITS, rivals / thresholds.BETTER_FIT):
        return None
    if 1 / thresholds.VALUE_SCALE < reach < thresholds.VALUE_SCALE or best < _LEAST_DISCOUNT:
        return None
    rounded = 1 - float(f"{1 - best:.1g}")
    summary = f"The value head was trained with a discount of about {rounded:g}, but plans are scored with {own:.3g}."
    if best > own:
        part = Component.PLANNER if case.subject.acts else None
        return Claim("low-discount", Verdict.ESTABLISHED, f"{summary} Use the value's.", part)
    remedy = "Check its discount, and that time limits were not taken for endings."
    return Claim("value-targets", Verdict.ESTABLISHED, f"{summary} {remedy}")


def _is_one_reward(case: Case) -> bool:
    """Whether the value is about one step's reward, although plans are scored as if it looked far beyond."""
    backups = case.backups
    # Some action's reward, whichever that is.
    low, high = backups.rewards.min(1), backups.rewards.max(1)
    beyond = np.abs(backups.values - np.clip(backups.values, low, high)).mean()
    close = (
        beyond < thresholds.REWARD * backups.usual_reward
        and correlation(backups.values, low + high) > thresholds.OPPOSED_REWARD
    )
    falls_short = backups.error(case.subject.gamma) > thresholds.CURVE_FITS  # in a task of one step it is right
    return bool(close and falls_short and 1 > case.subject.gamma > 1 - 1 / thresholds.VALUE_LEVEL)


def _stands_out(case: Case, gaps: Array, among: Array, others: Array) -> bool:
    """Whether most episodes have a large relative gap among some of the states, and hardly any other state has.

    The gaps are computed in the model, so they have no sampling error of their own.
    """
    episodes = case.data.episode[case.backups.rows]
    met, hit = (len(np.unique(episodes[rows])) for rows in (among, among & (gaps > thresholds.BACKUP_GAP)))
    if hit < max(_FEWEST_EPISODES, met / 2) or not others.any():
        return False
    return bool(np.quantile(np.abs(gaps[others]), _NEARLY_ALL) < thresholds.BACKUP_GAP)


def _misplaced(case: Case) -> Iterator[str]:
    backups, data = case.backups, case.data
    if _is_one_reward(case):
        yield (
            "The value is only one step's reward, so it sees nothing beyond the plan. "
            "Look for a running cost in the terminal cost's place, or for targets that lack their bootstrap."
        )
        return
    targets = backups.targets(case.subject.gamma)
    low = (targets - backups.values) / np.maximum(np.abs([targets, backups.values]).max(0), backups.usual_reward)
    left = steps_to_the_end(data)[backups.rows]
    last, near = backups.going_on.max(1) < 0.5, (left > 1) & (left <= NEAR_THE_END)
    if _stands_out(case, -low * np.sign(backups.values), last, ~last):
        yield (
            "The value head counts on reward after the episode has ended, as when termination is taken for "
            "truncation. Bootstrap only from steps that go on, and retrain it."
        )
    elif _stands_out(case, low, near, left > NEAR_THE_END):
        yield (
            "The value head is too low away from the ending: a few steps before it, the value falls short of the "
            "next step's, as when a later step's terminated flag cuts the target. "
            "Use each step's own flag, and retrain it."
        )
    elif case.own is not None:
        own = data.episode[backups.rows] < len(case.own)
        # Any head agrees with its targets where there is nothing left to earn or lose.
        tested = own.any() and np.median(np.abs(backups.values[own])) > backups.usual_reward
        if tested and _stands_out(case, np.abs(low), ~own, own) and np.abs(low[~own]).mean() > thresholds.BACKUP_GAP:
            yield (
                "The value head is wrong where the agent does not go: it agrees with its own targets on the agent's "
                "episodes, and not on exploratory ones. Train it on wider data."
            )


def _measure(case: Case) -> Section:
    if found := _other_discount(case):
        return Section("", claims=[found])
    return Section("", claims=[Claim("value-targets", Verdict.ESTABLISHED, words) for words in _misplaced(case)])


CHECK = Check(
    "value targets",
    _measure,
    (Need.VALUE_HEAD, Need.REWARD_HEAD, *FITTING),
    weights=mistakes(Topic.VALUE, "value-targets") | mistakes(Topic.CHOICE, "low-discount"),
)
