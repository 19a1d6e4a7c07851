"""Edits, and the editor that applies them to a running model or function."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol

import numpy as np

from worldprobe.adapters.torch_hooks import hooked
from worldprobe.core import arrays
from worldprobe.core.arrays import Array, OnDevice, Tensor
from worldprobe.core.errors import InputError
from worldprobe.core.model import PARTS, Function, Part, WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.randomness import Streams
from worldprobe.interpret.editing.sites import Code, Place, Spot

type Visit = tuple[Any, ...]
"""Names one passage through a place, the same in any two runs that make the same calls."""
type Target = Callable[[Tensor, Visit], Tensor]
"""Gives the values to move towards, broadcastable to the activations `[..., D]`."""


class Action(Protocol):
    @property
    def place(self) -> Place: ...

    def __call__(self, values: Tensor, visit: Visit) -> Tensor: ...


def unchanged(values: Tensor, visit: Visit) -> Tensor:
    """The sham's target."""
    return values


class Constant:
    """One vector `[D]` for every row, or one per row. It may be the mean of some `examples`."""

    def __init__(self, vector: Array, examples: Array | None = None) -> None:
        self._vector, self._examples = OnDevice(vector), examples

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        return self._vector.like(values)

    def coded(self, code: Code) -> "Constant":
        """The same for a feature, which is seldom on at the mean and may be on at zero."""
        if self._examples is not None:
            return Constant(code(self._examples).mean(0))
        return Constant(code(self._vector.values) * self._vector.values.any())


class Resampled:
    """Examples drawn at random from a pool: whole rows `[M, ..., D]`, or single vectors `[M, D]`."""

    def __init__(self, pool: Array, streams: Streams) -> None:
        self._pool, self._streams = OnDevice(pool), streams

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        shape = tuple(values.shape[: values.ndim - self._pool.values.ndim + 1])
        draws = self._streams.generator("resample", *visit).integers(len(self._pool.values), size=shape)
        return self._pool.like(values)[draws]


@dataclass(frozen=True, eq=False)
class Replayed:
    """What another run had at the same visit. Past the end of that run nothing changes."""

    tape: Mapping[Visit, Array]

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        if visit not in self.tape:
            return values
        if self.tape[visit].shape != tuple(values.shape):
            shapes = f"{list(self.tape[visit].shape)} and {list(values.shape)}"
            raise InputError(f"The source and base activations have shapes {shapes}. Give inputs of the same shape.")
        return arrays.like(self.tape[visit], values)


@dataclass(frozen=True, eq=False)
class _Coded:
    target: Target
    code: Code

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        return self.code(self.target(values, visit))


def turned(vector: Array, rng: np.random.Generator) -> Array:
    """A random vector of the same length."""
    other = rng.normal(size=vector.shape)
    return np.asarray(other * np.linalg.norm(vector) / np.linalg.norm(other))


@dataclass(frozen=True, eq=False)
class Shift:
    place: Place
    vector: OnDevice

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        return values + self.vector.like(values)


@dataclass(frozen=True, eq=False)
class Changed:
    """Passes the activations at a place through a function."""

    place: Place
    function: Callable[[Tensor], Tensor]

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        return self.function(values)


