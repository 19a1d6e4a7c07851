"""A stand-in decoder: a small fitted network, or the nearest real frame."""

from collections.abc import Callable
from typing import Literal

import numpy as np

from worldprobe.core import angles, nests, thresholds
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.nests import Nest
from worldprobe.engine.runtime import in_chunks
from worldprobe.evidence.experience import Projection
from worldprobe.fitting.regression import fit_network

Kind = Literal["fit", "nearest"]
_WIDEST_LATENT = 256
_FIT_STEPS, _HIDDEN = 600, 64


class Viewer:
    """From latents to observations. It is built from the frames `taught`, and from no others."""

    def __init__(self, latents: Nest, data: Episodes, taught: Array, kind: Kind, rng: np.random.Generator) -> None:
        self._data, self._taught, self.kind = data, taught, kind
        known = nests.to_host(nests.take(latents, taught))
        self._project = Projection.fit(known, _WIDEST_LATENT)
        self._known = self._project(known)
        self._scale = self._known.std(0) + thresholds.QUIET_UNIT * self._known.std(0).mean() + 1e-30
        if self._project.axes is not None:  # components are in the order of their worth already
            self._scale = np.ones(1)
        self._read = self._fitted(rng) if kind == "fit" else None

    def _fitted(self, rng: np.random.Generator) -> Callable[[Array], Array]:
        seen = nests.take(self._data.observations, self._taught)
        reduce = Projection.fit(seen)
        periods = angles.periods(self._data) if reduce.axes is None else np.zeros(reduce.axes.shape[1])
        values = reduce(seen)
        network = fit_network(self._known, angles.embed(values, periods), rng, _FIT_STEPS, _HIDDEN)
        usual = nests.flatten(nests.take(seen, np.s_[:: 1 + len(values) // 200]))
        offset = usual.mean(0) - reduce.restore(values[:: 1 + len(values) // 200].mean(0))
        return lambda inputs: offset + reduce.restore(angles.from_embedding(network(inputs), periods))

    def nearest(self, latent: Nest) -> tuple[Array, Array]:
        """Each latent's nearest taught frame, and the distance to it."""
        known, asked = self._known / self._scale, self._inputs(latent) / self._scale

        def chunk(part: Array) -> tuple[Array, Array]:
            squared = (known**2).sum(1) - 2 * asked[part] @ known.T + (asked[part] ** 2).sum(1, keepdims=True)
            return self._taught[squared.argmin(1)], np.sqrt(np.maximum(squared.min(1), 0))

        frames, distances = in_chunks(chunk, len(asked), len(known))
        return frames, distances

    def _inputs(self, latent: Nest) -> Array:
        return np.clip(np.nan_to_num(self._project(nests.to_host(latent)), nan=1e9), -1e9, 1e9)

    def flat(self, latent: Nest) -> Array:
        if self._read:
            return self._read(self._inputs(latent))
        return nests.flatten(nests.take(self._data.observations, self.nearest(latent)[0]))

    def __call__(self, latent: Nest) -> Nest:
        """Observations on the host, as floats."""
        first = nests.take(self._data.observations, np.arange(1))
        return nests.unflatten(self.flat(latent), nests.apply(lambda leaf: leaf.astype(np.float32), first))
