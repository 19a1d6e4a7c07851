"""How long a Gymnasium environment's episodes can last."""

import math
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym

from worldprobe.adapters.branching import layers
from worldprobe.adapters.luck import emulator_of
from worldprobe.core.environments import DmEnv
from worldprobe.core.errors import UserCodeError
from worldprobe.core.worlds import LONGEST_EPISODE

_LONGEST_LIMIT = 10 * LONGEST_EPISODE


def _limits(env: Any) -> list[tuple[Any, int]]:
    return [(layer, layer._max_episode_steps) for layer in layers(env) if isinstance(layer, gym.wrappers.TimeLimit)]


def declared_limit(env: Any) -> int | None:
    """The tightest `TimeLimit`, or an emulator's. Under an action repeat it counts inner steps, and is only a bound."""
    limits = [limit for _, limit in _limits(env)]
    if (emulator := emulator_of(env)) and (frames := emulator.getInt("max_num_frames_per_episode")):
        skipped = vars(env.unwrapped).get("_frameskip")
        limits.append(-(-frames // (skipped if isinstance(skipped, int) else 1)))
    if isinstance(env, DmEnv) and (limit := getattr(env.inner, "_step_limit", math.inf)) < math.inf:
        limits.append(math.ceil(limit))
    return min(limits, default=None)


def observed_limit(step: Callable[[], tuple[bool, bool]]) -> int | None:
    """A bound on episodes, for an environment that ends them by a count of its own. None if it never does.

    `step` advances a new episode, and says whether it has terminated and whether it is truncated.
    """
    failed_early = False
    with warnings.catch_warnings(action="ignore"):
        for steps in range(1, _LONGEST_LIMIT + 1):
            try:
                terminated, truncated = step()
            except UserCodeError:
                if not failed_early:
                    raise
                return None
            if truncated or (terminated and not failed_early and steps > LONGEST_EPISODE):
                return max(LONGEST_EPISODE, 2 * steps)  # other episodes may be given longer
            # Doing nothing may end the task early. Its count of steps usually goes on.
            failed_early |= terminated
    return None


@contextmanager
def lifted(env: Any) -> Iterator[Callable[[], bool]]:
    """Within the block no `TimeLimit` stops the environment. The function says whether one would have."""
    limits = _limits(env)
    for layer, _ in limits:
        layer._max_episode_steps = sys.maxsize
    try:
        yield lambda: any((layer._elapsed_steps or 0) >= limit for layer, limit in limits)
    finally:
        for layer, limit in limits:
            layer._max_episode_steps = limit
