"""Gymnasium environments, as a `World`: a new instance for each episode, since some keep state across resets."""

import copy
import weakref
from contextlib import closing
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from worldprobe.adapters.branching import Brancher, Live, Outcome, layers, verified_brancher
from worldprobe.adapters.channel_names import Vocabulary, vocabulary
from worldprobe.adapters.fingerprints import fingerprint
from worldprobe.adapters.luck import EmulatorLuck, SharedLuck, emulator_of, reseed
from worldprobe.adapters.time_limits import declared_limit, lifted, observed_limit
from worldprobe.core import arrays, nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array
from worldprobe.core.deadlines import stop_if_late
from worldprobe.core.environments import DmEnv, as_given, make_env
from worldprobe.core.errors import InputError, UserCodeError, user_code
from worldprobe.core.keeping import job_store
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Noise
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import LONGEST_EPISODE, Branches, Step


def batch(observations: list[Any]) -> Nest:
    """Stack single observations. A scalar becomes `[B, 1]`."""
    first = observations[0]
    if isinstance(first, dict):
        return {key: batch([item[key] for item in observations]) for key in first}
    if isinstance(first, tuple):
        return tuple(batch([item[i] for item in observations]) for i in range(len(first)))
    stacked = np.array(observations)
    if stacked.dtype.kind not in "fiub":
        raise InputError(f"The environment's observation holds {type(first).__name__}. Wrap it to return numbers.")
    return stacked[:, None] if stacked.ndim == 1 else stacked


def _copy_to_host(observation: Nest) -> Nest:
    return nests.apply(lambda leaf: arrays.to_host(leaf).copy(), observation)


@dataclass
class _Branch:
    """One row of `Branches`."""

    observations: list[Nest]
    rewards: Array
    ended: Array
    steps: int
    in_time: int
    progress: float = 0.0

    @staticmethod
    def of_length(steps: int) -> "_Branch":
        return _Branch([], np.zeros(steps), np.zeros(steps, bool), steps=steps, in_time=steps)


