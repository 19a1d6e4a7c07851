"""Ways of tampering with a model, a planner or an environment."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

import worldprobe as wp
from worldprobe.zoo.learning import Array


def seeing(subject: wp.Subject, change: Callable[[Array], Array]) -> wp.Subject:
    observe = subject.model.part("observe")
    return subject.with_parts(observe=lambda z, a, seen: observe(z, a, change(seen)))


def acting(subject: wp.Subject, change: Callable[[Array], Array]) -> wp.Subject:
    observe, predict, reward = map(subject.model.part, ("observe", "predict", "reward"))
    return subject.with_parts(
        observe=lambda z, a, seen: observe(z, None if a is None else change(a), seen),
        predict=lambda z, a: predict(z, change(a)),
        reward=lambda z, a, after: reward(z, change(a), after),
    )


def paying(subject: wp.Subject, change: Callable[[Array, Array, Array], Array]) -> wp.Subject:
    """`change` gets the model's reward, the action and the decoded next observation."""
    reward, decode = subject.model.part("reward"), subject.model.part("decode")
    return subject.with_parts(reward=lambda z, a, after: change(reward(z, a, after), a, decode(after)))


class Late(gym.Wrapper[Any, Any, Any, Any]):
    def __init__(self, env: Any, steps: int) -> None:
        super().__init__(env)
        self.steps, self.pending = steps, list[Any]()

    def reset(self, **options: Any) -> Any:
        self.pending = [np.zeros(self.action_space.shape or (), np.float32)] * self.steps
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        now, *self.pending = [*self.pending, action]
        return self.env.step(now)


@dataclass(frozen=True)
class Unbounded:
    """Runs another planner in a space wider than the environment's."""

    inner: Any
    widening: float

    @property
    def horizon(self) -> int:
        return int(self.inner.horizon)

    def plan(self, score: Any, memory: Any, noise: wp.Noise) -> Any:
        wide = wp.Actions(score.actions.low * self.widening, score.actions.high * self.widening)
        return self.inner.plan(_Widened(score, wide), memory, noise)


@dataclass(frozen=True)
class _Widened:
    score: Any
    actions: wp.Actions

    def proposals(self, count: int, horizon: int) -> None:
        return None

    def __call__(self, plans: Array) -> Any:
        return self.score(plans)


class Forgetful(gym.Wrapper[Any, Any, Any, Any]):
    episodes = 0

    def reset(self, **options: Any) -> Any:
        self.episodes += 1
        return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        return [self.env.step(action) for _ in range(2 if self.episodes == 1 else 1)][-1]
