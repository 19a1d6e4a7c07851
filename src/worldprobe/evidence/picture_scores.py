"""How alike two pictures are. Frames are `[..., colours, rows, columns]`, from 0 for black to 1 for white."""

from functools import lru_cache

import numpy as np
from scipy import ndimage

from worldprobe.core.arrays import Array

VISIBLE = 10 / 255
"""A pixel that changes by more than this has moved."""
IMPERCEPTIBLE = (0.1 / 255) ** 2
"""A mean squared error, added to both sides of a ratio that could be nothing over nothing."""
_SSIM_SIGMA, _SSIM_RADIUS = 1.5, 5
_SSIM_MEANS, _SSIM_SPREADS = 0.01**2, 0.03**2
_COARSE_SIDE = 16


@lru_cache(maxsize=16)
def _window(side: int) -> Array:
    return np.asarray(ndimage.gaussian_filter1d(np.eye(side, dtype=np.float32), _SSIM_SIGMA, 0, radius=_SSIM_RADIUS))


@lru_cache(maxsize=16)
def _coarsening(side: int) -> Array:
    cell = side / _COARSE_SIDE
    centres = (np.arange(_COARSE_SIDE) + 0.5) * cell - 0.5
    weights = np.exp(-0.5 * ((np.arange(side) - centres[:, None]) / cell) ** 2)
    return np.asarray(weights / weights.sum(1, keepdims=True), np.float32)


def _filtered(frames: Array, down: Array, across: Array) -> Array:
    wide = (frames.reshape(-1, frames.shape[-1]) @ across.T).reshape(*frames.shape[:-1], -1)
    return np.asarray(down @ wide)


def coarse(frames: Array) -> Array:
    """16 by 16 and smooth: where things are, without their detail or the sensor's noise."""
    return _filtered(frames, _coarsening(frames.shape[-2]), _coarsening(frames.shape[-1]))


def ssim_map(first: Array, second: Array) -> Array:
    """The structural similarity (Wang et al., 2004) around each pixel, averaged over colours."""
    windows = _window(first.shape[-2]), _window(first.shape[-1])
    mean_1, mean_2, squares, products = (
        _filtered(values, *windows) for values in (first, second, first**2 + second**2, first * second)
    )
    both, each = mean_1 * mean_2, mean_1**2 + mean_2**2
    alike = (2 * both + _SSIM_MEANS) * (2 * (products - both) + _SSIM_SPREADS)
    return np.asarray((alike / ((each + _SSIM_MEANS) * (squares - each + _SSIM_SPREADS))).mean(-3))


def mean_ssim(by_pixel: Array) -> Array:
    """Over the pixels whose whole window lies in the frame."""
    return np.asarray(by_pixel[..., _SSIM_RADIUS:-_SSIM_RADIUS, _SSIM_RADIUS:-_SSIM_RADIUS].mean((-2, -1)))


def psnr(squared_error: Array | float) -> Array:
    """In decibels, from a mean squared error. A perfect match is given 100."""
    return np.asarray(-10 * np.log10(np.maximum(squared_error, 1e-10)))


def changed(before: Array, after: Array) -> Array:
    """`[..., rows, columns]`: the pixels in which some colour has visibly changed."""
    return np.asarray(np.abs(after - before).max(-3) > VISIBLE + 1e-6)


def roughness(frames: Array) -> Array:
    """Half the mean squared difference between neighbours. Of pure noise, that is its variance."""
    return np.asarray((np.diff(frames, axis=-1) ** 2).mean((-3, -2, -1)) / 2)
