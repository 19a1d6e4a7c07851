"""Addresses for edits: part of the latent, or part of a torch layer."""

from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
from scipy import linalg

from worldprobe.adapters.torch_hooks import Hook, find_modules
from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Array, Tensor
from worldprobe.core.errors import InputError, require_count
from worldprobe.core.nests import Nest

type Code = Callable[[Tensor], Tensor]
"""From activations `[..., D]` to one amount each, `[..., 1]`."""


@dataclass(frozen=True, eq=False, kw_only=True)
class _Selection:
    units: int | slice | Sequence[int] | Array | None = None
    directions: Any = None
    each: int | None = None
    name: str | None = None
    code: "Code | None" = None


@dataclass(frozen=True, eq=False)
class Latent(_Selection):
    """Part of the latent, or of a plain function's input.

    Attributes:
        path: One array of a nested latent, such as "deter". By default, all of them side by side.
        units: Coordinates. By default, all.
        directions: In place of units, a direction `[D]` or the rows `[rank, D]` of a subspace.
        each: Sweep over groups of this many units.
        name: What results call it.
        code: For a feature, how much of its direction the activations hold. Edits then change only that amount.
    """

    path: str | None = None


@dataclass(frozen=True, eq=False)
class Layer(_Selection):
    """Part of a torch submodule's output or input. The choice of units is as for `Latent`.

    Attributes:
        module: The module, or its dotted name. A * in the name sweeps over layers.
        call: Which call to it, from 0, within one call of the function under study. By default, all.
        path: Which tensor, if there are several: a position, a key, or a tuple of those.
        axis: The axis that `units` index.
        batch_axis: 1 for the hidden state of `nn.GRU`, and for tensors that have the sequence first.
    """

    module: Any
    _: KW_ONLY
    side: Literal["output", "input"] = "output"
    call: int | None = None
    path: Any = None
    axis: int = -1
    batch_axis: int = 0


type Site = Latent | Layer


@dataclass(frozen=True)
class Place:
    """A tensor that can be edited, seen as `[..., units]`: a layer's if there is a `hook`, or else the latent."""

    name: str
    hook: Hook | None = None
    path: str | None = None
    axis: int = -1
    batch_axis: int = 0

    def open(self, value: Nest) -> Tensor:
        if self.hook:
            if value.ndim < 2 or not all(-value.ndim <= axis < value.ndim for axis in (self.axis, self.batch_axis)):
                raise InputError(
                    f"{self.name} has shape {list(value.shape)}. It needs a batch axis and an axis of units."
                )
            return value.movedim((self.batch_axis, self.axis), (0, -1))
        leaves = self._chosen(value).values()
        return nests.side_by_side([leaf if arrays.is_float(leaf) else arrays.summable(leaf) for leaf in leaves])

    def close(self, flat: Tensor, value: Nest) -> Nest:
        if self.hook:
            return flat.movedim((0, -1), (self.batch_axis, self.axis)).contiguous()
        chosen = self._chosen(value)
        if not all(map(arrays.is_float, chosen.values())):
            raise InputError(f"{self.name} holds only integers, which can be probed but not edited. Edit a wp.Layer.")
        edited = map(arrays.cast, nests.apart(flat, list(chosen.values())), chosen.values())
        return nests.with_leaves(
            value, list((nests.named_leaves(value) | dict(zip(chosen, edited, strict=True))).values())
        )

    def _chosen(self, latent: Nest) -> dict[str, Tensor]:
        """Return the float arrays under `path` or, if it has none, its integer and Boolean arrays."""
        leaves = nests.named_leaves(latent)
        selected = {
            path: leaf for path, leaf in leaves.items() if self.path is None or f"{path}.".startswith(f"{self.path}.")
        }
        if not selected:
            raise InputError(f"The latent has no array at {self.path!r}. Its paths are {list(leaves)}.")
        return {path: leaf for path, leaf in selected.items() if arrays.is_float(leaf)} or selected


@dataclass(frozen=True, eq=False)
class Spot:
    """A site with everything settled: one place, and either units or directions."""

    place: Place
    label: str
    width: int
    units: Array | None = None
    directions: Array | None = None
    code: Code | None = None

    @property
    def name(self) -> str:
        return self.place.name + self.label

    @property
    def axes(self) -> Array:
        """The units or directions as unit rows `[k, D]`, in the user's order."""
        if self.units is None:
            return np.asarray(self.directions)
        return (self.units[:, None] == np.arange(self.width)).astype(np.float64)

    @property
    def basis(self) -> Array:
        """An orthonormal basis `[D, rank]`."""
        return linalg.orth(self.axes.T) if self.units is None else self.axes.T


def merged(spots: Sequence[Spot]) -> list[Spot]:
    """Directions at one place become their joint span: edited one after another, each would undo the last."""
    result = []
    for place in dict.fromkeys(spot.place for spot in spots):
        here = [spot for spot in spots if spot.place == place]
        apart = len(here) == 1 or all(spot.units is not None or spot.code for spot in here)
        result += here if apart else [Spot(place, "", here[0].width, directions=np.vstack([s.axes for s in here]))]
    return result


def places_of(site: Site, functions: Sequence[Any]) -> list[Place]:
    if isinstance(site, Latent):
        return [Place(str(site.path or "latent"), path=None if site.path is None else str(site.path))]
    if not isinstance(site, Layer) or site.side not in ("input", "output"):
        raise InputError(f'A site is wp.Latent(...) or wp.Layer(..., side="input" or "output"), not {site!r}.')
    path = site.path if site.path is None or isinstance(site.path, tuple) else (site.path,)
    extras = [site.side] * (site.side == "input") + [f"call {site.call}"] * (site.call is not None)
    detail = " ".join(map(str, [*extras, *(path or ())]))
    return [
        Place(
            f"{name} {detail}".strip(), Hook(module, name, site.side, site.call, path), None, site.axis, site.batch_axis
        )
        for name, module in find_modules(site.module, functions).items()
    ]


def spots_of(site: Site, place: Place, width: int) -> list[Spot]:
    if site.directions is not None:
        rows = np.atleast_2d(arrays.to_host(site.directions)).astype(np.float64)
        if site.units is not None or site.each is not None or rows.shape[1:] != (width,) or not rows.any():
            raise InputError(f"directions for {place.name} must be nonzero, [{width}] or [rank, {width}], and alone.")
        label = f" ({site.name or f'rank {np.linalg.matrix_rank(rows)} subspace'})"
        return [Spot(place, label, width, None, rows / (np.linalg.norm(rows, axis=1)[:, None] + 1e-300), site.code)]
    try:
        units = np.atleast_1d(np.arange(width)[np.s_[:] if site.units is None else site.units,])
    except IndexError:
        units = np.arange(0)
    if not len(units) or len(set(units)) < len(units):
        raise InputError(f"units={site.units!r} does not fit {place.name}, whose units are 0 to {width - 1}.")
    if site.each is not None:
        require_count("each", site.each)
    groups = np.split(units, range(site.each, len(units), site.each)) if site.each else [units]
    return [Spot(place, _label(group, width), width, group) for group in groups]


def _label(units: Array, width: int) -> str:
    if len(units) == width > 1:
        return ""
    contiguous = len(units) > 2 and (np.diff(units) == 1).all()
    return f"[{units[0]}:{units[-1] + 1}]" if contiguous else str(units.tolist())


def along(site: Site, directions: Array, name: str | None, code: Code | None = None) -> Site:
    """Some directions at the place of a site."""
    return replace(site, units=None, each=None, directions=directions, name=name, code=code)
