"""The training logs against the environment's own episodes: their channels, repeated rows, and endings."""

from collections.abc import Iterator

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.verdicts import Component, Verdict
from worldprobe.evidence.agreement import Halves
from worldprobe.evidence.case import Case, Need
from worldprobe.evidence.experience import MOST_CHANNELS
from worldprobe.readers import leaps
from worldprobe.readers.resets import find_unmarked_resets
from worldprobe.results.sections import Claim, Section, listed

_MOST_ROWS = 2000
_FEWEST_EPISODES = 5
_RARE = 0.03


def _steps(episodes: Episodes) -> tuple[Array, Array, Array]:
    """Some transitions, with the flat observation before and after each."""
    most = _MOST_ROWS if nests.width(episodes.observations) <= MOST_CHANNELS else _MOST_ROWS // 10
    rows = np.random.default_rng(0).permutation(len(episodes.step))[:most]
    before, after = (nests.flatten(nests.take(episodes.observations, episodes.origin[rows] + step)) for step in (0, 1))
    return rows, before, after


def _frozen(episodes: Episodes) -> float:
    """The share of the steps with a new action at which the whole observation stays exactly as it was."""
    rows, before, after = _steps(episodes)
    acted = (nests.flatten(episodes.actions[rows]) != nests.flatten(episodes.actions[rows - 1])).any(1)
    return float((before == after).all(1)[acted].mean()) if acted.any() else 0.0


def _catches_up(logs: Episodes, live: Episodes) -> bool:
    """A log that froze then jumps to where the system has got to. A system that rested sets off slowly."""
    rows, before, after = _steps(logs)
    earlier = nests.flatten(nests.take(logs.observations, logs.origin[rows] - 1))
    thaws = (logs.step[rows] > 0) & (earlier == before).all(1) & (before != after).any(1)
    _, start, end = _steps(live)
    scale = np.abs(end - start).mean(0) + 1e-30 if start.shape[1] <= MOST_CHANNELS else 1.0
    jumps, usual = (np.abs(steps / scale).mean(1) for steps in ((after - before)[thaws], end - start))
    return bool(thaws.any() and np.median(jumps) > np.median(usual))


def _time_limits_end(logs: Episodes, live: Episodes) -> bool:
    """Whether the logs flag a termination at the length at which the environment only truncates."""
    limit = live.lengths.max()
    truncated = [item.terminated is False for item in live if len(item) == limit]
    flagged = [bool(item.terminated) for item in logs if len(item) + item.cut_short == limit]
    return min(sum(truncated), len(flagged)) >= _FEWEST_EPISODES and all(flagged)


def _resets(episodes: Episodes) -> Array:
    """The transitions that look like resets."""
    (values,) = leaps.signals(nests.take(episodes.observations, episodes.origin))
    return find_unmarked_resets(values, nests.flatten(episodes.actions), episodes.step == 0)


def _span_resets(logs: Episodes, live: Episodes) -> int:
    """How many logged transitions look like resets, if most episodes have one and next to no live episode has."""
    rows, control = _resets(logs), _resets(live)
    common = len(rows) >= _FEWEST_EPISODES and len(np.unique(logs.episode[rows])) > len(logs) / 2
    return len(rows) if common and len(control) < _RARE * len(live) else 0


def _misrecorded_actions(logs: Episodes, live: Episodes) -> str | None:
    """Columns that cannot be what was commanded. A controller may follow a channel, but does not copy it exactly."""
    if logs.action_space.discrete or nests.width(logs.observations) > MOST_CHANNELS:
        return None
    rows, before, _ = _steps(logs)
    actions, names = logs.actions[rows], np.array(logs.action_names)
    if (constant := (np.ptp(logs.actions, axis=0) == 0) & (np.ptp(live.actions, axis=0) > 0)).any():
        return f"{listed(names[constant].tolist())} stayed constant, so no model can learn the effect"
    # An observation may hold the action that led to it, so only the one before the action counts.
    copies = (
        np.isclose(actions[:, :, None], before[:, None], rtol=1e-5, atol=0)
        & (actions != logs.actions[rows - 1])[..., None]
    )
    if (copies.mean(0) > thresholds.FROZEN).any(1).all():
        return "the actions are copies of observation channels, and not the commands"
    return None


