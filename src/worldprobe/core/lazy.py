"""Arrays that stay in their file until they are used."""

import bisect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.core.deadlines import stop_if_late
from worldprobe.core.errors import InputError

MOST_BYTES = 2**31
"""The most that is read into memory as one array."""
_FEWER = "Take fewer or shorter episodes, as in logs[:100], or leave it out with observation=."


def require_room(size: int, what: str, remedy: str) -> None:
    if size > MOST_BYTES:
        raise InputError(
            f"{what} would take {size / 2**30:.1f} GB, and the limit is {MOST_BYTES // 2**30} GB. {remedy}"
        )


class Lazy:
    """`read(start, stop)` gives rows. A slice of rows is again lazy; `np.asarray` reads it."""

    def __init__(
        self, read: Callable[[int, int], Array], shape: tuple[int, ...], dtype: np.dtype[Any], name: str
    ) -> None:
        self.read, self.shape, self.dtype, self.name = read, shape, dtype, name

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        require_room(self.nbytes, f"Reading {self.name}", _FEWER)
        return np.asarray(self.read(0, self.shape[0] if self.shape else 0), dtype)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, tuple):
            return np.asarray(self)[index]
        if not isinstance(index, slice) or index.step not in (None, 1):
            return self._rows(np.arange(len(self))[index])
        start, stop, _ = index.indices(len(self))
        shape = (max(0, stop - start), *self.shape[1:])
        return Lazy(lambda first, last: self.read(start + first, start + last), shape, self.dtype, self.name)

    def _rows(self, rows: Array) -> Array:
        require_room(self.nbytes // max(len(self), 1) * rows.size, f"Reading {self.name}", _FEWER)
        stop_if_late()
        found = np.empty((*rows.shape, *self.shape[1:]), self.dtype)
        for place, row in np.ndenumerate(rows):
            found[place] = self.read(int(row), int(row) + 1)[0]
        return found


def chained(parts: list[Any]) -> Any:
    """Arrays joined end to end, lazily if any of them is lazy."""
    if not any(isinstance(part, Lazy) for part in parts):
        return np.concatenate(parts)
    return end_to_end(parts, getattr(parts[0], "name", "an array"))


def end_to_end(parts: Sequence[Any], name: str) -> Lazy:
    edges = np.cumsum([0, *map(len, parts)]).tolist()

    def read(start: int, stop: int) -> Array:
        first, last = bisect.bisect_right(edges, start) - 1, bisect.bisect_left(edges, stop)
        pieces = [np.asarray(parts[i][max(start - edges[i], 0) : stop - edges[i]]) for i in range(first, last)]
        return pieces[0] if len(pieces) == 1 else np.concatenate(pieces)

    return Lazy(read, (edges[-1], *parts[0].shape[1:]), parts[0].dtype, name)
