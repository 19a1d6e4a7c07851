"""MPPI on a learned model against pytorch_mppi, the engine's share of that time, and two workers against one."""

import contextlib
import functools
import os
import time
from dataclasses import replace
from pathlib import Path

import gymnasium as gym
import jax.numpy as jnp
import numpy as np
import torch
from pytorch_mppi import MPPI

import worldprobe as wp
from benchmarks.timing import race
from worldprobe.core.keeping import keeping
from worldprobe.demo import agent as demo
from worldprobe.zoo.learning import Recipe, train

EPISODES, STEPS = 32, 60
PLANNER = wp.MPPI(20, 64, temperature=1.0, spread=0.5)


@functools.cache
def trained():
    logs = wp.collect(wp.Subject(wp.WorldModel(predict=np.add), env="Pendulum-v1", max_steps=50), 300)
    return train(logs, Recipe(hidden=64, steps=3000))


def learned(library):
    """observe, predict and reward of a 64-wide Pendulum model."""
    model = trained()
    weights = {name: library.asarray(values) for name, values in model.arrays().items()}
    affine = getattr(library, "addmm", lambda bias, inputs, matrix: inputs @ matrix + bias)

    def network(name, *inputs):
        layer, last = library.concatenate(inputs, 1), len(model.networks[name].weights) - 2
        for index in range(0, last + 1, 2):
            layer = affine(weights[f"{name}_{index + 1}"], layer, weights[f"{name}_{index}"])
            layer = layer if index == last else library.tanh(layer)
        return layer

    def normal(name, values):
        return (values - weights[f"{name}_mean"]) / weights[f"{name}_scale"]

    return {
        "observe": lambda z, a, seen: network("encoder", normal("observation", seen)),
        "predict": lambda z, a: z + network("dynamics", z, normal("action", a)),
        # pytorch_mppi's cost sees only the next state, so both sides score that.
        "reward": lambda z, a, n: network("reward", n, normal("action", a), n)[:, 0] * weights["reward_scale"],
    }


def ours(model):
    return wp.run_episodes(wp.Subject(model, planner=PLANNER, env="Pendulum-v1", max_steps=STEPS), EPISODES).returns


def theirs(parts):
    env, returns = gym.make("Pendulum-v1"), np.zeros(EPISODES)
    settings = {"num_samples": 64, "horizon": 20, "u_max": torch.tensor(2.0)}
    controller = MPPI(parts["predict"], lambda z, a: -parts["reward"](z, a, z), 8, torch.tensor(1.0), **settings)
    for episode, seed in enumerate(wp.Streams().noise("reset", np.arange(EPISODES)).seeds()):
        seen, controller.U = env.reset(seed=seed)[0], 0 * controller.U
        for _ in range(STEPS):
            seen, reward, *_ = env.step(
                controller.command(parts["observe"](None, None, torch.tensor(seen[None]))[0]).numpy()
            )
            returns[episode] += reward
    return returns


@contextlib.contextmanager
def one_core():
    """For every thread of this process, JAX's too."""
    cores = os.sched_getaffinity(0)

    def allow(some):
        for thread in Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(thread.name), some)

    torch.set_num_threads(1)
    allow({min(cores)})
    try:
        yield
    finally:
        allow(cores)


def against_pytorch_mppi(compiled):
    """The two draw different noise, and theirs adds a control cost, so they agree only in doing about as well.

    `compiled` runs our side in JAX. Its first round, which the median drops, also compiles.
    """
    parts = learned(torch)
    model = (
        wp.WorldModel(**learned(jnp), arrays="jax", compiled=True)
        if compiled
        else wp.WorldModel(**parts, arrays="torch")
    )
    with one_core(), torch.no_grad(), keeping():
        return race(lambda: ours(model), lambda: theirs(parts), lambda a, b: abs(a.mean() - b.mean()) < 0.5 * b.std())


def overhead(subject, episodes):
    """Seconds of closed loop outside the user's functions and simulator, and seconds in all."""
    inside = 0.0

    def timed(function):
        def run(*arguments, **named):
            nonlocal inside
            start = time.perf_counter()
            result = function(*arguments, **named)
            inside += time.perf_counter() - start
            return result

        return run

    def env():
        made = timed(subject.env)()
        made.step, made.reset = timed(made.step), timed(made.reset)
        return made

    parts = {name: timed(part) for name, part in vars(subject.model).items() if callable(part)}
    start = time.perf_counter()
    wp.run_episodes(replace(subject.with_parts(**parts), env=env), episodes)
    total = time.perf_counter() - start
    return total - inside, total


def small_agent():
    model = wp.WorldModel(**learned(torch), arrays="torch")
    return wp.Subject(model, planner=wp.MPPI(20, 64), env=lambda: gym.make("Pendulum-v1"), max_steps=STEPS)


def full_size_agent():
    """TD-MPC2's default sizes and search."""
    return replace(wp.load_subject("../shared/agents/subjects.py:full_size"), max_steps=4)


def two_workers():
    def run(count):
        with wp.workers(count):
            return wp.run_episodes(demo.healthy, 800).returns

    return race(lambda: run(2), lambda: run(1), np.array_equal, rounds=2)
