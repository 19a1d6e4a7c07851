"""The things that move against a still background, and how much of each is left in a later frame.

An object's presence is its colour summed over all of the frame that is nearer to it than to any other. That is linear
in the frame, so blur leaves it as it is, and so does averaging over the places where the object might go.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from scipy import ndimage

from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.pictures import Camera
from worldprobe.evidence.picture_scores import VISIBLE, changed

MOST_OBJECTS = 6
_FRAMES_OF_ALL, _FRAMES_OF_ONE = 49, 9
_SAME_SCENE = 0.8
"""An episode shares the usual background if this share of its pixels do."""
_ABOVE_NOISE = 7.0
"""In median absolute deviations, which is nearly five standard ones."""
_LARGEST_SHARE = 0.25
_ONE_COLOUR = 0.5
"""Where less of a patch's contrast is left after summing, it is a shifted texture and no object."""
_MOVED_SHARE = 0.1
_SPECK, _SMALL = 0.03, 1 / 3
"""Shares of the largest moving object's mass."""
_GAP, _REACH = 1 / 32, 1 / 8
"""Shares of the frame's side: patches within twice the first are one, and one step goes as far as the second."""
_BLOCKS = 8
_MOST_KINDS = 6


class Backgrounds:
    """The median frame: of all episodes, or of one whose scene is its own. `read` takes the numbers of frames.

    With `like`, an episode has a scene of its own if it has one there, so that the two sets can be compared.
    """

    def __init__(
        self, episodes: Episodes, camera: Camera, read: Callable[[Array], Array], like: "Backgrounds | None" = None
    ) -> None:
        self._like = like
        self._episodes, self._camera, self._read, self._own = episodes, camera, read, dict[int, Array]()
        self._usual = self._median(np.random.default_rng(0).integers(len(episodes.frame_episode), size=_FRAMES_OF_ALL))

    def _median(self, frames: Array) -> Array:
        middle = len(frames) // 2
        return np.partition(self._read(np.sort(frames)), middle, axis=0)[middle : middle + 1].copy()

    def of(self, episodes: Array) -> Array:
        """One frame for each, as the camera gives them."""
        return np.concatenate([self._of_one(episode) for episode in episodes.tolist()])

    def _of_one(self, episode: int) -> Array:
        if episode not in self._own:
            self._own[episode] = self._find(episode)
        return self._own[episode]

    def _find(self, episode: int) -> Array:
        if self._like and self._like._of_one(episode) is self._like._usual:
            return self._usual
        steps = np.linspace(0, self._episodes.lengths[episode], _FRAMES_OF_ONE).astype(int)
        own = self._median(self._episodes.first_frames[episode] + steps)
        same = np.mean(~changed(self._camera.planes(own), self._camera.planes(self._usual)))
        return self._usual if same >= _SAME_SCENE and not self._like else own


