"""Projections onto a subspace, orthogonal either in a site's own coordinates or after standardising its units."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from worldprobe.core.arrays import Array, OnDevice, Tensor


class Projector(NamedTuple):
    """The projection `x @ read @ write.T`. Both are `[width, rank]`, and they are equal if it is orthogonal."""

    read: Array
    write: Array

    @staticmethod
    def from_scales(basis: Array, scales: Array) -> "Projector":
        """Return the projection onto the orthonormal `basis`, whose coordinates are in units of `scales`."""
        return Projector(basis / scales, basis * scales)

    @property
    def rank(self) -> int:
        return int(self.read.shape[1])

    @property
    def is_orthogonal(self) -> bool:
        return np.array_equal(self.read, self.write)

    def restrict_to(self, axes: Array) -> "Projector":
        """Return the projection onto the orthonormal columns of `axes`, given in this projector's coordinates."""
        return Projector(self.read @ axes, self.write @ axes)

    def extend_by(self, other: "Projector") -> "Projector":
        return Projector(np.hstack([self.read, other.read]), np.hstack([self.write, other.write]))

    def compute_directions(self) -> tuple[Array, "LinearCode | None"]:
        """Return orthonormal rows that span the subspace and, if the projection is oblique, its coordinate map."""
        if self.is_orthogonal:
            return np.array(self.write.T), None
        axes, triangle = np.linalg.qr(self.write)
        signs = np.sign(triangle.diagonal())
        return (axes * signs).T, LinearCode(OnDevice(self.read @ triangle.T * signs))


@dataclass(frozen=True, eq=False)
class LinearCode:
    """Maps activations `[..., width]` to coordinates `[..., rank]`, as a site's `code`."""

    weights: OnDevice

    def __call__(self, values: Tensor) -> Tensor:
        return values @ self.weights.like(values)
