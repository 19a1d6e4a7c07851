"""Recovering the last step of an episode from a vector environment that reset its row in that same step."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.vector import AutoresetMode

from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Array
from worldprobe.core.batched_envs import BatchedEnv
from worldprobe.core.environments import as_given
from worldprobe.core.nests import Nest

_FINAL_OBSERVATION_KEYS = ("final_obs", "final_observation")
"""Gymnasium 1.x uses the first. ManiSkill and Gymnasium 0.x use the second."""


def get_autoreset_mode(env: Any) -> AutoresetMode:
    return AutoresetMode(env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP))


def read_flags(values: Any, row_count: int) -> Array:
    """Return a scalar, or one value per row on any device, as a new boolean array `[row_count]`."""
    return np.broadcast_to(arrays.to_host(values).reshape(-1), row_count).astype(bool)


def _read_mask(info: Mapping[str, Any], key: str, row_count: int) -> Array:
    """Return the rows for which `info[key]` is valid: those of its `_key` mask, or all if it has none."""
    return read_flags(key in info and info.get(f"_{key}", True), row_count)


def _is_per_row(values: Any) -> bool:
    """Return whether `values` holds one object per row, as opposed to arrays that are batched over rows."""
    return isinstance(values, list) or (isinstance(values, np.ndarray) and values.dtype == object)


def find_reset_rows(env: Any, done: Array, info: Mapping[str, Any]) -> Array:
    """Return which of the `done` rows already hold the next episode, right after `env.step`."""
    if isinstance(env, BatchedEnv) and env.has_deferred_reset:
        return np.zeros_like(done)
    # ManiSkill resets only under a wrapper, whatever its metadata says. Its step counter shows whether it did.
    counter = getattr(as_given(env).unwrapped, "elapsed_steps", None)
    if arrays.is_tensor(counter) and tuple(counter.shape) == done.shape:  # type: ignore[union-attr]
        return done & (arrays.to_host(counter) == 0)
    is_same_step = get_autoreset_mode(env) is AutoresetMode.SAME_STEP
    return done & (is_same_step or any(key in info for key in _FINAL_OBSERVATION_KEYS))


def restore_final_observations(observation: Nest, is_reset: Array, info: Mapping[str, Any]) -> Array:
    """Write the final observations in `info` into the reset rows of `observation`, which is on the host.

    Returns:
        The reset rows for which `info` has no final observation.
    """
    key = next((key for key in _FINAL_OBSERVATION_KEYS if key in info), None)
    if key is None or not is_reset.any():
        return is_reset
    is_available = is_reset & _read_mask(info, key, len(is_reset))
    final = info[key] if _is_per_row(info[key]) else nests.to_host(info[key])
    for row in np.flatnonzero(is_available):
        values = final[row] if _is_per_row(final) else nests.take(final, row)
        # `flatten_up_to` matches dict entries by key, whatever their order.
        for leaf, value in zip(
            nests.items(observation), nests.structure(observation).flatten_up_to(values), strict=True
        ):
            leaf[row] = arrays.to_host(value)
    return is_reset & ~is_available


def read_info_flag(info: Mapping[str, Any], key: str, is_reset: Array) -> Array | None:
    """Return `info[key]` by row, from `info["final_info"]` for the reset rows. None if neither has `key`."""
    row_count, final_info = len(is_reset), info.get("final_info", {})
    if _is_per_row(final_info):
        has_key = [key in (entry or {}) for entry in final_info]
        flags = [is_present and bool(entry[key]) for is_present, entry in zip(has_key, final_info, strict=True)]
        final_info = {key: flags} if any(has_key) else {}
    if key not in info and key not in final_info:
        return None
    current, final = (
        read_flags(source.get(key, False), row_count) & _read_mask(source, key, row_count)
        for source in (info, final_info)
    )
    return np.where(is_reset & _read_mask(info, "final_info", row_count), final, current)
