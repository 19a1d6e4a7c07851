"""A user's natively batched simulator, as a `World`."""

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from worldprobe.adapters.fingerprints import fingerprint
from worldprobe.core import arrays, nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array
from worldprobe.core.errors import InputError, require_count, user_code
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Noise
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import Branches, Simulator, Step

_BLOCK = 250


def _of_the_state(simulator: Simulator, name: str) -> Callable[[Nest], Any] | None:
    """The simulator's method of that name, if it has one that takes the state."""
    method = getattr(simulator, name, None)
    if not callable(method):
        return None
    try:
        inspect.signature(method).bind("state")
    except TypeError:
        return None
    return method


class SimulatorWorld:
    branching = "its state arrays"

    def __init__(self, simulator: Simulator, subject: Subject) -> None:
        self.simulator = simulator
        self.actions = Actions.of(subject.action_space or simulator.action_space)
        self.max_steps = self.time_limit = subject.max_steps or simulator.max_steps
        require_count("Your simulator's max_steps", self.max_steps)
        # A simulator may have a block to push, or keep its last success, under the names of these settings.
        block = getattr(simulator, "block", None)
        self.block = int(block) if isinstance(block, int | np.integer) and block is not True and block > 0 else _BLOCK
        self._success, self._progress = (_of_the_state(simulator, name) for name in ("success", "progress"))
        self.has_success = self._success is not None
        if subject.success is not None and not self.has_success:
            raise InputError("A batched simulator has no info for success= to name. Give it a method success(state).")
        self.observation_names = tuple(getattr(simulator, "observation_names", ()))
        self.state_names = tuple(getattr(simulator, "state_names", ()))

    def reset(self, noise: Noise) -> tuple[Any, Nest]:
        noise.seed_globals()
        with user_code("Your simulator's reset"):
            state = self.simulator.reset(noise)
        _require_rows("reset", state, len(noise))
        return state, self._observe(state, noise.streams.noise("sensor", noise.episodes, 0))

    def step(self, state: Any, action: Array, alive: Array, noise: Noise) -> Step:
        state, reward, terminated = self._advance(state, action, noise)
        observation = self._observe(state, noise.streams.noise("sensor", noise.episodes, noise.step + 1))
        nobody = np.zeros(len(action), bool)
        with user_code("Your simulator's success"):
            success = (
                arrays.to_host(self._success(state) if self._success else nobody).astype(bool).reshape(len(action))
            )
        return Step(state, observation, reward, terminated, nobody, success)

    def true_state(self, state: Any) -> Array:
        return nests.flatten(state)

    def branch(self, state: Any, rows: Array, plans: Array, noise: Noise) -> Branches:
        state, ended = nests.take(state, rows), np.zeros(len(rows), bool)
        observations: list[Nest] = []
        rewards, ends = [], []
        for depth in range(plans.shape[1]):
            luck, sensor = (
                noise.streams.noise(f"{noise.role}/{role}/{depth}", noise.episodes, noise.step + extra).spread(rows)
                for extra, role in enumerate(("env", "sensor"))
            )
            after, reward, terminated = self._advance(state, plans[:, depth], luck)
            state = nests.where(ended, state, after)
            observations.append(self._observe(state, sensor))
            rewards.append(np.where(ended, 0.0, reward))
            ends.append(ended := ended | terminated)
        with user_code("Your simulator's progress"):
            progress = arrays.to_host(self._progress(state)).reshape(len(rows)) if self._progress else None
        every = np.full(len(rows), plans.shape[1])
        return Branches(observations, np.stack(rewards, 1), np.stack(ends, 1), progress, every, every)

    def reseed(self, state: Any, noise: Noise) -> None:
        """A simulator has no generator of its own."""

    def settings(self) -> str | None:
        return fingerprint([self.simulator], strict=False)

    def close(self) -> None:
        """The simulator is the user's, and holds no episode."""

    def _observe(self, state: Nest, noise: Noise) -> Nest:
        with user_code("Your simulator's observe"):
            observation = nests.copy(nests.to_host(self.simulator.observe(nests.copy(state), noise)))
        _require_rows("observe", observation, len(noise))
        return observation

    def _advance(self, state: Nest, action: Array, noise: Noise) -> tuple[Nest, Array, Array]:
        noise.seed_globals()
        with user_code("Your simulator's step"):
            state, reward, terminated = self.simulator.step(nests.copy(state), action.copy(), noise)
        _require_rows("step", state, len(action))
        reward, terminated = nests.to_host((reward, terminated))
        for name, values in (("reward", reward), ("terminated", terminated)):
            if np.shape(values) != (len(action),):
                raise InputError(
                    f"Your simulator's step returned {name} of shape {list(np.shape(values))} for a batch of "
                    f"{len(action)}. Return one number per row: [B]."
                )
        return state, np.array(reward, np.float64), np.array(terminated, bool)


def _require_rows(method: str, nest: Nest, rows: int) -> None:
    shapes = [list(leaf.shape) for leaf in nests.leaves(nest)]
    if not shapes or any(shape[:1] != [rows] for shape in shapes):
        raise InputError(
            f"Your simulator's {method} returned arrays of shapes {shapes} for a batch of {rows}. "
            "Put the batch axis first in every array."
        )
