"""What `predict` returns: a change taken for a state or the reverse, or a latent that lacks its normalisation."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar

import numpy as np

from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Array, OnDevice, Tensor
from worldprobe.core.model import WorldModel
from worldprobe.core.nests import Nest
from worldprobe.core.verdicts import Component
from worldprobe.repairs.base import Edit, Family, Names
from worldprobe.repairs.tuning import Guess

_MISTAKES = {
    "change": (1, 1, "predict returns a change, which is taken for the next state.", "Add the latent to it."),
    "state": (
        1,
        -1,
        "predict adds the latent to what is already the next state, as if that were a change.",
        "Drop the addition.",
    ),
    "backwards": (-1, 2, "predict subtracts the change, so imagined time runs backwards.", "Add the change."),
}
"""The weights of the output and of the latent that mend each, and its words."""
_HOLDS, _BROKEN = 1e-2, 0.1
"""In deviations of the latent: how little a normalisation moves latents that have had it, and how much the others."""
_FEWEST_TO_NORMALISE = 4
_MOST_IN_A_GROUP = 64


@dataclass(frozen=True, repr=False)
class _Output(Edit):
    part: ClassVar[Component] = Component.DYNAMICS
    layer: ClassVar[int] = 3


@dataclass(frozen=True, repr=False)
class Residual(_Output):
    """For a `predict` that returns the "change", adds the "state" twice, or steps "backwards".

    `kept` are the spans of the flat latent that it only passes on.
    """

    check: ClassVar[str] = "residual"
    mistake: str
    kept: Sequence[tuple[int, int]] = ()

    def parts(self, model: WorldModel) -> dict[str, Any]:
        predict, (of_new, of_old, *_) = model.part("predict"), _MISTAKES[self.mistake]
        masks: dict[int, OnDevice] = {}

        def mended(latent: Nest, action: Tensor, rng: Any = None) -> Nest:
            leaves = nests.leaves(following := predict(latent, action, rng=rng))
            old, new = nests.side_by_side(nests.leaves(latent)), nests.side_by_side(leaves)
            if (width := new.shape[1]) not in masks:
                masks[width] = OnDevice(~np.isin(range(width), [c for span in self.kept for c in range(*span)]))
            flat = new + masks[width].like(new) * ((of_new - 1) * new + of_old * old)
            return nests.with_leaves(following, list(map(arrays.cast, nests.apart(flat, leaves), leaves)))

        return {"predict": mended}

    def words(self, names: Names) -> tuple[str, str]:
        return _MISTAKES[self.mistake][2:]


def _unit_range(x: Tensor) -> Tensor:
    low, high = (reduce(x, -1)[..., None] for reduce in (arrays.namespace(x).amin, arrays.namespace(x).amax))
    return (x - low) / (high - low + 1e-8)


def _unit_length(x: Tensor) -> Tensor:
    return x / ((x**2).sum(-1)[..., None] + 1e-12) ** 0.5


def _standardised(x: Tensor) -> Tensor:
    return _unit_length(x - x.mean(-1)[..., None]) * x.shape[-1] ** 0.5


def _softmax(x: Tensor, group: int) -> Tensor:
    groups, library = x.reshape(len(x), -1, group), arrays.namespace(x)
    weights = library.exp(groups - library.amax(groups, -1)[..., None])
    return (weights / weights.sum(-1)[..., None]).reshape(x.shape)


_NORMALISERS: dict[str, Callable[[Tensor], Tensor]] = {
    "min-max scaling": _unit_range,
    "scaling to unit length": _unit_length,
    "layer normalisation": _standardised,
    "tanh": lambda x: arrays.namespace(x).tanh(x),
}


@dataclass(frozen=True, repr=False)
class Renormalise(_Output):
    """Gives one array of the predicted latent the normalisation that the encoder ends with. `group` is a softmax's."""

    check: ClassVar[str] = "latent-range"
    by: str
    array: int = 0
    group: int = 0

    def parts(self, model: WorldModel) -> dict[str, Any]:
        predict = model.part("predict").unguarded
        normalise = partial(_softmax, group=self.group) if self.group else _NORMALISERS[self.by]

        def normalised(latent: Nest, action: Tensor, rng: Any = None) -> Nest:
            leaves = nests.leaves(following := predict(latent, action, rng=rng))
            leaves[self.array] = normalise(leaves[self.array])
            return nests.with_leaves(following, leaves)

        return {"predict": normalised}

    def words(self, names: Names) -> tuple[str, str]:
        by = f"softmax over groups of {self.group}" if self.group else self.by
        fault = f"The imagined latent leaves the encoder's range: the encoder ends with {by}, and predict does not."
        return fault, f"End predict with {by} too."


def _off(values: Array, by: str, group: int) -> float:
    """How far some latents are from ones that have had a normalisation."""
    if group:
        sums = values.reshape(len(values), -1, group).sum(2)
        return float(np.abs(sums - 1).mean() + np.maximum(-values, 0).mean() / values.std())
    normal = np.clip(values, -1, 1) if by == "tanh" else _NORMALISERS[by](values)
    return float(np.abs(normal - values).max(1).mean() / values.std())


def _renormalisations(encoded: Nest, imagined: Nest) -> Iterator[Renormalise]:
    pairs = zip(nests.leaves(nests.to_host(encoded)), nests.leaves(nests.to_host(imagined)), strict=True)
    for index, (real, guess) in enumerate(pairs):
        if real.ndim != 2 or real.shape[1] < _FEWEST_TO_NORMALISE or not (arrays.is_float(real) and real.std()):
            continue
        groups = [size for size in range(2, _MOST_IN_A_GROUP + 1) if real.shape[1] % size == 0]
        for by, group in [*(("softmax", size) for size in groups), *((by, 0) for by in _NORMALISERS)]:
            if _off(real, by, group) < _HOLDS and _off(guess, by, group) > _BROKEN:
                yield Renormalise(by, index, group)
                break


def _guesses(base: Guess) -> Iterator[Guess]:
    windows, runtime = base.windows, base.windows.runtime
    if any(isinstance(fix, _Output) for fix in base.fixes):
        return
    following = runtime.predict(windows.start, runtime.put(windows.plans[:, windows.lead]))
    passed_on = (nests.flatten(following) == nests.flatten(windows.start)).all(0)
    edges = np.flatnonzero(np.diff(passed_on, prepend=False, append=False)).reshape(-1, 2)
    kept = tuple((start, stop) for start, stop in edges.tolist())
    yield from (base.having(Residual(mistake, kept)) for mistake in _MISTAKES)
    yield from map(base.having, _renormalisations(windows.start, following))


FAMILY = Family("outputs", guesses=_guesses)
