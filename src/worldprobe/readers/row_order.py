"""Detecting rows that are not in time order, as in a shuffled table or a sampled replay batch."""

import math

import numpy as np

from worldprobe.core.arrays import Array
from worldprobe.readers import leaps
from worldprobe.readers.resets import encode_actions

_MIN_TRANSITIONS = 50
_MAX_TRANSITIONS = 1000
_ROWS_PER_WEIGHT = 10
_MAX_ERROR_RATIO, _MIN_Z_SCORE = 0.85, 3.5
"""In time order, some channel's prediction error is below this fraction of the control's, by so many standard errors.
Among a hundred comparisons, chance reaches that z score in about 2% of logs."""
_MIN_VARYING_FRACTION = 0.15
"""A channel that differs between fewer pairs of rows, such as a goal or a rare flag, cannot show their order."""


def _beats_control(errors: Array, control_errors: Array) -> bool:
    """Return whether the `[rows, channels]` errors of some channel are clearly below the paired `control_errors`."""
    gains = control_errors - errors
    is_significant = gains.mean(0) > _MIN_Z_SCORE * gains.std(0) / math.sqrt(len(gains))
    return bool((is_significant & (errors.mean(0) < _MAX_ERROR_RATIO * control_errors.mean(0))).any())


def _compute_linear_errors(inputs: Array, targets: Array) -> Array:
    inputs = np.column_stack([np.ones(len(inputs)), inputs])[:, : len(inputs) // _ROWS_PER_WEIGHT]
    return np.asarray(np.abs(targets - inputs @ np.linalg.lstsq(inputs, targets)[0]))


def _compute_neighbour_errors(inputs: Array, targets: Array) -> Array:
    """Return the errors when a row's target is predicted by that of the row with the nearest inputs."""
    distances = (inputs**2).sum(1) - 2 * inputs @ inputs.T
    np.fill_diagonal(distances, np.inf)
    return np.asarray(np.abs(targets - targets[distances.argmin(1)]))


def is_shuffled(values: Array, actions: Array, begins: Array) -> bool:
    """Return whether a row and its action predict the next row no better than a random other row of its episode.

    Args:
        values: `[rows, channels]`, from `leaps.signals`.
        actions: `[rows, components]`.
        begins: `[rows]`, true at the known first rows of episodes.
    """
    starts = np.flatnonzero(begins)
    lengths = np.diff(starts, append=len(begins))
    # In an episode of two rows the control would be the next row itself.
    transitions = np.flatnonzero(~begins[1:] & np.repeat(lengths > 2, lengths)[1:])
    if len(transitions) < _MIN_TRANSITIONS:
        return False
    transitions = transitions[:: math.ceil(len(transitions) / _MAX_TRANSITIONS)]
    episodes = np.searchsorted(starts, transitions, side="right") - 1
    start, length = starts[episodes], lengths[episodes]
    controls = start + (transitions - start + np.random.default_rng(0).integers(1, length)) % length
    before, after, control = (leaps.finite(values[rows]) for rows in (transitions, transitions + 1, controls))
    varies = (before != control).mean(0) > _MIN_VARYING_FRACTION
    if not varies.any():
        return False
    inputs = np.column_stack([before[:, varies], encode_actions(actions[transitions])])
    inputs = (inputs - inputs.mean(0)) / (inputs.std(0) + 1e-300)
    targets = np.hstack([after[:, varies], control[:, varies]])
    return not _beats_control(np.abs(after - before), np.abs(control - before)) and not any(
        _beats_control(*np.split(compute_errors(inputs, targets), 2, axis=1))
        for compute_errors in (_compute_linear_errors, _compute_neighbour_errors)
    )
