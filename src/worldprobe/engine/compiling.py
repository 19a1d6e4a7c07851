"""Compiling work on a JAX model, for batches of few sizes so that it is compiled seldom."""

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from worldprobe.core import nests
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.errors import optional
from worldprobe.core.nests import Nest
from worldprobe.engine.runtime import Runtime

_FEW_EPISODES, _MANY_EPISODES = 8, 128


class Compiled:
    """`function(runtime, *nests) -> nest` under `jax.jit`. The nests may hold containers that JAX does not know."""

    def __init__(self, runtime: Runtime, function: Callable[..., Nest]) -> None:
        self._jit, self._runtime, self._function = optional("jax", "jax").jit, runtime, function
        self._by_structure: dict[object, Callable[..., Nest]] = {}

    def __call__(self, runtime: Runtime, *arguments: Nest) -> Nest:
        structure = nests.structure(arguments)
        if structure not in self._by_structure:
            self._by_structure[structure] = self._compile(arguments)
        key = runtime.backend.rng() if runtime.is_stochastic else None
        return self._by_structure[structure](nests.leaves(arguments), key)

    def _compile(self, template: Nest) -> Callable[..., Nest]:
        result: Nest = None

        def traced(leaves: list[Tensor], key: Tensor) -> list[Tensor]:
            nonlocal result
            found = self._function(self._runtime.drawing_from(key), *nests.with_leaves(template, leaves))
            result = nests.apply(lambda _: np.zeros(0), found)
            return nests.leaves(found)

        jitted = self._jit(traced)

        def run(leaves: list[Tensor], key: Tensor) -> Nest:
            found = jitted(leaves, key)
            return nests.with_leaves(result, found)

        return run


def groups(runtime: Runtime, latent: Nest, episodes: int, samples: int) -> list[Array]:
    """The rows of a block in groups of one size. The last is filled up by repeating the last row."""
    few = episodes < _MANY_EPISODES and runtime.backend.memory is None
    size = max(1, min(_FEW_EPISODES if few else _MANY_EPISODES, runtime.most_rows(latent) // samples))
    return [np.minimum(np.arange(first, first + size), episodes - 1) for first in range(0, episodes, size)]


def rows_of(nest: Nest, rows: Array) -> Nest:
    """`nests.take`, in one call to the device, or in none if the rows are all of it."""
    if nests.rows(nest) == len(rows) == rows[-1] + 1 and rows[0] == 0:
        return nest
    return nests.with_leaves(nest, _taker()(nests.leaves(nest), rows))


@cache
def _taker() -> Any:
    return optional("jax", "jax").jit(lambda leaves, rows: [leaf[rows] for leaf in leaves])
