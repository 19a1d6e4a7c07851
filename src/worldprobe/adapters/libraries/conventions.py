"""What several agents share: symlog values, two-hot heads, and actions in [-1, 1] or one-hot."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from worldprobe.core.actions import Actions
from worldprobe.core.arrays import OnDevice, Tensor, summable
from worldprobe.core.errors import InputError, optional


def symexp(values: Tensor) -> Tensor:
    return values.sign() * values.abs().expm1()


def two_hot_mean(logits: Tensor, low: float, high: float) -> Tensor:
    """The value `[...]` that logits over evenly spaced symlog bins stand for."""
    logits = summable(logits)
    bins = optional("torch", "torch").linspace(low, high, logits.shape[-1], device=logits.device, dtype=logits.dtype)
    return symexp(logits.softmax(-1) @ bins)


def action_codecs(space: Any, normalised: bool = True) -> tuple[Callable[[Tensor], Tensor], Callable[[Tensor], Tensor]]:
    """From the environment's actions to the network's, and back. A Box is stretched to [-1, 1] if `normalised`."""
    actions = Actions.of(space)
    if actions.multi_discrete:
        raise InputError("This adapter takes Box or Discrete actions. Describe the agent with wp.WorldModel.")
    if actions.discrete:
        one_hot, first = optional("torch", "torch").nn.functional.one_hot, int(actions.low)
        return lambda a: one_hot(a - first, actions.choices).float(), lambda a: a.argmax(-1) + first
    if not normalised:
        return lambda a: a, lambda a: a
    middle, radius = OnDevice(actions.low + actions.radius), OnDevice(actions.radius)
    return lambda a: (a - middle.like(a)) / radius.like(a), lambda a: a * radius.like(a) + middle.like(a)


class ActionBlocks(gym.Wrapper[Any, Any, Any, Any]):
    """Frame skip as DINO-WM and LeWM do it: one step takes `size` Box actions, concatenated, and sums their rewards."""

    def __init__(self, env: Any, size: int) -> None:
        super().__init__(env)
        self.size, inner = size, Actions.of(env.action_space)
        self.action_space = gym.spaces.Box(
            np.tile(inner.low, size), np.tile(inner.high, size), dtype=inner.low.dtype.type
        )

    def step(self, action: Any) -> Any:
        total = 0.0
        for part in np.split(action, self.size):
            observation, reward, terminated, truncated, info = self.env.step(part.reshape(self.env.action_space.shape))
            total += float(reward)
            if terminated or truncated:
                break
        return observation, total, terminated, truncated, info
