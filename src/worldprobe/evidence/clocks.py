"""How long a subject's steps and episodes last. Two subjects can be compared only on the same clock."""

import math
from typing import NamedTuple

import gymnasium as gym
import numpy as np

from worldprobe.adapters.worlds import open_world
from worldprobe.core.environments import make_env
from worldprobe.core.subject import Subject

_SAME = 0.02


def _physics_step(subject: Subject) -> float | None:
    """The seconds in one step of the environment, where it says."""
    env = make_env(subject.env)
    inner = getattr(env, "unwrapped", env)
    seconds = getattr(inner, "dt", None) or getattr(inner, "tau", None)
    if env is not subject.env and isinstance(env, gym.Env | gym.vector.VectorEnv):
        env.close()
    return float(seconds) if isinstance(seconds, float) else None


class Clock(NamedTuple):
    """Each is None where it is not known.

    Attributes:
        seconds: Of one step of the model.
        real_seconds, repeat: The seconds and the steps for which the environment holds an action.
        length: The most steps in an episode.
    """

    seconds: float | None
    real_seconds: float | None = None
    repeat: int | None = None
    length: int | None = None

    @staticmethod
    def of(subject: Subject) -> "Clock":
        if subject.env is None:
            assert subject.logs is not None
            times = subject.logs[0].times
            return Clock(subject.model.dt or (None if times is None else float(np.median(np.diff(times)))))
        step = _physics_step(subject)
        with open_world(subject) as world:
            repeat = getattr(world, "action_repeat", subject.action_repeat)  # A JAX simulator may declare its own.
            return Clock(subject.model.dt, step and step * repeat, repeat, world.max_steps)

    def differs_from(self, other: "Clock") -> str:
        """A clause that says how, and the remedy. Empty if the steps are alike."""
        if self.seconds and other.seconds and not math.isclose(self.seconds, other.seconds, rel_tol=_SAME):
            return f"their models step every {self.seconds:g} s and every {other.seconds:g} s. Give both the same dt."
        remedy = (
            "Their returns and errors would count different things. Give both the same time step and action_repeat."
        )
        own, theirs = self.real_seconds, other.real_seconds
        if own and theirs and not math.isclose(own, theirs, rel_tol=_SAME):
            return f"they act every {own:g} s and every {theirs:g} s. {remedy}"
        if self.repeat and other.repeat and self.repeat != other.repeat:
            return f"they hold each action for {self.repeat} and for {other.repeat} steps. {remedy}"
        return ""
