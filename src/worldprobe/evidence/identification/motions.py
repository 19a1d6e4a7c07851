"""The motion that would tell two sets of values apart, where the logs do not."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from worldprobe.core import thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError
from worldprobe.evidence.experience import sample_rows
from worldprobe.evidence.identification.tracking import Tracker, Values
from worldprobe.results.sections import show

_ROWS = 256
_WIDER = (3, 10)


class _Trial(NamedTuple):
    """Other values for one variable. Those of a lower `rank` ask less of the user."""

    rank: float
    words: str
    values: Array


def _trials(name: str, values: Array, rng: np.random.Generator) -> Iterator[_Trial]:
    low, high = float(values.min()), float(values.max())
    reach = max(-low, high)
    logged = f"the logs keep it from {show(low, 2)} to {show(high, 2)}"
    yield _Trial(0, f"{name} varied independently of the rest, as by a random input", rng.permutation(values))
    if low * high > -0.1 * reach**2 and reach:
        yield _Trial(1, f"{name} in both directions ({logged})", values * rng.choice([-1, 1], len(values)))
    yield _Trial(1, f"{name} often as small as {reach / 10:.2g}", values * 10 ** rng.uniform(-1.5, 0, len(values)))
    for rank, factor in enumerate(_WIDER, 2):
        limit = factor * (reach or 1 / _WIDER[0])
        yield _Trial(
            rank, f"{name} of up to about {show(limit, 2)} ({logged})", rng.uniform(-limit, limit, len(values))
        )


def separating_motion(tracker: Tracker, first: Values, second: Values) -> str | None:
    """The least change of motion under which two models differ. Empty if none does, and None if unknown."""
    if not tracker.can_restart:
        return None
    rng, data = tracker.streams.generator("motions"), tracker.windows.data
    rows = sample_rows(np.arange(len(tracker.flat_actions)), _ROWS, rng)
    states, actions = tracker.before.reshape(-1, len(tracker.names))[rows], tracker.flat_actions[rows]

    singly = [{**first, name: second[name]} for name in first if first[name] != second[name]]

    def uncancelled(at: Array, sent: Array) -> float:
        """How far the models differ, against the most that one of the changes between them does alone."""
        try:
            one, *others = (tracker.step(values, at, sent) for values in (first, second, *singly))
        except InputError:  # the user's code may refuse a state that the logs never reach
            return 0.0
        left, *alone = (np.nanmean(np.abs(tracker.gap(one, other) / tracker.change)) for other in others)
        return float(np.nan_to_num(left / (max(alone) + 1e-300)))

    found = []
    for channel, name in enumerate(tracker.names):
        for trial in _trials(name, states[:, channel], rng):
            moved = states.copy()
            moved[:, channel] = trial.values
            found.append((trial, uncancelled(moved, actions)))
    for channel, name in enumerate(data.action_names if actions.dtype.kind == "f" else ()):
        for trial in _trials(name, actions[:, channel], rng):
            moved = actions.copy()
            moved[:, channel] = trial.values
            # An action can be commanded, so it comes before a state.
            found.append((trial._replace(rank=trial.rank - 0.5), uncancelled(states, moved)))
    least = max(thresholds.SAME_EFFECT_NEARLY, 3 * uncancelled(states, actions))
    for bar in (max(least, thresholds.SEPARATES), least):
        if enough := [(trial.rank, -share, trial.words) for trial, share in found if share > bar]:
            return min(enough)[2]
    return "" if max(share for _, share in found) < thresholds.SAME_EFFECT_NEARLY else None
