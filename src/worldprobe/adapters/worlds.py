"""Opening whatever the user gave as `env`."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any

import gymnasium as gym

from worldprobe.adapters.gym_worlds import GymWorld
from worldprobe.adapters.jax_worlds import JaxWorld
from worldprobe.adapters.simulators import SimulatorWorld
from worldprobe.adapters.vector_worlds import VectorWorld, one_of
from worldprobe.core.environments import is_jax_simulator, make_env
from worldprobe.core.errors import InputError
from worldprobe.core.global_generators import globals_restored
from worldprobe.core.keeping import job_store
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import World


@contextmanager
def open_world(subject: Subject, reuses: bool = False) -> Iterator[World]:
    """Each episode of a Gymnasium environment gets a new instance, unless the world `reuses` them."""
    with globals_restored(), closing(_world(subject, reuses)) as world:
        yield world


def _world(subject: Subject, reuses: bool) -> World:
    if subject.env is None:
        raise InputError("This needs an environment, and the subject has only logs. Give Subject env=.")
    # A JAX simulator holds no episode, and is dear to make and to compile.
    known = job_store().get(("simulator", subject.env), list[Any])
    first = known[0] if known else make_env(subject.env)
    if is_jax_simulator(first):
        known[:] = [first]
        return JaxWorld(first, subject)
    if isinstance(first, gym.vector.VectorEnv) and (single := one_of(first)):
        first.close()
        subject = replace(subject, env=single)
        first = make_env(single)
    if isinstance(first, gym.Env):
        return GymWorld(first, subject, reuses)
    if subject.action_repeat > 1:
        if isinstance(first, gym.vector.VectorEnv):
            first.close()
        raise InputError("action_repeat= does not reach inside this environment. Repeat the action in its own step.")
    if isinstance(first, gym.vector.VectorEnv):
        return VectorWorld(first, subject, reuses)
    return SimulatorWorld(first, subject)