@dataclass(frozen=True, eq=False)
class Edit:
    """Sets the units in `mask` to the target's, or adds `(target - x) @ read @ write`. A `code` replaces `read`."""

    place: Place
    target: Target
    mask: OnDevice | None = None
    read: OnDevice | None = None
    write: OnDevice | None = None
    code: Code | None = None

    @staticmethod
    def at(spot: Spot, target: Target, dose: float = 1.0) -> "Edit":
        if spot.code:
            target = target.coded(spot.code) if isinstance(target, Constant) else _Coded(target, spot.code)
            return Edit(spot.place, target, None, None, OnDevice(dose * spot.axes), spot.code)
        if spot.units is None or dose != 1:
            return Edit.linear(spot.place, target, spot.basis, dose * spot.basis.T)
        mask = np.zeros(spot.width)
        mask[spot.units] = 1
        return Edit(spot.place, target, OnDevice(mask))

    @staticmethod
    def linear(place: Place, target: Target, read: Array, write: Array) -> "Edit":
        return Edit(place, target, None, OnDevice(read), OnDevice(write))

    def elsewhere(self, rng: np.random.Generator) -> "Edit":
        """The control: every row moves exactly as far, within a random subspace of the same rank."""
        if self.code and self.write:
            return replace(self, write=OnDevice(turned(self.write.values, rng)))
        if self.read is None or self.write is None:
            assert self.mask is not None
            read = (np.arange(len(self.mask.values))[:, None] == np.flatnonzero(self.mask.values)).astype(np.float64)
            size = np.eye(read.shape[1])
        else:
            read, size = self.read.values, np.linalg.qr(self.write.values.T)[1].T
        basis, signs = np.linalg.qr(rng.normal(size=read.shape))
        return Edit.linear(self.place, self.target, read, size @ (basis * np.sign(signs.diagonal())).T)

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        target = self.target(values, visit)
        if self.mask is not None:
            return arrays.namespace(values).where(self.mask.like(values) > 0, target, values)
        assert self.write is not None
        if self.code:
            return values + (target - self.code(values)) @ self.write.like(values)
        assert self.read is not None
        return values + (target - values) @ self.read.like(values) @ self.write.like(values)


@dataclass(frozen=True, eq=False)
class Recorder:
    """Copies what passes a place, and changes nothing. With `most`, it keeps about that many vectors."""

    place: Place
    most: int | None = None
    tape: dict[Visit, Array] = field(default_factory=dict)

    def __call__(self, values: Tensor, visit: Visit) -> Tensor:
        if not arrays.is_float(values):
            raise InputError(f"{self.place.name} holds {values.dtype}, and only floats can be edited.")
        if self.most is None or sum(kept[..., 0].size for kept in self.tape.values()) < self.most:
            self.tape[visit] = np.array(arrays.to_host(values))
        return values

    def heard(self) -> "Recorder":
        if not self.tape:
            assert self.place.hook is not None
            raise self.place.hook.never_fired()
        return self

    def width(self) -> int:
        first, *others = {values.shape[-1] for values in self.heard().tape.values()}
        if others:
            raise InputError(f"{self.place.name} has different widths at different calls. Choose one with call=.")
        return int(first)

    def vectors(self) -> Array:
        """Everything recorded, as `[M, D]`."""
        width = self.width()
        return np.vstack([values.reshape(-1, width) for values in self.tape.values()], dtype=np.float64)


class Editor:
    """Applies actions at their places, and numbers the visits."""

    def __init__(self, actions: Sequence[Action]) -> None:
        self._actions: dict[Place, list[Action]] = {}
        for action in actions:
            self._actions.setdefault(action.place, []).append(action)
        self.begin()

    def begin(self, *key: Any, active: bool = True) -> None:
        """Start a stretch, such as one decision, whose visits are numbered from 0."""
        self._key, self._active, self._visits = key, active, Counter[Place]()

    def has_acted(self) -> bool:
        return bool(self._visits)

    def _visit(self, place: Place, value: Nest) -> Nest:
        if not self._active:
            return value
        flat, visit = place.open(value), (*self._key, self._visits[place])
        self._visits[place] += 1
        for action in self._actions[place]:
            flat = action(flat, visit)
        return place.close(flat, value)

    def latent(self, latent: Nest) -> Nest:
        for place in self._actions:
            latent = latent if place.hook else self._visit(place, latent)
        return latent

    def hooks(self) -> AbstractContextManager[None]:
        return hooked({place.hook: partial(self._visit, place) for place in self._actions if place.hook})

    def _wrap(self, part: Part, edits_result: bool) -> Callable[..., Any]:
        def edited(*arguments: Any, rng: Any = None) -> Any:
            with self.hooks():
                result = part.unguarded(*arguments, rng=rng)
            return self.latent(result) if edits_result else result

        return edited

    def model(self, model: WorldModel, imagination: bool = True) -> WorldModel:
        """The model with layers edited wherever they run, and the latent after `observe` and perhaps `predict`."""
        latent = {"observe": True, "predict": imagination}
        parts: dict[str, Any] = {n: self._wrap(model.part(n), latent.get(n, False)) for n in PARTS if model.has(n)}
        return replace(model, **parts, compiled=False)

    def policy(self, policy: Function | None) -> Function | None:
        return policy and self._wrap(Part("policy", policy), edits_result=False)
