"""Action spaces, reduced to what planners and instruments need."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

from worldprobe.core import arrays
from worldprobe.core.arrays import Array, OnDevice, Tensor
from worldprobe.core.errors import InputError


@dataclass(frozen=True, eq=False)
class Actions:
    """Bounds, both included: floats `[A]` for a Box, integers `[A]` for a MultiDiscrete space, and scalars if Discrete.

    `clip`, `from_uniform` and `one_hot` take any library's arrays, and leave them on their device.
    """

    low: Array
    high: Array

    @staticmethod
    def of(space: Any) -> "Actions":
        if isinstance(space, gym.spaces.Discrete):
            return Actions(np.array(space.start, np.int64), np.array(space.start + space.n - 1, np.int64))
        if isinstance(space, gym.spaces.MultiDiscrete):
            first = space.start.astype(np.int64).reshape(-1)
            return Actions(first, first + space.nvec.astype(np.int64).reshape(-1) - 1)
        if not isinstance(space, gym.spaces.Box) or not np.issubdtype(space.low.dtype, np.floating):
            raise InputError(
                f"The action space is {space}. "
                "Wrap the environment so that it is a float Box, a Discrete or a MultiDiscrete."
            )
        if not space.is_bounded():
            raise InputError(
                f"The action space {space} is unbounded, so actions cannot be sampled. "
                "Pass the real limits as Subject(action_space=gym.spaces.Box(low, high))."
            )
        return Actions(space.low.reshape(-1), space.high.reshape(-1))

    def as_space(self) -> Any:
        if self.multi_discrete:
            return gym.spaces.MultiDiscrete(self.high - self.low + 1, start=self.low)
        if self.discrete:
            return gym.spaces.Discrete(self.choices, start=int(self.low))
        return gym.spaces.Box(self.low, self.high, dtype=self.low.dtype.type)

    @property
    def discrete(self) -> bool:
        """Whether actions are labels: one, or several."""
        return self.low.ndim == 0 or self.low.dtype.kind == "i"

    @property
    def multi_discrete(self) -> bool:
        return self.discrete and self.low.ndim > 0

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    @property
    def choices(self) -> int:
        """How many actions a Discrete space has, or the largest component of a MultiDiscrete one."""
        return int(np.max(self.high - self.low)) + 1

    @property
    def radius(self) -> Array:
        return (self.high - self.low) / 2

    @property
    def middle(self) -> float:
        """Of a Discrete space's labels; 0 for any other."""
        return 0.0 if self.low.ndim else float(self.low + self.high) / 2

    @cached_property
    def idle(self) -> Array:
        """The do-nothing action: zero, or the nearest to it."""
        return self.clip(np.zeros(self.shape))

    @cached_property
    def _bounds(self) -> tuple[OnDevice, OnDevice]:
        """One pair for all channels where they agree: NumPy broadcasts over a short last axis ten times slower."""
        shared = self.low.size > 1 and np.ptp(self.low) == np.ptp(self.high) == 0
        low, high = (self.low[:1], self.high[:1]) if shared else (self.low, self.high)
        return OnDevice(low), OnDevice(high)

    def bounds(self, neighbour: Tensor) -> tuple[Tensor, Tensor]:
        """`low` and `high`, to broadcast against `neighbour`: on its device, and in its number type."""
        low, high = self._bounds
        return low.like(neighbour), high.like(neighbour)

    def _typed(self, actions: Tensor) -> Tensor:
        if isinstance(actions, np.ndarray | np.generic):
            return actions.astype(self.low.dtype, copy=False)
        return arrays.whole(actions) if self.discrete else actions

    def clip(self, actions: Tensor) -> Tensor:
        """The nearest valid actions. On the host they have the space's number type."""
        if not arrays.is_float(actions):
            actions = arrays.whole(actions) if self.discrete else 1.0 * actions
        return self._typed(arrays.namespace(actions).clip(actions, *self.bounds(actions)))

    def executed(self, wanted: Tensor) -> Tensor:
        """What an environment is sent for a batch of actions: each clipped, or idle if it is not finite."""
        library = arrays.namespace(wanted)
        finite = library.isfinite(wanted).all(1)[:, None] if self.shape else library.isfinite(wanted)
        return self.clip(library.where(finite, wanted, self.idle))

    def from_uniform(self, uniform: Tensor) -> Tensor:
        """Uniformly distributed actions from draws on [0, 1)."""
        low, high = self.bounds(uniform)
        if self.discrete:
            return self._typed(low) + arrays.whole(uniform * (high - low + 1))
        actions = uniform * (high - low)
        actions += low
        return self._typed(actions)

    def outside(self, actions: Array) -> Array:
        """Which actions exceed the bounds by more than rounding."""
        slack = 1e-4 * self.radius
        beyond = (actions < self.low - slack) | (actions > self.high + slack)
        return np.asarray(beyond.any(-1) if self.shape else beyond)

    def one_hot(self, actions: Tensor) -> Tensor:
        """Labels as booleans, along a new last axis of `choices`."""
        return (self.clip(actions) - self.bounds(actions)[0])[..., None] == arrays.arange(self.choices, actions)

    def features(self, actions: Array) -> Array:
        """Actions as regressors: as they are, or each label one-hot."""
        if not self.discrete:
            return actions.astype(np.float64)
        hot = self.one_hot(actions).astype(np.float64)
        return hot[..., np.arange(self.choices) <= (self.high - self.low)[:, None]] if self.shape else hot
