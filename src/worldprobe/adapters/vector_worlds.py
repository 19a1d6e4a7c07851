"""Gymnasium's vector environments, as a `World`. Each row runs one episode, so no automatic reset is ever relied on."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from worldprobe.adapters.autoreset import (
    find_reset_rows,
    get_autoreset_mode,
    read_flags,
    read_info_flag,
    restore_final_observations,
)
from worldprobe.adapters.branching import layers
from worldprobe.adapters.fingerprints import fingerprint
from worldprobe.adapters.luck import SharedLuck, reseed
from worldprobe.adapters.time_limits import declared_limit
from worldprobe.core import arrays, nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array
from worldprobe.core.batched_envs import BatchedEnv
from worldprobe.core.environments import as_given, make_env
from worldprobe.core.errors import CannotBranch, InputError, user_code
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Noise
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import LONGEST_EPISODE, Branches, Step

_NO_BRANCHES = (
    "A batched or vector environment that has wrappers or an implementation of its own cannot be branched. "
    "Pass a function that makes one environment."
)


def one_of(vector: Any) -> Callable[[], Any] | None:
    """If the vector is only so many copies of one environment, what makes a copy. Those can be branched."""
    if type(vector) not in (SyncVectorEnv, AsyncVectorEnv):
        return None
    prints = {fingerprint([make]) for make in vector.env_fns}
    return vector.env_fns[0] if len(prints) == 1 and None not in prints else None


def _columns(observation: Nest) -> Nest:
    """On the host, and with a scalar as `[B, 1]`."""
    return nests.apply(lambda leaf: leaf[:, None] if leaf.ndim == 1 else leaf, nests.copy(nests.to_host(observation)))


@dataclass
class _Vector:
    """An instance, and the rows of the block that it runs. Any further rows of its own are idle."""

    env: Any
    rows: Array
    reset_mask: Array | None = None
    """With autoreset disabled, the finished rows to reset before the next step, once their true state has been read."""


class VectorWorld:
    """With `reuses`, instances are reset and used again, as they are in the user's own loop."""

    observation_names: tuple[str, ...] = ()
    state_names: tuple[str, ...] = ()

    def __init__(self, first: Any, subject: Subject, reuses: bool = False) -> None:
        self._subject, self._reuses, self._envs, self._is_new = subject, reuses, [first], True
        self._is_exclusive = isinstance(first, BatchedEnv) and first.is_exclusive
        self._keep_alive = first if self._is_exclusive else None  # it is closed when its last reference is dropped
        self._made = weakref.WeakSet([as_given(first).unwrapped])
        self._shared, self._size = SharedLuck([subject.env]), first.num_envs
        self.actions = Actions.of(subject.action_space or first.single_action_space)
        self.block = self._size if self._is_exclusive else max(50, self._size)
        self.has_success = subject.success is not None
        self.time_limit = subject.max_steps or _find_time_limit(first)
        self.max_steps = self.time_limit or LONGEST_EPISODE
        self._saw_success = False

    def _make(self) -> Any:
        env = make_env(self._subject.env)
        core = as_given(env).unwrapped
        if core in self._made and not self._is_exclusive:
            raise InputError("The env factory returned the same environment twice. Make a new one on each call.")
        self._made.add(core)
        return env

    def reset(self, noise: Noise) -> tuple[list[_Vector], Nest]:
        if self._is_exclusive and len(noise) > self._size:
            raise InputError(
                f"This runs {len(noise)} episodes at once, but the batched environment has num_envs={self._size} "
                f"and allows no second instance. Make it with num_envs={len(noise)} or more."
            )
        while self._envs and not (self._reuses or self._is_new):
            self._envs.pop().close()
        parts = np.split(np.arange(len(noise)), range(self._size, len(noise), self._size))
        self._envs += [self._make() for _ in parts[len(self._envs) :]]
        state, seeds, self._is_new = list(map(_Vector, self._envs, parts)), np.array(noise.seeds()), False
        return state, nests.concatenate([self._start(vector, seeds[vector.rows]) for vector in state])

    def _start(self, vector: _Vector, seeds: Array) -> Nest:
        first = int(seeds[0])
        reseed(vector.env, first)
        self._shared.seed(first)
        takes_several = isinstance(vector.env.unwrapped, SyncVectorEnv | AsyncVectorEnv)
        with user_code("Your environment's reset"):
            observation, _ = vector.env.reset(seed=np.resize(seeds, self._size).tolist() if takes_several else first)
        return nests.take(_columns(observation), np.s_[: len(seeds)])

    def step(self, state: list[_Vector], action: Array, alive: Array, noise: Noise) -> Step:
        keys = noise.seeds()
        found = [self._advance(vector, action[vector.rows], keys[vector.rows[0]]) for vector in state]
        step = Step(state, *nests.concatenate(found))
        ends = (alive & (step.terminated | step.truncated)).any() or noise.step + 1 == self.max_steps
        if self.has_success and ends and not self._saw_success:
            raise InputError(f"success={self._subject.success!r} is not in the step's info.")
        return step

    def _advance(self, vector: _Vector, action: Array, key: int) -> tuple[Nest, Array, Array, Array, Array, Array]:
        """Return the fields of `Step` that follow `state`, for the rows in use."""
        env, idle = vector.env, np.broadcast_to(self.actions.idle, (self._size - len(action), *self.actions.shape))
        sent = np.concatenate([action, idle]).reshape(self._size, *env.single_action_space.shape)
        self._shared.seed(key)
        with user_code("Your environment's step"):
            if vector.reset_mask is not None and vector.reset_mask.any():
                env.reset(options={"reset_mask": vector.reset_mask})
            observation, reward, terminated, truncated, info = env.step(sent)
            observation, reward = _columns(observation), arrays.to_host(reward).astype(np.float64).reshape(self._size)
            terminated, truncated = read_flags(terminated, self._size), read_flags(truncated, self._size)
            is_reset = find_reset_rows(env, terminated | truncated, info)
            is_missing = restore_final_observations(observation, is_reset, info)
            success = self._read_success(info, is_reset)
        if get_autoreset_mode(env) is AutoresetMode.DISABLED:
            vector.reset_mask = terminated | truncated
        # No `info` holds the true state from before a reset.
        is_missing = is_reset if self._subject.state else is_missing
        return nests.take((observation, reward, terminated, truncated, success, is_missing), np.s_[: len(action)])

    def _read_success(self, info: dict[str, Any], is_reset: Array) -> Array:
        key = self._subject.success
        flags = None if key is None else read_info_flag(info, key, is_reset)
        self._saw_success |= flags is not None
        return np.zeros(self._size, bool) if flags is None else flags

    def true_state(self, state: list[_Vector]) -> Array | None:
        """The user's `state` gets the vector environment, and gives a row for each of its episodes."""
        if (read := self._subject.state) is None:
            return None
        with user_code("Your state function"):
            values = [
                arrays.to_host(read(as_given(vector.env))).reshape(self._size, -1)[: len(vector.rows)]
                for vector in state
            ]
        return np.concatenate(values, dtype=np.float64)

    @property
    def branching(self) -> str:
        raise CannotBranch(_NO_BRANCHES)

    def branch(self, state: Any, rows: Array, plans: Array, noise: Noise) -> Branches:
        raise CannotBranch(_NO_BRANCHES)

    def reseed(self, state: Any, noise: Noise) -> None:
        raise CannotBranch(_NO_BRANCHES)

    def settings(self) -> str | None:
        env = self._make()
        try:
            self._start(_Vector(env, np.arange(self._size)), np.arange(self._size))
            return fingerprint([env], strict=False)
        finally:
            env.close()

    def close(self) -> None:
        self._shared.restore()
        for env in self._envs:
            env.close()


def _find_time_limit(env: Any) -> int | None:
    """Return the declared maximum number of steps in an episode, if there is one."""
    core = as_given(env).unwrapped
    if isinstance(core, SyncVectorEnv):
        limits = [declared_limit(single) for single in core.envs]
        return None if None in limits else max(filter(None, limits))
    if isinstance(core, AsyncVectorEnv):
        return getattr(core.get_attr("spec")[0], "max_episode_steps", None)
    # ManiSkill's limit is in a wrapper, which ManiSkillVectorEnv keeps as `_env`. Isaac Lab has `max_episode_length`.
    holders = [*layers(as_given(getattr(env, "_env", env))), core, getattr(core, "spec", None)]
    names = ("_max_episode_steps", "max_episode_steps", "max_episode_length")
    return next((int(limit) for holder in holders for name in names if (limit := getattr(holder, name, None))), None)
