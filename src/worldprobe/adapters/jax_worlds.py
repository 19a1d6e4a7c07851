"""JAX simulators in the style of Brax and MuJoCo Playground, as a `World`. Their state stays on the device."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from worldprobe.adapters import jax_states
from worldprobe.adapters.fingerprints import fingerprint
from worldprobe.core import nests
from worldprobe.core.actions import Actions
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.environments import action_space_of, resolve_action_repeat
from worldprobe.core.errors import InputError, optional, user_code
from worldprobe.core.keeping import job_store
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Noise
from worldprobe.core.subject import Subject
from worldprobe.core.worlds import LONGEST_EPISODE, Branches, Step

_FEWEST_ROWS, _MANY_ROWS = 8, 128


class Outputs(NamedTuple):
    """What is read from a batch of states after a step."""

    observation: Nest
    reward: Tensor
    terminated: Tensor
    truncated: Tensor
    success: Tensor
    true_state: Tensor | None
    contact_overflow: Tensor


@dataclass
class Batch:
    """The simulator's states, which may have spare rows at the end, and the true state of those in use."""

    states: Any
    true_state: Array | None


def _filled(rows: int) -> Array:
    """Row numbers, with the last repeated up to one of a few sizes, since each size is compiled anew."""
    size = _FEWEST_ROWS * 4 ** max(0, math.ceil(math.log(rows / _FEWEST_ROWS, 4)))
    size = size if rows <= _MANY_ROWS else 2 ** math.ceil(math.log2(rows))
    return np.minimum(np.arange(size), rows - 1)


