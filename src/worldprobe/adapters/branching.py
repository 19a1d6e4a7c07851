"""Copying a Gymnasium environment in mid-episode, by the cheapest way that is seen to work.

No way can be trusted untried: `deepcopy` of a MuJoCo or Box2D environment silently builds a new one,
and restoring physics leaves wrappers' counters and buffers behind.
"""

import copy
import sys
from collections import deque
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from worldprobe.adapters.luck import emulator_of
from worldprobe.core import nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array
from worldprobe.core.environments import DmEnv
from worldprobe.core.errors import CannotBranch
from worldprobe.core.nests import Nest

Outcome = tuple[Nest, float, bool, bool, dict[str, Any]]
_SCALARS = (bool, int, float, str, np.generic, type(None))
_TRIALS = 4
_COPIES = 2
_STEPS_TO_STICK = 3
_CONTINUATION = 40
_PLACES_AND_SIZES = ("body_pos", "body_quat", "geom_pos", "geom_quat", "geom_size", "site_pos", "site_size")


class Driver(Protocol):
    """Makes, starts and steps the user's environments. A `key` seeds the global generators for one step."""

    def make(self) -> Any: ...

    def start(self, env: Any, seed: int) -> Nest: ...

    def advance(self, env: Any, action: Array, key: int) -> Outcome: ...


@dataclass
class Live:
    """An environment in mid-episode, with what is needed to get there again: its seed, and each action and key."""

    env: Any
    seed: int
    steps: list[tuple[Array, int]]
    observation: Nest
    over: bool = False


def layers(env: Any) -> Iterator[Any]:
    """The wrappers, outermost first, and then the environment itself."""
    yield env
    while isinstance(env, gym.Wrapper):
        yield (env := env.env)
    if isinstance(env, DmEnv):
        yield from _dm_layers(env.inner)


def _dm_layers(env: Any) -> Iterator[Any]:
    """A dm_env's wrappers, itself, and its task."""
    yield env
    for name in ("_env", "_environment", "env", "_task"):
        if hasattr(inner := vars(env).get(name), "__dict__"):
            yield from _dm_layers(inner)


def _copy_physics(source: Any, target: Any) -> None:
    """dm_control's tasks keep their goals in the model, so the places and sizes there are copied too."""
    for name in _PLACES_AND_SIZES:
        getattr(target.model.ptr, name)[...] = getattr(source.model.ptr, name)
    sys.modules["mujoco"].mj_copyData(target.data.ptr, target.model.ptr, source.data.ptr)


def _is_data(value: Any) -> bool:
    if isinstance(value, list | tuple | deque):
        return all(map(_is_data, value))
    if isinstance(value, dict):
        return all(map(_is_data, value.values()))
    return isinstance(value, (np.ndarray, *_SCALARS))


def _copy_attributes(live: Live, spare: Any, driver: Driver) -> Any:
    if emulator := emulator_of(live.env):
        # An emulator's saved state lacks the action that may stick, so the spare is first made to hold that.
        if not live.steps:
            emulator_of(spare).reset_game()
        elif emulator.getFloat("repeat_action_probability"):
            emulator_of(spare).restoreState(emulator.cloneState(include_rng=True))
            for _ in range(_STEPS_TO_STICK):
                driver.advance(spare, *live.steps[-1])
        emulator_of(spare).restoreState(emulator.cloneState(include_rng=True))
    mujoco = sys.modules.get("mujoco")
    for source, target in zip(layers(live.env), layers(spare), strict=True):
        for name, value in vars(source).items():
            if isinstance(value, _SCALARS):
                vars(target)[name] = value
            elif mujoco and isinstance(value, mujoco.MjData):
                mujoco.mj_copyData(vars(target)[name], target.model, value)
            elif mujoco and name == "_physics":
                _copy_physics(value, vars(target)[name])
            elif isinstance(value, np.random.RandomState):
                vars(target)[name].set_state(value.get_state())
            elif isinstance(value, np.random.Generator) and isinstance(vars(target).get(name), np.random.Generator):
                vars(target)[name].bit_generator.state = value.bit_generator.state
            elif name not in ("metadata", "_saved_kwargs", "_ezpickle_args", "_ezpickle_kwargs") and _is_data(value):
                vars(target)[name] = copy.deepcopy(value)
    return spare


def _deep_copy(live: Live, spare: Any, driver: Driver) -> Any:
    return copy.deepcopy(live.env)


def _replay(live: Live, spare: Any, driver: Driver) -> Any:
    driver.start(spare, live.seed)
    for action, key in live.steps:
        driver.advance(spare, action, key)
    return spare


def _replay_anew(live: Live, spare: Any, driver: Driver) -> Any:
    """For an environment that keeps something across resets."""
    return _replay(live, driver.make(), driver)


_WAYS = {
    "copying its attributes": _copy_attributes,
    "deepcopy": _deep_copy,
    "seed and replay": _replay,
    "seed and replay in a new instance": _replay_anew,
}


@dataclass
class Brancher:
    name: str
    spare: Any
    driver: Driver

    def copy(self, live: Live) -> Any:
        """An environment in the same state. It is good until the next call."""
        made = _WAYS[self.name](live, self.spare, self.driver)
        if _WAYS[self.name] is _replay_anew:
            self.spare.close()
            self.spare = made
        return made


def _continue(env: Any, plan: Array, driver: Driver) -> list[bytes]:
    trace = []
    for key, action in enumerate(plan):
        observation, reward, terminated, truncated, _ = driver.advance(env, action, key)
        trace += [np.asarray(part).tobytes() for part in nests.items((observation, reward, terminated, truncated))]
        if terminated or truncated:
            break
    return trace


def _under_way(driver: Driver, seed: int, plan: Array) -> Live:
    """A new environment after as much of the plan as its episode lasts."""
    env = driver.make()
    live = Live(env, seed, [], driver.start(env, seed))
    for key, action in enumerate(plan):
        if any(driver.advance(env, action, key)[2:4]):
            env.close()
            return _under_way(driver, seed, plan[: key // 2])
        live.steps.append((action, key))
    return live


def _reproduces(brancher: Brancher, actions: Actions, max_steps: int) -> bool:
    """Whether copies continue bit for bit as their source then does, although the spare has lived other episodes."""
    rng, driver = np.random.default_rng(0), brancher.driver
    for trial in range(_TRIALS):
        plans = actions.from_uniform(rng.random((3, _CONTINUATION, *actions.shape)))
        driver.start(brancher.spare, 100 + trial)
        _continue(brancher.spare, plans[0, :3], driver)
        live = _under_way(driver, trial, plans[1, : min(2 + 4 * trial, max_steps // 2)])
        with closing(live.env):
            try:
                copies = [_continue(brancher.copy(live), plans[2], driver) for _ in range(_COPIES)]
            except Exception:  # whatever goes wrong with a copy, this way of copying does not work
                return False
            if copies != [_continue(live.env, plans[2], driver)] * _COPIES:
                return False
    return True


def verified_brancher(driver: Driver, actions: Actions, max_steps: int) -> Brancher:
    for name in _WAYS:
        if _reproduces(brancher := Brancher(name, driver.make(), driver), actions, max_steps):
            return brancher
        brancher.spare.close()
    raise CannotBranch(
        "The environment cannot be branched: neither a copy of it nor a replay of its episode reproduces its next "
        "steps. Make it draw all random numbers from self.np_random."
    )
