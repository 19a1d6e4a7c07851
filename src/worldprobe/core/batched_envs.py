"""Adapting a `gymnasium.Env` that is batched over `num_envs`, as in Isaac Lab and ManiSkill, to `VectorEnv`."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.vector import AutoresetMode, VectorEnv
from gymnasium.vector.utils import batch_space

from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.errors import InputError
from worldprobe.core.keeping import job_store

_RESET_METHOD = "_reset_idx"
"""What Isaac Lab's `step` calls on finished rows, before it computes the observation."""
_OPEN_SIMULATORS = weakref.WeakKeyDictionary["BatchedEnv", tuple[object, Any]]()
"""The exclusive simulator that a factory made, if one is open, with that factory and the finalizer that closes it."""
_CLOSED_SIMULATORS = weakref.WeakSet[Any]()


def is_batched_env(env: Any) -> bool:
    """Return whether `env` is a `gymnasium.Env` whose observations and actions have a leading `num_envs` axis."""
    if not (isinstance(env, gym.Env) and all(map(env.has_wrapper_attr, ("num_envs", "single_action_space")))):
        return False
    # With num_envs=1, a wrapper may have removed the batch axis, and then it replaces the spaces.
    return env.get_wrapper_attr("num_envs") > 1 or any(
        env.has_wrapper_attr(f"single_{name}")
        and getattr(env, name, None) == batch_space(env.get_wrapper_attr(f"single_{name}"), 1)
        for name in ("action_space", "observation_space")
    )


class BatchedEnv(VectorEnv[Any, Any, Any]):
    """Isaac Lab's automatic reset is deferred to the next step, so that `step` returns each final observation.

    Attributes:
        inner: The user's environment.
        is_exclusive: No second instance can exist, so every block of episodes resets and reuses this one.
    """

    def __init__(self, inner: Any, is_owned: bool) -> None:
        self.inner = inner
        self.is_exclusive = not is_owned or getattr(inner.unwrapped, "is_vector_env", False)
        self.num_envs = inner.get_wrapper_attr("num_envs")
        self.single_action_space = inner.get_wrapper_attr("single_action_space")
        self.metadata = {"autoreset_mode": AutoresetMode.SAME_STEP}
        self._deferred_resets: list[tuple[tuple[Any, ...], dict[str, Any]]] = []
        self._observation_leaf: Tensor = None

    @property
    def dt(self) -> float | None:
        """The control period in seconds, under Isaac Lab's or ManiSkill's name."""
        return getattr(self.inner.unwrapped, "step_dt", None) or getattr(self.inner.unwrapped, "control_timestep", None)

    @property
    def has_deferred_reset(self) -> bool:
        return bool(self._deferred_resets)

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> Any:
        self._deferred_resets.clear()
        observation, info = self.inner.reset(seed=seed)
        self._observation_leaf = nests.leaves(observation)[0]
        return observation, info

    def step(self, actions: Array) -> Any:
        while self._deferred_resets:
            arguments, keywords = self._deferred_resets.pop(0)
            getattr(self.inner.unwrapped, _RESET_METHOD)(*arguments, **keywords)
        with self._defer_resets():
            return self.inner.step(self._convert_actions(actions))

    def _convert_actions(self, actions: Array) -> Tensor:
        """Return `actions` in the space's dtype, as a tensor on the observations' device if those are torch tensors."""
        actions = np.asarray(actions, self.single_action_space.dtype)
        if not arrays.is_torch(leaf := self._observation_leaf):
            return actions
        return arrays.namespace(leaf).tensor(actions, device=leaf.device)

    @contextmanager
    def _defer_resets(self) -> Iterator[None]:
        core = self.inner.unwrapped
        if not hasattr(core, _RESET_METHOD):
            yield
            return
        instance_override = vars(core).get(_RESET_METHOD)
        vars(core)[_RESET_METHOD] = lambda *arguments, **keywords: self._deferred_resets.append(
            (nests.copy(arguments), nests.copy(keywords))
        )
        try:
            yield
        finally:
            del vars(core)[_RESET_METHOD]
            if instance_override:
                vars(core)[_RESET_METHOD] = instance_override

    def close(self, **keywords: Any) -> None:
        """An exclusive simulator is closed by its owner: the user, or the finalizer in `adapt_batched_env`."""
        if not self.is_exclusive:
            self.inner.close()


def _close_simulator(env: Any) -> None:
    _CLOSED_SIMULATORS.add(env.unwrapped)
    env.close()


def _retain_for_job(adapter: BatchedEnv) -> BatchedEnv:
    return job_store().get(("exclusive simulator", adapter), lambda: adapter)


def adapt_batched_env(env: Any, factory: object) -> BatchedEnv:
    """Wrap what `factory` made. An exclusive simulator stays open while the job or a caller refers to the adapter."""
    if env.unwrapped in _CLOSED_SIMULATORS:
        raise InputError(
            "The env factory returned a batched environment that an earlier run closed. "
            "Make a new one on each call, or pass the instance itself as env=, which is never closed."
        )
    adapter = BatchedEnv(env, is_owned=True)
    if adapter.is_exclusive:
        _OPEN_SIMULATORS[adapter] = factory, weakref.finalize(adapter, _close_simulator, env)
        _retain_for_job(adapter)
    return adapter


def acquire_exclusive_simulator(factory: object) -> BatchedEnv | None:
    """Return the open simulator that `factory` made. One from another factory is closed, to let `factory` run."""
    for adapter, (owner, close) in list(_OPEN_SIMULATORS.items()):
        if owner is factory:
            return _retain_for_job(adapter)
        del _OPEN_SIMULATORS[adapter]
        close()
    return None