def _unlike(logs: Episodes, live: Episodes) -> dict[str, str]:
    """The channels whose size or place differs by more than another policy's would, each with both ranges."""
    ranges, steps = [], []
    for _, before, after in map(_steps, (logs, live)):
        if before.shape[1] > MOST_CHANNELS:  # as for a picture, whose pixels share their units
            before, after = before.reshape(-1, 1), after.reshape(-1, 1)
        ranges.append(np.quantile(before, [0.001, 0.999], axis=0))
        steps.append(np.abs(after - before).mean(0))
    logged, seen = ranges
    ratios = np.log(
        [(np.ptp(logged, axis=0) + 1e-30) / (np.ptp(seen, axis=0) + 1e-30), (steps[0] + 1e-30) / (steps[1] + 1e-30)]
    )
    rescaled = (np.abs(ratios) > np.log(thresholds.OTHER_UNITS)).all(0) & (ratios.prod(0) > 0)
    # Logs that only keep to one corner of the live range have a small range too, but values of the usual size.
    sizes = (np.abs(logged).max(0) + 1e-30) / (np.abs(seen).max(0) + 1e-30)
    rescaled &= (np.abs(np.log(sizes)) > np.log(thresholds.OTHER_UNITS) / 2) | (steps[0] == 0)
    apart = (logged[0] > seen[1]) | (logged[1] < seen[0])
    names = live.observation_names if len(apart) == len(live.observation_names) else ["the observation"]
    return {
        names[c]: "from {:.3g} to {:.3g} in the logs, and from {:.3g} to {:.3g} live".format(*logged[:, c], *seen[:, c])
        for c in np.flatnonzero(rescaled | apart)
    }


def _other_channels(case: Case, logs: Episodes) -> list[str]:
    """Exploration strays far, so a channel must differ from the agent's own first steps too."""
    unlike = _unlike(logs, case.explored)
    also = _unlike(logs, case.ordinary[: len(case.own)]) if case.own else unlike
    return [f"{name} runs {ranges}" for name, ranges in unlike.items() if name in also]


def _at_home_in(case: Case, logs: Episodes) -> bool:
    """Whether the model fits the logs far better than live episodes. If not, the logs are only stored differently."""
    with case.running() as runtime:
        home = Halves.of(runtime, logs, case.seed("training logs"), case.delays)
    if home is None or case.halves is None:
        return False
    errors = [dict(zip(half.held.measures, half.held.intact.errors, strict=True)) for half in (home, case.halves)]
    ratios = [errors[1][measure] / error for measure, error in errors[0].items() if measure in errors[1]]
    return max(ratios, default=0) > thresholds.BEYOND_CONTROL and min(ratios) > 1 / thresholds.BEYOND_CONTROL


def _claims(case: Case) -> Iterator[Claim]:
    logs, live = case.subject.logs, case.explored
    assert logs is not None
    if nests.layout(logs.observations) != nests.layout(live.observations):
        return
    frozen = _frozen(logs)
    if frozen > thresholds.FROZEN + thresholds.BEYOND_CONTROL * _frozen(case.data) and _catches_up(logs, live):
        summary = (
            f"At {frozen:.0%} of logged steps the observation repeats the one before exactly, and in the environment "
            "it does not. Copy each observation as it is logged, and retrain."
        )
        yield Claim("frozen-observations", Verdict.ESTABLISHED, summary, Component.DATA)
    elif count := _span_resets(logs, live):
        summary = (
            f"The logs run across resets: {count} transitions leap as none does within a live episode. "
            "End an episode at each reset, and retrain."
        )
        yield Claim("joined-episodes", Verdict.ESTABLISHED, summary, Component.DATA)
    elif words := _misrecorded_actions(logs, live):
        summary = f"In the training logs, {words}. Log what is really sent, vary it, and retrain."
        yield Claim("logged-actions", Verdict.ESTABLISHED, summary, Component.DATA)
    elif _time_limits_end(logs, live):
        summary = (
            "The logs mix termination and truncation: they flag each time limit as the end of the task. "
            "Log terminated and truncated apart, and retrain."
        )
        yield Claim("time-limit-flags", Verdict.ESTABLISHED, summary)  # it can harm only the value
    elif unlike := _other_channels(case, logs):
        summary = f"Training channels differ from the live ones: {listed(unlike, 2)}. Make them agree."
        yield Claim("other-channels", Verdict.ESTABLISHED, summary, Component.DATA if _at_home_in(case, logs) else None)


CHECK = Check(
    "training logs",
    lambda case: Section("", claims=list(_claims(case))),
    (Need.LOGS, Need.ENVIRONMENT),
    weights={
        **mistakes(Topic.DATA, "frozen-observations", "joined-episodes", decisive=True),
        **mistakes(Topic.DATA, "logged-actions"),
        **mistakes(Topic.VALUE, "time-limit-flags"),
        **mistakes(Topic.COVERAGE, "other-channels"),
    },
    again=False,
)
