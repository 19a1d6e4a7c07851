"""The pictures in an observation, whatever their layout and range."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from worldprobe.core import arrays, nests
from worldprobe.core.arrays import Array
from worldprobe.core.episodes import Episodes
from worldprobe.core.nests import Nest

_USUAL_RANGES = ((0.0, 1.0), (-0.5, 0.5), (-1.0, 1.0), (0.0, 255.0))
_OVERSHOOT = 0.2
"""Noise may carry pixels this share of a range beyond its ends."""
_SMALLEST_SIDE = 16
_SAMPLED_EPISODES, _SAMPLED_FRAMES = 16, 6


def axes_of(shape: tuple[int, ...]) -> tuple[int, int, int | None]:
    """The axes of rows, columns and colours in a batch of pictures of this shape, counted from the end."""
    if len(shape) == 2:
        return -2, -1, None
    return (-2, -1, -3) if shape[-3] < shape[-1] else (-3, -2, -1)


@dataclass(frozen=True)
class Camera:
    """One array of the observation that is a picture. Its values run from `black` to `white`."""

    path: str
    shape: tuple[int, ...]
    black: float
    white: float

    def of(self, observations: Nest) -> Array:
        return arrays.to_host(nests.named_leaves(observations)[self.path])

    def planes(self, frames: Array) -> Array:
        """`[N, colours, rows, columns]`, from 0 for black to 1 for white. Of a stack of frames, the newest."""
        frames = frames[:, -1] if len(self.shape) == 4 else frames
        colours = axes_of(self.shape)[2]
        frames = frames[:, None] if colours is None else np.moveaxis(frames, colours, 1)
        levels = np.ascontiguousarray(frames, np.float32)
        return (levels - np.float32(self.black)) / np.float32(self.white - self.black)

    @property
    def is_stack(self) -> bool:
        """Whether one observation may hold several moments."""
        colours = axes_of(self.shape)[2]
        if len(self.shape) != 3:
            return len(self.shape) == 4
        return self.shape[colours or 0] not in ((1, 3, 4) if colours == -1 else (1, 3))  # four last may be RGBA


def _is_scene(shape: tuple[int, ...], dtype: np.dtype[np.generic], smallest: int) -> bool:
    """A small or oblong matrix of floats is more often a history of states than a picture."""
    if not nests.is_picture(shape):
        return False
    rows, columns, colours = axes_of(shape)
    plausible = colours is not None or dtype == np.uint8 or shape[rows] == shape[columns]
    return plausible and min(shape[rows], shape[columns]) >= smallest


def _range(frames: Array) -> tuple[float, float]:
    low, high = float(frames.min()), float(frames.max())
    if frames.dtype == np.uint8 and high > 1:
        return 0.0, 255.0
    for black, white in _USUAL_RANGES:
        slack = _OVERSHOOT * (white - black)
        fills_it = white <= 1 or high - low > slack
        if low >= black - slack and high <= white + slack and fills_it:
            return black, white
    return low, max(high, low + 1e-6)


def cameras_of(episodes: Episodes, smallest: int = _SMALLEST_SIDE) -> Iterator[Camera]:
    """Each picture with no shorter side, with the usual range of pixel values that holds a sample of its frames."""
    some = episodes.items[:: 1 + len(episodes) // _SAMPLED_EPISODES]
    for path, leaf in nests.named_leaves(some[0].observations).items():
        if not _is_scene(shape := tuple(leaf.shape[1:]), leaf.dtype, smallest):
            continue
        if leaf.dtype == np.uint8 and np.max(leaf[:1]) > 1:  # that settles it, without decoding more of a video
            yield Camera(path, shape, 0.0, 255.0)
            continue
        clips = (nests.named_leaves(item.observations)[path] for item in some)
        frames = np.concatenate([clip[np.linspace(0, len(clip) - 1, _SAMPLED_FRAMES).astype(int)] for clip in clips])
        if (levels := _range(frames)) in _USUAL_RANGES or len(shape) > 2:
            yield Camera(path, shape, *levels)
