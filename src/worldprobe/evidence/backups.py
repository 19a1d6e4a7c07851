"""A value head against one step of the model's own reward and dynamics, which no policy's habits can bias."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from worldprobe.core import nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array, to_host
from worldprobe.core.episodes import Episodes
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.engine.runtime import Runtime
from worldprobe.evidence.experience import sample_rows

NEAR_THE_END = 5
_STATES, _ACTIONS = 1500, 8
_TRIED_GAINS = 10 ** np.arange(-3, 3.01, 0.05)


def steps_to_the_end(data: Episodes) -> Array:
    """From each transition, itself included. It is infinite in an episode that does not terminate."""
    return np.where(np.array([item.ends_task for item in data])[data.episode], data.remaining, np.inf)


@dataclass(frozen=True, eq=False)
class Backups:
    """At the transitions `rows`: the value, and `[rows, actions]` of what each of a few actions leads to."""

    rows: Array
    values: Array
    rewards: Array
    going_on: Array
    later: Array

    @staticmethod
    def of(runtime: Runtime, data: Episodes, latents: Nest, space: Actions, streams: Streams) -> "Backups":
        rng = streams.generator("backups")
        endings = np.flatnonzero(steps_to_the_end(data) <= NEAR_THE_END)  # rare, and where targets go wrong
        rows = np.union1d(sample_rows(np.arange(len(data.step)), _STATES, rng), sample_rows(endings, _STATES // 5, rng))
        start, tried = nests.take(latents, data.origin[rows]), []
        # Stretched, so that the limits of a Box are tried often.
        draws = np.clip(1.5 * rng.random((_ACTIONS, len(rows), *space.shape)) - 0.25, 0, 1 - 1e-9)
        for action in map(runtime.put, (data.actions[rows], *space.from_uniform(draws))):
            following = runtime.predict(start, action)
            ended = to_host(runtime.head("done", following)) if "done" in runtime.parts else np.zeros(len(rows))
            reward, value = runtime.head("reward", start, action, following), runtime.head("value", following)
            tried.append((to_host(reward), 1 - ended, to_host(value)))
        rewards, going_on, later = np.nan_to_num(np.array(tried, np.float64).transpose(1, 2, 0))
        return Backups(
            rows, np.nan_to_num(to_host(runtime.head("value", start)).astype(np.float64)), rewards, going_on, later
        )

    def targets(self, discount: float, read: Callable[[Array], Array] = np.asarray) -> Array:
        """What the best of the actions earns, with the later value as `read` makes it."""
        return np.asarray((self.rewards + discount * self.going_on * read(self.later)).max(1))

    @property
    def usual_reward(self) -> float:
        return float(np.abs(self.rewards).mean()) + 1e-300

    def error(self, discount: float, read: Callable[[Array], Array] = np.asarray) -> float:
        """The mean gap between value and target, in usual rewards. A value of nothing has about 1."""
        gaps = np.abs(self.targets(discount, read) - read(self.values))
        return float(np.nan_to_num(gaps.mean() / self.usual_reward, nan=np.inf))

    def least_error_by_a_gain(self, discount: float) -> float:
        return min(self.error(discount, gain.__mul__) for gain in _TRIED_GAINS)

    def implied_reward(self, discount: float, read: Callable[[Array], Array] = np.asarray) -> float:
        """The reward a step that the value's level stands for, in usual rewards."""
        return float((1 - discount) * np.abs(read(self.values)).mean() / self.usual_reward)
