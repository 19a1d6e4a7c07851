"""Does the reward head jump where an angle goes round, although the real reward does not?"""

import math
from collections.abc import Iterator

import numpy as np

from worldprobe.checks.base import Check, Topic, mistakes
from worldprobe.core import angles, nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.verdicts import Verdict
from worldprobe.evidence.case import FITTING, Case, Need
from worldprobe.evidence.experience import MOST_CHANNELS, sample_rows
from worldprobe.evidence.readings import read_head
from worldprobe.results.sections import Claim, Section

_MOST_ROWS = 8000
_FEWEST_JUMPS = 10
_PLACES = np.linspace(-math.pi, math.pi, 120, endpoint=False)


def _angles(data: Episodes) -> Iterator[tuple[str, Array]]:
    """Each angle at every frame, in radians: the channels that wrap, and the pairs that are a cosine and a sine."""
    values, names = nests.flatten(data.observations), data.observation_names
    for channel, period in enumerate(angles.periods(data)):
        if period:
            yield names[channel], values[:, channel] * 2 * math.pi / period
    sample = values[:: 1 + len(values) // 200]
    circles = np.abs(np.hypot(sample[:, :, None], sample[:, None]) - 1).mean(0) < thresholds.UNIT_LENGTH
    for first, second in np.argwhere(np.triu(circles, 1)):
        if min(sample[:, first].std(), sample[:, second].std()) > 10 * thresholds.UNIT_LENGTH:
            yield f"atan2({names[second]}, {names[first]})", np.arctan2(values[:, second], values[:, first])


def _crosses(before: Array, after: Array) -> Array:
    """`[steps, places]`: whether a step goes past each place on the circle, the short way round."""
    start, moved = ((gap + math.pi) % (2 * math.pi) - math.pi for gap in (before[:, None] - _PLACES, after - before))
    return np.asarray(start * (start + moved[:, None]) <= 0)


def _measure(case: Case) -> Section:
    data = case.data
    if nests.width(data.observations) > MOST_CHANNELS or not (found := list(_angles(data))):
        return Section("")
    assert data.rewards is not None
    rows = sample_rows(np.flatnonzero(data.remaining > 1), _MOST_ROWS, case.streams.generator("seams"))
    latents = case.latents
    with case.running() as runtime:
        first, second = (read_head(runtime, "reward", latents, data, rows + step) for step in (0, 1))
    excess = np.abs(second - first) - 2 * np.abs(data.rewards[rows + 1] - data.rewards[rows])
    jumps = excess > max(data.rewards.std(), thresholds.JUMP * np.median(np.abs(second - first)))
    if len(np.unique(data.episode[rows[jumps]])) < _FEWEST_JUMPS:
        return Section("")
    # A head may read the state before a step, or the one after.
    for name, angle in found:
        for frames in (data.origin[rows], data.origin[rows] + 1):
            crosses = _crosses(angle[frames], angle[frames + 1])
            place = int(crosses[jumps].mean(0).argmax())
            if min(crosses[jumps, place].mean(), jumps[crosses[:, place]].mean()) > thresholds.AT_A_SEAM:
                summary = (
                    f"The reward treats an angle as if it did not wrap: it jumps where {name} passes "
                    f"{_PLACES[place]:.1f} radians, and the real one does not. Wrap the error of the angle."
                )
                return Section("", claims=[Claim("unwrapped-angle", Verdict.ESTABLISHED, summary)])
    return Section("")


CHECK = Check(
    "seams", _measure, (Need.REWARD_HEAD, Need.REWARDS, *FITTING), weights=mistakes(Topic.REWARD, "unwrapped-angle")
)
