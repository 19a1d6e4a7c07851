"""Agents from outside the zoo, and the plumbing for planting faults in a model of any kind."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

import worldprobe as wp
from worldprobe.zoo.learning import Array

_SAMPLE_EPISODES = 12


@dataclass(frozen=True, eq=False)
class Outsider:
    """A healthy agent from a subject file, with a few of its episodes to size faults by."""

    target: str
    data: wp.Episodes

    @staticmethod
    def load(target: str) -> "Outsider":
        subject = wp.load_subject(target)
        if not subject.acts:
            raise wp.InputError(
                f"{target} cannot act, so no fault could harm it. Give it env= and a planner or policy."
            )
        return Outsider(target, wp.collect(subject, _SAMPLE_EPISODES))

    @property
    def name(self) -> str:
        return Path(self.target).name

    @property
    def subject(self) -> wp.Subject:
        """Loaded anew, so that no weights travel to workers and no case changes another's."""
        return wp.load_subject(self.target)


def beside(values: Any, tensor: Any) -> Any:
    """NumPy `values` in a form that can be added to `tensor`."""
    return tensor.new_tensor(np.ascontiguousarray(values)) if hasattr(tensor, "new_tensor") else values


def normal_like(tensor: Any) -> Any:
    """Noise from NumPy's global generator, which the closed loop seeds."""
    return beside(np.random.standard_normal(tuple(tensor.shape)).astype(np.float32), tensor)  # noqa: NPY002


def rewired(subject: wp.Subject, name: str, wrapper: Callable[..., Any]) -> wp.Subject:
    """`wrapper(function, *arguments)` takes the place of one of the model's functions, or of the policy."""
    if name == "policy":
        policy = subject.policy
        return replace(subject, policy=lambda latent: wrapper(policy, latent))
    part = subject.model.part(name)

    def wrapped(*arguments: Any, rng: Any = None) -> Any:
        return wrapper(lambda *given: part(*given, rng=rng), *arguments)

    return subject.with_parts(**{name: wrapped})


def wrapped_env(subject: wp.Subject, wrapper: Callable[[Any], Any]) -> wp.Subject:
    env = subject.env
    return replace(subject, env=lambda: wrapper(gym.make(env) if isinstance(env, str) else env()))


def sensing(subject: wp.Subject, change: Callable[[Array], Array]) -> wp.Subject:
    """Observations are changed on their way into the encoder. `change` works on NumPy arrays."""

    def observe(inner: Any, latent: Any, action: Any, seen: Any) -> Any:
        host = wp.nests.to_host(seen)
        return inner(latent, action, beside(change(host).astype(host.dtype), seen))

    return rewired(subject, "observe", observe)


@dataclass(frozen=True)
class Reworked:
    """A planner whose `plan` is replaced by `search(inner, score, memory, noise)`."""

    inner: Any
    search: Callable[[Any, Any, Any, wp.Noise], Any]

    @property
    def horizon(self) -> int:
        return int(self.inner.horizon)

    @property
    def discount(self) -> float:
        return float(getattr(self.inner, "discount", 1.0))

    def plan(self, score: Any, memory: Any, noise: wp.Noise) -> Any:
        return self.search(self.inner, score, memory, noise)


def searching(subject: wp.Subject, search: Callable[[Any, Any, Any, wp.Noise], Any]) -> wp.Subject:
    return replace(subject, planner=Reworked(subject.planner, search))


def sending(subject: wp.Subject, change: Callable[[Array], Array]) -> wp.Subject:
    """The planner's or the policy's actions are changed before they are sent. The last axis holds the motors."""

    def search(inner: Any, score: Any, memory: Any, noise: wp.Noise) -> Any:
        plans, memory = inner.plan(score, memory, noise)
        return change(plans), memory

    if subject.planner is not None:
        return searching(subject, search)

    def policy(inner: Any, latent: Any) -> Any:
        action = inner(latent)
        return beside(change(wp.nests.to_host(action)), action)

    return rewired(subject, "policy", policy)
