"""Prints the mean cost of each of the point-mass lab's conditions, with the model and the simulator in JAX."""

import json
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import worldprobe as wp
from benchmarks.point_mass import CONDITIONS, RUNS


def moved(state, action, dt):
    position, speed, push = state[..., 0], state[..., 1], action[..., 0]
    return jnp.stack([position + speed * dt + 0.5 * push * dt**2, speed + push * dt], -1)


def reward(state, action, following):
    return -(following[..., 0] ** 2 + 0.1 * following[..., 1] ** 2 + 0.01 * action[..., 0] ** 2)


class State(NamedTuple):
    """The observation is the noisy position, and then the true state, which only oracle perception reads."""

    obs: Any
    reward: Any
    done: Any
    rng: Any


class PointMass:
    action_size, episode_length = 1, 30

    def reset(self, key):
        start, rng = jax.random.split(key)
        state = jax.random.uniform(start, (2,), minval=-1) * jnp.array([1.0, 0.5])
        return State(jnp.concatenate([state[:1], state]), jnp.zeros(()), jnp.zeros(()), rng)

    def step(self, state, action):
        (draw, rng), true = jax.random.split(state.rng), moved(state.obs[1:], action, 0.2)
        seen = true[:1] + 0.01 * jax.random.normal(draw, (1,))
        return State(jnp.concatenate([seen, true]), reward(None, action, true), state.done, rng)


def observe(latent, action, seen, dt):
    if dt is None:
        return seen[:, 1:]
    return jnp.hstack([seen[:, :1], 0 * seen[:, :1] if latent is None else (seen[:, :1] - latent[:, :1]) / dt])


def mean_cost(encoder_dt, model_dt, horizon, env, trials):
    parts = {"observe": partial(observe, dt=encoder_dt), "predict": partial(moved, dt=model_dt), "reward": reward}
    subject = wp.Subject(
        wp.WorldModel(**parts, arrays="jax", compiled=True), planner=wp.RandomShooting(horizon, 64), env=env
    )
    return -trials.run(subject).returns.mean()


if __name__ == "__main__":
    shared = PointMass(), wp.Trials(RUNS)
    print(json.dumps([mean_cost(*condition, *shared) for condition in CONDITIONS]))
