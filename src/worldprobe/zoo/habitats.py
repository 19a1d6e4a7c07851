"""The zoo's environments, and the healthy agents that are trained in them."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import gymnasium as gym
import numpy as np

import worldprobe as wp
from worldprobe.zoo.learning import Array, Learned, Recipe, train


@dataclass(frozen=True)
class Puck:
    """A puck to be brought to the origin. Only its position is seen, with noise, and gusts push it about.

    A `parked` share of the starts are at rest on the target, and the outcome is then success.
    """

    parked: float = 0.0
    action_space = gym.spaces.Box(-1.0, 1.0, (2,))
    max_steps = 30
    state_names = ("x", "y", "x speed", "y speed")
    observation_names = ("x", "y")

    def reset(self, noise: wp.Noise) -> Array:
        return (2 * noise.uniform(4) - 1) * [1.5, 1.5, 0.4, 0.4] * (noise.uniform(1) >= self.parked)

    def observe(self, state: Array, noise: wp.Noise) -> Array:
        return (state[:, :2] + 0.01 * noise.normal(2)).astype(np.float32)

    def step(self, state: Array, action: Array, noise: wp.Noise) -> tuple[Array, Array, Array]:
        speed = 0.92 * state[:, 2:] + 0.25 * action + 0.01 * noise.normal(2)
        place = state[:, :2] + 0.25 * speed
        reward = -np.sqrt((place**2).sum(1) + 0.05) - 0.02 * (action**2).sum(1)
        return np.hstack([place, speed]), reward, np.zeros(len(state), bool)


class ParkedPuck(Puck):
    def success(self, state: Array) -> Array:
        return np.asarray(np.hypot(state[:, 0], state[:, 1]) < 0.15)


def logistic(level: Array, action: Array) -> Array:
    return np.asarray(np.clip(3.9 * level * (1 - level) + 0.04 * action, 0.01, 0.99))


class Chaos:
    """The logistic map in its chaotic range, to be held at its unstable fixed point by small nudges."""

    action_space = gym.spaces.Box(-1.0, 1.0, (1,))
    max_steps = 40

    def reset(self, noise: wp.Noise) -> Array:
        return 0.1 + 0.8 * noise.uniform(1)

    def observe(self, state: Array, noise: wp.Noise) -> Array:
        return state

    def step(self, state: Array, action: Array, noise: wp.Noise) -> tuple[Array, Array, Array]:
        following = logistic(state, action) + 0.002 * noise.normal(1)
        return following, self.reward(state, action, following), np.zeros(len(state), bool)

    def reward(self, state: Array, action: Array, following: Array) -> Array:
        return np.asarray(-np.abs(following[:, 0] - (1 - 1 / 3.9)))


@dataclass(frozen=True)
class Habitat:
    """Attributes:
    hidden: The observation channel that a blind encoder misses.
    """

    name: str
    env: Any
    steps: int
    planner: Any
    recipe: Recipe
    hidden: int
    explored: int = 300

    def subject(self, model: wp.WorldModel) -> wp.Subject:
        return wp.Subject(model, planner=self.planner, env=self.env, max_steps=self.steps)


DEVELOPMENT = (
    Habitat("pendulum", "Pendulum-v1", 60, wp.CEM(16, 24, iterations=2), Recipe(hidden=32, steps=12_000), 2),
    Habitat("cartpole", "CartPole-v1", 60, wp.CEM(18, 16, iterations=2), Recipe(hidden=32, steps=10_000), 3, 900),
    Habitat(
        "reacher", "Reacher-v5", 36, wp.CEM(12, 24, spread=0.15, iterations=2), Recipe(16, 48, steps=12_000), 8, 600
    ),
    Habitat("puck", Puck(), 30, wp.CEM(8, 32, iterations=2), Recipe(hidden=32, recurrent=True, steps=6000), 1, 500),
)
HELD_OUT = (
    Habitat(
        "slider",
        "InvertedPendulum-v5",
        60,
        wp.CEM(14, 24, iterations=2),
        Recipe(10, 32, steps=10_000, seed=12),
        3,
        2000,
    ),
    Habitat("puck", Puck(), 30, wp.MPPI(10, 64), Recipe(12, 48, depth=1, recurrent=True, steps=6000, seed=13), 0, 500),
)
"""Other agents than those that the rules of the diagnosis are developed on."""


@dataclass(frozen=True, eq=False)
class Stock:
    """A habitat's training data and healthy model."""

    habitat: Habitat
    data: wp.Episodes
    learned: Learned

    @staticmethod
    def raise_in(habitat: Habitat) -> "Stock":
        blank = wp.Subject(
            wp.WorldModel(predict=lambda latent, action: latent), env=habitat.env, max_steps=habitat.steps
        )
        data, seed = wp.collect(blank, habitat.explored, seed=habitat.recipe.seed), habitat.recipe.seed
        # Exploration seldom solves the task, so earlier models gather episodes that do.
        for round_ in (1, 2):
            agent = habitat.subject(train(data, replace(habitat.recipe, steps=habitat.recipe.steps // 4)).model())
            behaviour = wp.Explore(wp.Agent(agent), share=0.3 / round_**2)
            own = wp.run_episodes(agent, 150, seed=seed + round_, behaviour=behaviour, record=True).episodes
            data += own or ()
        return Stock(habitat, data, train(data, habitat.recipe))

    @property
    def name(self) -> str:
        return self.habitat.name

    @cached_property
    def subject(self) -> wp.Subject:
        return self.habitat.subject(self.learned.model())

    def retrained(self, data: wp.Episodes | None = None, effort: float = 0.4, **changes: Any) -> wp.Subject:
        recipe = replace(self.habitat.recipe, steps=int(effort * self.habitat.recipe.steps), **changes)
        return self.habitat.subject(train(data or self.data, recipe).model())
