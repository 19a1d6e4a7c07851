"""Do the observations stop changing, for the rest of an episode or between updates, while the true state goes on?"""

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import nests, stats, thresholds
from worldprobe.core.episodes import Episode, Episodes
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.case import Case, Need
from worldprobe.results.sections import Claim, Section

_MOST_EPISODES = 50
_FEWEST_UPDATES = 30


def _stall(episode: Episode) -> int | None:
    """The step from which the observation stays as it is, if that is early and most of the state keeps its pace."""
    assert episode.states is not None
    changes = np.flatnonzero(np.diff(nests.flatten(episode.observations), axis=0).any(1))
    first = int(changes[-1]) + 1 if len(changes) else 0
    if not 0 < first <= (1 - thresholds.STALLED) * len(episode):
        return None
    pace = np.abs(np.diff(episode.states, axis=0))
    goes_on = pace[first:].mean(0) > thresholds.STALLED * pace[:first].mean(0)
    return first if goes_on.mean() > 0.5 else None


def _update_period(episodes: Episodes) -> int:
    """The steps from one new observation to the next, if that is regular and the state moves in between."""
    gaps, moving = list[int](), list[bool]()
    for episode in episodes:
        assert episode.states is not None
        changed = np.diff(nests.flatten(episode.observations), axis=0).any(1)
        gaps += np.diff(np.flatnonzero(changed)).tolist()
        moving += [bool(change.any()) for change in np.diff(episode.states, axis=0)[~changed]]
    period = int(np.median(gaps)) if len(gaps) >= _FEWEST_UPDATES else 1
    regular = period > 1 and min(np.mean(np.equal(gaps, period)), np.mean(moving)) > thresholds.REGULAR
    return period if regular else 1


def _measure(case: Case) -> Section:
    episodes, stalls = case.explored[:_MOST_EPISODES], {}
    if (period := _update_period(episodes)) > 1:
        summary = (
            f"The observations are stale: they are updated only at every {period} steps, and repeat in between while "
            "the true state goes on changing. Read the sensors at each step, or predict through the gaps."
        )
        return Section("", claims=[Claim("slow-sensors", Verdict.ESTABLISHED, summary)])
    for episode in episodes:
        if (step := _stall(episode)) is not None:
            # A sensor at its limit, or with nothing in view, gives the same few readings. Each counts once.
            stalls[nests.flatten(nests.take(episode.observations, np.s_[-1:])).tobytes()] = step
    steps = list(stalls.values())
    share = stats.rate(len(steps), len(episodes), case.alpha)
    if share.low <= thresholds.STALLED:
        return Section("")
    summary = (
        f"The observations freeze: from about step {np.median(steps):.0f} they repeat exactly, while the true state "
        "goes on changing. Look for a stream that stalls, or a buffer that is not refreshed."
    )
    claim = Claim("stalled-sensors", Verdict.ESTABLISHED, summary, Component.PERCEPTION, share, "of episodes")
    return Section("", claims=[claim])


CHECK = Check(
    "stalled sensors",
    _measure,
    (Need.ENVIRONMENT, Need.STATES),
    weights=mistakes(Topic.LATENT, "stalled-sensors", decisive=True) | mistakes(Topic.LATENT, "slow-sensors"),
    again=False,
)
