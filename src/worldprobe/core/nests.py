"""Nests: an array, or dicts, tuples, lists, dataclasses, TensorDicts and pytrees of arrays, batch axis first."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import optree

from worldprobe.core import arrays, containers
from worldprobe.core.arrays import Array, Tensor

type Nest = Any


def _open(nest: Nest) -> tuple[list[Any], optree.PyTreeSpec]:
    while True:
        items, structure = optree.tree_flatten(nest, namespace=containers.NAMESPACE)
        if not containers.learn(items):
            return items, structure


def apply(function: Callable[..., Any], nest: Nest, *others: Nest) -> Nest:
    """Map over the arrays of nests of one structure. Anything else in the first is kept as it is."""
    if type(nest) is np.ndarray or arrays.is_torch(nest):
        return function(nest, *others)
    if nest is None:
        return None
    items, structure = _open(nest)
    columns = zip(items, *(structure.flatten_up_to(other) for other in others), strict=True)
    return structure.unflatten([function(*row) if arrays.is_array(row[0]) else row[0] for row in columns])


def items(nest: Nest) -> list[Any]:
    """Everything in a nest, array or not."""
    return [nest] if type(nest) is np.ndarray else _open(nest)[0]


def structure(nest: Nest) -> optree.PyTreeSpec:
    return _open(nest)[1]


def leaves(nest: Nest) -> list[Tensor]:
    if type(nest) is np.ndarray or arrays.is_torch(nest):
        return [nest]
    if nest is None:
        return []
    return [item for item in _open(nest)[0] if arrays.is_array(item)]


def named_leaves(nest: Nest) -> dict[str, Tensor]:
    """Arrays by dotted path, such as "belief.0". A bare array has the empty path."""
    items, structure = _open(nest)
    paths = (".".join(map(str, path)) for path in structure.paths())
    return {path: item for path, item in zip(paths, items, strict=True) if arrays.is_array(item)}


def with_leaves(nest: Nest, new: Sequence[Tensor]) -> Nest:
    """`nest` with its arrays replaced, in the order of `leaves`."""
    supply = iter(new)
    return apply(lambda _: next(supply), nest)


def rows(nest: Nest) -> int:
    return int(leaves(nest)[0].shape[0])


def take(nest: Nest, index: Any) -> Nest:
    if type(nest) is np.ndarray:
        by_number = type(index) is np.ndarray and index.dtype.kind == "i"
        return nest.take(index, axis=0) if by_number else nest[index]  # take is several times faster than indexing
    return apply(lambda leaf: leaf[index], nest)


def copy(nest: Nest) -> Nest:
    return apply(arrays.copy, nest)


def to_host(nest: Nest) -> Nest:
    return apply(arrays.to_host, nest)


def concatenate(nests: Sequence[Nest]) -> Nest:
    return apply(lambda *parts: arrays.namespace(parts[0]).concatenate(parts), *nests)


def stack(nests: Sequence[Nest], axis: int = 0) -> Nest:
    return apply(lambda *parts: arrays.namespace(parts[0]).stack(parts, axis), *nests)


def _size(leaf: Tensor) -> int:
    return math.prod(leaf.shape[1:])


def width(nest: Nest) -> int:
    """Numbers per row."""
    return sum(map(_size, leaves(nest)))


def flatten(nest: Nest, dtype: Any = np.float64) -> Array:
    """All arrays side by side on the host: `[B, width]`."""
    parts = [arrays.to_host(leaf).reshape(leaf.shape[0], _size(leaf)) for leaf in leaves(nest)]
    return np.concatenate(parts, axis=1, dtype=dtype)


def column(nest: Nest, index: int) -> Array:
    """One column of `flatten`."""
    for leaf in leaves(nest):
        if index < _size(leaf):
            break
        index -= _size(leaf)
    return arrays.to_host(leaf).reshape(len(leaf), -1)[:, index].astype(np.float64)


def unflatten(matrix: Array, template: Nest) -> Nest:
    """The inverse of `flatten`, with the structure, types and device of `template`."""
    old = leaves(template)
    blocks = (
        block if arrays.is_float(leaf) else np.rint(block) for block, leaf in zip(apart(matrix, old), old, strict=True)
    )
    return with_leaves(template, list(map(arrays.like, blocks, old)))


def side_by_side(parts: Sequence[Tensor]) -> Tensor:
    """Arrays as one `[B, width]`, on their own device."""
    flat = [part.reshape(part.shape[0], _size(part)) for part in parts]
    return flat[0] if len(flat) == 1 else arrays.namespace(flat[0]).concatenate(flat, 1)


def apart(flat: Tensor, parts: Sequence[Tensor]) -> list[Tensor]:
    """The inverse of `side_by_side`."""
    edges = np.cumsum([0, *map(_size, parts)]).tolist()
    return [
        flat[:, a:b].reshape(len(flat), *part.shape[1:]) for a, b, part in zip(edges, edges[1:], parts, strict=False)
    ]


def channel_names(nest: Nest, stem: str) -> tuple[str, ...]:
    """One name per column of `flatten`."""
    names: list[str] = []
    for path, leaf in named_leaves(nest).items():
        names += [path] if path and _size(leaf) == 1 else [f"{path or stem}[{i}]" for i in range(_size(leaf))]
    return tuple(names)


def layout(nest: Nest) -> dict[str, tuple[int, ...]]:
    """The shape of one row of each array, by path."""
    if type(nest) is np.ndarray:
        return {"": nest.shape[1:]}
    return {path: tuple(leaf.shape[1:]) for path, leaf in named_leaves(nest).items()}


def where(mask: Array, chosen: Nest, other: Nest) -> Nest:
    """Rows of `chosen` where `mask` is true, and of `other` elsewhere."""
    if not mask.any():
        return other
    return take(concatenate([other, chosen]), np.arange(len(mask)) + len(mask) * mask)


def finite_rows(nest: Nest) -> Array:
    """Which rows of a nest on the host hold neither NaN nor infinity."""
    return np.asarray(np.all([np.isfinite(leaf).reshape(len(leaf), -1).all(1) for leaf in leaves(nest)], axis=0))


def is_picture(shape: tuple[int, ...]) -> bool:
    """Whether one observation of this shape has a height and a width."""
    return 2 <= len(shape) <= 4 and sorted(shape)[-2] >= 8