class GymWorld:
    """With `reuses`, instances are reset and used again, as they are in the user's own loop."""

    block = 50
    observation_names: tuple[str, ...] = ()
    state_names: tuple[str, ...] = ()

    def __init__(self, first: Any, subject: Subject, reuses: bool = False) -> None:
        self._subject, self._reuses = subject, reuses
        self._unused, self._running, self._cores = [first], list[Any](), weakref.WeakValueDictionary[int, Any]()
        self._cores[id(as_given(first.unwrapped))] = first.unwrapped
        self._is_dm = isinstance(first, DmEnv)
        self._shared = SharedLuck([subject.env, *map(type, layers(first))])
        self._declared_limit, self._action_shape = declared_limit(first), first.action_space.shape
        self.actions = Actions.of(subject.action_space or first.action_space)
        self.has_success, self._saw_success = subject.success is not None, False

    @cached_property
    def time_limit(self) -> int | None:
        if limit := self._subject.max_steps or -(-(self._declared_limit or 0) // self._subject.action_repeat):
            return limit
        with closing(self.make()) as env:
            self.start(env, 0)
            return observed_limit(lambda: self.advance(env, self.actions.idle, None)[2:4])

    @property
    def max_steps(self) -> int:
        return self.time_limit or LONGEST_EPISODE

    @cached_property
    def _template(self) -> DmEnv | None:
        """An unused dm_control environment. Copying one takes a fifth of the time that loading it does."""
        source = self._subject.env
        return job_store().get(("template", source), lambda: _copyable(make_env(source))) if self._is_dm else None

    def make(self) -> Any:
        if self._unused:
            return self._unused.pop()
        stop_if_late()
        env = copy.deepcopy(self._template) if self._template else make_env(self._subject.env)
        if id(as_given(env.unwrapped)) in self._cores:
            raise InputError("The env factory returned the same environment twice. Make a new one on each call.")
        self._cores[id(as_given(env.unwrapped))] = env.unwrapped
        return env

    def start(self, env: Any, seed: int) -> Nest:
        # A generator that reset does not seed would give every episode the same luck, or luck that never repeats.
        reseed(env, seed)
        self._shared.seed(seed)
        with user_code("Your environment's reset"):
            result = env.reset(seed=seed)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
            raise InputError("The environment's reset must return (observation, info), as in Gymnasium.")
        return _copy_to_host(result[0])

    def reset(self, noise: Noise) -> tuple[list[Live], Nest]:
        while self._running and not self._reuses:
            self._running.pop().close()
        while len(self._running) < len(noise):
            self._running.append(self.make())
        seeded = zip(self._running, noise.seeds(), strict=False)
        state = [Live(env, seed, [], self.start(env, seed)) for env, seed in seeded]
        return state, batch([live.observation for live in state])

    def step(self, state: list[Live], action: Array, alive: Array, noise: Noise) -> Step:
        reward, keys = np.zeros(len(state)), noise.seeds()
        terminated, truncated, success = np.zeros((3, len(state)), bool)
        for row in np.flatnonzero(alive):
            live = state[row]
            live.steps.append((action[row], keys[row]))
            live.observation, reward[row], terminated[row], truncated[row], info = self.advance(
                live.env, *live.steps[-1]
            )
            live.over = terminated[row] or truncated[row]
            if self.has_success:
                success[row] = self._success(live, info)
        return Step(state, batch([live.observation for live in state]), reward, terminated, truncated, success)

    def _success(self, live: Live, info: dict[str, Any]) -> bool:
        key = str(self._subject.success)
        self._saw_success |= key in info
        if not self._saw_success and (live.over or len(live.steps) == self.max_steps):
            raise InputError(f"success={key!r} is not in the step's info, which has {list(info)}.")
        return bool(info.get(key, False))

    def advance(self, env: Any, action: Array, key: int | None) -> Outcome:
        if key is not None:
            self._shared.seed(key)
        total, info, solved = 0.0, dict[str, Any](), self._subject.success
        for _ in range(self._subject.action_repeat):
            with user_code("Your environment's step"):
                result = env.step(action.reshape(self._action_shape).copy() if self.actions.shape else int(action))
            if len(result) != 5 or (reward := arrays.to_host(result[1])).size != 1:
                raise InputError(
                    "The environment's step must return (observation, reward, terminated, truncated, info), "
                    "with one number as the reward, as in Gymnasium."
                )
            total += reward.item()
            info = result[4] if solved is None or not info.get(solved) else info  # a success in any step counts
            if result[2] or result[3]:
                break
        return _copy_to_host(result[0]), total, bool(result[2]), bool(result[3]), info

    def true_state(self, state: list[Live]) -> Array | None:
        with user_code("Your state function"):
            own = self._subject.state
            found = [nests.to_host(own(as_given(live.env))) if own else _usual_state(live.env) for live in state]
            return None if found[0] is None else np.array(found, np.float64).reshape(len(state), -1)

    @cached_property
    def brancher(self) -> Brancher:
        return verified_brancher(self, self.actions, self.max_steps)

    @property
    def branching(self) -> str:
        return self.brancher.name

    @cached_property
    def _emulator_luck(self) -> EmulatorLuck:
        with closing(self.make()) as spare:
            return EmulatorLuck(spare)

    def _new_luck(self, env: Any, seed: int) -> None:
        reseed(env, seed)
        if emulator_of(env):
            self._emulator_luck.reseed(env, seed)

    def _follow(self, live: Live, plan: Array, seed: int) -> "_Branch":
        stop_if_late()
        env, found = self.brancher.copy(live), _Branch.of_length(len(plan))
        self._new_luck(env, seed)  # or it would foresee the episode's own
        self._shared.seed(seed)
        observation, going = live.observation, not live.over
        with lifted(env) as time_is_up:
            for depth, action in enumerate(plan):
                if going:
                    try:
                        observation, reward, terminated, truncated, _ = self.advance(env, action, None)
                    except UserCodeError:
                        if depth < found.in_time:
                            raise
                        reward, terminated, truncated = 0.0, False, False  # it was never meant to get this far
                        found.steps, going = depth, False
                    found.ended[depth:], found.rewards[depth] = terminated, reward if depth < found.in_time else 0.0
                    going = going and not (terminated or truncated)
                    if truncated and not terminated:
                        found.steps = depth + 1
                    if not terminated and (truncated or time_is_up()):
                        found.in_time = min(found.in_time, depth + 1)
                found.observations.append(observation)
        if self._subject.progress:
            with user_code("Your progress function"):
                found.progress = float(self._subject.progress(as_given(env)))
        return found

    def branch(self, state: list[Live], rows: Array, plans: Array, noise: Noise) -> Branches:
        seeds = noise.seeds()
        found = [self._follow(state[row], plan, seeds[row]) for row, plan in zip(rows, plans, strict=True)]
        observations = [batch(list(step)) for step in zip(*(one.observations for one in found), strict=True)]
        return Branches(
            observations,
            rewards=np.array([one.rewards for one in found]),
            ended=np.array([one.ended for one in found]),
            progress=np.array([one.progress for one in found]) if self._subject.progress else None,
            steps=np.array([one.steps for one in found]),
            in_time=np.array([one.in_time for one in found]),
        )

    def reseed(self, state: list[Live], noise: Noise) -> None:
        for live, seed in zip(state, noise.seeds(), strict=True):
            self._new_luck(live.env, seed)

    @property
    def vocabulary(self) -> Vocabulary:
        with closing(self.make()) as env:
            return vocabulary(env, bool(self._subject.state))

    def settings(self) -> str | None:
        with closing(self.make()) as env:
            self.start(env, 0)
            return fingerprint([env], strict=False)

    def close(self) -> None:
        self._shared.restore()
        spares = [self.brancher.spare] if "brancher" in vars(self) else []
        for env in (*self._unused, *self._running, *spares):
            env.close()


def _usual_state(env: Any) -> Array | None:
    core = env.unwrapped
    if isinstance(core, DmEnv):
        return core.inner.physics.get_state() if hasattr(core.inner, "physics") else None
    if hasattr(getattr(core, "data", None), "qpos"):
        return np.concatenate([core.data.qpos, core.data.qvel])
    state = getattr(core, "state", None)
    numeric = isinstance(state, np.ndarray) or (isinstance(state, tuple | list) and all(map(np.isscalar, state)))
    return np.array(state) if numeric and np.array(state).dtype.kind in "fiub" else None


def _copyable(env: DmEnv) -> DmEnv | None:
    """A wrapper may keep functions that close over the environment, and a copy of those would drive the original."""
    is_bare = type(env.inner).__module__ == "dm_control.rl.control"
    return env if is_bare and type(env.inner.task).__module__.startswith("dm_control.suite.") else None
