"""Making an environment from whatever the user gave as `env`."""

import copy
from typing import Any

import gymnasium as gym
import numpy as np

from worldprobe.core.batched_envs import BatchedEnv, acquire_exclusive_simulator, adapt_batched_env, is_batched_env
from worldprobe.core.errors import InputError, user_code
from worldprobe.core.worlds import Simulator

_KINDS = (
    "a gymnasium.Env or VectorEnv, a dm_env.Environment, a JAX simulator with reset(key), step(state, action) and "
    "action_size, or a batched wp.Simulator"
)


class DmEnv(gym.Env[Any, Any]):
    """A `dm_env.Environment`, as dm_control makes them. It has no seed to set: its generators are restarted."""

    def __init__(self, inner: Any) -> None:
        self.inner, spec = inner, inner.action_spec()
        if not hasattr(spec, "minimum"):
            raise InputError(f"The action spec is {spec}. Wrap the environment so that it is one bounded array.")
        low, high = (np.broadcast_to(bound, spec.shape) for bound in (spec.minimum, spec.maximum))
        self.action_space: Any
        if np.issubdtype(spec.dtype, np.floating):
            self.action_space = gym.spaces.Box(low, high, spec.shape, np.dtype(spec.dtype).type)
        elif spec.shape:
            self.action_space = gym.spaces.MultiDiscrete(high - low + 1, start=low)
        else:
            self.action_space = gym.spaces.Discrete(int(high - low) + 1, start=int(low))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.inner.reset().observation, {}

    def step(self, action: Any) -> Any:
        result = self.inner.step(action)
        terminated = result.last() and result.discount == 0
        return result.observation, result.reward, terminated, result.last() and not terminated, {}

    def close(self) -> None:
        self.inner.close()


def as_given(env: Any) -> Any:
    """The object that the user's own `state` and `progress` functions expect."""
    return env.inner if isinstance(env, DmEnv | BatchedEnv) else env


def _is_dm_env(env: Any) -> bool:
    # TorchRL's environments have an action_spec too, but it is no method.
    has_spec = not isinstance(env, type | gym.Env) and callable(getattr(env, "action_spec", None))
    return has_spec and hasattr(env, "reset") and hasattr(env, "step")


def is_jax_simulator(env: Any) -> bool:
    """In the style of Brax and MuJoCo Playground."""
    others = type | gym.Env | gym.vector.VectorEnv | Simulator
    return not isinstance(env, others) and all(hasattr(env, name) for name in ("action_size", "reset", "step"))


def _holds_no_episode(env: Any) -> bool:
    return is_jax_simulator(env) or (isinstance(env, Simulator) and not isinstance(env, type | gym.Env))


def make_env(env: Any) -> Any:
    """A new Gymnasium environment or vector of them, or a simulator."""
    if isinstance(env, str):
        if (simulator := acquire_exclusive_simulator(env)) is not None:
            return simulator
        try:
            made = gym.make(env)
        except gym.error.Error as error:
            raise InputError(f"Gymnasium cannot make env={env!r}: {error}") from None
        return adapt_batched_env(made, env) if is_batched_env(made) else made
    if _holds_no_episode(env):
        return env
    if is_batched_env(env):
        return BatchedEnv(env, is_owned=False)
    if _is_dm_env(env):
        try:
            return DmEnv(copy.deepcopy(env))
        except (TypeError, RecursionError):
            raise InputError("This dm_env cannot be copied. Pass a function that makes one: env=lambda: ...") from None
    if not callable(env):
        raise InputError(
            f"env= got a {type(env).__name__} object. Episodes run side by side, so pass a function "
            f"(env=lambda: gym.make(...)) that makes {_KINDS}; or pass a Gymnasium id."
        )
    if (simulator := acquire_exclusive_simulator(env)) is not None:
        return simulator
    with user_code("Your env factory"):
        made = env()
    if is_batched_env(made):
        return adapt_batched_env(made, env)
    if isinstance(made, gym.Env | gym.vector.VectorEnv) or _holds_no_episode(made):
        return made
    if _is_dm_env(made):
        return DmEnv(made)
    raise InputError(f"The env factory returned a {type(made).__name__}. Return {_KINDS}.")


def action_space_of(env: Any) -> Any:
    """For one episode of something that `make_env` made."""
    if isinstance(env, gym.vector.VectorEnv):
        return env.single_action_space
    if is_jax_simulator(env) and not isinstance(getattr(env, "action_space", None), gym.Space):
        return gym.spaces.Box(-1.0, 1.0, (int(env.action_size),))
    return env.action_space


def resolve_action_repeat(env: Any, requested: int) -> int:
    """Return how many times to call the `step` of what `make_env` made, for `Subject(action_repeat=requested)`.

    MuJoCo Playground declares a repeat in `_config`, and leaves it to a training wrapper. Brax's `EpisodeWrapper`,
    which has an `action_repeat` attribute, applies its own.
    """
    if not is_jax_simulator(env) or hasattr(env, "action_repeat"):
        return requested
    configured = int(getattr(getattr(env, "_config", None), "action_repeat", 1))
    if configured > 1 and requested not in (1, configured):
        raise InputError(
            f"Subject has action_repeat={requested}, but the simulator's config has action_repeat={configured}. "
            f"Leave it out of Subject, and set the total in the config: config_overrides={{'action_repeat': ...}}."
        )
    return max(configured, requested)
