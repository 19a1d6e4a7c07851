"""A learned Pendulum agent, written as a user would write it. `scripts/train_demo.py` makes its weights.

`healthy` is the agent as trained. `subject` has a planted fault: a gear ratio is applied to the
torque on its way into the model, although the model was trained without one.
"""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
from numpy.typing import NDArray

import worldprobe as wp

Array = NDArray[Any]

with np.load(Path(__file__).with_name("weights.npz")) as file:
    WEIGHTS: dict[str, Array] = dict(file)


def network(name: str, *inputs: Array) -> Array:
    layer = np.concatenate(inputs, axis=1, dtype=np.float32)
    for index in (0, 2, 4):
        layer = layer @ WEIGHTS[f"{name}_{index}"]
        layer += WEIGHTS[f"{name}_{index + 1}"]
        if f"{name}_{index + 2}" not in WEIGHTS:
            break
        np.tanh(layer, out=layer)
    return layer


def normal(name: str, values: Array) -> Array:
    return np.asarray((values - WEIGHTS[f"{name}_mean"]) / WEIGHTS[f"{name}_scale"])


def agent(gear_ratio: float) -> wp.Subject:
    def observe(latent: Array | None, action: Array | None, observation: Array) -> Array:
        return network("encoder", normal("observation", observation))

    def predict(latent: Array, action: Array) -> Array:
        return np.asarray(latent + network("dynamics", latent, normal("action", action * gear_ratio)))

    def reward(latent: Array, action: Array, following: Array) -> Array:
        output = network("reward", latent, normal("action", action * gear_ratio), following)[:, 0]
        return np.asarray(output * WEIGHTS["reward_scale"] + WEIGHTS["reward_mean"])

    def decode(latent: Array) -> Array:
        return np.asarray(network("decoder", latent) * WEIGHTS["observation_scale"] + WEIGHTS["observation_mean"])

    return wp.Subject(
        wp.WorldModel(observe=observe, predict=predict, reward=reward, decode=decode),
        planner=wp.CEM(horizon=20, samples=48, iterations=2),
        env=lambda: gym.make("Pendulum-v1", max_episode_steps=100),
    )


healthy = agent(gear_ratio=1.0)
subject = agent(gear_ratio=5.0)
