"""Whether one kind of object is moved rightly. Among large things, a small one hardly shows in the pixels' error."""

from typing import NamedTuple

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.evidence.footage import DECODED, EARLIER, MODEL, Footage
from worldprobe.evidence.motion import linear_forecast

_OUTLIER = 3.0
"""No object counts for more than this many large squared steps, or the few that a larger one crosses would decide."""


class ObjectMotion(NamedTuple):
    """Squared displacements over one step, summed over each start's objects.

    Attributes:
        avoidable: The model's error, less that of a linear forecast from the last displacement and the action.
        both: The product of the real and the imagined displacement.
    """

    avoidable: Array
    real: Array
    own: Array
    both: Array


def object_motion(footage: Footage, kind: Array, remembers: bool) -> ObjectMotion:
    """`kind` is a mask over the footage's objects. Unless it `remembers`, the forecast has only the action."""
    starts, numbers = np.nonzero(kind)
    reach = max(footage.camera.shape) / 4  # beyond that, something else has crossed the object's place
    real, before, halves = (
        np.clip(footage.values["displacement", name][:, 0], -reach, reach) for name in (DECODED, EARLIER, MODEL)
    )
    real, first, second = real[starts, numbers], halves[starts, 0, numbers], halves[starts, -1, numbers]
    motion = footage.motions[1]
    inputs = np.hstack([before[starts, numbers] * remembers, motion.actions[starts]])
    forecast = linear_forecast(inputs, real, motion.fold[starts])
    # Crossing two halves of the draws leaves a stochastic model's own noise out.
    avoidable = (real - first) * (real - second) - (real - forecast) ** 2
    products = avoidable, real**2, first * second, real * (first + second) / 2
    most = _OUTLIER * np.quantile((real**2).sum(1), 0.8)
    return ObjectMotion(*(np.bincount(starts, np.clip(one.sum(1), -most, most), len(kind)) for one in products))
