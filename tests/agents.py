"""Small exact agents that tests break on purpose."""

from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest

import worldprobe as wp

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"


def needs_shared(path):
    return pytest.mark.skipif(not (SHARED / path).exists(), reason=f"../shared/{path} is not beside the checkout")


def cart_step(state, action):
    speed = state[:, 1] + 0.3 * action[:, 0]
    return np.stack([state[:, 0] + 0.3 * speed, speed], axis=1)


def cart_reward(state, action, following):
    return -(following[:, 0] ** 2) - 0.1 * following[:, 1] ** 2 - 0.01 * action[:, 0] ** 2


class Cart:
    """A batched double integrator, to be brought to rest at 0. With `wall`, leaving the track ends the episode."""

    action_space = gym.spaces.Box(-1.0, 1.0, (1,), np.float64)
    max_steps = 20
    state_names = observation_names = ("position", "speed")

    def __init__(self, noise=0.0, wall=np.inf):
        self.noise, self.wall = noise, wall

    def reset(self, noise):
        return (2 * noise.uniform(2) - 1) * [2.0, 0.7]

    def observe(self, state, noise):
        return state

    def step(self, state, action, noise):
        following = cart_step(state, action)
        if self.noise:
            following += self.noise * noise.normal(2)
        return following, cart_reward(state, action, following), np.abs(following[:, 0]) > self.wall


def cart(env=None, planner=None, **parts):
    model = wp.WorldModel(**{"predict": cart_step, "reward": cart_reward, **parts})
    return wp.Subject(model, planner=planner or wp.CEM(horizon=8, samples=24, iterations=2), env=env or Cart())


def steering(subject):
    """The subject with a hand-tuned linear policy in place of its planner."""
    return replace(subject, planner=None, policy=lambda z: np.clip(-z[:, :1] - 1.6 * z[:, 1:2], -1, 1))


def pendulum_step(observation, torque):
    angle = np.arctan2(observation[:, 1], observation[:, 0])
    speed = np.clip(observation[:, 2] + (15 * np.sin(angle) + 3 * np.clip(torque[:, 0], -2, 2)) * 0.05, -8, 8)
    angle = angle + speed * 0.05
    return np.stack([np.cos(angle), np.sin(angle), speed], axis=1)


def pendulum_reward(observation, torque, following):
    angle = np.arctan2(observation[:, 1], observation[:, 0])
    return -(angle**2 + 0.1 * observation[:, 2] ** 2 + 0.001 * np.clip(torque[:, 0], -2, 2) ** 2)


def pendulum(steps=40, **parts):
    return wp.Subject(
        wp.WorldModel(**{"predict": pendulum_step, "reward": pendulum_reward, **parts}),
        planner=wp.CEM(horizon=15, samples=32, iterations=2),
        env=lambda: gym.make("Pendulum-v1", max_episode_steps=steps),
    )


def cartpole_step(state, action):
    _, speed, angle, spin = state.T
    push = (np.where(action == 1, 10.0, -10.0) + 0.05 * spin**2 * np.sin(angle)) / 1.1
    turn = (9.8 * np.sin(angle) - np.cos(angle) * push) / (0.5 * (4 / 3 - 0.1 * np.cos(angle) ** 2 / 1.1))
    return state + 0.02 * np.stack([speed, push - 0.05 * turn * np.cos(angle) / 1.1, spin, turn], axis=1)


def cartpole_done(state):
    return (np.abs(state[:, 0]) > 2.4) | (np.abs(state[:, 2]) > np.radians(12))


def cartpole(planner=None, **parts):
    parts = {"predict": cartpole_step, "reward": lambda z, a, n: np.ones(len(z)), "done": cartpole_done, **parts}
    planner = planner or wp.CEM(horizon=20, samples=32, iterations=2)
    return wp.Subject(wp.WorldModel(**parts), planner=planner, env="CartPole-v1", max_steps=60)


def verdicts(result):
    return {claim.check: claim.verdict for claim in result.claims}


def established(result):
    return {claim.check for claim in result.claims if claim.verdict is wp.Verdict.ESTABLISHED}
