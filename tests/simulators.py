"""The cart in other people's interfaces."""

from typing import Any, NamedTuple

import gymnasium as gym
import jax
import jax.numpy as jnp
import numpy as np
from agents import cart_reward, cart_step


class State(NamedTuple):
    obs: Any
    reward: Any
    done: Any
    info: dict


def jax_step(state, action, gain=1.0):
    speed = state[:, 1] + 0.3 * gain * action[:, 0]
    return jnp.stack([state[:, 0] + 0.3 * speed, speed], 1)


class JaxCart:
    """In the style of Brax. It counts how often its step is traced."""

    action_size, episode_length = 1, 20

    def __init__(self, noise=0.0, wall=np.inf):
        self.noise, self.wall, self.traces = noise, wall, 0

    def reset(self, key):
        start, rng = jax.random.split(key)
        first = jax.random.uniform(start, (2,), minval=-1) * jnp.array([2.0, 0.7])
        return State(first, jnp.zeros(()), jnp.zeros(()), {"rng": rng, "near": jnp.zeros((), bool)})

    def step(self, state, action):
        self.traces += 1
        draw, rng = jax.random.split(state.info["rng"])
        following = jax_step(state.obs[None], action[None]) + self.noise * jax.random.normal(draw, (1, 2))
        reward, off = cart_reward(state.obs[None], action[None], following)[0], abs(following[0, 0])
        return State(following[0], reward, 1.0 * (off > self.wall), {"rng": rng, "near": off < 0.1})


class GymCart(gym.Env):
    action_space, observation_space = gym.spaces.Box(-1.0, 1.0, (1,)), gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def __init__(self, wall=np.inf):
        self.wall = wall

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 2) * [2.0, 0.7]
        return self.state, {}

    def step(self, action):
        before, self.state = self.state, cart_step(self.state[None], action[None])[0]
        ended = bool(abs(self.state[0]) > self.wall)
        return self.state, cart_reward(before[None], action[None], self.state[None])[0], ended, False, {"out": ended}


PADS = gym.spaces.MultiDiscrete([3, 3, 2], start=[-1, -1, 0])


def pad_step(state, action):
    """Two components push along two axes, and the third doubles the push."""
    assert "int" in str(action.dtype) and action[:, :2].min() >= -1 and action.max() <= 1 and action[:, 2].min() >= 0
    return state + 0.2 * action[:, :2] * (1 + action[:, 2:])


def pad_reward(state, action, following):
    return -(following**2).sum(1)


class Pad(gym.Env):
    action_space, observation_space = PADS, gym.spaces.Box(-np.inf, np.inf, (2,), np.float64)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-2, 2, 2)
        return self.state, {}

    def step(self, action):
        assert PADS.contains(action)
        self.state = pad_step(self.state[None], action[None])[0]
        return self.state, -(self.state**2).sum(), False, False, {}
