"""The point mass of the World Models Handbook's chapter "Interpretability and World-Model Debugging"."""

from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

import worldprobe as wp

Array = NDArray[Any]

DT, STEPS, SENSOR_NOISE = 0.2, 30, 0.01
TRAIN, VALIDATION, TEST = range(30), range(30, 45), range(45, 60)
PUBLISHED_RUNS = 15


@dataclass(frozen=True)
class Dynamics:
    """(position, velocity) under an acceleration. Any further coordinates are carried along unread."""

    dt: float

    def __call__(self, state: Array, action: Array) -> Array:
        following, push = state.copy(), action[:, 0]
        following[:, 0] += state[:, 1] * self.dt + 0.5 * push * self.dt**2
        following[:, 1] += push * self.dt
        return following


@dataclass(frozen=True)
class Encoder:
    """The observed position, and its backward difference over `dt`."""

    dt: float

    def __call__(self, latent: Array | None, action: Array | None, observation: Array) -> Array:
        change = 0 * observation if latent is None else observation - latent[:, :1]
        return np.hstack([observation, change / self.dt])


def reward(state: Array, action: Array, following: Array) -> Array:
    squared = following**2
    return -0.01 * action[:, 0] ** 2 - squared[:, 0] - 0.1 * squared[:, 1]


@dataclass(frozen=True)
class PointMass:
    """The simulator. Its first observation is exact."""

    action_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float64)
    max_steps = STEPS
    block = 1000
    state_names = ("position", "velocity")
    observation_names = ("observed position",)

    def reset(self, noise: wp.Noise) -> Array:
        return (2 * noise.uniform(2) - 1) * [1.0, 0.5]

    def observe(self, state: Array, noise: wp.Noise) -> Array:
        return state[:, :1] + (SENSOR_NOISE * noise.normal(1) if noise.step else 0.0)

    def step(self, state: Array, action: Array, noise: wp.Noise) -> tuple[Array, Array, Array]:
        following = Dynamics(DT)(state, action)
        return following, reward(state, action, following), np.zeros(len(state), bool)


def agent() -> wp.Subject:
    model = wp.WorldModel(observe=Encoder(DT), predict=Dynamics(DT), reward=reward, search_rows=8000)
    return wp.Subject(model, planner=wp.RandomShooting(horizon=10, samples=64), env=PointMass())


def logs() -> wp.Episodes:
    """The 60 logged episodes of random actions."""
    episodes = []
    for index in range(60):
        rng = np.random.default_rng(1000 + index)
        states = [np.array([[rng.uniform(-1, 1), rng.uniform(-0.5, 0.5)]])]
        actions = rng.uniform(-1, 1, (STEPS, 1))
        for action in actions:
            states.append(Dynamics(DT)(states[-1], action[None]))
        true = np.vstack(states)
        episodes.append(wp.Episode(true[:, 0] + rng.normal(0, SENSOR_NOISE, STEPS + 1), actions, states=true))
    return wp.Episodes(episodes, PointMass.observation_names, state_names=PointMass.state_names)


def published_streams() -> wp.Streams:
    """The chapter's seeds for its own runs. They are made by addition and would collide, so later runs are keyed."""
    return wp.Streams(schedule=_published, scheduled_episodes=PUBLISHED_RUNS)


def _published(role: str, run: int, step: int) -> np.random.Generator | None:
    if role not in ("reset", "sensor", "planner"):
        return None
    seeds = {"reset": 1000 + TEST[0] + run, "sensor": 5000 + run, "planner": 9000 + 100 * run + step}
    rng = np.random.default_rng(seeds[role])
    if role == "sensor":
        rng.normal(size=max(step - 1, 0))
    return rng


def seeded(role: str, seed: int) -> wp.Streams:
    """Streams in which every draw for `role` starts from one published seed."""
    return wp.Streams(schedule=lambda asked, run, step: np.random.default_rng(seed) if asked == role else None)
