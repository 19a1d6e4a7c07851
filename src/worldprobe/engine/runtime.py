"""Calling a model: conversion of inputs, keyed randomness and checks on every output."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from worldprobe.adapters.backends import BACKENDS, CHUNK_NUMBERS, Backend
from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.deadlines import stop_if_late
from worldprobe.core.errors import InputError
from worldprobe.core.keeping import job_store
from worldprobe.core.model import PARTS, Function, Part, WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams


class Runtime:
    """A model ready to be called. Latents stay on its device; host arrays are moved there on the way in."""

    def __init__(self, model: WorldModel, policy: Function | None = None) -> None:
        self.backend = BACKENDS[model.arrays](
            [*(getattr(model, name) for name in PARTS), policy], model.device, model.dtype
        )
        self._policy, self._on_device, self.store = policy, False, job_store()
        self._load(model)

    def _load(self, model: WorldModel) -> None:
        self.model = model
        self.parts = {name: model.part(name) for name in PARTS if model.has(name)}
        if self._policy is not None:
            self.parts["policy"] = Part("policy", self._policy)

    def using(self, model: WorldModel) -> "Runtime":
        """A variant of the model, on the same device and random stream."""
        if model is self.model:
            return self
        variant = copy.copy(self)
        variant._load(model)
        return variant

    def acting_by(self, policy: Function | None) -> "Runtime":
        """The same model, with another policy."""
        variant = copy.copy(self)
        variant._policy = policy
        variant._load(self.model)
        return variant

    def drawing_from(self, key: Tensor) -> "Runtime":
        """The same model, with a JAX key of its own."""
        variant = copy.copy(self)
        variant.backend = copy.copy(self.backend)
        variant.backend.resume(key)
        return variant

    def on_device(self) -> "Runtime":
        """The same model, whose `flat` and `decode` leave their results on its device, so that gradients pass."""
        variant = copy.copy(self)
        variant._on_device = True
        return variant

    def flat(self, nest: Nest) -> Tensor:
        """`[B, width]`, by default on the host."""
        if self._on_device:
            return nests.side_by_side([arrays.summable(leaf) for leaf in nests.leaves(nest)])
        return nests.flatten(nest)

    def seed(self, streams: Streams, *key: object) -> None:
        self.backend.seed(streams.key("model", *key))

    def put(self, nest: Nest) -> Nest:
        return nests.apply(self.backend.put, nest)

    def put_together(self, nest: Nest) -> Nest:
        """`put`, in one transfer if all of the nest is on the host."""
        leaves = nests.leaves(nest)
        if len(leaves) > 1 and all(isinstance(leaf, np.ndarray) for leaf in leaves):
            return nests.with_leaves(nest, self.backend.put_together(leaves))
        return self.put(nest)

    def most_rows(self, latent: Nest) -> int:
        """How many plans go through the model in one call."""
        return self.model.search_rows or self.backend.most_rows(nests.width(latent))

    @property
    def is_stochastic(self) -> bool:
        return any(part.stochastic for part in self.parts.values())

    def call(self, name: str, *arguments: Any, spent: int = 0) -> Any:
        """The first `spent` arguments are never read again, so they need no copy."""
        part = self.parts[name]
        given = (*arguments[:spent], *map(nests.copy, arguments[spent:]))
        return part.unguarded(*given, rng=self.backend.rng() if part.stochastic else None)

    def observe(self, latent: Nest | None, action: Array | None, observation: Nest) -> Nest:
        result = self.call("observe", latent, *self.put_together((action, observation)))
        self._check_nest("observe", result, nests.rows(observation), latent)
        return result

    def predict(self, latent: Nest, action: Tensor) -> Nest:
        result = self.call("predict", latent, action)
        self._check_nest("predict", result, len(action), latent)
        return result

    def head(self, name: str, latent: Nest, *more: Any, spent: int = 0) -> Tensor:
        """The output of reward, done, value or distance: `[B]`, on the device."""
        result, rows = self.call(name, latent, *more, spent=spent), nests.rows(latent)
        self._check_kind(name, result)
        if tuple(result.shape) != (rows,):
            hint = "Drop the last axis, as in x[:, 0]." if result.shape[1:] == (1,) else "Return one number per row."
            if tuple(result.shape) == (rows, rows):
                hint = "A [B] array was probably broadcast against a [B, 1] one; index the latter with [:, 0]."
            raise InputError(f"{name} returned shape {list(result.shape)} for a batch of {rows}, not [B]. {hint}")
        return arrays.summable(result)

    def action(self, name: str, latent: Nest, shape: tuple[int, ...]) -> Tensor:
        """The output of the policy or the prior."""
        action, expected = self.call(name, latent), (nests.rows(latent), *shape)
        if tuple(np.shape(action)) != expected:
            raise InputError(
                f"{name} returned shape {list(np.shape(action))}, not {list(expected)}. "
                "A Box action is [B, A]; a Discrete action is integer [B]."
            )
        return action

    def decode(self, latent: Nest, like: Nest) -> Array:
        """Decoded observations, flat and on the host."""
        decoded: Array = self.flat(self.decoded(latent, like))
        return decoded

    def decoded(self, latent: Nest, like: Nest) -> Nest:
        """`like` is any batch of real observations."""
        result = self.call("decode", latent)
        self._check_nest("decode", result, nests.rows(latent), None)
        if nests.layout(result) != nests.layout(like):
            raise InputError(
                f"decode returned {_shapes(result)}, but an observation is {_shapes(like)}. "
                "Return the observation's own structure and shapes, or leave decode out."
            )
        return result

    def _check_kind(self, name: str, value: Any) -> None:
        if not self.backend.owns(value):
            kind = type(value).__module__.split(".")[0].removesuffix("lib")
            remedy = f'Pass arrays="{kind}" to WorldModel.' if kind in BACKENDS and arrays.is_array(value) else ""
            raise InputError(
                f"{name} returned {type(value).__name__}, not a batched {self.model.arrays} array. "
                f"{remedy or 'Return an array with the batch axis first.'}"
            )

    def _check_nest(self, name: str, result: Nest, rows: int, before: Nest | None) -> None:
        if (
            before is not None
            and type(result) is type(before)
            and arrays.is_array(result)
            and result.shape == before.shape
        ):
            return
        leaves = nests.leaves(result)
        for leaf in leaves or [result]:
            self._check_kind(name, leaf)
        if len(everything := nests.items(result)) > len(leaves):
            for item in everything:
                if not (arrays.is_array(item) or isinstance(item, str | int | float)):
                    raise InputError(
                        f"{name} returned a nest that holds a {type(item).__name__}. Keep only arrays in it."
                    )
        if any(leaf.shape[:1] != (rows,) for leaf in leaves):
            shapes = {path or "result": list(leaf.shape) for path, leaf in nests.named_leaves(result).items()}
            raise InputError(
                f"{name} returned {shapes} for a batch of {rows}. Put the batch axis first in every array."
            )
        if before is not None and [x.shape for x in leaves] != [x.shape for x in nests.leaves(before)]:
            raise InputError(
                f"{name} was given a latent of {_shapes(before)} and returned {_shapes(result)}. The latent must "
                "keep its structure and shapes. Return the latent alone, "
                "and look for a [B] array broadcast against a [B, 1] one."
            )


def _shapes(nest: Nest) -> str:
    rows = (f"{path} [B{''.join(f', {n}' for n in shape)}]".strip() for path, shape in nests.layout(nest).items())
    return ", ".join(rows)


@contextmanager
def running(model: WorldModel, policy: Function | None = None) -> Iterator[Runtime]:
    """A `Runtime` that leaves the model and the global generators as it found them."""
    runtime = Runtime(model, policy)
    with runtime.backend.borrowed():
        yield runtime


def spans(rows: int, most_rows: int) -> list[slice]:
    """Even stretches of at most so many rows."""
    count = max(1, -(-rows // most_rows))
    return [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]


def chunks(rows: int, width: int) -> list[Array]:
    """Row numbers, split evenly so that no call sees too many rows of `width` numbers."""
    most_rows = max(1, min(Backend.cached_rows, CHUNK_NUMBERS // max(width, 1)))
    return [np.arange(span.start, span.stop) for span in spans(rows, most_rows)]


def in_chunks(function: Callable[[Array], Nest], rows: int, width: int) -> Nest:
    """`function(row numbers)` over all rows, joined."""
    parts = []
    for chunk in chunks(rows, width):
        stop_if_late()
        parts.append(function(chunk))
    return parts[0] if len(parts) == 1 else nests.concatenate(parts)