class JaxWorld:
    branching = "its state arrays"
    block = 1024
    observation_names: tuple[str, ...] = ()
    state_names: tuple[str, ...] = ()

    def __init__(self, simulator: Any, subject: Subject) -> None:
        self.simulator, self._subject, self._jax = simulator, subject, optional("jax", "jax")
        self.actions = Actions.of(subject.action_space or action_space_of(simulator))
        self.has_success = subject.success is not None
        self.action_repeat = resolve_action_repeat(simulator, subject.action_repeat)
        self.time_limit = subject.max_steps or -(-_limit(simulator) // self.action_repeat) or None
        self.max_steps = self.time_limit or LONGEST_EPISODE
        self.identity = (
            simulator,
            self.action_repeat,
            subject.success,
            subject.state,
            subject.progress,
            repr(self.actions),
        )
        """All that its compiled functions depend on."""
        self._start, self._advance, self._fork, self._progress, self.take_rows = job_store().get(
            ("jax world", *self.identity), self._jit
        )

    def _jit(self) -> list[Any]:
        jax = self._jax
        progress = jax.vmap(self._subject.progress or (lambda state: 0.0))
        functions = jax.vmap(self._start_one), self.advance, jax_states.fork_rows, progress, jax_states.take_rows
        return list(map(jax.jit, functions))

    def _start_one(self, seed: Tensor) -> tuple[Any, Nest, Tensor | None]:
        with user_code("Your simulator's reset"):
            state = self.simulator.reset(self._jax.random.PRNGKey(seed))
        if not all(hasattr(state, name) for name in ("obs", "reward", "done")) or np.shape(state.reward):
            raise InputError(
                "A JAX simulator's reset(key) must return one episode's state, with obs, reward and done. "
                "Pass it with no wrapper that batches it."
            )
        if any(key.endswith("first_obs") for key in getattr(state, "info", ())):
            raise InputError(
                "The simulator resets itself, which hides each episode's last observation. "
                "Pass it without that wrapper, as from brax.envs.create(name, auto_reset=False)."
            )
        return state, self._observation(state), self._true_state(state)

    def _observation(self, state: Any) -> Nest:
        return self._jax.tree.map(self._jax.numpy.atleast_1d, state.obs)

    def _true_state(self, state: Any) -> Tensor | None:
        jnp = self._jax.numpy
        if self._subject.state:
            with user_code("Your state function"):
                return jnp.ravel(jnp.asarray(self._subject.state(state)))
        for holder, position, speed in (("data", "qpos", "qvel"), ("pipeline_state", "q", "qd")):
            if hasattr(physics := getattr(state, holder, None), position):
                return jnp.concatenate([getattr(physics, position), getattr(physics, speed)])
        return None

    def _step_one(self, state: Any, action: Tensor) -> tuple[Any, Outputs]:
        jax, key = self._jax, self._subject.success
        with user_code("Your simulator's step"):
            state = self.simulator.step(jax.tree.map(lambda leaf: leaf, state), action)  # it may write to its dicts
        if key is not None and key not in _extras(state):
            raise InputError(f"success={key!r} is in neither the state's info nor its metrics: {list(_extras(state))}.")
        truncated = self._flag(state, "truncation")
        return state, Outputs(
            observation=self._observation(state),
            reward=1.0 * state.reward,
            terminated=jax.numpy.asarray(state.done, bool) & ~truncated,
            truncated=truncated,
            success=self._flag(state, key),
            true_state=self._true_state(state),
            contact_overflow=jax_states.detect_contact_overflow(state),
        )

    def _flag(self, state: Any, key: str | None) -> Tensor:
        return self._jax.numpy.asarray(_extras(state).get(key, False), bool)

    def advance(self, states: Any, actions: Tensor) -> tuple[Any, Outputs]:
        """One agent step of a batch, on the device. A row stops repeating its action once it is done. Traceable."""
        step_batch = self._jax.vmap(self._step_one)

        def repeat_action(carry: tuple[Any, Outputs], _: None) -> tuple[tuple[Any, Outputs], None]:
            states, previous = carry
            states, outputs = step_batch(states, actions)
            outputs = outputs._replace(
                reward=previous.reward + outputs.reward,
                success=previous.success | outputs.success,
                contact_overflow=previous.contact_overflow | outputs.contact_overflow,
            )
            return jax_states.select_rows(previous.terminated | previous.truncated, carry, (states, outputs)), None

        result = step_batch(states, actions)
        if self.action_repeat > 1:
            result, _ = self._jax.lax.scan(repeat_action, result, length=self.action_repeat - 1)
        return result

    def reset(self, noise: Noise) -> tuple[Batch, Nest]:
        states, *seen = self._start(noise.words()[_filled(len(noise))])
        observation, true_state = self._fetched(seen, len(noise))
        return Batch(states, true_state), observation

    def _fetched(self, nest: Nest, rows: int) -> Nest:
        return nests.take(nests.to_host(self._jax.device_get(nest)), np.s_[:rows])

    def step(self, state: Batch, action: Array, alive: Array, noise: Noise) -> Step:
        states, outputs = self._advance(state.states, action[_filled(len(action))])
        return as_step(states, self._fetched(outputs, len(action)))

    def true_state(self, state: Batch) -> Array | None:
        return None if state.true_state is None else state.true_state.astype(np.float64)

    def branch(self, state: Batch, rows: Array, plans: Array, noise: Noise) -> Branches:
        filled = _filled(len(rows))
        states = self._fork(state.states, rows[filled], noise.words()[rows[filled]])
        terminated, stopped = np.zeros((2, len(rows)), bool)
        step_counts, progress = np.full(len(rows), plans.shape[1]), np.zeros(len(rows))
        observations: list[Nest] = []
        rewards, terminations = list[Array](), list[Array]()
        for depth, action in enumerate(plans[filled].swapaxes(0, 1)):
            states, outputs = self._advance(states, action)
            step = as_step(states, self._fetched(outputs, len(rows)))
            observations.append(nests.where(stopped, observations[-1], step.observation) if depth else step.observation)
            if self._subject.progress:
                with user_code("Your progress function"):
                    progress = np.where(stopped, progress, self._fetched(self._progress(states), len(rows)))
            rewards.append(np.where(stopped, 0.0, step.reward))
            terminations.append(terminated := terminated | (step.terminated & ~stopped))
            # Past its time limit, Brax's EpisodeWrapper leaves `done` set, which would read as termination.
            step_counts[step.truncated & ~stopped] = depth + 1
            stopped = stopped | step.terminated | step.truncated
        measured = progress if self._subject.progress else None
        return Branches(
            observations, np.stack(rewards, 1), np.stack(terminations, 1), measured, step_counts, step_counts
        )

    def reseed(self, state: Batch, noise: Noise) -> None:
        filled = _filled(len(noise))
        state.states = self._fork(state.states, filled, noise.words()[filled])

    def settings(self) -> str | None:
        return fingerprint([self.simulator], strict=False)

    def close(self) -> None:
        """The simulator is the user's, and holds no episode."""


def _extras(state: Any) -> dict[Any, Any]:
    return {**getattr(state, "metrics", {}), **getattr(state, "info", {})}


def as_step(states: Any, found: Outputs) -> Step:
    """From outputs that are on the host."""
    if found.contact_overflow.any():
        raise InputError(
            f"MuJoCo Warp dropped contacts: a batch of {len(found.reward)} states overflowed the buffer that they "
            "share, so the physics is wrong. Raise naconmax in the simulator's configuration."
        )
    reward = found.reward.astype(np.float64)
    return Step(
        Batch(states, found.true_state), found.observation, reward, found.terminated, found.truncated, found.success
    )


def _limit(simulator: Any) -> int:
    """Brax's wrapper counts the steps that it repeats. Playground keeps the limit in its configuration. 0 if none."""
    if length := getattr(simulator, "episode_length", None):
        return -(-int(length) // int(getattr(simulator, "action_repeat", 1)))
    return int(getattr(getattr(simulator, "_config", None), "episode_length", 0))
