"""Row operations on a JAX simulator's batched state. All can be traced.

Not every leaf has a batch axis: MuJoCo Warp's contact buffers are shared by all rows, and each step refills them.
"""

import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from worldprobe.core.arrays import Tensor


def _map_batched_leaves(function: Callable[..., Tensor], states: Any, *others: Any) -> Any:
    """Apply `function(path, leaf, *other_leaves)` to the leaves that `jax.vmap` maps over, and keep the rest."""
    jax, unbatched_ranks = sys.modules["jax"], list[int]()
    jax.eval_shape(jax.vmap(lambda state: unbatched_ranks.extend(map(np.ndim, jax.tree.leaves(state)))), states)
    ranks = iter(unbatched_ranks)
    return jax.tree.map_with_path(
        lambda path, leaf, *rest: function(path, leaf, *rest) if leaf.ndim > next(ranks) else leaf, states, *others
    )


def take_rows(states: Any, rows: Tensor) -> Any:
    return _map_batched_leaves(lambda _, leaf: leaf[rows], states)


def select_rows(mask: Tensor, masked_states: Any, states: Any) -> Any:
    """Return `states` with the rows of `masked_states` where `mask` is true."""
    where = sys.modules["jax"].numpy.where
    return _map_batched_leaves(
        lambda _, leaf, masked: where(mask.reshape(-1, *[1] * (leaf.ndim - 1)), masked, leaf), states, masked_states
    )


def fork_rows(states: Any, rows: Tensor, seeds: Tensor) -> Any:
    """Return `rows` of `states`, with `seeds` folded into every PRNG key that they hold."""
    jax = sys.modules["jax"]

    def fork_leaf(path: Any, leaf: Tensor) -> Tensor:
        name = jax.tree_util.keystr(path).lower()
        is_raw_key = ("key" in name or "rng" in name) and leaf.shape[1:] == (2,) and leaf.dtype == np.uint32
        is_key = is_raw_key or (leaf.ndim == 1 and "key" in str(leaf.dtype))
        return jax.vmap(jax.random.fold_in)(leaf[rows], seeds) if is_key else leaf[rows]

    return _map_batched_leaves(fork_leaf, states)


def detect_contact_overflow(state: Any) -> Tensor:
    """Return whether one row's `state` holds MuJoCo Warp data whose shared contact buffer was too small."""
    jnp, data = sys.modules["jax"].numpy, getattr(getattr(state, "data", None), "_impl", None)
    if data is None or not hasattr(data, "naconmax"):
        return jnp.asarray(False)
    return jnp.any(jnp.maximum(data.nacon, data.ncollision) > data.naconmax)
