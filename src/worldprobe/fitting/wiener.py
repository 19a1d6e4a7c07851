"""Wiener smoothing of a signal that may contain white measurement noise."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from worldprobe.core.arrays import Array

_MAX_WINDOW_LENGTH = 40
_NOISE_LEVELS = (1.0, 0.5)
"""Fractions of the covariance's eigenvalue floor, part of which may be signal."""
_MIN_FLOOR, _MAX_FLOOR = 1e-5, 0.7
"""Relative to the signal's variance. Less noise has no effect, and a flatter spectrum does not separate any."""


def build_denoised_candidates(segments: Array) -> list[Array]:
    """Return the smoothed `[segments, steps]` for each plausible level of white noise. The list may be empty.

    The filter shrinks the principal components of sliding windows. Unlike a Fourier filter it has no boundary bias.
    """
    mean, length = segments.mean(), min(_MAX_WINDOW_LENGTH, segments.shape[1] // 2)
    windows = sliding_window_view(segments - mean, length, axis=1)
    rows = windows.reshape(-1, length)
    variances, axes = np.linalg.eigh(rows.T @ rows / len(rows))
    floor = variances[: length // 2].mean()
    if not _MIN_FLOOR * variances.mean() < floor < _MAX_FLOOR * variances.mean():
        return []
    # Sample eigenvalues of white noise spread over the Marchenko-Pastur interval, whose lower half gave the floor.
    spread = np.sqrt(length / len(rows))
    variances = np.where(variances > floor * (1 + spread) ** 3, variances, floor)
    taper, candidates = np.hanning(length + 2)[1:-1], []
    for level in _NOISE_LEVELS:
        smoothed = windows @ (axes * (1 - level * floor / variances)) @ axes.T
        total, weights = np.zeros(segments.shape), np.zeros(segments.shape[1])
        for offset, weight in enumerate(taper):
            total[:, offset : offset + windows.shape[1]] += weight * smoothed[:, :, offset]
            weights[offset : offset + windows.shape[1]] += weight
        candidates.append(mean + total / weights)
    return candidates
