"""The actions that the model would have needed, to predict what really happened."""

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array
from worldprobe.evidence.agreement import Windows

_ROUNDS = 3
_NUDGE = 0.02
_DAMPING = 1e-3


def effective_actions(windows: Windows) -> tuple[Array, Array, Array]:
    """For each real step: the Box action sent, the one that fits best, and the flat latent that followed.

    It is Gauss-Newton on each step's own action. It says nothing for a latent that was never trained to match.
    """
    runtime, radius = windows.runtime, windows.data.action_space.radius
    before, sent, after = windows.transitions()
    real = nests.flatten(after)
    scale = (real - nests.flatten(before)).std(0)
    scale = np.maximum(scale, 0.1 * np.median(scale)) + 1e-300

    def missed(actions: Array) -> Array:
        runtime.seed(windows.streams, "effective actions")
        following = nests.flatten(runtime.predict(before, runtime.put(actions.astype(sent.dtype))))
        return np.nan_to_num((real - following) / scale, posinf=0, neginf=0)

    actions, motors = sent.astype(np.float64), np.eye(len(radius))
    for _ in range(_ROUNDS):
        here = missed(actions)
        slopes = np.stack([(here - missed(actions + _NUDGE * radius * motor)) / _NUDGE for motor in motors], 2)
        curvature = slopes.swapaxes(1, 2) @ slopes
        curvature += (_DAMPING * np.trace(curvature.mean(0)) / len(radius) + 1e-12) * motors
        step = np.linalg.solve(curvature, slopes.swapaxes(1, 2) @ here[..., None])[..., 0]
        actions = actions + radius * np.clip(step, -2, 2)
    return sent, actions, real
