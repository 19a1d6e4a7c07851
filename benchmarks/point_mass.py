"""The point-mass lab from the command line, and in JAX, against a loop that makes one transition per Python call."""

import json
import subprocess
import sys

import numpy as np

from benchmarks.timing import race

RUNS, SAMPLED = 10_000, 8
CONDITIONS = [
    (0.2, 0.2, 10),
    (0.12, 0.2, 10),
    (None, 0.2, 10),
    (0.2, 0.12, 10),
    (0.2, 0.2, 3),
    (0.12, 0.12, 10),
    (None, 0.12, 10),
]
"""The encoder's dt (None for oracle perception), the model's dt, and the horizon."""
MATCHED = (0.2, 0.2, 3, 213)
"""The command also runs the short horizon with as many model calls as the long one."""


def step(state, push, dt):
    return np.array([state[0] + state[1] * dt + 0.5 * push * dt**2, state[1] + push * dt])


def cost(state, push):
    return state[0] ** 2 + 0.1 * state[1] ** 2 + 0.01 * push**2


def plain_run(run, encoder_dt, model_dt, horizon, samples=64):
    start, sensor = np.random.default_rng(1045 + run), np.random.default_rng(5000 + run)
    state, total = np.array([start.uniform(-1, 1), start.uniform(-0.5, 0.5)]), 0.0
    latent = np.array([state[0], 0.0])
    for now in range(30):
        best, action = np.inf, 0.0
        for plan in np.random.default_rng(9000 + 100 * run + now).uniform(-1, 1, (samples, horizon)):
            imagined, expected = latent if encoder_dt else state, 0.0
            for push in plan:
                imagined = step(imagined, push, model_dt)
                expected += cost(imagined, push)
            if expected < best:
                best, action = expected, plan[0]
        state = step(state, action, 0.2)
        total += cost(state, action)
        seen = state[0] + sensor.normal(0, 0.01)
        latent = np.array([seen, (seen - latent[0]) / (encoder_dt or 0.2)])
    return total


def plain(conditions):
    return np.array([[plain_run(run, *condition) for run in range(SAMPLED)] for condition in conditions])


def printed(*words):
    """The JSON that a new Python process prints, so that its start and any compiling count."""
    return json.loads(subprocess.run([sys.executable, "-m", *words], check=True, capture_output=True).stdout)


def from_the_command_line():
    def ours():
        costs = printed("worldprobe", "lab", "point-mass", "--episodes", str(RUNS), "--json")["closed_loop"]
        return np.array(list(costs.values()))[:, :SAMPLED]

    mine, theirs = race(ours, lambda: plain([*CONDITIONS, MATCHED]), lambda a, b: np.allclose(a, b[:-1], 0, 1e-9))
    return mine, theirs * RUNS / SAMPLED


def in_jax():
    """Its noise is its own. So it is held against the mean costs of the NumPy lab, which the plain loop reproduces."""
    costs = np.array(
        list(printed("worldprobe", "lab", "point-mass", "--episodes", "1000", "--json")["closed_loop"].values())
    )

    def agree(means, runs):
        alike = np.abs(means - costs.mean(1)) < 4 * costs.std(1) / 1000**0.5
        return alike.all() and np.allclose(runs, costs[:, :SAMPLED], 0, 1e-9)

    mine, theirs = race(lambda: printed("benchmarks.point_mass_jax"), lambda: plain(CONDITIONS), agree)
    return mine, theirs * RUNS / SAMPLED