@dataclass(frozen=True, eq=False)
class Objects:
    """The moving objects of a batch of frames.

    Attributes:
        cells: `[N, rows, columns]`: the number of the nearest one, or `MOST_OBJECTS` where something else is nearer.
        masses: `[N, MOST_OBJECTS, colours]`: each one's summed contrast, and 0 where there are fewer.
        offsets: `[2, N, rows, columns]`: a pixel's place relative to its object, fading to 0 far from it.
    """

    cells: Array
    masses: Array
    offsets: Array

    @staticmethod
    def find(frames: Array, earlier: Array, backgrounds: Array) -> "Objects":
        """Only the past decides, so that no choice made here can favour the real future over a sound guess at it."""
        count, colours, *shape = frames.shape
        cells, offsets = np.full((count, *shape), MOST_OBJECTS), np.zeros((2, count, *shape), np.float32)
        masses, places = np.zeros((count, MOST_OBJECTS, colours)), np.indices(shape)
        for row, (contrast, moved) in enumerate(zip(frames - backgrounds, changed(earlier, frames), strict=True)):
            labels, chosen, sums = _patches(contrast, moved)
            if len(chosen):
                masses[row, : len(chosen)] = sums
                numbers, centres = np.full(labels.max() + 1, MOST_OBJECTS), np.zeros((MOST_OBJECTS + 1, 2))
                numbers[chosen] = np.arange(len(chosen))
                centres[: len(chosen)] = ndimage.center_of_mass(labels > 0, labels, chosen)
                distances, nearest = ndimage.distance_transform_edt(labels == 0, return_indices=True)
                cells[row] = numbers[labels[tuple(nearest)]]
                nearness = np.clip(2 - distances / (_REACH * min(shape)), 0, 1)
                offsets[:, row] = (places - np.moveaxis(centres[cells[row]], -1, 0)) * nearness
        return Objects(cells, masses, offsets)

    def _totals(self, planes: Array) -> Array:
        """`[N, MOST_OBJECTS]`: the sum over each cell, in units of its object's mass and along its colour."""
        count, bins = len(planes), MOST_OBJECTS + 1
        index = (self.cells + bins * np.arange(count)[:, None, None]).ravel()
        sums = np.stack([np.bincount(index, plane.ravel(), count * bins) for plane in planes.swapaxes(0, 1)], -1)
        return self._along(sums.reshape(count, bins, -1)[:, :MOST_OBJECTS])

    def _along(self, sums: Array) -> Array:
        return np.asarray((sums * self.masses).sum(-1) / np.maximum((self.masses**2).sum(-1), 1e-12))

    def presence(self, contrast: Array) -> Array:
        """`[N, 3, MOST_OBJECTS]`, in frames less their background.

        The three are: as they are; with any even cast taken off; and likewise, but anywhere in the frame.
        """
        levelled = contrast - _cast(contrast)[..., None, None]
        return np.stack([self._totals(contrast), self._totals(levelled), self._along(levelled.sum((2, 3))[:, None])], 1)

    def displacement(self, change: Array) -> Array:
        """`[N, MOST_OBJECTS, 2]`: how many pixels each has moved, from the difference of two frames."""
        return np.stack([self._totals(change * offset[:, None]) for offset in self.offsets], -1)


def kinds_of(masses: Array) -> dict[str, Array]:
    """Groups of objects, as masks over `masses`. A fault may touch only those of one colour or size."""
    sizes = np.linalg.norm(masses, axis=-1)
    there = sizes > 0
    found = {"all": there, "small": there & (sizes < _SMALL * sizes.max(1, keepdims=True))}
    hues = np.rint(masses / np.maximum(np.abs(masses).max(-1, keepdims=True), 1e-12))
    for looks in (hues, np.concatenate([hues, np.rint(np.log2(sizes + 1e-12))[..., None]], -1)):
        values, counts = np.unique(looks[there], axis=0, return_counts=True)
        for value in values[np.argsort(-counts, kind="stable")[:_MOST_KINDS]]:
            alike = there & (looks == value).all(-1)
            if not any(np.array_equal(alike, known) for known in found.values()):
                found[f"look {value}"] = alike
    return found


def _patches(contrast: Array, moved: Array) -> tuple[Array, Array, Array]:
    """Labels for all that stands out; those that are moving objects, largest first; and their masses."""
    strength = np.abs(contrast).max(0)
    stands_out = strength > max(2 * VISIBLE, _ABOVE_NOISE * np.median(np.abs(contrast)))
    # Patches that blur would run together are one.
    labels, count = ndimage.label(ndimage.maximum_filter(stands_out, 1 + 2 * max(1, round(_GAP * len(strength)))))
    flat = labels.ravel()
    areas = np.bincount(flat, stands_out.ravel())
    masses = np.stack([np.bincount(flat, plane.ravel(), count + 1) for plane in contrast], 1)
    sizes = np.linalg.norm(masses, axis=1)
    is_object = (areas < _LARGEST_SHARE * flat.size) & (sizes > _ONE_COLOUR * np.bincount(flat, strength.ravel()))
    is_object &= np.bincount(flat, moved.ravel()) > _MOVED_SHARE * areas
    is_object[0] = False
    sizes = sizes * is_object
    largest = np.argsort(-sizes)[:MOST_OBJECTS]
    largest = largest[sizes[largest] > _SPECK * sizes.max()]
    return labels * stands_out, largest, masses[largest]


def _cast(contrast: Array) -> Array:
    """`[N, colours]`: what most of the frame is off by. Blocks are averaged first, as pixels come in whole levels."""
    count, colours, rows, columns = contrast.shape
    high, wide = rows // _BLOCKS, columns // _BLOCKS
    blocks = contrast[..., : high * _BLOCKS, : wide * _BLOCKS].reshape(count, colours, _BLOCKS, high, _BLOCKS, wide)
    return np.asarray(np.median(blocks.mean((3, 5)), axis=(2, 3)))
